//! A producer's task: it sends the batches that the lanes make, and decides what follows a failure.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use apogee_common::remoting::response;
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_util::sync::DropGuard;

use super::batch::{Batch, Outgoing};
use super::brokers::Brokers;
use super::lanes::Lanes;
use super::line::Line;
use crate::pool::Reply;
use crate::route::Route;
use crate::{Error, Result, backoff};

pub(super) const ROUTE_REFRESH: Duration = Duration::from_secs(10);
/// A refusal that another broker or a fresh route may lift is tried this often, over a second or two.
const MAX_REFUSALS: u32 = 6;
/// Apache RocketMQ's codes for a message that is written, but not flushed or not replicated.
const NOT_DURABLE: std::ops::RangeInclusive<i32> = 10..=12;

/// One request of a batch, and how it went.
struct Attempt {
    batch: Batch,
    outcome: Result<Reply>,
    /// False if it failed for want of a connection.
    has_left: bool,
}

pub(super) struct Dispatcher {
    brokers: Arc<Brokers>,
    line: Arc<Line>,
    lanes: Lanes,
    out: FuturesUnordered<BoxFuture<'static, Vec<Attempt>>>,
    /// At most one.
    lookups: FuturesUnordered<BoxFuture<'static, Result<Route>>>,
    /// Since the last success.
    last_failure: Option<Error>,
}

impl Dispatcher {
    pub async fn new(brokers: Arc<Brokers>, line: Arc<Line>) -> Result<Self> {
        let route = brokers.writable_route().await?;
        let lanes = Lanes::new(route, fastrand::usize(..));
        Ok(Self {
            brokers,
            line,
            lanes,
            out: Default::default(),
            lookups: Default::default(),
            last_failure: None,
        })
    }

    pub async fn run(mut self, _finished: DropGuard) {
        let mut refresh = interval_at(Instant::now() + ROUTE_REFRESH, ROUTE_REFRESH);
        refresh.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_closing = self.line.closing.is_cancelled();
            self.dispatch();
            if is_closing && self.out.is_empty() && self.line.is_empty() {
                return;
            }
            tokio::select! {
                Some(attempts) = self.out.next() => self.settle(attempts),
                // Without a new route the old one serves: brokers outlive their nameservers.
                Some(route) = self.lookups.next() => route.into_iter().for_each(|route| self.lanes.reroute(route)),
                _ = refresh.tick() => self.look_up_route(),
                () = self.line.joined.notified() => {}
                () = self.line.closing.cancelled(), if !is_closing => {}
            }
        }
    }

    fn dispatch(&mut self) {
        let now = Instant::now();
        loop {
            while let Some(message) = self.line.admit() {
                self.lanes.push(message);
            }
            let Some(mut batch) = self.lanes.next_batch(now) else { return };
            let was_keyed = batch.is_keyed();
            batch
                .messages
                .extract_if(.., |message| message.deadline <= now)
                .for_each(|late| self.expire(late));
            match batch.messages.iter().map(|message| message.deadline).min() {
                Some(deadline) => self.send(batch, deadline),
                None => self.lanes.finish(batch.queue, was_keyed, Vec::new()),
            }
        }
    }

    fn send(&mut self, batch: Batch, deadline: Instant) {
        let brokers = self.brokers.clone();
        self.out.push(Box::pin(async move {
            let left = || deadline.saturating_duration_since(Instant::now());
            let (nameservers, set) = (&brokers.client.nameservers, batch.queue.broker());
            if let Some(earlier) = batch.messages[0].failures.checked_sub(1) {
                nameservers.pause(set, backoff::pause(earlier).min(left() / 2)).await;
            }
            let address = nameservers.master(set);
            let shared = &*brokers.client.brokers;
            // Whole milliseconds, for the sake of the error's text.
            let limit =
                |left: Duration| shared.timeout.min(Duration::from_millis(left.as_millis() as u64 + 1));
            // Once for all its requests, so that a broker that is down is not dialled for each.
            let reached = shared.open(&address, limit(left())).await;
            let attempt = async |batch: Batch| {
                let pool = batch.messages[0].purpose.presence().map_or(shared, |presence| &presence.pool);
                let mut has_left = false;
                let outcome = async {
                    reached.as_ref().map_err(Error::clone)?;
                    pool.open(&address, limit(left())).await?;
                    has_left = true;
                    pool.call(&address, batch.request(&brokers.topic), limit(left())).await?.success()
                };
                Attempt { outcome: outcome.await, batch, has_left }
            };
            join_all(batch.split().into_iter().map(attempt)).await
        }));
    }

    fn settle(&mut self, attempts: Vec<Attempt>) {
        let (queue, was_keyed) = (attempts[0].batch.queue.clone(), attempts[0].batch.is_keyed());
        let mut again = Vec::new();
        for Attempt { batch, outcome, has_left } in attempts {
            match outcome {
                Ok(reply) => {
                    self.last_failure = None;
                    batch.confirm(&reply);
                }
                Err(error) => again.extend(self.fail(batch, error, has_left)),
            }
        }
        self.lanes.finish(queue, was_keyed, again);
    }

    /// Returns the messages that get another try.
    fn fail(&mut self, Batch { queue, mut messages }: Batch, error: Error, has_left: bool) -> Vec<Outgoing> {
        use response::{
            ILLEGAL_MESSAGE, INVALID_PARAMETER, NO_PERMISSION, NO_TOPIC, SYSTEM_ERROR, UNAVAILABLE,
        };
        let is_refusal = match error.code() {
            // A set is unavailable while it elects a master or waits for a slave, which is an outage like any other.
            Some(UNAVAILABLE) => !self.brokers.client.nameservers.directory().is_replicated(queue.broker()),
            code => matches!(code, Some(SYSTEM_ERROR | NO_PERMISSION | NO_TOPIC | INVALID_PARAMETER)),
        };
        // Apache RocketMQ calls a batch over its size limit a system error.
        if messages.len() > 1 && matches!(error.code(), Some(ILLEGAL_MESSAGE | SYSTEM_ERROR)) {
            messages.iter_mut().for_each(|message| message.goes_alone = true);
            return messages;
        }
        if is_refusal || error.is_passing() {
            tracing::debug!("a send to {queue} of `{}` failed: {error}", self.brokers.topic);
            self.lanes.avoid(queue.broker(), Instant::now());
            self.look_up_route();
            // Either code can follow a write whose flush failed, or a request that was passed on to a master.
            if has_left && matches!(error.code(), None | Some(SYSTEM_ERROR | UNAVAILABLE)) {
                let unknown = messages.extract_if(.., |message| message.at_most_once);
                unknown.for_each(|message| message.settle(Err(self.unconfirmed(&error))));
            }
            for message in &mut messages {
                message.failures += 1;
                message.refusals += u32::from(is_refusal);
            }
            let refused = messages.extract_if(.., |message| message.refusals >= MAX_REFUSALS);
            refused.for_each(|message| message.settle(Err(error.clone())));
            self.last_failure = Some(error);
            return messages;
        }
        let error = match error.code() {
            Some(code) if NOT_DURABLE.contains(&code) => self.unconfirmed(format_args!(
                "{} wrote it, but could not flush or replicate it (code {code})",
                queue.broker()
            )),
            _ => error,
        };
        messages.into_iter().for_each(|message| message.settle(Err(error.clone())));
        Vec::new()
    }

    fn expire(&self, message: Outgoing) {
        let reason = self.last_failure.as_ref().map_or_else(
            || "earlier sends took all the time; await `Producer::ready` before each".into(),
            Error::to_string,
        );
        message.settle(Err(self.unconfirmed(format_args!("it timed out: {reason}"))));
    }

    fn unconfirmed(&self, reason: impl Display) -> Error {
        Error::Unconfirmed { timeout: self.brokers.timeout, reason: reason.to_string() }
    }

    fn look_up_route(&mut self) {
        if self.lookups.is_empty() {
            let brokers = self.brokers.clone();
            self.lookups.push(Box::pin(async move { brokers.writable_route().await }));
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.line.shut();
    }
}
