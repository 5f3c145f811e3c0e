//! How this broker stands, in numbers. Like a diagnosis, it waits for no write.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use apogee_common::remoting::insight::{DueCounts, Figures, GroupRow};
use apogee_common::{Timestamp, names};
use apogee_store::{Purpose, Rank, Shelf};

use crate::held::first_in;
use crate::{Broker, Dating, Error, Rates, Selector};

const MAX_STEPS: usize = 1000;
const COUNTING_LIMIT: Duration = Duration::from_secs(1);
/// Of those that may be overdue, the shelves that are read to see whether they are.
const MAX_SHELVES_READ: usize = 16;

impl Broker {
    /// With each group's row, which the lag is added up from.
    pub async fn figures(&self, dating: Dating, now: Timestamp) -> Result<(Figures, Vec<GroupRow>), Error> {
        let usage = self.read_disk(|store| store.usage()).await?;
        let (groups, is_whole) = self.survey_groups(&Selector::ALL, dating, now).await;
        let (traffic, timers_late_ms) = (&self.traffic, self.timers_late_by(now).await);
        let load = |count: &AtomicU64| count.load(Ordering::Relaxed);
        let turn = self.store.sequencer();
        let held = |purpose| turn.stocks(purpose).map(|(_, stock)| stock.count).sum::<u64>();
        let is_retry = |shelf: &Shelf| {
            turn.state().topic_names.get(&shelf.topic()).is_some_and(|name| names::belongs_to_group(name))
        };
        let retries = turn
            .stocks(Purpose::Timer)
            .filter(|(shelf, _)| is_retry(shelf))
            .map(|(_, stock)| stock.count)
            .sum();
        let figures = Figures {
            since: traffic.since,
            sent: traffic.sent(None, now).total,
            sent_bytes: load(&traffic.sent_bytes),
            refused: load(&traffic.refused),
            delivered: traffic.delivered(now).total,
            delivered_bytes: load(&traffic.delivered_bytes),
            headers_left_out: self.store.headers_left_out(),
            send_latency: traffic.send_latency.read(),
            sync_latency: self.store.sync_latencies(),
            outcomes: turn.outcomes().map(|(word, count)| (word.into(), count)).into(),
            log_bytes: usage.segments.iter().map(|(bytes, _)| bytes).sum(),
            disk_free_bytes: usage.free_bytes,
            disk_used_bytes: usage.used_bytes,
            refusal: usage.refusal.map(|refusal| refusal.to_string()),
            topics: turn.state().topics.len() as u64,
            groups: groups.len() as u64,
            lag: is_whole.then(|| groups.iter().filter_map(|group| group.lag).sum()),
            timers: held(Purpose::Timer) - retries,
            retries,
            timers_late_ms,
            pending: held(Purpose::Pending),
            parked: held(Purpose::Parked),
            conflicts: held(Purpose::LateCommit) + held(Purpose::LateRollback),
            dead_letters: held(Purpose::DeadLetter),
        };
        Ok((figures, groups))
    }

    /// A shelf's own bound can be that of a timer that has been cancelled, so it counts only if the shelf is unreadable.
    async fn timers_late_by(&self, now: Timestamp) -> u64 {
        let mut overdue = self.timers_due_by(now);
        overdue.sort_by_key(|(_, earliest)| *earliest);
        let reading = self.read_disk(move |store| {
            let lateness = |(shelf, earliest): (_, Timestamp)| {
                let Ok(first) = first_in(store, shelf, Rank::default()..Rank::at(now.0)) else {
                    return Some(now.0 - earliest.0);
                };
                first.map(|held| now.0.saturating_sub(held.hold.rank.due.max(held.hold.since.0)))
            };
            Ok(overdue.into_iter().take(MAX_SHELVES_READ).filter_map(lateness).max())
        });
        reading.await.ok().flatten().unwrap_or(0)
    }

    /// So many sends were acknowledged, this long after they took their place in the log.
    pub fn count_acknowledged(&self, sends: u64, took: Duration) {
        self.traffic.send_latency.record(took, sends);
    }

    /// One that was refused before it came to the sequencer.
    pub fn count_refused(&self) {
        self.traffic.refused.fetch_add(1, Ordering::Relaxed);
    }

    /// Sent, and delivered.
    pub fn rates(&self, now: Timestamp) -> [Rates; 2] {
        [self.traffic.sent(None, now), self.traffic.delivered(now)]
    }

    pub fn topic_rates(&self, topic: &str, now: Timestamp) -> Result<Rates, Error> {
        let topic = self.store.sequencer().state().topic(topic)?.id;
        Ok(self.traffic.sent(Some(topic), now))
    }

    /// One for each topic that it has been given messages of, or for `topic` alone.
    pub fn group_rates(&self, group: &str, topic: Option<&str>, now: Timestamp) -> Vec<Rates> {
        let wanted =
            topic.map(|topic| self.store.sequencer().state().topic(topic).map(|topic| topic.id).ok());
        let all = self.traffic.delivered_to(group, now).into_iter();
        all.filter(|(topic, _)| wanted.is_none_or(|wanted| wanted == Some(*topic)))
            .map(|(_, rates)| rates)
            .collect()
    }

    /// When the oldest retained message was stored.
    pub async fn oldest_message(&self) -> Result<Option<Timestamp>, Error> {
        self.read_disk(|store| store.first_time()).await
    }

    /// Of one topic's timers, or of all but the retries: how many are due before `from`, in each step, and later.
    pub async fn due_counts(
        &self,
        topic: Option<&str>,
        from: Timestamp,
        step_ms: u64,
        steps: usize,
    ) -> Result<DueCounts, Error> {
        if step_ms == 0 || !(1..=MAX_STEPS).contains(&steps) {
            return Err(Error::Invalid(format!(
                "there must be from 1 to {MAX_STEPS} steps, of at least 1 ms"
            )));
        }
        let shelves: Vec<_> = {
            let turn = self.store.sequencer();
            let is_wanted =
                |name: &String| topic.map_or(!names::belongs_to_group(name), |topic| topic == name);
            turn.stocks(Purpose::Timer)
                .filter(|(shelf, _)| turn.state().topic_names.get(&shelf.topic()).is_some_and(is_wanted))
                .collect()
        };
        self.read_disk(move |store| {
            let (mut due, began) =
                (DueCounts { counts: vec![0; steps + 2], is_cut_short: false }, Instant::now());
            let (end, mut counted) = (from.0.saturating_add(step_ms.saturating_mul(steps as u64)), 0u64);
            for (shelf, _) in &shelves {
                let count = |time: u64| {
                    let step = time.checked_sub(from.0).map_or(0, |ahead| 1 + (ahead / step_ms) as usize);
                    due.counts[step] += 1;
                    counted += 1;
                    let is_late = counted.is_multiple_of(4096) && began.elapsed() > COUNTING_LIMIT;
                    if is_late { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                };
                if store.due_times(*shelf, end, count)?.is_break() {
                    due.is_cut_short = true;
                    break;
                }
            }
            due.counts[steps + 1] =
                shelves.iter().map(|(_, stock)| stock.count).sum::<u64>().saturating_sub(counted);
            Ok(due)
        })
        .await
    }
}
