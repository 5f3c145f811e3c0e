//! Transactions, timers and dead letters: listing them, and settling one or many.

use apogee_client::admin::{self, HeldMessage};
use apogee_common::remoting::insight::DueCounts;
use apogee_common::remoting::{Command, request};
use apogee_common::{LogPosition, Timestamp, names};
use axum::Json;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::extract::{Body, Path, Query};
use super::message::Message;
use super::scan::{Choice, Kind, Scan};
use super::values::{self, Done, Exact, Missing, SCAN_LIMIT, Time};
use crate::problem::{Problem, Result};

/// Settled in one request, together, so that they share the broker's syncs.
const BATCH: usize = 256;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_held))
        .routes(routes!(settle_message))
        .routes(routes!(settle_many))
        .routes(routes!(count_timers))
}

/// The first three are for transactions, `cancel` is for timers, and the last two are for dead letters.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum Action {
    Commit,
    Rollback,
    Recheck,
    Cancel,
    Redrive,
    Discard,
}

impl Action {
    fn meaning(self) -> (Kind, admin::Action) {
        match self {
            Self::Commit => (Kind::Transactions, admin::Action::Commit),
            Self::Rollback => (Kind::Transactions, admin::Action::Rollback),
            Self::Recheck => (Kind::Transactions, admin::Action::Recheck),
            Self::Cancel => (Kind::Timers, admin::Action::Cancel),
            Self::Redrive => (Kind::DeadLetters, admin::Action::Redrive),
            Self::Discard => (Kind::DeadLetters, admin::Action::Discard),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct KindPath {
    #[param(inline)]
    kind: Kind,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Listing {
    /// A transaction's producer group, a timer's topic, or a dead letter's consumer group.
    owner: Option<String>,
    /// For timers and dead letters it needs an `owner`.
    key: Option<String>,
    /// A unique id or an offset id, in place of `key`.
    id: Option<String>,
    /// Of a transaction: `pending`, `parked`, `late-commit` or `late-rollback`.
    state: Option<String>,
    /// Of a dead letter: one of the errors that its group's are grouped by.
    error: Option<String>,
    /// Cuts each body to this many bytes.
    max_body_bytes: Option<usize>,
    /// The `next_cursor` of the page before. Keep the other parameters as they were.
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 500, default = 50)]
    limit: Option<usize>,
}

/// A message that waits to be settled.
#[derive(Serialize, ToSchema)]
pub struct Held {
    #[serde(flatten)]
    pub message: Message,
    owner: String,
    /// `pending`, `parked`, `late-commit`, `late-rollback`, `waiting` or `dead`.
    state: String,
    /// When a timer is due, a pending transaction is next checked, or a dead letter expires.
    due_at: Option<Time>,
    /// How often a transaction's producers have been asked for its outcome.
    checks: u32,
}

impl Held {
    pub fn new(held: &HeldMessage, max_body_bytes: Option<usize>) -> Self {
        Self {
            message: Message::new(held, max_body_bytes),
            owner: held.owner().into(),
            state: held.state().to_string(),
            due_at: held.due_at().map(Into::into),
            checks: held.checks(),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct HeldPage {
    /// Owner by owner: timers soonest first, and the others oldest first. A page can be short before the end.
    items: Vec<Held>,
    /// Of this kind and owner, whatever their state and error. Null with a `key`.
    total: Option<u64>,
    next_cursor: Option<String>,
    missing: Vec<Missing>,
}

/// List transactions, timers or dead letters
#[utoipa::path(get, path = "/held/{kind}", tag = "held", params(KindPath, Listing), responses((status = 200, description = "A page", body = HeldPage)))]
async fn list_held(
    app: App,
    Path(path): Path<KindPath>,
    Query(asked): Query<Listing>,
) -> Result<Json<HeldPage>> {
    let (view, limit) = (app.view().await?, values::limit(asked.limit)?);
    let [owner, key, id, state, error] =
        [&asked.owner, &asked.key, &asked.id, &asked.state, &asked.error].map(Option::as_deref);
    let choice = Choice { owner, key, id, state, error };
    let mut scan = Scan::open(&view, path.kind, choice, asked.cursor.as_deref(), limit).await?;
    let (mut items, mut bytes) = (Vec::new(), 0);
    while items.len() < limit
        && app.meter.has_room_after(bytes)
        && let Some(held) = scan.next(SCAN_LIMIT).await?
    {
        let held = Held::new(&held, asked.max_body_bytes);
        bytes += held.message.size();
        items.push(held);
    }
    app.meter.count_page(bytes);
    // One more is looked for, so that the last page says that it is.
    let cursor = scan.next_cursor();
    scan.next(SCAN_LIMIT).await?;
    Ok(Json(HeldPage {
        items,
        total: scan.total(),
        next_cursor: scan.next_cursor().and(cursor),
        missing: view.missing(),
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct ActionPath {
    set: String,
    position: Exact,
    #[param(inline)]
    action: Action,
}

/// Settle one half message, timer or dead letter
///
/// Repeating it succeeds, and changes nothing. If something else has settled it, the answer is 409.
#[utoipa::path(post, path = "/sets/{set}/messages/{position}/{action}", tag = "held", params(ActionPath), responses((status = 200, description = "It is settled", body = Done)))]
async fn settle_message(app: App, Path(path): Path<ActionPath>) -> Result<Json<Done>> {
    app.view().await?.set(&path.set)?.settle(LogPosition(path.position.0), path.action.meaning().1).await?;
    Ok(Json(Done { missing: Vec::new() }))
}

/// All of an owner's that fit. The other fields are as in a listing.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Settlement {
    action: Action,
    owner: String,
    key: Option<String>,
    id: Option<String>,
    /// A commit or a rollback needs it, as it would otherwise take the transactions that are still running.
    state: Option<String>,
    error: Option<String>,
    /// Settles no more than this many, the oldest, in this request.
    at_most: Option<usize>,
    /// The `next_cursor` of the answer before.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Settled {
    settled: u64,
    failed: u64,
    /// Why the first of those failed.
    problem: Option<Problem>,
    /// Repeat the request with this until it is null.
    next_cursor: Option<String>,
    missing: Vec<Missing>,
}

/// Settle many, up to 256 with each request
#[utoipa::path(post, path = "/settlements", tag = "held", request_body = Settlement, responses((status = 200, description = "How far it came", body = Settled)))]
async fn settle_many(app: App, Body(asked): Body<Settlement>) -> Result<Json<Settled>> {
    if matches!(asked.action, Action::Commit | Action::Rollback) && asked.state.is_none() {
        return Err(Problem::invalid("say which `state` of transactions to settle, such as `parked`"));
    }
    let (view, (kind, action)) = (app.view().await?, asked.action.meaning());
    // A producer group is known only by its transactions.
    match kind {
        Kind::Transactions => {}
        Kind::Timers => view.call(view.admin.queues(&asked.owner)).await.map(drop)?,
        Kind::DeadLetters => view.call(view.admin.group(&asked.owner)).await.map(drop)?,
    }
    let [key, id, state, error] = [&asked.key, &asked.id, &asked.state, &asked.error].map(Option::as_deref);
    let choice = Choice { owner: Some(&asked.owner), key, id, state, error };
    let mut scan = Scan::open(&view, kind, choice, asked.cursor.as_deref(), BATCH).await?;
    scan.stop_at_total();
    let mut calls = Vec::new();
    while calls.len() < asked.at_most.unwrap_or(BATCH).min(BATCH)
        && let Some(held) = scan.next(SCAN_LIMIT).await?
    {
        calls.push(view.admin.settle(&held, action));
    }
    let outcomes = join_all(calls).await;
    let settled = outcomes.iter().flatten().count() as u64;
    let failed = outcomes.len() as u64 - settled;
    let mut problem = outcomes.into_iter().find_map(Result::err).map(Problem::from);
    if let Some(denial) = problem.take_if(|problem| settled == 0 && problem.is_denial()) {
        return Err(denial);
    }
    Ok(Json(Settled { settled, failed, problem, next_cursor: scan.next_cursor(), missing: view.missing() }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Steps {
    /// Without it, all but the retries.
    topic: Option<String>,
    #[param(minimum = 1)]
    step_ms: u32,
    #[param(minimum = 1, maximum = 1000)]
    steps: u16,
}

#[derive(Serialize, ToSchema)]
struct DueTimes {
    /// Where the first step begins, which is now.
    from: Time,
    overdue: u64,
    counts: Vec<u64>,
    later: u64,
    /// If there were too many to count in time, the rest are in `later`.
    cut_short: bool,
    missing: Vec<Missing>,
}

/// How many timers are due when
#[utoipa::path(get, path = "/due-times", tag = "held", params(Steps), responses((status = 200, description = "A histogram", body = DueTimes)))]
async fn count_timers(app: App, Query(asked): Query<Steps>) -> Result<Json<DueTimes>> {
    asked.topic.as_deref().map(names::check_topic).transpose().map_err(Problem::invalid)?;
    let (mut view, from, steps) = (app.view().await?, Timestamp::now(), usize::from(asked.steps));
    let request = Command::request(request::DUE_COUNTS)
        .field("from", from)
        .field("stepMs", asked.step_ms)
        .field("steps", steps);
    let request = asked.topic.iter().fold(request, |request, topic| request.field("topic", topic));
    let sets = view.ask_each::<DueCounts>(&request).await?;
    if sets.is_empty() {
        view.whole("there is none to ask")?;
    }
    let count = |step: usize| sets.iter().filter_map(|(_, due)| due.counts.get(step)).sum();
    Ok(Json(DueTimes {
        from: from.into(),
        overdue: count(0),
        counts: (1..=steps).map(count).collect(),
        later: count(steps + 1),
        cut_short: sets.iter().any(|(_, due)| due.is_cut_short),
        missing: view.missing(),
    }))
}
