//! The index of a segment that is still being written, or not yet sealed.

use apogee_common::{QueueKey, QueueOffset};
use foldhash::HashMap;

use super::rows::Row;
use super::{Digest, Entry, KeyRow, QueueRow, SpanRow};
use crate::format::Place;

/// A segment of tiny messages, or of messages with many keys, is rolled early, to bound the index's memory.
const MAX_ENTRIES: usize = 250_000;
const MAX_KEYS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct OpenIndex {
    entries: HashMap<QueueKey, Vec<Entry>>,
    keys: Vec<KeyRow>,
    spans: Vec<SpanRow>,
}

impl OpenIndex {
    pub fn add(&mut self, span: SpanRow, place: &Place, digest: Digest<'_>) {
        let entry =
            Entry { offset: place.offset, count: place.count, span, tag: digest.tag, time: place.time };
        self.entries.entry(place.queue).or_default().push(entry);
        let row = |key: &u32| KeyRow { hash: KeyRow::hash_of(place.queue.topic, *key), at: span.at };
        self.keys.extend(digest.keys.iter().map(row));
        self.spans.push(span);
    }

    pub fn is_full(&self) -> bool {
        self.spans.len() >= MAX_ENTRIES || self.keys.len() >= MAX_KEYS
    }

    /// The queue's entries, starting with the one that holds `from` or the first after it.
    pub fn entries(&self, queue: QueueKey, from: QueueOffset) -> &[Entry] {
        let entries = self.entries.get(&queue).map_or(&[][..], Vec::as_slice);
        &entries[entries.partition_point(|entry| entry.end() <= from)..]
    }

    pub fn keyed(&self, hash: u32) -> impl Iterator<Item = u32> {
        self.keys.iter().filter(move |row| row.hash == hash).map(|row| row.at)
    }

    /// The record that holds the byte `at`, or the first after it.
    pub fn span_from(&self, at: u32) -> Option<SpanRow> {
        self.spans.get(self.spans.partition_point(|span| span.key() < at.into())).copied()
    }

    pub(super) fn sorted_entries(&self) -> impl Iterator<Item = QueueRow> {
        let mut queues: Vec<_> = self.entries.iter().collect();
        queues.sort_unstable_by_key(|(queue, _)| **queue);
        queues.into_iter().flat_map(|(queue, entries)| entries.iter().map(|entry| QueueRow(*queue, *entry)))
    }

    pub(super) fn sorted_keys(&self) -> impl Iterator<Item = KeyRow> {
        let mut keys = self.keys.clone();
        keys.sort_unstable_by_key(|row| u64::from(row.hash) << 32 | u64::from(row.at));
        keys.into_iter()
    }

    pub(super) fn sorted_spans(&self) -> impl Iterator<Item = SpanRow> {
        self.spans.iter().copied()
    }
}
