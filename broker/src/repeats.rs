//! Deduplication: the sends of the last two minutes, by topic, unique id and body, with their replies.
//!
//! Each is logged in its message's turn, so a repeat is known after a crash exactly if the message is there.

use std::collections::VecDeque;
use std::time::Duration;

use apogee_common::catalog::TopicConfig;
use apogee_common::{LogPosition, QueueId, QueueOffset, Timestamp, TopicId, properties};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

use crate::copy::{content, property};
use crate::topics::switch;
use crate::{Broker, Change, Config};

const WINDOW: Duration = Duration::from_secs(120);
/// Over all topics. At more than some 4,000 deduplicated sends a second, this is what ends the window.
const MAX_SENDS: usize = 500_000;
const SENDS_PER_RECORD: usize = 10_000;
pub(crate) const ATTRIBUTE: &str = "deduplicate";

pub(crate) type Fingerprint = [u64; 2];

/// Where a message went, as its sender is told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub queue: QueueId,
    /// Zero for a message that is held.
    pub offset: QueueOffset,
    pub position: LogPosition,
    /// Zero unless it is a timer.
    pub due: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered {
    pub fingerprint: Fingerprint,
    pub at: Timestamp,
    pub receipt: Receipt,
}

#[derive(Default)]
pub(crate) struct RecentSends {
    sends: VecDeque<Remembered>,
    /// By half of the fingerprint, how many sends had come before each. The count may wrap.
    numbers: HashMap<u64, u32>,
    forgotten: u32,
}

pub(crate) fn is_on(config: &Config, topic: &TopicConfig) -> bool {
    switch(&topic.attributes, ATTRIBUTE).unwrap_or(config.deduplicate_sends)
}

/// It is logged, so it never changes.
pub(crate) fn fingerprint(topic: TopicId, payload: &[u8]) -> Fingerprint {
    fingerprint_of(topic, property(payload, properties::UNIQUE_ID), content(payload).body)
}

fn fingerprint_of(topic: TopicId, unique_id: &[u8], body: &[u8]) -> Fingerprint {
    let hash = xxh3_128_with_seed(body, xxh3_64_with_seed(unique_id, topic.0.into()));
    [hash as u64, (hash >> 64) as u64]
}

impl RecentSends {
    pub fn find(&self, fingerprint: Fingerprint, now: Timestamp) -> Option<Receipt> {
        let send = &self.sends[self.numbers.get(&fingerprint[0])?.wrapping_sub(self.forgotten) as usize];
        (send.fingerprint == fingerprint && now.since(send.at) < WINDOW).then_some(send.receipt)
    }

    pub fn add(&mut self, send: Remembered) {
        // A snapshot restates what is known.
        if self.find(send.fingerprint, send.at).is_some_and(|known| known.position >= send.receipt.position) {
            return;
        }
        while let Some(oldest) = self.sends.front()
            && (self.sends.len() >= MAX_SENDS || send.at.since(oldest.at) >= WINDOW)
        {
            if self.numbers.get(&oldest.fingerprint[0]) == Some(&self.forgotten) {
                self.numbers.remove(&oldest.fingerprint[0]);
            }
            self.sends.pop_front();
            self.forgotten = self.forgotten.wrapping_add(1);
        }
        self.numbers.insert(send.fingerprint[0], self.forgotten.wrapping_add(self.sends.len() as u32));
        self.sends.push_back(send);
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        let (older, newer) = self.sends.as_slices();
        older
            .chunks(SENDS_PER_RECORD)
            .chain(newer.chunks(SENDS_PER_RECORD))
            .map(|sends| Change::Sends(sends.into()))
    }
}

impl Broker {
    /// Frees the memory once the sends have stopped.
    pub(crate) fn forget_old_sends(&self, now: Timestamp) {
        let mut turn = self.store.sequencer();
        let newest = turn.state().recent_sends.sends.back();
        if newest.is_some_and(|newest| now.since(newest.at) >= WINDOW) && turn.admit_change().is_ok() {
            turn.log(Change::SendsForgotten);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_is_pinned() {
        assert_eq!(
            fingerprint_of(TopicId(7), b"id", b"body"),
            [0x3144_198E_BFE5_825D, 0x9FEE_40B1_A766_734A]
        );
    }

    #[test]
    fn a_send_is_known_until_the_window_or_the_count_ends() {
        let mut recent = RecentSends { forgotten: u32::MAX - 5, ..RecentSends::default() };
        let receipt = |number| Receipt { position: LogPosition(number), ..Receipt::default() };
        for number in 0..=MAX_SENDS as u64 {
            recent.add(Remembered { fingerprint: [number, 7], at: Timestamp(0), receipt: receipt(number) });
        }
        assert_eq!((recent.sends.len(), recent.numbers.len()), (MAX_SENDS, MAX_SENDS));
        assert_eq!(recent.find([0, 7], Timestamp(0)), None);
        assert_eq!(recent.find([1, 8], Timestamp(0)), None);
        assert_eq!(recent.find([9, 7], Timestamp(119_999)), Some(receipt(9)));
        assert_eq!(recent.find([9, 7], Timestamp(120_000)), None);
    }
}
