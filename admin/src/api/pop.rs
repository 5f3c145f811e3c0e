//! Receiving as a member of a group, and saying what became of each message.

use std::time::Duration;

use apogee_client::{Lease, ReceiverBuilder};
use axum::Json;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::extract::{Body, Path};
use super::message::Message;
use super::values::{self, Done, GroupPath};
use crate::problem::{Problem, Result};

const MAX_MESSAGES: usize = 32;
const MAX_WAIT_MS: u64 = 20_000;
const DEFAULT_INVISIBLE_MS: u64 = 30_000;
/// Half of all requests, so that waiting consumers cannot lock an operator out.
static WAITING: Semaphore = Semaphore::const_new(super::app::MAX_REQUESTS / 2);

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(receive))
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(hide))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Receiving {
    #[serde(deserialize_with = "values::topic")]
    topic: String,
    #[schema(minimum = 1, maximum = 32, default = 1)]
    limit: Option<usize>,
    /// How long to wait if there is nothing.
    #[schema(maximum = 20000, default = 0)]
    wait_ms: Option<u64>,
    /// A message comes again unless it is acknowledged within this time.
    #[schema(minimum = 100, maximum = 43200000, default = 30000)]
    invisible_ms: Option<u64>,
    /// Only these tags, as in `paid || shipped`. The others are passed over for the whole group.
    tag: Option<String>,
    /// The same, by an SQL92 condition.
    sql: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Deliveries {
    items: Vec<Delivery>,
}

#[derive(Serialize, ToSchema)]
struct Delivery {
    #[serde(flatten)]
    message: Message,
    /// Names this delivery, until the message is delivered again.
    lease: String,
}

/// Take a group's next messages, and hide them from its other members
#[utoipa::path(post, path = "/groups/{group}/receive", tag = "messages", params(GroupPath), request_body = Receiving, responses((status = 200, description = "What there was", body = Deliveries)))]
async fn receive(
    app: App,
    Path(path): Path<GroupPath>,
    Body(asked): Body<Receiving>,
) -> Result<Json<Deliveries>> {
    let (limit, wait_ms) = (asked.limit.unwrap_or(1), asked.wait_ms.unwrap_or(0));
    if !(1..=MAX_MESSAGES).contains(&limit) || wait_ms > MAX_WAIT_MS {
        return Err(Problem::invalid(format_args!(
            "`limit` is from 1 to {MAX_MESSAGES}, and `wait_ms` at most {MAX_WAIT_MS}"
        )));
    }
    let _place = WAITING
        .try_acquire()
        .map_err(|_| Problem::unavailable("too many receives are waiting here; try again"))?;
    let invisible = Duration::from_millis(asked.invisible_ms.unwrap_or(DEFAULT_INVISIBLE_MS));
    let receiver = app.client().await?.receiver(asked.topic, path.group).in_passing().invisible(invisible);
    let tags = asked.tag.as_deref().and_then(apogee_common::properties::parse_tags).into_iter().flatten();
    let receiver =
        asked.sql.into_iter().fold(tags.fold(receiver, ReceiverBuilder::tag), ReceiverBuilder::sql).await?;
    let taken = receiver.receive(limit, Duration::from_millis(wait_ms)).await?;
    let items = taken
        .iter()
        .map(|message| Delivery { message: Message::new(message, None), lease: message.lease().to_string() });
    let items = Vec::from_iter(items);
    app.meter.count_page(items.iter().map(|item| item.message.size()).sum());
    Ok(Json(Deliveries { items }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct LeasePath {
    lease: String,
}

impl LeasePath {
    async fn lease(self, app: &App) -> Result<Lease> {
        Ok(app.client().await?.lease(&self.lease)?)
    }
}

fn done(outcome: apogee_client::Result<()>) -> Result<Json<Done>> {
    outcome?;
    Ok(Json(Done { missing: Vec::new() }))
}

/// Acknowledge a delivery, so that the group never gets the message again
///
/// Repeating it succeeds. If the message has been delivered again meanwhile, the answer is 409.
#[utoipa::path(post, path = "/leases/{lease}/ack", tag = "messages", params(LeasePath), responses((status = 200, description = "It is acknowledged", body = Done)))]
async fn ack(app: App, Path(path): Path<LeasePath>) -> Result<Json<Done>> {
    done(path.lease(&app).await?.ack().await)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Failure {
    /// It goes with a dead letter.
    #[serde(default)]
    error: String,
    /// In place of the group's backoff.
    delay_ms: Option<u64>,
    /// Makes it a dead letter at once.
    #[serde(default)]
    dead_letter: bool,
}

/// Fail a delivery: the message comes again, or after its last attempt is a dead letter
#[utoipa::path(post, path = "/leases/{lease}/nack", tag = "messages", params(LeasePath), request_body = Failure, responses((status = 200, description = "It has failed", body = Done)))]
async fn nack(app: App, Path(path): Path<LeasePath>, Body(failure): Body<Failure>) -> Result<Json<Done>> {
    let lease = path.lease(&app).await?;
    done(match (failure.dead_letter, failure.delay_ms) {
        (true, Some(_)) => return Err(Problem::invalid("give `dead_letter` or `delay_ms`, and not both")),
        (true, None) => lease.dead_letter(failure.error).await,
        (false, Some(ms)) => lease.retry_after(Duration::from_millis(ms), failure.error).await,
        (false, None) => lease.retry(failure.error).await,
    })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Hiding {
    /// From now.
    #[schema(maximum = 43200000)]
    invisible_ms: u64,
}

/// Take more time for a delivery, or less
#[utoipa::path(post, path = "/leases/{lease}/hide", tag = "messages", params(LeasePath), request_body = Hiding, responses((status = 200, description = "It is hidden", body = Done)))]
async fn hide(app: App, Path(path): Path<LeasePath>, Body(hiding): Body<Hiding>) -> Result<Json<Done>> {
    done(path.lease(&app).await?.hide(Duration::from_millis(hiding.invisible_ms)).await)
}
