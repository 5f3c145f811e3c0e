//! A segment's index: its consume-queue entries, its keys, its records' positions and its held messages.
//!
//! It holds no message data, and the segment alone rebuilds it. The open segment's is in memory
//! ([`OpenIndex`]); a sealed one's is a file ([`SealedIndex`]) with the same four tables.

mod open;
mod rows;
pub(crate) mod sealed;

use apogee_common::record::Record as Classic;
use apogee_common::{Timestamp, properties};
pub(crate) use open::OpenIndex;
pub(crate) use rows::{Entry, HeldRow, KeyRow, QueueRow, SpanRow};
pub(crate) use sealed::{IndexError, SealedIndex};

use crate::format::{Record, text_hash};

/// What the index needs to know about a message, or about all those of a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digest<'a> {
    /// Zero for no tag.
    pub tag: u32,
    /// The unique id and each key.
    pub keys: &'a [u32],
    /// The latest time that a producer gave.
    pub born_at: Timestamp,
}

impl Digest<'_> {
    /// Appends the hashes of a message's keys to `keys`, and returns that of its tag.
    pub fn gather(message_properties: &[u8], keys: &mut Vec<u32>) -> u32 {
        let mut tag = 0;
        for (name, value) in properties::iter(message_properties) {
            if name == properties::TAG.as_bytes() {
                tag = text_hash(value);
            } else if name == properties::UNIQUE_ID.as_bytes() {
                keys.push(text_hash(value));
            } else if name == properties::KEYS.as_bytes() {
                keys.extend(properties::split_keys(value).map(text_hash));
            }
        }
        tag
    }

    /// The digest of a stored message, with `keys` as its buffer.
    pub(crate) fn of_payload<'a>(mut payload: &[u8], keys: &'a mut Vec<u32>) -> Option<Digest<'a>> {
        keys.clear();
        let content = Classic::decode(&mut payload).ok()?.content;
        Some(Digest { tag: Self::gather(content.properties, keys), keys, born_at: content.born_at })
    }

    /// `None` unless the payload has the messages that the envelope counts.
    pub(crate) fn of_record<'a>(record: &Record<'_>, keys: &'a mut Vec<u32>) -> Option<Digest<'a>> {
        let count = record.place()?.count;
        match record.batch() {
            Some(payload) => (payload.batch.count() == count).then(|| payload.digest(keys)),
            None => Self::of_payload(record.payload, keys).filter(|_| count == 1),
        }
    }
}
