//! A timer waits on its topic's shelf until it is due, or recalled.
//!
//! Invariant: the turn that puts it in its queue also settles it, so it is delivered once or not at all.

use std::time::Duration;

use apogee_common::recall::RecallHandle;
use apogee_common::record::Content;
use apogee_common::{LogPosition, QueueId, QueueKey, Timestamp, properties};
use apogee_store::{Held, Hold, Outcome, Payload, PayloadBuf, Placed, Purpose, Rank, Shelf, ShelfRead};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::broker::Turn;
use crate::copy::{content, property, rewrite};
use crate::held::{Standing, twins};
use crate::{Broker, Error};

/// The schedule looks at the clock at least this often, and so has to be told only of timers that are nearer.
pub(crate) const HORIZON: Duration = Duration::from_millis(250);
/// What one topic fires in one turn, and so what another topic's timer may have to wait for.
const MAX_FIRED: usize = 2048;
/// With its fates a batch stays under 1 MiB, the size of frame whose buffers the writer reuses.
const MAX_FIRED_BYTES: usize = 768 << 10;
const MAX_CANCELLED_AT_ONCE: usize = 32;

impl Broker {
    pub(crate) fn check_timer_quota(
        &self,
        turn: &Turn<'_>,
        queue: QueueKey,
        topic: &str,
    ) -> Result<(), Error> {
        let limit = self.config.max_timers_per_topic;
        if turn.stock(Shelf::of_topic(Purpose::Timer, queue.topic)).map_or(0, |stock| stock.count) >= limit {
            let owner = format!("the topic `{topic}`");
            return Err(Error::Quota { owner, limit, what: "timers", setting: "max_timers_per_topic" });
        }
        Ok(())
    }

    /// Puts a message in its queue when it is due. Until then it has no offset.
    pub(crate) fn schedule(
        &self,
        turn: &mut Turn<'_>,
        queue: QueueKey,
        payload: Payload<'_>,
        due: Timestamp,
        now: Timestamp,
    ) -> Placed {
        let shelf = Shelf::of_topic(Purpose::Timer, queue.topic);
        // Even one that is due already must not overtake those that wait with the same time.
        if due <= now && turn.stock(shelf).is_none_or(|stock| stock.earliest > due.0) {
            return turn.append(queue, payload, now);
        }
        if due < now + HORIZON {
            self.timer_is_near.notify_one();
        }
        Placed { position: turn.hold(queue, Hold::new(shelf, due.0, now), payload, now), ..Placed::default() }
    }

    /// Puts a message that was held in the queue that it names, now or at `due`. Its topic may since
    /// have been made anew, or have lost that queue.
    pub(crate) fn deliver(
        &self,
        turn: &mut Turn<'_>,
        payload: &PayloadBuf,
        due: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<LogPosition, Error> {
        let content = content(payload);
        let topic = turn.state().topic(content.topic)?;
        let queue = topic.queue(QueueId(content.queue.0 % topic.config.queues.count()));
        let moved =
            (queue.queue != content.queue).then(|| rewrite(Content { queue: queue.queue, ..content }, &[]));
        let moved = moved.transpose()?;
        let payload = moved.as_ref().unwrap_or(payload).as_payload();
        Ok(match due {
            Some(due) => self.schedule(turn, queue, payload, due, now).position,
            None => turn.append(queue, payload, now).position,
        })
    }

    /// The shelves that may have a timer due by `time`, each with the earliest that it can be.
    pub fn timers_due_by(&self, time: Timestamp) -> Vec<(Shelf, Timestamp)> {
        let turn = self.store.sequencer();
        let shelves = turn.stocks(Purpose::Timer).map(|(shelf, stock)| (shelf, Timestamp(stock.earliest)));
        shelves.filter(|(_, earliest)| *earliest <= time).collect()
    }

    /// Fires one batch of a shelf's due timers, and returns how many. It waits for all before that
    /// batch to commit, but not for the batch, so that the next is read while this one is written.
    pub async fn fire(&self, shelf: Shelf, now: Timestamp) -> Result<usize, Error> {
        let ranks = Rank::default()..Rank::at(now.0 + 1);
        let read = ShelfRead { shelf, ranks, max_messages: MAX_FIRED, max_bytes: MAX_FIRED_BYTES };
        let due = self.read_disk(move |store| store.read_shelf(&read)).await?.messages;
        self.room().await;
        let (before, fired) = {
            let mut turn = self.store.sequencer();
            turn.admit_messages()?;
            let (before, mut fired) = (turn.end(), 0);
            // One that is settled may only have been carried forward, and must not be overtaken.
            while let Some(held) = due.get(fired).filter(|held| turn.is_unsettled(held.ticket)) {
                let copy = self.deliver(&mut turn, &held.payload, None, now)?;
                turn.settle(held, Outcome::Fired, Some(copy), now);
                fired += 1;
            }
            (before, fired)
        };
        drop(due);
        self.committed(before).await?;
        Ok(fired)
    }

    fn check_recall_is_on(&self) -> Result<(), Error> {
        match self.config.recall {
            true => Ok(()),
            false => {
                Err(Error::Forbidden("recalling is switched off on this broker, by `recall = false`".into()))
            }
        }
    }

    /// On success the timer will never be delivered, nor any copy that a repeated send stored here.
    pub async fn recall(&self, handle: &RecallHandle, now: Timestamp) -> Result<(), Error> {
        self.check_recall_is_on()?;
        let foreign = || Error::CannotRecall("the handle is not from this broker".into());
        let first = handle.position.filter(|_| handle.broker == self.config.name).ok_or_else(foreign)?;
        let look = move |store: &_| {
            let mut standings = vec![(first, Standing::read(store, first)?)];
            if let Standing::Live(held) = &standings[0].1 {
                let held = held.clone();
                for twin in
                    twins(store, &held, held.hold.shelf)?.iter().filter(|twin| asks_alike(&held, twin))
                {
                    standings.push((twin.position, Standing::read(store, twin.position)?));
                }
            }
            Ok(standings)
        };
        let is_named = |held: &Held| {
            held.hold.shelf.purpose() == Some(Purpose::Timer)
                && content(&held.payload).topic == handle.topic
                && String::from_utf8_lossy(property(&held.payload, properties::UNIQUE_ID)) == handle.unique_id
        };
        self.decide_from(look, |turn, standings, seen| {
            if !standings.iter().all(|(first, standing)| standing.is_current(turn, *first, seen)) {
                return Ok(None);
            }
            match &standings[0].1 {
                named if named.record().is_some_and(|held| !is_named(held)) => return Err(foreign()),
                Standing::Live(_) => turn.admit_change()?,
                Standing::Settled(fate, _) if fate.outcome == Outcome::Recalled => {}
                Standing::Settled(..) => {
                    return Err(Error::CannotRecall("too late: it has been delivered".into()));
                }
                Standing::Unknown => {
                    return Err(Error::CannotRecall("too late: no such timer is waiting any more".into()));
                }
            }
            for (_, standing) in &standings {
                if let Standing::Live(held) = standing {
                    turn.settle(held, Outcome::Recalled, None, now);
                }
            }
            Ok(Some(()))
        })
        .await
    }

    /// Recalls each waiting timer of a topic that has the key or unique id, and returns how many that was.
    pub async fn cancel_by_key(&self, topic: &str, key: &str, now: Timestamp) -> Result<u64, Error> {
        self.check_recall_is_on()?;
        let topic = self.decide(|turn| Ok(turn.state().topic(topic)?.id)).await?;
        let cancel = |rank: Rank| async move {
            match self.withdraw(rank.first, Purpose::Timer, Outcome::Recalled, now).await {
                Err(Error::Settled(_) | Error::NotHeld(_)) => Ok(false),
                cancelled => cancelled,
            }
        };
        let cancelling = stream::iter(self.find_held(Purpose::Timer, topic, key).await?).map(cancel);
        let cancelled = cancelling.buffer_unordered(MAX_CANCELLED_AT_ONCE);
        cancelled.try_fold(0, async |count, was_cancelled| Ok(count + u64::from(was_cancelled))).await
    }
}

/// Whether two timers asked for the same time, or for the same delay.
fn asks_alike(one: &Held, other: &Held) -> bool {
    let delay = |held: &Held| held.hold.rank.due.wrapping_sub(held.hold.since.0);
    one.hold.rank.due == other.hold.rank.due || delay(one) == delay(other)
}
