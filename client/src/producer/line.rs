//! Sends in the order they were made, until there is room for them in flight.
//!
//! Invariant: each message here has a live future, so the line is no longer than its callers make it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::batch::Outgoing;
use crate::budget::Budget;
use crate::{Error, Result};

pub(super) struct Line {
    /// Every unconfirmed message.
    pub held: Arc<Budget>,
    /// Those that have left the line.
    in_flight: Arc<Budget>,
    pub joined: Notify,
    pub closing: CancellationToken,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    messages: BTreeMap<u64, Outgoing>,
    next_number: u64,
    is_shut: bool,
}

/// A place in the line. Dropping it withdraws the message, if that is still there.
pub(super) struct Ticket {
    line: Arc<Line>,
    number: u64,
}

impl Line {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            held: Budget::new(max_bytes),
            in_flight: Budget::new(max_bytes),
            joined: Notify::new(),
            closing: CancellationToken::new(),
            waiting: Mutex::default(),
        }
    }

    pub fn join(self: &Arc<Self>, mut message: Outgoing) -> Result<Ticket> {
        message.charges[0] = Some(self.held.charge(message.size()));
        let mut waiting = self.waiting.lock();
        if waiting.is_shut || self.closing.is_cancelled() {
            return Err(Error::Closed);
        }
        let number = waiting.next_number;
        waiting.next_number += 1;
        waiting.messages.insert(number, message);
        drop(waiting);
        self.joined.notify_one();
        Ok(Ticket { line: self.clone(), number })
    }

    /// The first in line, if there is room in flight.
    pub fn admit(&self) -> Option<Outgoing> {
        let (_, mut message) =
            self.in_flight.has_room().then(|| self.waiting.lock().messages.pop_first())??;
        message.charges[1] = Some(self.in_flight.charge(message.size()));
        Some(message)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.lock().messages.is_empty()
    }

    /// Fails whoever is waiting or comes later, as nobody is left to serve them.
    pub fn shut(&self) {
        let mut waiting = self.waiting.lock();
        waiting.is_shut = true;
        waiting.messages.clear();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.line.waiting.lock().messages.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sends_past_the_limit_wait_in_order_and_can_be_withdrawn() {
        let line = Arc::new(Line::new(1));
        let [_first, second, _third] =
            ["a", "b", "c"].map(|body| line.join(Outgoing::sample(body, None)).unwrap());
        let in_flight = line.admit().unwrap();
        assert!(line.admit().is_none());
        drop((in_flight, second));
        assert!(!line.held.has_room());
        assert_eq!(line.admit().unwrap().body, "c");
        assert!(line.held.has_room());
    }
}
