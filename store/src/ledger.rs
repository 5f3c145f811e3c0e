//! All that is known about the log, as the fold of its records.
//!
//! Invariant: the sequencer and recovery change it through the same methods, so a ledger replayed from
//! the log is the one that wrote it.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::Arc;

use apogee_common::cluster::level;
use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::format::{
    Control, Fate, Hold, MAX_NUMBER, Place, Purpose, Rank, Record, Shelf, Ticket, flag, kind,
};
use crate::index::{OpenIndex, SpanRow};
use crate::queues::Queues;
use crate::scan::Frame;
use crate::shelves::Shelves;
use crate::{Bounds, Digest, Error, Keeping, Options, Stock, checkpoint};

/// What the store's owner keeps in the log beside messages.
///
/// A replay can begin in the middle of the history, and meets a snapshot later. So a record states what
/// is now true, rather than how it differs from before, and may name something that is not known yet.
pub trait State: Default + Send + 'static {
    type Record: Serialize + DeserializeOwned + Debug;

    /// Whether the owner could have logged it. One that is read back is applied only then.
    fn is_plausible(record: &Self::Record) -> bool;
    fn apply(&mut self, record: Self::Record);
    /// Records of bounded size that, applied in order, bring any earlier state to this one.
    fn snapshot(&self) -> Vec<Self::Record>;
    fn keeping(&self, options: &Options) -> Keeping;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub base: LogPosition,
    pub bytes: u64,
    /// No message in it or before it is later than this.
    pub last_time: Timestamp,
    /// The latest time that a producer gave a message in one of its queues.
    pub last_born: Timestamp,
}

/// The store's own part of a checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Log {
    /// Each epoch that has retained frames, with the position of its first.
    pub epochs: Vec<(u64, LogPosition)>,
    pub feature_level: u32,
    /// Where the retained log begins.
    pub start: LogPosition,
    /// The retained segments before the open one.
    pub closed: VecDeque<Segment>,
    pub open_base: LogPosition,
    pub last_time: Timestamp,
    /// Of the open segment.
    pub last_born: Timestamp,
    pub queues: Queues,
    pub shelves: Shelves,
}

/// A closed segment whose index and checkpoint are not on disk yet.
pub(crate) struct Unsealed {
    pub segment: Segment,
    pub index: OpenIndex,
    /// The next segment's base, and the state as of there.
    pub next_base: LogPosition,
    pub checkpoint: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Ledger<S> {
    pub log_id: u64,
    pub log: Log,
    pub state: S,
    pub open_index: OpenIndex,
    /// When the open segment got its first message.
    pub open_since: Option<Timestamp>,
    pub unsealed: VecDeque<Arc<Unsealed>>,
}

/// A record that is not a message, decoded.
#[derive(Debug)]
pub(crate) enum Change<R> {
    Control(Control),
    State(R),
    Fate(Fate),
}

impl<R: DeserializeOwned> Change<R> {
    /// `None` for a message, or for what a salvage left.
    pub fn decode<S: State<Record = R>>(record: &Record<'_>) -> Result<Option<Self>, Error> {
        let newer = |what| Error::Newer { what, position: record.position };
        let change = match record.kind() {
            kind::MESSAGE | kind::BATCH | kind::HELD | kind::LOST_MESSAGE | kind::LOST => return Ok(None),
            kind::FATE => codec::decode(record.payload).map(Self::Fate),
            kind::CONTROL => codec::decode(record.payload).map(Self::Control),
            kind::STATE => codec::decode(record.payload).map(Self::State),
            unknown => return Err(newer(format!("a record of the unknown kind {unknown}"))),
        };
        match change.map_err(|_| newer(format!("an unknown record of kind {}", record.kind())))? {
            Self::Control(Control::Epoch { feature_level, .. }) if feature_level > level::supported() => {
                Err(newer(format!("feature level {feature_level}")))
            }
            Self::Control(Control::Trim { before }) if before > record.position => {
                Err(newer("a trim of what follows it".into()))
            }
            Self::State(change) if !S::is_plausible(&change) => Err(newer("a record past our limits".into())),
            change => Ok(Some(change)),
        }
    }
}

impl<S: State> Ledger<S> {
    /// Applies a frame that recovery read, or that the master sent. The next begins at `next`. `keys` is a buffer to reuse.
    pub fn replay(&mut self, frame: &Frame<'_>, next: LogPosition, keys: &mut Vec<u32>) -> Result<(), Error> {
        if self.log.epochs.last().is_none_or(|(last, _)| *last < frame.header.epoch) {
            self.log.epochs.push((frame.header.epoch, frame.position));
        }
        frame.records().try_for_each(|record| self.replay_record(&record, keys))?;
        if frame.header.has(flag::LAST) {
            self.roll(frame.end(), next);
        }
        Ok(())
    }

    fn replay_record(&mut self, record: &Record<'_>, keys: &mut Vec<u32>) -> Result<(), Error> {
        match (Change::decode::<S>(record)?, record.place()) {
            (Some(Change::Control(control)), _) => self.apply(control),
            (Some(Change::State(change)), _) => self.state.apply(change),
            (Some(Change::Fate(fate)), _) => self.add_fate(record.position, record.size(), &fate),
            (None, Some(place)) if record.kind() != kind::LOST_MESSAGE => {
                let unknown =
                    || Error::Newer { what: "an unknown payload".into(), position: record.position };
                let digest = Digest::of_record(record, keys).ok_or_else(unknown)?;
                match record.hold() {
                    Some(hold) => self.add_held(record.position, record.size(), &place, &hold, digest),
                    None => self.add_message(record.position, record.size(), &place, digest),
                }
            }
            (None, Some(lost)) => drop(self.log.queues.advance(&lost)),
            (None, None) => {}
        }
        Ok(())
    }

    pub fn add_message(&mut self, position: LogPosition, size: usize, place: &Place, digest: Digest<'_>) {
        let Log { queues, closed, open_base, .. } = &mut self.log;
        queues.add(place, *open_base, closed.back().map(|segment| segment.base), position);
        let span = self.enter(position, size, place.time);
        self.log.last_born = self.log.last_born.max(digest.born_at);
        self.open_index.add(span, place, digest);
    }

    pub fn add_held(
        &mut self,
        position: LogPosition,
        size: usize,
        place: &Place,
        hold: &Hold,
        digest: Digest<'_>,
    ) {
        let span = self.enter(position, size, place.time);
        self.open_index.add_held(span, place, hold, digest);
        let (segment, number) = (self.log.open_base, place.offset.0 as u32);
        self.log.shelves.add(Ticket { shelf: hold.shelf, segment, number, size: span.size }, hold.rank);
        if hold.shelf.purpose() == Some(Purpose::DeadLetter) && hold.rank.first == position {
            let in_queue = Place { offset: QueueOffset(hold.rank.due), ..*place };
            self.log.queues.advance(&in_queue).last_position = position;
        }
    }

    pub fn add_fate(&mut self, position: LogPosition, size: usize, fate: &Fate) {
        let span = self.enter(position, size, fate.at);
        self.open_index.add_fate(span, fate.first);
        if let Some(ticket) = fate.settles {
            self.log.shelves.settle(ticket);
        }
    }

    /// Notes a record that retention has to keep for a while.
    fn enter(&mut self, position: LogPosition, size: usize, time: Timestamp) -> SpanRow {
        self.log.last_time = time;
        self.open_since.get_or_insert(time);
        SpanRow { at: (position - self.log.open_base) as u32, size: size as u32 }
    }

    pub fn apply(&mut self, control: Control) {
        let log = &mut self.log;
        match control {
            Control::Epoch { feature_level, .. } => log.feature_level = feature_level,
            Control::Queues(queues) => {
                for (queue, bounds) in queues {
                    log.queues.restate(queue, bounds);
                    log.last_time = log.last_time.max(bounds.last);
                }
            }
            Control::QueueStarts(starts) => {
                starts.into_iter().for_each(|(queue, first)| log.queues.start_at(queue, first));
            }
            Control::Trim { before } => {
                // A copy that began in the middle of the log meets trims of what it never had.
                log.start = log.start.max(before);
                // The last of the epochs that had begun by then has frames that stay.
                let begun = log.epochs.partition_point(|(_, start)| *start <= before);
                log.epochs.drain(..begun.saturating_sub(1));
                log.closed.retain(|segment| segment.base >= before);
                log.queues.trim(before);
                log.shelves.trim(before);
            }
            Control::DropQueues(topic) => {
                log.queues.drop_topic(topic);
                for purpose in [Purpose::Timer, Purpose::DeadLetter] {
                    log.shelves.0.remove(&Shelf::of_topic(purpose, topic));
                }
            }
        }
    }

    /// Closes the open segment at `end`, and opens one at `next_base`.
    pub fn roll(&mut self, end: LogPosition, next_base: LogPosition) {
        let base = std::mem::replace(&mut self.log.open_base, next_base);
        let last_born = std::mem::take(&mut self.log.last_born);
        let segment = Segment { base, bytes: end - base, last_time: self.log.last_time, last_born };
        self.log.closed.push_back(segment);
        self.open_since = None;
        let (index, checkpoint) = (std::mem::take(&mut self.open_index), checkpoint::encode(self));
        self.unsealed.push_back(Arc::new(Unsealed { segment, index, next_base, checkpoint }));
    }

    /// The index of the segment at `base`, unless it is only on disk.
    pub fn index_in_memory(&self, base: LogPosition) -> Option<&OpenIndex> {
        self.indexes_in_memory().find(|(found, _)| *found == base).map(|(_, index)| index)
    }

    /// Whether the segment at `base` is retained, and its index is on disk.
    pub fn is_sealed(&self, base: LogPosition) -> bool {
        base >= self.log.start && self.index_in_memory(base).is_none()
    }

    /// With their segments' bases, oldest first.
    pub fn indexes_in_memory(&self) -> impl Iterator<Item = (LogPosition, &OpenIndex)> {
        let unsealed = self.unsealed.iter().map(|unsealed| (unsealed.segment.base, &unsealed.index));
        unsealed.chain([(self.log.open_base, &self.open_index)])
    }

    /// How a queue's dead letters stand, if it has any. They are on a shelf, and not in its index entries.
    pub fn dead_letters(&self, queue: QueueKey) -> Option<Stock> {
        self.log
            .shelves
            .stock(Shelf::of_topic(Purpose::DeadLetter, queue.topic))
            .filter(|_| queue.queue.0 == 0)
    }

    /// A queue as readers may know it: without the messages at or past `commit`.
    pub fn committed_bounds(&self, key: QueueKey, commit: LogPosition) -> Bounds {
        let Some(queue) = self.log.queues.0.get(&key) else { return Bounds::default() };
        let mut bounds = queue.bounds;
        if queue.last_position >= commit {
            let uncommitted = self.indexes_in_memory().find_map(|(base, index)| {
                let entries = index.entries(key, QueueOffset(0));
                let entry =
                    entries.get(entries.partition_point(|entry| base + u64::from(entry.span.at) < commit));
                let dead = index.held(Shelf::of_topic(Purpose::DeadLetter, key.topic), Rank::default());
                let dead = dead.rev().take_while(|row| row.rank.first >= commit).last();
                entry.map(|entry| entry.offset).or(dead.map(|row| QueueOffset(row.rank.due)))
            });
            bounds.next = uncommitted.unwrap_or(bounds.next);
        }
        if queue.runs.is_empty() {
            let first = self.dead_letters(key).map(|stock| QueueOffset(stock.earliest));
            bounds.first = first.map_or(bounds.next, |first| first.min(bounds.next));
        }
        bounds
    }
}

impl Log {
    /// Whether its parts agree with each other.
    pub fn is_plausible(&self) -> bool {
        let mut end = self.open_base;
        let in_order = self.closed.iter().rev().all(|segment| {
            let next = std::mem::replace(&mut end, segment.base);
            segment.base < next && segment.bytes <= (next - segment.base).min(u32::MAX.into())
        });
        in_order && self.start <= end && self.open_base.0 < MAX_NUMBER && self.shelves.add_up()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch_at(LogPosition(u64::MAX))
    }

    pub fn epoch_at(&self, position: LogPosition) -> u64 {
        self.epochs.iter().rfind(|(_, start)| *start <= position).map_or(0, |(epoch, _)| *epoch)
    }

    /// The retained segment that has this position.
    pub fn segment_with(&self, position: LogPosition) -> Option<Segment> {
        self.segments(&(LogPosition(0)..=position))
            .next_back()
            .filter(|found| position - found.base < found.bytes)
    }

    /// The retained segments whose bases are in `range`, the open one included.
    pub fn segments(
        &self,
        range: &RangeInclusive<LogPosition>,
    ) -> impl DoubleEndedIterator<Item = Segment> + use<'_> {
        let from = self.closed.partition_point(|segment| segment.base < *range.start());
        let to = self.closed.partition_point(|segment| segment.base <= *range.end());
        let open = Segment {
            base: self.open_base,
            bytes: u32::MAX.into(),
            last_time: self.last_time,
            last_born: self.last_born,
        };
        self.closed.range(from..to.max(from)).copied().chain(range.contains(&open.base).then_some(open))
    }
}
