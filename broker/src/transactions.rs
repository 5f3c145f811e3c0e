//! A half message waits on its producer group's shelf for its outcome, and the first outcome is final.
//!
//! ```text
//! pending ⇄ parked ──commit──► committed ──rollback──► late rollback ──operator──► committed
//!        └─────────rollback──► rolled back ──commit──► late commit ────operator──► either
//! ```

use std::time::Duration;

use apogee_common::{LogPosition, QueueKey, Timestamp, properties};
use apogee_store::{Fate, Held, Hold, Outcome, Payload, Placed, Purpose, Reach};
use tokio::sync::{Mutex, MutexGuard};

use crate::broker::Turn;
use crate::copy::{content, number, property, rewrite};
use crate::held::Whereabouts;
use crate::producers::ProducerGroup;
use crate::twins::{Twin, are_current, read_twins, supersede};
use crate::{Broker, Delay, Error, Limit, May, Need, Pass};

/// With something unsettled. Each takes memory, and is looked at for checks.
const MAX_PRODUCER_GROUPS: usize = 10_000;
const OUTCOME_LOCKS: usize = 1024;

/// A producer group's shelves.
pub(crate) const PURPOSES: [Purpose; 4] =
    [Purpose::Pending, Purpose::Parked, Purpose::LateCommit, Purpose::LateRollback];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Commit,
    Rollback,
}

/// How a producer names a transaction, beside its position. A position alone could be any number.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub pass: &'a Pass,
    pub group: &'a str,
    /// Clients differ in which field has the unique id.
    pub ids: [Option<&'a str>; 2],
}

fn needed_to_end(held: &Held) -> Need<'_> {
    May::PUBLISH.topic(content(&held.payload).topic)
}

impl Claim<'_> {
    fn names(&self, held: &Held) -> bool {
        let id = property(&held.payload, properties::UNIQUE_ID);
        PURPOSES
            .iter()
            .any(|purpose| ProducerGroup::named(self.group.as_bytes()).shelf(*purpose) == held.hold.shelf)
            && (self.ids == [None; 2] || self.ids.iter().flatten().any(|claimed| claimed.as_bytes() == id))
    }
}

impl Resolution {
    fn outcome(self) -> Outcome {
        if self == Self::Commit { Outcome::Committed } else { Outcome::RolledBack }
    }

    /// Where it is kept if it comes after the opposite.
    fn conflict(self) -> Purpose {
        if self == Self::Commit { Purpose::LateCommit } else { Purpose::LateRollback }
    }
}

/// Outcomes of one transaction wait for each other here, so that the first to come is the first to count,
/// however long it has to read the disk.
pub(crate) struct OutcomeLocks(Box<[Mutex<()>]>);

impl Default for OutcomeLocks {
    fn default() -> Self {
        Self(std::iter::repeat_with(Mutex::default).take(OUTCOME_LOCKS).collect())
    }
}

impl OutcomeLocks {
    /// It takes its place in the line when it is first polled, even in a task that is due to yield.
    async fn enter(&self, first: LogPosition) -> MutexGuard<'_, ()> {
        let lock = xxhash_rust::xxh3::xxh3_64(&first.0.to_le_bytes()) as usize % OUTCOME_LOCKS;
        tokio::task::unconstrained(self.0[lock].lock()).await
    }
}

pub(crate) fn is_undecided(held: &Held) -> bool {
    matches!(held.hold.shelf.purpose(), Some(Purpose::Pending | Purpose::Parked))
}

impl Broker {
    pub(crate) fn hold_half(
        &self,
        turn: &mut Turn<'_>,
        queue: QueueKey,
        payload: Payload<'_>,
        group: ProducerGroup,
        now: Timestamp,
    ) -> Result<Placed, Error> {
        let limit = self.limit(turn, Limit::Transactions);
        let stocks = PURPOSES.iter().filter_map(|purpose| turn.stock(group.shelf(*purpose)));
        let unsettled: u64 = stocks.map(|stock| stock.count).sum();
        if unsettled == 0
            && PURPOSES.iter().flat_map(|purpose| turn.stocks(*purpose)).count() >= MAX_PRODUCER_GROUPS
        {
            let what = "the producer groups with unsettled transactions";
            return Err(Error::Limit { what, limit: MAX_PRODUCER_GROUPS });
        }
        if unsettled >= limit {
            let name = String::from_utf8_lossy(property(payload.bytes, properties::PRODUCER_GROUP));
            let (owner, what) = (format!("the producer group `{name}`"), "unsettled transactions");
            return Err(Error::AtLimit { owner, limit, what, setting: Limit::Transactions.key() });
        }
        // As in RocketMQ, -1 and anything unreadable mean that the message asks for no time of its own.
        let immunity = number(property(payload.bytes, properties::CHECK_IMMUNITY_SECONDS))
            .and_then(|seconds| seconds.try_into().ok())
            .map_or(self.config.transaction_check_delay, |seconds| {
                Duration::from_secs(seconds).min(self.config.max_delay)
            });
        let hold = Hold::new(group.shelf(Purpose::Pending), (now + immunity).0, now);
        Ok(Placed { position: turn.hold(queue, hold, payload, now), ..Placed::default() })
    }

    /// A producer's outcome. It may be told of success once the position that is returned has committed.
    pub async fn end_transaction(
        &self,
        first: LogPosition,
        claim: Claim<'_>,
        resolution: Resolution,
        now: Timestamp,
    ) -> Result<LogPosition, Error> {
        let _lock = self.outcome_locks.enter(first).await;
        // Nearly always the half was sent a moment ago, and nothing has happened to it since.
        if let Ok(Some(Some(held))) = self.store.message_at(first, Reach::Memory, |message| message.to_held())
            && held.hold.rank.first == first
            && claim.names(&held)
            && claim.pass.allows(needed_to_end(&held))
        {
            let mut turn = self.store.sequencer();
            if turn.is_unsettled(held.ticket) && self.resolve(&mut turn, &held, resolution, now).is_ok() {
                return Ok(turn.end());
            }
        }
        Box::pin(self.end_any_transaction(first, Some(claim), resolution, now)).await?;
        Ok(LogPosition(0))
    }

    /// With no claim it is an operator who asks, who makes no conflict and can settle one.
    pub(crate) async fn end_any_transaction(
        &self,
        mut first: LogPosition,
        claim: Option<Claim<'_>>,
        resolution: Resolution,
        now: Timestamp,
    ) -> Result<(), Error> {
        loop {
            let look = move |store: &_| {
                let whereabouts = Whereabouts::read(store, first)?;
                let is_contest = |fate: &Fate| fate.outcome == Outcome::Contested;
                let was_contested = matches!(whereabouts, Whereabouts::Settled(fate, _) if fate.outcome != resolution.outcome())
                    && store.last_fate(first, usize::MAX, is_contest)?.is_some();
                // Only a half that has been checked can be committed by someone who did not get its reply.
                let twins = match &whereabouts {
                    Whereabouts::Live(held) if resolution == Resolution::Commit && held.position != first => {
                        read_twins(store, held)?
                    }
                    _ => Vec::new(),
                };
                Ok((whereabouts, was_contested, twins))
            };
            let deciding = self.decide_from(look, |turn, (whereabouts, was_contested, twins), seen| {
                if !whereabouts.is_current(turn, first, seen) || !are_current(&twins, turn, seen) {
                    return Ok(None);
                }
                match whereabouts.record().zip(claim) {
                    Some((held, claim)) if !claim.names(held) => return Err(Error::NotHeld(first)),
                    Some((held, claim)) => claim.pass.check(needed_to_end(held))?,
                    None => {}
                }
                let purpose = whereabouts.record().and_then(|held| held.hold.shelf.purpose());
                match (&whereabouts, purpose, resolution) {
                    (Whereabouts::Live(held), ..) if is_undecided(held) => {
                        self.resolve_with_twins(turn, held, &twins, resolution, now)?
                    }
                    (Whereabouts::Live(held), Some(Purpose::LateCommit), _)
                    | (Whereabouts::Live(held), Some(Purpose::LateRollback), Resolution::Commit)
                        if claim.is_none() =>
                    {
                        self.resolve(turn, held, resolution, now)?
                    }
                    (Whereabouts::Live(_), Some(Purpose::LateCommit), Resolution::Rollback)
                    | (Whereabouts::Live(_), Some(Purpose::LateRollback), Resolution::Commit) => {}
                    (Whereabouts::Settled(fate, _), ..) if fate.outcome == resolution.outcome() => {}
                    (Whereabouts::Settled(fate, _), ..) if fate.outcome == Outcome::Superseded => {
                        return Ok(Some(fate.next));
                    }
                    (Whereabouts::Settled(_, Some(held)), ..) if claim.is_some() && !was_contested => {
                        keep_conflict(turn, held, resolution, now)?;
                        return Err(whereabouts.refusal(first));
                    }
                    _ => return Err(whereabouts.refusal(first)),
                }
                Ok(Some(None))
            });
            match deciding.await? {
                Some(twin) => first = twin,
                None => return Ok(()),
            }
        }
    }

    fn resolve_with_twins(
        &self,
        turn: &mut Turn<'_>,
        held: &Held,
        twins: &[Twin],
        resolution: Resolution,
        now: Timestamp,
    ) -> Result<(), Error> {
        if let Some(committed) = twins.iter().find(|twin| twin.has_had(Outcome::Committed)) {
            turn.admit_change()?;
            supersede(turn, held, committed.first, now);
            return Ok(());
        }
        self.resolve(turn, held, resolution, now)?;
        let undecided = twins.iter().filter_map(Twin::live).filter(|twin| is_undecided(twin));
        undecided.for_each(|twin| supersede(turn, twin, held.hold.rank.first, now));
        Ok(())
    }

    /// Gives a live record its outcome. On an error nothing is logged.
    fn resolve(
        &self,
        turn: &mut Turn<'_>,
        held: &Held,
        resolution: Resolution,
        now: Timestamp,
    ) -> Result<(), Error> {
        let is_published = held.hold.shelf.purpose() == Some(Purpose::LateRollback);
        let copy = if resolution == Resolution::Rollback || is_published {
            turn.admit_change()?;
            None
        } else {
            turn.admit_messages()?;
            let content = content(&held.payload);
            Some(match Delay::asked_by(content.properties)? {
                None => self.deliver(turn, &held.payload, None, now)?,
                Some(delay) => {
                    let timer = rewrite(content, &[(properties::DELAY_LEVEL, b"")])?;
                    self.deliver(turn, &timer, Some(delay.due(&self.config, held.hold.since)), now)?
                }
            })
        };
        turn.settle(held, resolution.outcome(), copy, now);
        Ok(())
    }
}

/// Java never reads the refusal of an outcome, so the operator has to hear of it.
fn keep_conflict(turn: &mut Turn<'_>, held: &Held, late: Resolution, now: Timestamp) -> Result<(), Error> {
    turn.admit_messages()?;
    let copy = turn.hold(held.queue, held.hold.moved(late.conflict(), now), held.payload.as_payload(), now);
    let first = held.hold.rank.first;
    turn.log_fate(Fate { first, outcome: Outcome::Contested, at: now, settles: None, next: Some(copy) });
    tracing::warn!("the transaction at position {first} got both outcomes; see `apogee transaction list`");
    Ok(())
}
