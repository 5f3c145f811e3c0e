//! A producer that loses the reply to a half message or a timer sends it again, and then knows of only one
//! of the two. These *twins* are settled together, so that the other neither commits nor fires by itself.

use std::ops::ControlFlow;
use std::time::Duration;

use apogee_common::{LogPosition, Timestamp, properties};
use apogee_store::{Held, Hold, Outcome, Purpose, Search, Store};

use crate::Catalog;
use crate::broker::Turn;
use crate::copy::{content, property};
use crate::held::{StoreResult, Whereabouts};

/// A client gives up repeating a send within this time.
const WITHIN: Duration = Duration::from_secs(30);
/// Of the records with one id. An application may give many messages the same.
const MAX_COMPARED: usize = 32;

pub(crate) struct Twin {
    pub first: LogPosition,
    pub whereabouts: Whereabouts,
}

impl Twin {
    pub fn has_had(&self, outcome: Outcome) -> bool {
        match &self.whereabouts {
            Whereabouts::Settled(fate, _) => fate.outcome == outcome,
            Whereabouts::Live(held) => {
                outcome == Outcome::Committed && held.hold.shelf.purpose() == Some(Purpose::LateRollback)
            }
            Whereabouts::Unknown => false,
        }
    }

    pub fn live(&self) -> Option<&Held> {
        if let Whereabouts::Live(held) = &self.whereabouts { Some(held) } else { None }
    }
}

pub(crate) fn are_current(twins: &[Twin], turn: &Turn<'_>, seen: LogPosition) -> bool {
    twins.iter().all(|twin| twin.whereabouts.is_current(turn, twin.first, seen))
}

pub(crate) fn read_twins(store: &Store<Catalog>, held: &Held) -> StoreResult<Vec<Twin>> {
    let Hold { shelf, rank, since } = held.hold;
    let is_timer = shelf.purpose() == Some(Purpose::Timer);
    let first_shelf = if is_timer { shelf } else { shelf.with(Purpose::Pending) };
    // A timer's level is not among its properties.
    let asks_alike = |other: Hold| {
        !is_timer
            || other.rank.due == rank.due
            || other.rank.due.wrapping_sub(other.since.0) == rank.due.wrapping_sub(since.0)
    };
    let (key, mut found, mut compared) = (property(&held.payload, properties::UNIQUE_ID), Vec::new(), 0);
    let stored = Timestamp(since.0.saturating_sub(WITHIN.as_millis() as u64))..=since + WITHIN;
    store.search(&Search { topic: held.queue.topic, key, stored, from: LogPosition(0) }, |message| {
        if let Some((_, hold)) = message.held
            && (hold.shelf, hold.rank.first) == (first_shelf, message.position)
            && message.position != rank.first
            && asks_alike(hold)
            && says_the_same(message.payload, &held.payload)
        {
            found.push(message.position);
        }
        compared += 1;
        if compared < MAX_COMPARED { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    found.into_iter().map(|first| Ok(Twin { first, whereabouts: Whereabouts::read(store, first)? })).collect()
}

fn says_the_same(one: &[u8], other: &[u8]) -> bool {
    let sent = |payload| {
        properties::iter(content(payload).properties)
            .filter(|(name, _)| *name != properties::CHECKS.as_bytes())
    };
    content(one).body == content(other).body && sent(one).eq(sent(other))
}

/// From now on the half message at `twin` stands for this one too.
pub(crate) fn supersede(turn: &mut Turn<'_>, half: &Held, twin: LogPosition, now: Timestamp) {
    tracing::info!("the half message at position {} is the one at {twin}, sent again", half.hold.rank.first);
    turn.settle(half, Outcome::Superseded, Some(twin), now);
}
