//! A group's dead letters are queue 0 of `%DLQ%group`, and stay until they are redriven, discarded or expire.

use std::time::Duration;

use apogee_common::record::Content;
use apogee_common::{LogPosition, QueueId, QueueKey, Timestamp, names};
use apogee_store::{Held, Outcome, PayloadBuf, Placed, Purpose, Rank, Shelf, ShelfRead};

use crate::broker::Turn;
use crate::copy::{content, rewrite};
use crate::held::{Whereabouts, count_held};
use crate::retries::group_topic;
use crate::{Broker, Error, Limit};

const MAX_EXPIRED: usize = 1024;
const MAX_EXPIRED_BYTES: usize = 2 << 20;

pub(crate) fn count_dead_letters(turn: &Turn<'_>, group: &str) -> u64 {
    count_held(turn, Purpose::DeadLetter, &names::dead_letter_topic(group))
}

/// Logs the copy that `copy` makes for the topic that it is given. The caller has checked the limit.
pub(crate) fn make_dead_letter(
    turn: &mut Turn<'_>,
    group: &str,
    copy: impl FnOnce(&str) -> Result<PayloadBuf, Error>,
    now: Timestamp,
) -> Result<Placed, Error> {
    let name = names::dead_letter_topic(group);
    let dead = copy(&name)?;
    let (topic, _) = group_topic(turn, &name, 1)?;
    Ok(turn.append_dead_letter(topic, dead.as_payload(), now))
}

impl Broker {
    pub(crate) fn check_dead_letter_limit(
        &self,
        turn: &Turn<'_>,
        group: &str,
        more: usize,
    ) -> Result<(), Error> {
        let limit = self.limit(turn, Limit::DeadLetters);
        if count_dead_letters(turn, group) + more as u64 > limit {
            let owner = format!("the group `{group}`");
            return Err(Error::AtLimit {
                owner,
                limit,
                what: "dead letters",
                setting: Limit::DeadLetters.key(),
            });
        }
        Ok(())
    }

    /// Not during a turn.
    pub(crate) fn dead_letter_retention(&self) -> Duration {
        Duration::from_millis(self.limit(&self.store.sequencer(), Limit::DeadLetterRetention))
    }

    pub(crate) fn expiry(&self, dead_letter: &Held) -> Timestamp {
        dead_letter.hold.since + self.dead_letter_retention()
    }

    /// Gives a dead letter to its group alone, with all its attempts before it.
    pub(crate) async fn redrive(&self, first: LogPosition, now: Timestamp) -> Result<(), Error> {
        let redriving = self.decide_on_held(first, |turn, whereabouts| match whereabouts {
            Whereabouts::Live(held) if held.hold.shelf.purpose() == Some(Purpose::DeadLetter) => {
                turn.admit_messages()?;
                let (dead, revision) = (content(&held.payload), turn.state().revision);
                let name = names::retry_topic(&dead.topic[names::DEAD_LETTER_PREFIX.len()..]);
                let queue = QueueKey { topic: group_topic(turn, &name, 1)?.0, queue: QueueId(0) };
                let fresh =
                    rewrite(Content { topic: &name, queue: queue.queue, reconsume_times: 0, ..dead }, &[])?;
                let copy = turn.append(queue, fresh.as_payload(), now);
                turn.settle(&held, Outcome::Redriven, Some(copy.position), now);
                Ok(turn.state().revision != revision)
            }
            Whereabouts::Settled(fate, _) if fate.outcome == Outcome::Redriven => Ok(false),
            other => Err(other.refusal(first)),
        });
        if redriving.await? {
            // The copy is stored whether or not a nameserver is up.
            let _ = self.publish_routes().await;
        }
        Ok(())
    }

    /// A group whose dead letters cannot be read does not keep the others' from expiring.
    pub async fn expire_dead_letters(&self, now: Timestamp) -> Result<(), Error> {
        let shelves: Vec<_> = self.store.sequencer().stocks(Purpose::DeadLetter).collect();
        let (known, retention) =
            (std::mem::take(&mut *self.oldest_dead.lock()), self.dead_letter_retention());
        let mut result = Ok(());
        for (shelf, _) in shelves {
            let oldest = match known.get(&shelf) {
                Some(since) if *since + retention > now => Ok(Some(*since)),
                _ => self.expire_shelf(shelf, now).await,
            };
            result =
                result.and(oldest.map(|since| self.oldest_dead.lock().extend(since.map(|it| (shelf, it)))));
        }
        result
    }

    /// Returns when the oldest that stays was stored.
    async fn expire_shelf(&self, shelf: Shelf, now: Timestamp) -> Result<Option<Timestamp>, Error> {
        // Mostly the oldest has not expired, and is all that has to be read.
        let mut max_messages = 1;
        loop {
            let read = ShelfRead {
                shelf,
                ranks: Rank::default()..Rank::at(u64::MAX),
                max_messages,
                max_bytes: MAX_EXPIRED_BYTES,
            };
            let oldest = self.read_disk(move |store| store.read_shelf(&read)).await?.messages;
            let expired = oldest.iter().take_while(|held| self.expiry(held) <= now).count();
            if expired == 0 {
                return Ok(oldest.first().map(|held| held.hold.since));
            }
            self.decide(|turn| {
                turn.admit_change()?;
                for held in &oldest[..expired] {
                    if turn.is_unsettled(held.ticket) {
                        turn.settle(held, Outcome::Expired, None, now);
                    }
                }
                Ok(())
            })
            .await?;
            max_messages = MAX_EXPIRED;
        }
    }
}
