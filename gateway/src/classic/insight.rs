//! Our own requests for an operator's tools: figures, lists, searches, timelines, settings and trims.

use apogee_broker::{Broker, Dating, Pass, Selector};
use apogee_common::remoting::{Command, Header, json, request, response};
use apogee_common::{LogPosition, Timestamp};

use super::dispatch::{Answer, Client, success};
use super::refusal::Refusal;

const MAX_ROWS: usize = 1024;

pub(super) async fn figures(broker: &Broker) -> Answer {
    Ok(success().json(&broker.figures(Dating::Skipped, Timestamp::now()).await?.0))
}

pub(super) async fn rows(broker: &Broker, pass: &Pass, header: &Header) -> Answer {
    let selector = Selector {
        after: header.get("after").unwrap_or(""),
        contains: header.get("contains").unwrap_or(""),
        name: header.get("name"),
        limit: header.optional("maxNum")?.unwrap_or(MAX_ROWS).min(MAX_ROWS),
        has_system: header.is_true("system"),
        pass: Some(pass),
    };
    Ok(match header.envelope.code {
        request::TOPIC_ROWS => success().json(&broker.topic_rows(&selector, Timestamp::now()).await),
        _ => success().json(&broker.group_rows(&selector, Timestamp::now()).await),
    })
}

pub(super) async fn find(client: &Client, pass: &Pass, header: &Header) -> Answer {
    if let Some(position) = header.optional("offset")?.map(LogPosition) {
        let record = client.session.broker().find_by_position(position, client.store_host).await?;
        return Ok(success().body(pass.screened(&record.unwrap_or_default())));
    }
    let finding =
        client.session.broker().find(pass, header.get("topic"), header.text("key")?, client.store_host);
    let (records, stopped_at) = finding.await?;
    Ok(stopped_at.into_iter().fold(success().body(records), |reply, time| reply.field("stoppedAt", time)))
}

pub(super) async fn timeline(broker: &Broker, pass: &Pass, header: &Header) -> Answer {
    let position = LogPosition(header.required("offset")?);
    let none = || Refusal::new(response::NOT_FOUND, format_args!("no message is at position {position}"));
    Ok(success().json(&broker.timeline(pass, position, Timestamp::now()).await?.ok_or_else(none)?))
}

pub(super) async fn due_counts(broker: &Broker, header: &Header) -> Answer {
    let (from, step_ms, steps) =
        (Timestamp(header.required("from")?), header.required("stepMs")?, header.required("steps")?);
    Ok(success().json(&broker.due_counts(header.get("topic"), from, step_ms, steps).await?))
}

pub(super) async fn settings(broker: &Broker, Command { body, .. }: &Command) -> Answer {
    let changes = if body.is_empty() { Default::default() } else { json::from_slice(body)? };
    broker.change_settings(&changes).await?;
    Ok(success().json(&broker.settings()))
}

pub(super) async fn trim(broker: &Broker, header: &Header) -> Answer {
    let before = Timestamp(header.required("before")?);
    // Or else it would take what is sent between the preview and the order.
    if before > Timestamp::now() {
        return Err(Refusal::invalid(
            "by the broker's clock that time is in the future; choose one that has passed",
        ));
    }
    let plan = broker.plan_trim(before).await?;
    if header.is_true("apply") {
        broker.trim(before).await?;
    }
    Ok(success().json(&plan))
}
