//! Asks producers what became of the transactions that they left pending.
//!
//! A connection is only told that checks are due. It takes them itself, when it has room to send them, and
//! only then do they count. So none is spent on a producer that is away, and none follows an outcome.

use std::net::SocketAddr;

use apogee_common::{LogPosition, Timestamp, properties};
use apogee_store::{Held, Outcome, Purpose, Rank, ShelfRead, Store};

use crate::copy::{content, number, property, rewrite};
use crate::held::{StoreResult, Whereabouts};
use crate::producers::ProducerGroup;
use crate::pull::serve;
use crate::transactions::is_undecided;
use crate::twins::{Twin, read_twins, supersede};
use crate::{Broker, Catalog, Error, May, Notice, Pass, Session};

/// What a group gets at each offer. Java drops the checks that overflow its queue of 2,000.
const MAX_CHECKS: usize = 256;
const MAX_BYTES: usize = 1 << 20;
/// Of half messages that are not for the member who is asked.
const MAX_PAGES: usize = 64;

/// The twin that stands for `held`, which then needs no check: one that is committed, or a later one.
fn superseding(store: &Store<Catalog>, held: &Held) -> StoreResult<Option<LogPosition>> {
    let stands_for_it = |twin: &Twin| {
        twin.has_had(Outcome::Committed)
            || twin.first > held.hold.rank.first && twin.live().is_some_and(is_undecided)
    };
    Ok(read_twins(store, held)?.into_iter().find(stands_for_it).map(|twin| twin.first))
}

impl Broker {
    /// Tells one producer of each group that has checks due.
    pub fn offer_checks(&self, now: Timestamp) {
        let turn = self.store.sequencer();
        let mut producers = self.producers.lock();
        for (shelf, _) in turn.stocks(Purpose::Pending).filter(|(_, stock)| stock.earliest <= now.0) {
            let group = ProducerGroup::owning(shelf);
            producers.tell_next(group, Notice::ChecksDue(group));
        }
    }

    /// Has a pending or parked transaction checked at once, and as often as a new one.
    pub(crate) async fn recheck(&self, first: LogPosition, now: Timestamp) -> Result<(), Error> {
        self.decide_on_held(first, |turn, whereabouts| match whereabouts {
            Whereabouts::Live(held) if is_undecided(&held) => {
                turn.admit_messages()?;
                let uncounted = rewrite(content(&held.payload), &[(properties::CHECKS, b"")])?;
                let hold = held.hold.moved(Purpose::Pending, now);
                turn.hold_again(&held, Outcome::Rechecked, hold, uncounted.as_payload(), now);
                Ok(())
            }
            other => Err(other.refusal(first)),
        })
        .await
    }
}

impl Session {
    /// The records of half messages to ask this producer about. They have to be sent without a wait.
    pub async fn take_checks(
        &self,
        pass: &Pass,
        group: ProducerGroup,
        store_host: SocketAddr,
        now: Timestamp,
    ) -> Result<Vec<u8>, Error> {
        let (broker, config) = (&*self.broker, &self.broker.config);
        let (shelf, ranks) = (group.shelf(Purpose::Pending), Rank::default()..Rank::at(now.0 + 1));
        let (mut read, pass) =
            (ShelfRead { shelf, ranks, max_messages: MAX_CHECKS, max_bytes: MAX_BYTES }, pass.clone());
        let reading = broker.read_disk(move |store| {
            // Anyone can name a producer group. What is passed over is offered to its next member.
            let mut due = Vec::new();
            for _ in 0..MAX_PAGES {
                let page = store.read_shelf(&read)?;
                read.ranks.start =
                    page.messages.last().map_or(read.ranks.end, |last| last.hold.rank.successor());
                due = page.messages;
                due.retain(|held| pass.allows(May::PUBLISH.topic(content(&held.payload).topic)));
                if !due.is_empty() || !page.has_more || read.ranks.is_empty() {
                    break;
                }
            }
            let due = due.into_iter();
            due.map(|held| Ok((superseding(store, &held)?, held))).collect::<StoreResult<Vec<_>>>()
        });
        let (due, mut records) = (reading.await?, Vec::new());
        let mut turn = broker.store.sequencer();
        turn.admit_messages()?;
        if !broker.producers.lock().has(group, self.id) {
            return Ok(records);
        }
        for (twin, held) in due {
            if !turn.is_unsettled(held.ticket) {
                continue;
            } else if let Some(twin) = twin {
                supersede(&mut turn, &held, twin, now);
                continue;
            }
            let checks = number(property(&held.payload, properties::CHECKS)).unwrap_or(0) + 1;
            let payload =
                rewrite(content(&held.payload), &[(properties::CHECKS, checks.to_string().as_bytes())])?;
            let purpose = if checks < config.transaction_max_checks.into() {
                Purpose::Pending
            } else {
                Purpose::Parked
            };
            let hold = held.hold.moved(purpose, now + config.transaction_check_interval);
            turn.hold_again(&held, Outcome::Checked, hold, payload.as_payload(), now);
            serve(Held { payload, ..held }.as_message(), store_host, &mut records);
        }
        Ok(records)
    }
}
