//! The task that reads one queue for as long as it is this consumer's.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::record::Record;
use apogee_common::remoting::response;
use apogee_common::{names, properties};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::alarm::Streak;
use super::delivery::{Ledger, Unacked};
use super::progress::Mark;
use super::subscription::{Feed, Subscription};
use crate::pull::{MAX_PULL_BYTES, MAX_PULL_MESSAGES, Pull, Pulled, Source};
use crate::{Error, Queue, Result, Start, StoredMessage};

/// How long a broker may hold a pull that has nothing to return.
const HOLD: Duration = Duration::from_secs(10);
/// Pulls that get nowhere are at least this far apart, in case the broker does not hold them.
const MIN_IDLE_PULL: Duration = Duration::from_millis(100);
/// Acknowledgements gather for this long before they are committed.
const COMMIT_DELAY: Duration = Duration::from_millis(100);
/// What one pull from each of a consumer's queues may add up to, though each may bring one message.
const PREFETCH_MESSAGES: usize = 16_384;
const PREFETCH_BYTES: usize = 32 << 20;

pub(super) struct Reader {
    pub subscription: Arc<Subscription>,
    pub feed: Arc<Feed>,
    pub queue: Queue,
    pub ledger: Arc<Ledger>,
    pub stop: CancellationToken,
}

impl Reader {
    /// Reads until stopped, and returns how the last commit went. `starting` is dropped once it has tried to
    /// find its first offset.
    pub async fn run(self, start: Start, starting: TaskTrackerToken) -> Result<()> {
        let pulling = self.stop.run_until_cancelled(self.keep_pulling(start, starting));
        tokio::join!(pulling, self.keep_committing()).1
    }

    async fn keep_pulling(&self, mut start: Start, starting: TaskTrackerToken) {
        let (mut streak, mut starting) = (Streak::default(), Some(starting));
        loop {
            let address = self.address();
            let next = self.ledger.progress.lock().next();
            let outcome = match next {
                Some(offset) => self.pull(self.source(&address), offset).await,
                None => self.find_start(self.source(&address), start).await,
            };
            starting.take();
            start = self.subscription.late(start);
            match outcome {
                Ok(()) => streak = Streak::default(),
                Err(Error::NoTopic { .. } | Error::Refused { code: response::NO_TOPIC, .. }) => {
                    // If it is created again, its offsets start over and all its messages are new.
                    self.ledger.update(|progress| progress.restart(None));
                    start = Start::Earliest;
                    sleep(MIN_IDLE_PULL).await;
                    let routed = self.feed.routed.notified();
                    self.subscription.brokers.rebalance.notify_one();
                    routed.await;
                }
                Err(error) => {
                    self.subscription.brokers.rebalance.notify_one();
                    sleep(self.subscription.alarm.failed(&mut streak, error).await).await;
                }
            }
        }
    }

    async fn find_start(&self, source: Source<'_>, start: Start) -> Result<()> {
        let committed =
            if self.subscription.options.group.is_some() { source.committed().await? } else { None };
        let offset = match committed {
            Some(offset) => offset,
            None => source.offset_of(start).await?,
        };
        // A chosen start is committed too, or the queue's next reader would choose a later one.
        self.ledger.update(|progress| {
            progress.restart(Some(offset));
            committed.into_iter().for_each(|offset| progress.confirm(progress.mark(offset)));
        });
        Ok(())
    }

    async fn pull(&self, source: Source<'_>, offset: u64) -> Result<()> {
        let queues = self.subscription.queue_count.load(Ordering::Relaxed).max(1);
        let pull = Pull {
            offset,
            filter: &self.feed.filter,
            max_messages: (PREFETCH_MESSAGES / queues).clamp(1, MAX_PULL_MESSAGES),
            max_bytes: (PREFETCH_BYTES / queues).clamp(1, MAX_PULL_BYTES),
            hold: HOLD,
        };
        let asked_at = Instant::now();
        match source.pull(pull).await? {
            Pulled::Moved { to } => self.ledger.update(|progress| progress.restart(Some(to))),
            Pulled::Records { records, next } => {
                for record in Record::iter(&records) {
                    let at = || self.ledger.progress.lock().next().unwrap_or(offset);
                    self.deliver(record.map_err(|error| source.unreadable(at(), error))?).await?;
                }
                if next > offset {
                    self.ledger.update(|progress| progress.pass_to(next));
                }
            }
        }
        if self.ledger.progress.lock().next() == Some(offset) {
            sleep_until(asked_at + MIN_IDLE_PULL).await;
        }
        Ok(())
    }

    async fn deliver(&self, record: Record<'_>) -> Result<()> {
        if !self.feed.takes(properties::get(record.content.properties, properties::TAG)) {
            return Ok(());
        }
        let place = self.subscription.inbox.reserve().await.map_err(|_| Error::Closed)?;
        self.subscription.unacked.room().await;
        let message = StoredMessage::new(&record, self.queue.clone())?;
        let _charge = self.subscription.unacked.charge(message.size());
        let mark = self.ledger.progress.lock().hand_out(message.offset());
        place.send(Ok(Unacked { message, ledger: self.ledger.clone(), mark, _charge }));
        Ok(())
    }

    /// One commit at a time and none cut short, so that an older one cannot land after a newer.
    async fn keep_committing(&self) -> Result<()> {
        let mut streak = Streak::default();
        loop {
            let waiting = async {
                self.ledger.changed.notified().await;
                sleep(COMMIT_DELAY).await;
            };
            if self.stop.run_until_cancelled(waiting).await.is_none() {
                let last = self.ledger.progress.lock().finish();
                return self.commit(last).await;
            }
            let due = self.ledger.progress.lock().to_commit();
            match self.commit(due).await {
                Ok(()) => streak = Streak::default(),
                Err(error) => {
                    let pause = self.subscription.alarm.failed(&mut streak, error).await;
                    self.stop.run_until_cancelled(sleep(pause)).await;
                    self.ledger.changed.notify_one();
                }
            }
        }
    }

    async fn commit(&self, mark: Option<Mark>) -> Result<()> {
        let Some(mark) = mark.filter(|_| self.subscription.options.group.is_some()) else { return Ok(()) };
        match self.send_commit(mark.offset).await {
            Ok(()) => self.ledger.progress.lock().confirm(mark),
            // A deleted topic has no offsets to keep.
            Err(Error::Refused { code: response::NO_TOPIC, .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The first commit to a broker goes alone. It makes Apache RocketMQ create the group's table for the
    /// topic, and commits that race to do so overwrite each other.
    async fn send_commit(&self, offset: u64) -> Result<()> {
        let address = self.address();
        let commit = || self.source(&address).commit(offset);
        let first = self.feed.first_commits.lock().entry(self.queue.broker().into()).or_default().clone();
        let mut outcome = None;
        first.get_or_init(|| async { outcome = Some(commit().await) }).await;
        match outcome {
            Some(outcome) => outcome,
            None => commit().await,
        }
    }

    fn address(&self) -> Arc<str> {
        self.subscription.addresses.lock()[self.queue.broker()].clone()
    }

    fn source<'a>(&'a self, address: &'a str) -> Source<'a> {
        let group = self.subscription.options.group.as_deref().unwrap_or(names::TOOLS_GROUP);
        Source {
            pool: &self.subscription.brokers,
            address,
            group,
            topic: &self.feed.topic,
            queue: &self.queue,
        }
    }
}
