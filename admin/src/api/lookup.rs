//! Finding a message, and telling its life.

use std::net::SocketAddr;

use apogee_client::admin::internal::Set;
use apogee_common::message_id::parse_offset_id;
use apogee_common::remoting::insight::{self, GroupRow, TopicRow};
use apogee_common::remoting::{Command, request};
use apogee_common::{LogPosition, names};
use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::extract::{Path, Query};
use super::message::Message;
use super::values::{Exact, Missing, Names, Time};
use super::view::View;
use crate::problem::{Problem, Result};

const MAX_NAMES: usize = 20;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(search)).routes(routes!(get_message))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Wanted {
    /// A key, a unique id or an offset id, or part of the name of a topic or a group.
    q: String,
    /// Only this topic's messages.
    topic: Option<String>,
    /// Only what has `q` as a key and was in the topic's queues by this time, which is how to reach past the
    /// newest 64. It needs `topic`.
    until: Option<Time>,
    /// Only what was stored from this time on.
    since: Option<Time>,
    /// Cuts each body to this many bytes.
    max_body_bytes: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Found {
    /// Newest first: up to 64 from each set, and one copy of each, whether it is in a queue or still held.
    messages: Vec<Message>,
    /// If there was no time to search the whole log: how far back it came. Naming the topic makes it quicker.
    searched_back_to: Option<Time>,
    topics: Vec<String>,
    groups: Vec<String>,
    missing: Vec<Missing>,
}

/// Find messages by key or id in every topic, and topics and groups by name
#[utoipa::path(get, path = "/search", tag = "messages", params(Wanted), responses((status = 200, description = "What was found", body = Found)))]
async fn search(app: App, Query(wanted): Query<Wanted>) -> Result<Json<Found>> {
    let (text, topic) = (wanted.q.trim(), wanted.topic.as_deref());
    if text.is_empty() {
        return Err(Problem::invalid("`q` is empty; give a key, an id or a name"));
    }
    topic.map(names::check_topic).transpose().map_err(Problem::invalid)?;
    let (mut view, mut messages, mut searched_back_to) = (app.view().await?, Vec::new(), None);
    if let Some(topic) = topic {
        view.call(view.admin.queues(topic)).await?;
    }
    let mut bytes = 0;
    let mut add = |message: &_| {
        let message = Message::new(
            message,
            if app.meter.has_room_after(bytes) { wanted.max_body_bytes } else { Some(0) },
        );
        bytes += message.size();
        app.meter.count_page(bytes);
        messages.push(message);
    };
    if let Some(until) = wanted.until {
        let topic = topic.ok_or_else(|| Problem::invalid("`until` needs a `topic`"))?;
        view.call(view.admin.messages_by_key(topic, text).until(until.system()))
            .await?
            .iter()
            .for_each(&mut add);
    } else {
        for (_, (records, stopped_at)) in view.each(|set| async move { set.find(topic, text).await }).await? {
            for message in records {
                add(&message?);
            }
            searched_back_to = searched_back_to.max(stopped_at.map(Time::from));
        }
    }
    if let Some((host, position)) =
        parse_offset_id(text).filter(|(_, position)| i64::try_from(position.0).is_ok())
    {
        for set in writers(&view, host) {
            set.message_at(position)
                .await?
                .iter()
                .filter(|it| topic.is_none_or(|topic| topic == it.topic()))
                .for_each(&mut add);
        }
    }
    messages.retain(|message| wanted.since.is_none_or(|since| message.stored_at >= since));
    messages.sort_by_key(|message| std::cmp::Reverse((message.stored_at, message.position.0)));
    let names = Names { contains: Some(text.into()), system: None, cursor: None, limit: Some(MAX_NAMES) };
    let (topics, _) = view.rows(request::TOPIC_ROWS, &names, |row: &TopicRow| &row.name).await?;
    let (groups, _) = view.rows(request::GROUP_ROWS, &names, |row: &GroupRow| &row.name).await?;
    Ok(Json(Found {
        messages,
        searched_back_to,
        topics: topics.into_iter().map(|rows| rows[0].name.clone()).collect(),
        groups: groups.into_iter().map(|rows| rows[0].name.clone()).collect(),
        missing: view.missing(),
    }))
}

/// The sets that may have made an offset id. A replica that is known by a name can be told only by its port.
fn writers(view: &View, host: SocketAddr) -> Vec<&Set> {
    let having = |fits: &dyn Fn(&String) -> bool| {
        Vec::from_iter(view.sets.iter().filter(|set| set.replicas.iter().any(fits)))
    };
    match having(&|address| address.parse() == Ok(host)) {
        none if none.is_empty() => having(&|address| {
            address.parse::<SocketAddr>().is_err() && address.ends_with(&format!(":{}", host.port()))
        }),
        exact => exact,
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct MessagePath {
    set: String,
    position: Exact,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Cut {
    /// Cuts the body to this many bytes.
    max_body_bytes: Option<usize>,
}

/// A message and all that the log says of it, whichever of its copies was asked for.
#[derive(Serialize, ToSchema)]
struct Life {
    message: Message,
    /// Oldest first.
    events: Vec<Event>,
    /// While it waits for an outcome or for its time.
    held: Option<Holding>,
    groups: Vec<Reception>,
    /// Whether events may be missing, since there are too many or the log is too long.
    cut_short: bool,
}

#[derive(Serialize, ToSchema)]
struct Event {
    at: Time,
    /// `half-sent`, `checked`, `rechecked`, `committed`, `rolled-back`, `contested`, `scheduled`, `fired`,
    /// `cancelled`, `queued`, `failed`, `dead`, `redriven`, `discarded`, `expired` or `superseded`.
    kind: String,
    /// Of the copy that it is about.
    position: Exact,
    /// If it concerns one group alone.
    group: Option<String>,
    queue: Option<u32>,
    offset: Option<Exact>,
    due_at: Option<Time>,
    /// Of a failure: which attempt it was.
    attempt: Option<u32>,
    error: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Holding {
    /// What to settle it by.
    position: Exact,
    /// `pending`, `parked`, `late-commit`, `late-rollback` or `waiting`.
    state: String,
}

/// How far one group has come with a message.
#[derive(Serialize, ToSchema)]
struct Reception {
    group: String,
    /// `waiting`, `in-flight`, `blocked`, `consumed`, `filtered-out`, `skipped`, `passed`, `retrying`, `dead`,
    /// `discarded`, `expired` or `broadcast`.
    state: String,
    /// Of its dead letter or its waiting retry.
    position: Option<Exact>,
    /// What filters it out, if something does.
    filter: Option<String>,
}

/// A message, with its timeline
#[utoipa::path(get, path = "/sets/{set}/messages/{position}", tag = "messages", params(MessagePath, Cut), responses((status = 200, description = "Its life", body = Life)))]
async fn get_message(app: App, Path(path): Path<MessagePath>, Query(cut): Query<Cut>) -> Result<Json<Life>> {
    let (view, position) = (app.view().await?, LogPosition(path.position.0));
    let set = view.set(&path.set)?;
    let gone = || {
        Problem::not_found(format_args!(
            "no message is at position {position} of `{}`; it may be past its retention",
            path.set
        ))
    };
    let message = set.message_at(position).await?.ok_or_else(gone)?;
    let timeline: insight::Timeline =
        set.json(Command::request(request::TIMELINE).field("offset", position)).await?;
    let events = timeline.events.into_iter().map(|event| Event {
        at: event.at.into(),
        kind: event.kind,
        position: event.position.into(),
        group: event.group,
        queue: event.place.map(|(queue, _)| queue.0),
        offset: event.place.map(|(_, offset)| Exact(offset.0)),
        due_at: event.due.map(Into::into),
        attempt: event.attempt,
        error: event.error,
    });
    let groups = timeline.groups.into_iter().map(|insight::Reception { group, state, held, filter }| {
        Reception { group, state, position: held.map(Into::into), filter }
    });
    let message = Message::new(&message, cut.max_body_bytes);
    app.meter.count_page(message.size());
    Ok(Json(Life {
        message,
        events: events.collect(),
        held: timeline.held.map(|(position, state)| Holding { position: position.into(), state }),
        groups: groups.collect(),
        cut_short: timeline.is_cut_short,
    }))
}
