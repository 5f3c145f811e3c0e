//! A producer's task: it sends the batches that the lanes make, and decides what follows a failure.

use std::sync::Arc;
use std::time::Duration;

use apogee_common::catalog::{Permission, Queues};
use apogee_common::names;
use apogee_common::remoting::response;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};
use tokio_util::sync::DropGuard;

use super::ProducerBuilder;
use super::batch::{Batch, NEW_TOPIC_QUEUES, Outgoing};
use super::lanes::Lanes;
use super::line::Line;
use crate::pool::Reply;
use crate::route::{Route, java_hash};
use crate::{Client, Error, Result, backoff};

const ROUTE_REFRESH: Duration = Duration::from_secs(10);
/// A refusal that another broker or a fresh route may lift is tried this often, over a second or two.
const MAX_REFUSALS: u32 = 6;
/// Apache RocketMQ's codes for a message that is written, but not flushed or not replicated.
const NOT_DURABLE: std::ops::RangeInclusive<i32> = 10..=12;

pub(super) struct Dispatcher {
    options: ProducerBuilder,
    line: Arc<Line>,
    lanes: Lanes,
    out: FuturesUnordered<BoxFuture<'static, (Batch, Result<Reply>)>>,
    /// At most one.
    lookups: FuturesUnordered<BoxFuture<'static, Result<Route>>>,
    /// Since the last success.
    last_failure: Option<Error>,
}

impl Dispatcher {
    pub async fn new(options: ProducerBuilder, line: Arc<Line>) -> Result<Self> {
        let route = find_route(options.client.clone(), options.topic.clone()).await?;
        let lanes = Lanes::new(route, fastrand::usize(..));
        Ok(Self {
            options,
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
                Some((batch, outcome)) = self.out.next() => self.settle(batch, outcome),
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
            let Some((mut batch, address)) = self.lanes.next_batch(now) else { return };
            let was_keyed = batch.is_keyed();
            batch
                .messages
                .extract_if(.., |message| message.deadline <= now)
                .for_each(|late| self.expire(late));
            match batch.messages.iter().map(|message| message.deadline).min() {
                Some(deadline) => self.send(batch, address, deadline),
                None => self.lanes.finish(batch.queue, was_keyed, Vec::new()),
            }
        }
    }

    fn send(&mut self, batch: Batch, address: Arc<str>, deadline: Instant) {
        let (pool, request) = (self.options.client.brokers.clone(), batch.request(&self.options.topic));
        self.out.push(Box::pin(async move {
            let left = || deadline.saturating_duration_since(Instant::now());
            if let Some(earlier) = batch.messages[0].failures.checked_sub(1) {
                sleep(backoff::pause(earlier).min(left() / 2)).await;
            }
            // Whole milliseconds, for the sake of the error's text.
            let limit = pool.timeout.min(Duration::from_millis(left().as_millis() as u64 + 1));
            let outcome = pool.call(&address, request, limit).await.and_then(Reply::success);
            (batch, outcome)
        }));
    }

    fn settle(&mut self, batch: Batch, outcome: Result<Reply>) {
        let (queue, was_keyed) = (batch.queue.clone(), batch.is_keyed());
        let again = match outcome {
            Ok(reply) => {
                self.last_failure = None;
                batch.confirm(&reply);
                Vec::new()
            }
            Err(error) => self.fail(batch, error),
        };
        self.lanes.finish(queue, was_keyed, again);
    }

    /// Returns the messages that get another try.
    fn fail(&mut self, Batch { queue, mut messages }: Batch, error: Error) -> Vec<Outgoing> {
        use response::{
            ILLEGAL_MESSAGE, INVALID_PARAMETER, NO_PERMISSION, NO_TOPIC, SYSTEM_ERROR, UNAVAILABLE,
        };
        let is_refusal = matches!(
            error.code(),
            Some(SYSTEM_ERROR | UNAVAILABLE | NO_PERMISSION | NO_TOPIC | INVALID_PARAMETER)
        );
        // Apache RocketMQ calls a batch over its size limit a system error.
        if messages.len() > 1 && matches!(error.code(), Some(ILLEGAL_MESSAGE | SYSTEM_ERROR)) {
            messages.iter_mut().for_each(|message| message.goes_alone = true);
            return messages;
        }
        if is_refusal || error.is_passing() {
            tracing::debug!("a send to {queue} of `{}` failed: {error}", self.options.topic);
            self.lanes.avoid(queue.broker(), Instant::now());
            self.look_up_route();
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
            Some(code) if NOT_DURABLE.contains(&code) => Error::Unconfirmed {
                timeout: self.options.send_timeout,
                reason: format!(
                    "{} wrote it, but could not flush or replicate it (code {code})",
                    queue.broker()
                ),
            },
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
        message.settle(Err(Error::Unconfirmed { timeout: self.options.send_timeout, reason }));
    }

    fn look_up_route(&mut self) {
        if self.lookups.is_empty() {
            self.lookups.push(Box::pin(find_route(self.options.client.clone(), self.options.topic.clone())));
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.line.shut();
    }
}

/// The topic's route, or the one it will have once a send has created it. It has a writable queue.
async fn find_route(client: Client, topic: String) -> Result<Route> {
    if let Some(route) = client.nameservers.route(&topic).await? {
        if route.writable().is_empty() {
            return Err(Error::invalid(format_args!(
                "the topic `{topic}` takes no sends; allow them with `apogee topic update {topic} --writable true`"
            )));
        }
        return Ok(route);
    }
    let mut willing = client.nameservers.route(names::AUTO_CREATE_TOPIC).await?.unwrap_or_default().shares;
    willing.retain(|(_, queues)| queues.permission.allows(Permission::WRITE) && queues.write > 0);
    if willing.is_empty() {
        client.nameservers.brokers().await?;
        return Err(Error::NoTopic { topic });
    }
    // One broker, and the same for every producer: were the topic to appear on them one by one, keys would move.
    let (broker, queues) = willing.swap_remove(java_hash(&topic).unsigned_abs() as usize % willing.len());
    Ok(Route { shares: vec![(broker, Queues::new(queues.write.min(NEW_TOPIC_QUEUES)))] })
}
