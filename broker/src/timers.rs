//! A timer waits on its topic's shelf until it is due, or recalled.
//!
//! Invariant: the turn that puts it in its queue also settles it, so it is delivered once or not at all.

use apogee_common::recall::RecallHandle;
use apogee_common::record::Content;
use apogee_common::{LogPosition, QueueId, QueueKey, Timestamp, properties};
use apogee_store::{Held, Hold, Outcome, Payload, PayloadBuf, Placed, Purpose, Rank, Shelf, ShelfRead};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::broker::Turn;
use crate::copy::{content, property, rewrite};
use crate::held::Whereabouts;
use crate::twins::{Twin, are_current, read_twins};
use crate::{Broker, Error, Limit};

/// What one topic fires in one turn, and so what another topic's timer may have to wait for.
const MAX_FIRED: usize = 2048;
/// With its fates a batch stays under 1 MiB, the size of frame whose buffers the writer reuses.
const MAX_FIRED_BYTES: usize = 768 << 10;
const MAX_CANCELLED_AT_ONCE: usize = 32;
const TWIN_FIRED: &str = "it was sent twice, and one copy has been delivered; no other will be";

/// What [`Broker::fire`] did.
#[derive(Clone, Copy, Debug)]
pub struct Fired {
    pub count: usize,
    /// The log's end before this batch. Once that has committed, the next can be read while this is written.
    pub after: LogPosition,
}

impl Broker {
    pub(crate) fn check_timer_limit(
        &self,
        turn: &Turn<'_>,
        queue: QueueKey,
        topic: &str,
    ) -> Result<(), Error> {
        let limit = self.limit(turn, Limit::Timers);
        if turn.stock(Shelf::of_topic(Purpose::Timer, queue.topic)).map_or(0, |stock| stock.count) >= limit {
            let owner = format!("the topic `{topic}`");
            return Err(Error::AtLimit { owner, limit, what: "timers", setting: Limit::Timers.key() });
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
        if turn.stock(shelf).is_none_or(|stock| stock.earliest > due.0) {
            if due <= now {
                return turn.append(queue, payload, now);
            }
            self.agenda.note(shelf, due, now);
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

    /// Fires one batch of a shelf's due timers.
    pub async fn fire(&self, shelf: Shelf, now: Timestamp) -> Result<Fired, Error> {
        let ranks = Rank::default()..Rank::at(now.0 + 1);
        let read = ShelfRead { shelf, ranks, max_messages: MAX_FIRED, max_bytes: MAX_FIRED_BYTES };
        let due = self.read_disk(move |store| store.read_shelf(&read)).await?.messages;
        self.room().await;
        let mut turn = self.store.sequencer();
        turn.admit_messages()?;
        let mut fired = Fired { count: 0, after: turn.end() };
        // One that is settled may only have been carried forward, and must not be overtaken.
        while let Some(held) = due.get(fired.count).filter(|held| turn.is_unsettled(held.ticket)) {
            let copy = self.deliver(&mut turn, &held.payload, None, now)?;
            turn.settle(held, Outcome::Fired, Some(copy), now);
            fired.count += 1;
        }
        Ok(fired)
    }

    fn check_recall_is_on(&self) -> Result<(), Error> {
        if !self.config.recall {
            return Err(Error::Forbidden(
                "recalling is switched off on this broker, by `recall = false`".into(),
            ));
        }
        Ok(())
    }

    /// On success the timer will never be delivered, nor any copy that a repeated send stored here.
    pub async fn recall(&self, handle: &RecallHandle, now: Timestamp) -> Result<(), Error> {
        self.check_recall_is_on()?;
        let foreign = || Error::CannotRecall("the handle is not from this broker".into());
        let first = handle.position.filter(|_| handle.broker == self.config.name).ok_or_else(foreign)?;
        let look = move |store: &_| {
            let whereabouts = Whereabouts::read(store, first)?;
            let twins = whereabouts.record().map(|held| read_twins(store, held)).transpose()?;
            Ok((whereabouts, twins.unwrap_or_default()))
        };
        let is_named = |held: &Held| {
            held.hold.shelf.purpose() == Some(Purpose::Timer)
                && content(&held.payload).topic == handle.topic
                && String::from_utf8_lossy(property(&held.payload, properties::UNIQUE_ID)) == handle.unique_id
        };
        let too_late = |reason| Err(Error::CannotRecall(format!("too late: {reason}")));
        self.decide_from(look, |turn, (whereabouts, twins), seen| {
            if !whereabouts.is_current(turn, first, seen) || !are_current(&twins, turn, seen) {
                return Ok(None);
            }
            let waiting = match &whereabouts {
                named if named.record().is_some_and(|held| !is_named(held)) => return Err(foreign()),
                Whereabouts::Live(held) => turn.admit_change().map(|()| held)?,
                Whereabouts::Settled(fate, _) if fate.outcome != Outcome::Recalled => {
                    return too_late("it has been delivered");
                }
                Whereabouts::Unknown => return too_late("no such timer is waiting any more"),
                Whereabouts::Settled(..) if twins.iter().all(|twin| !twin.has_had(Outcome::Fired)) => {
                    return Ok(Some(()));
                }
                Whereabouts::Settled(..) => return too_late(TWIN_FIRED),
            };
            for held in twins.iter().filter_map(Twin::live).chain([waiting]) {
                turn.settle(held, Outcome::Recalled, None, now);
            }
            if twins.iter().any(|twin| twin.has_had(Outcome::Fired)) {
                too_late(TWIN_FIRED)
            } else {
                Ok(Some(()))
            }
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
