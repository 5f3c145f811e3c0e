//! Where a held message stands, given the position that names it, and how to decide on that without a race.
//!
//! A turn never reads the disk. So the facts are read first, and the turn goes ahead only if no fate of the
//! message has been logged since; otherwise they are read again.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use apogee_common::{LogPosition, Timestamp, TopicId};
use apogee_store::{Fate, Held, Outcome, Purpose, Rank, Reach, Search, Shelf, ShelfRead, Store};

use crate::broker::Turn;
use crate::query::has_key;
use crate::{Broker, Catalog, Error};

const MAX_WITH_ONE_KEY: usize = 1_000_000;

pub(crate) type StoreResult<T> = Result<T, apogee_store::Error>;

pub(crate) enum Whereabouts {
    /// Its one record that is unsettled.
    Live(Held),
    /// How it ended, and one of its records, if any is retained.
    Settled(Fate, Option<Held>),
    /// Nothing was held there, its topic is deleted, or it was settled so long ago that the log has let go.
    Unknown,
}

impl Whereabouts {
    pub fn read(store: &Store<Catalog>, first: LogPosition) -> StoreResult<Self> {
        let held_at = |position: Option<LogPosition>| -> StoreResult<_> {
            let Some(position) = position else { return Ok(None) };
            let held = store.message_at(position, Reach::Disk, |message| message.to_held())?;
            Ok(held.flatten().filter(|held| held.hold.rank.first == first))
        };
        let is_live = |held: &Held| store.sequencer().is_unsettled(held.ticket);
        let original = match held_at(Some(first))? {
            Some(held) if is_live(&held) => return Ok(Self::Live(held)),
            None if first >= store.sequencer().start() => return Ok(Self::Unknown),
            original => original,
        };
        let is_its_own = |fate: &Fate| !matches!(fate.outcome, Outcome::SentBack(_));
        Ok(match store.last_fate(first, usize::MAX, is_its_own)? {
            None => Self::Unknown,
            Some(fate) if fate.outcome.holds_again() => {
                held_at(fate.next)?.filter(is_live).map_or(Self::Unknown, Self::Live)
            }
            Some(fate) if original.is_some() => Self::Settled(fate, original),
            Some(fate) => {
                let moved = store.last_fate(first, usize::MAX, |fate| fate.outcome.holds_again())?;
                Self::Settled(fate, held_at(moved.and_then(|moved| moved.next))?)
            }
        })
    }

    pub fn record(&self) -> Option<&Held> {
        match self {
            Self::Live(held) => Some(held),
            Self::Settled(_, held) => held.as_ref(),
            Self::Unknown => None,
        }
    }

    /// Whether it still holds, given that it was read once the commit point had reached `seen`.
    pub fn is_current(&self, turn: &Turn<'_>, first: LogPosition, seen: LogPosition) -> bool {
        match self {
            Self::Live(held) => turn.is_unsettled(held.ticket),
            _ => !turn.may_have_fate_since(first, seen),
        }
    }

    /// The refusal for a request that finds the message in no state to do as it asks.
    pub fn refusal(&self, first: LogPosition) -> Error {
        let state = match self {
            Self::Unknown => return Error::NotHeld(first),
            Self::Live(held) => match held.hold.shelf.purpose() {
                Some(Purpose::LateCommit) => "rolled back",
                Some(Purpose::LateRollback) => "committed",
                Some(Purpose::Timer) => {
                    return Error::Invalid("the message is a timer; it can only be cancelled".into());
                }
                Some(Purpose::DeadLetter) => {
                    return Error::Invalid("the message is a dead letter; redrive or discard it".into());
                }
                _ => return Error::Invalid("the message is a transaction; commit it or roll it back".into()),
            },
            Self::Settled(fate, _) => match fate.outcome {
                Outcome::Committed => "committed",
                Outcome::RolledBack => "rolled back",
                Outcome::Fired => "delivered",
                Outcome::Recalled => "cancelled",
                Outcome::Redriven => "redriven",
                Outcome::Discarded => "discarded",
                Outcome::Expired => "expired",
                _ => "settled",
            },
        };
        Error::Settled(state)
    }
}

/// The timers or dead letters of a topic, which need not exist.
pub(crate) fn count_held(turn: &Turn<'_>, purpose: Purpose, topic: &str) -> u64 {
    let Some(topic) = turn.state().topics.get(topic) else { return 0 };
    turn.stock(Shelf::of_topic(purpose, topic.id)).map_or(0, |stock| stock.count)
}

pub(crate) fn first_in(
    store: &Store<Catalog>,
    shelf: Shelf,
    ranks: Range<Rank>,
) -> StoreResult<Option<Held>> {
    Ok(store.read_shelf(&ShelfRead { shelf, ranks, max_messages: 1, max_bytes: 0 })?.messages.pop())
}

impl Broker {
    /// Runs `decide` on the facts that `look` reads. It returns `None` to have them read again, and gets
    /// the commit point from before they were read.
    pub(crate) async fn decide_from<F: Send + 'static, T>(
        &self,
        look: impl FnOnce(&Store<Catalog>) -> StoreResult<F> + Clone + Send + 'static,
        mut decide: impl FnMut(&mut Turn<'_>, F, LogPosition) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            let seen = self.commit_point();
            let facts = self.read_disk(look.clone()).await?;
            if let Some(answer) = self.decide(|turn| decide(turn, facts, seen)).await? {
                return Ok(answer);
            }
        }
    }

    pub(crate) async fn decide_on_held<T>(
        &self,
        first: LogPosition,
        mut decide: impl FnMut(&mut Turn<'_>, Whereabouts) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.decide_from(
            move |store| Whereabouts::read(store, first),
            |turn, whereabouts, seen| {
                whereabouts.is_current(turn, first, seen).then(|| decide(turn, whereabouts)).transpose()
            },
        )
        .await
    }

    /// Takes a timer or a dead letter off its shelf, and makes nothing of it. Returns whether this call did.
    pub(crate) async fn withdraw(
        &self,
        first: LogPosition,
        purpose: Purpose,
        outcome: Outcome,
        now: Timestamp,
    ) -> Result<bool, Error> {
        self.decide_on_held(first, |turn, whereabouts| match whereabouts {
            Whereabouts::Live(held) if held.hold.shelf.purpose() == Some(purpose) => {
                turn.admit_change()?;
                turn.settle(&held, outcome, None, now);
                Ok(true)
            }
            Whereabouts::Settled(fate, _) if fate.outcome == outcome => Ok(false),
            other => Err(other.refusal(first)),
        })
        .await
    }

    /// All on a topic's shelf that have the key or unique id, and perhaps some that were just settled.
    pub(crate) async fn find_held(
        &self,
        purpose: Purpose,
        topic: TopicId,
        key: &str,
    ) -> Result<BTreeSet<Rank>, Error> {
        let shelf = Shelf::of_topic(purpose, topic);
        loop {
            let (stock, seen) = self.decide(|turn| Ok((turn.stock(shelf), turn.end()))).await?;
            let (Some(stock), key) = (stock, key.as_bytes().to_vec()) else { return Ok(BTreeSet::new()) };
            let searching = self.read_disk(move |store| {
                let search = Search {
                    topic,
                    key: &key,
                    stored: Timestamp(0)..=Timestamp(u64::MAX),
                    from: stock.oldest,
                };
                let mut found = BTreeSet::new();
                store.search(&search, |message| {
                    if let Some((ticket, hold)) = message.held.filter(|(_, hold)| hold.shelf == shelf)
                        && has_key(message.payload, &key)
                    {
                        let turn = store.sequencer();
                        if turn.is_unsettled(ticket) || turn.may_have_fate_since(hold.rank.first, seen) {
                            found.insert(hold.rank);
                        }
                    }
                    if found.len() > MAX_WITH_ONE_KEY {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                })?;
                // Otherwise one may have been carried to where the search had already been.
                Ok(Some(found).filter(|_| store.sequencer().start() <= stock.oldest))
            });
            match searching.await? {
                Some(found) if found.len() > MAX_WITH_ONE_KEY => {
                    return Err(Error::Limit {
                        what: "the held messages with this key",
                        limit: MAX_WITH_ONE_KEY,
                    });
                }
                Some(found) => return Ok(found),
                None => {}
            }
        }
    }
}
