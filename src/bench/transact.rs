//! Closed-loop transactions: each answer to a half message sends its commit, and makes room for the next.
//!
//! A commit is one-way, as it is from the Java client, so nothing answers it. A transaction counts when
//! its queue has grown, and the halves wait whenever the queues fall too far behind them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apogee_common::Timestamp;
use apogee_common::message_id::HexId;
use apogee_common::remoting::{Header, response};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::growth::Growth;
use super::message::{Bodies, Commits, Kind};
use super::report::{Flow, Report, with_progress};
use super::send::Producer;
use super::tally::{Attempt, Shared, Tally};
use super::topic::{RETRY_PAUSE, Topic};

/// How many commits may be unseen in the queues. Apache RocketMQ drops those that wait three seconds.
const MAX_LEAD: u64 = 8192;
/// Reading offsets costs the server too, so it is done once in this many commits, or else after a pause.
const COMMITS_PER_LOOK: u64 = MAX_LEAD / 4;
const LOOK_PAUSE: Duration = Duration::from_millis(20);
/// Once the last commit is sent, the pause is the error in the run's length.
const LAST_LOOK_PAUSE: Duration = Duration::from_millis(5);

struct Run {
    tally: Shared<Tally>,
    end: Instant,
    /// As of the last look.
    in_queues: AtomicU64,
    look: Notify,
}

/// A slot for each half message that may be in flight. A half's opaque is its slot.
type Window = [Option<(Attempt, HexId)>];

impl Run {
    async fn keep_full(&self, producer: &mut Producer, commits: &Commits, window: &mut Window) -> Result<()> {
        let Producer { broker, link, frames } = producer;
        let mut free: Vec<u32> = (0..window.len() as u32).collect();
        let mut header = Header::default();
        loop {
            let (now, born_at) = (Instant::now(), Timestamp::now());
            {
                let mut tally = self.tally.lock();
                while let Some(frame) = link.inbox.take()? {
                    header.decode(frame)?;
                    let envelope = header.envelope;
                    // A check is for a commit that is on its way, or for what a killed run left behind.
                    if !envelope.is_response() {
                        continue;
                    }
                    let half = window.get_mut(envelope.opaque as usize).and_then(Option::take);
                    let (attempt, id) = half.context("a reply answers no send")?;
                    free.push(envelope.opaque as u32);
                    tally.answered(attempt, envelope.code, frame, now)?;
                    if envelope.code == response::SUCCESS {
                        commits.push(&mut link.outbox, id, &header)?;
                        if tally.acknowledged.is_multiple_of(COMMITS_PER_LOOK) {
                            self.look.notify_one();
                        }
                    }
                }
                let lead = tally.acknowledged.saturating_sub(self.in_queues.load(Relaxed));
                while let Some(slot) = free.pop_if(|_| now < self.end && lead < MAX_LEAD) {
                    let sequence = tally.attempted;
                    let id = frames.push(&mut link.outbox, sequence, slot, born_at);
                    window[slot as usize] = Some((Attempt { broker: *broker, sequence, since: now }, id));
                    tally.attempted += 1;
                }
            }
            if free.len() < window.len() {
                link.exchange().await?;
                continue;
            }
            link.flush().await?;
            if now >= self.end {
                return Ok(());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns when the queues were last seen to grow: once they have every commit, or `patience` is over.
    async fn watch(&self, mut growth: Growth, patience: Duration) -> Result<Instant> {
        let mut grew_at = Instant::now();
        loop {
            let (messages, now) = (growth.messages().await?, Instant::now());
            if messages > self.in_queues.swap(messages, Relaxed) {
                grew_at = now;
            }
            let (is_sent, commits) = {
                let tally = self.tally.lock();
                (now >= self.end && tally.awaited() == 0, tally.acknowledged)
            };
            if is_sent && (messages >= commits || now >= self.end + patience) {
                return Ok(grew_at);
            }
            let pause = if is_sent { LAST_LOOK_PAUSE } else { LOOK_PAUSE };
            let _ = tokio::time::timeout(pause, self.look.notified()).await;
        }
    }
}

pub async fn run(
    topic: &Topic,
    bodies: &Bodies,
    connections: u32,
    in_flight: u32,
    duration: Duration,
) -> Result<Report> {
    let growth = Growth::from_now(topic).await?;
    let producers = Producer::connect(topic, bodies, Kind::Half, connections).await?;
    let (tally, start) = (Tally::shared(Kind::Half), Instant::now());
    let run = Arc::new(Run { tally, end: start + duration, in_queues: 0.into(), look: Notify::new() });
    // It holds each finished task's connection open, since a server may drop what a closed one sent.
    let mut tasks = JoinSet::new();
    for mut producer in producers {
        let (run, commits) = (run.clone(), Commits::new(&topic.brokers[producer.broker]));
        tasks.spawn(async move {
            let mut window = vec![None; in_flight as usize];

            if let Err(reason) = run.keep_full(&mut producer, &commits, &mut window).await {
                run.tally.lock().abandon(window.iter().flatten().count() as u64, &reason);
            }
            run.look.notify_one();
            producer
        });
    }
    let progress = || (start.elapsed().div_duration_f64(duration), run.in_queues.load(Relaxed));
    let grew_at = with_progress(run.watch(growth, topic.brokers[0].timeout), progress).await?;
    let messages = run.in_queues.load(Relaxed);
    // A run whose queues stood still for its last part is no shorter for that.
    let elapsed = grew_at.max(run.end) - start;
    let committed = Some(Flow::new(messages, messages.saturating_mul(bodies.size as u64), elapsed));
    Ok(Report { sent: Some(run.tally.close(topic, bodies, start).await?), committed, ..Report::default() })
}
