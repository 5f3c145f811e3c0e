//! Reads a queue: finds its entries in one segment's index, and then fetches their records.
//!
//! Invariant: a message is handed out only if it is committed, passes both its CRCs, and is the one that
//! the index promised.

use std::io;
use std::ops::{ControlFlow, RangeInclusive};

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp};

use crate::disk::File;
use crate::format::{BatchPayload, Hold, Place, Record, Ticket, kind};
use crate::index::{Entry, QueueRow, SpanRow};
use crate::{Error, State, Store};

/// A read passes over at most this many entries that its filter does not want.
const MAX_SCANNED: usize = 16_384;

/// How far a read may go for its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It never waits, and so may run on an async worker. It fails with [`Error::NotInMemory`] instead.
    Memory,
    Disk,
}

impl Reach {
    /// `None` if the bytes are out of reach. What the file does not have reads as zeros.
    pub(crate) fn read(self, file: &dyn File, buffer: &mut [u8], at: u64) -> Option<io::Result<()>> {
        match self {
            Self::Memory => file.read_cached(buffer, at).then_some(Ok(())),
            Self::Disk => Some(file.read_at(buffer, at).map(|read| buffer[read..].fill(0))),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Read<'a> {
    pub queue: QueueKey,
    pub offset: QueueOffset,
    pub max_messages: usize,
    /// The first message is read whatever its size.
    pub max_bytes: usize,
    /// The hashes of the tags that are wanted, or `None` for every message.
    pub tags: Option<&'a [u32]>,
    pub reach: Reach,
}

impl Read<'_> {
    /// For the one message at `offset`, or the first after a gap there. It may wait for the disk.
    pub fn one(queue: QueueKey, offset: QueueOffset) -> Self {
        Self { queue, offset, max_messages: 1, max_bytes: 0, tags: None, reach: Reach::Disk }
    }
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub queue: QueueKey,
    pub offset: QueueOffset,
    pub position: LogPosition,
    pub stored_at: Timestamp,
    /// A classic record, with its placement still zero.
    pub payload: &'a [u8],
    /// If it is a held record, settled or not.
    pub held: Option<(Ticket, Hold)>,
}

impl<'a> Message<'a> {
    pub(crate) fn of(segment: LogPosition, record: Record<'a>) -> Option<Self> {
        let place = record.place().filter(|_| matches!(record.kind(), kind::MESSAGE | kind::HELD))?;
        let (number, size) = (place.offset.0 as u32, record.size() as u32);
        Some(Self {
            queue: place.queue,
            offset: place.offset,
            position: record.position,
            stored_at: place.time,
            payload: record.payload,
            held: record.hold().map(|hold| (Ticket { shelf: hold.shelf, segment, number, size }, hold)),
        })
    }
}

#[derive(Clone, Copy)]
pub struct StoredBatch<'a> {
    pub(crate) segment: LogPosition,
    pub(crate) position: LogPosition,
    pub(crate) place: Place,
    pub payload: BatchPayload<'a>,
}

/// What one entry of a queue names.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Message(Message<'a>),
    Batch(StoredBatch<'a>),
}

impl<'a> Stored<'a> {
    pub(crate) fn of(segment: LogPosition, record: Record<'a>) -> Option<Self> {
        match record.batch() {
            Some(payload) => Some(Self::Batch(StoredBatch {
                segment,
                position: record.position,
                place: record.place()?,
                payload,
            })),
            None => Message::of(segment, record).map(Self::Message),
        }
    }

    /// Its queue, and its first offset there.
    pub fn place(&self) -> (QueueKey, QueueOffset) {
        match self {
            Self::Message(message) => (message.queue, message.offset),
            Self::Batch(batch) => (batch.place.queue, batch.place.offset),
        }
    }
}

/// How much a read has handed out.
#[derive(Default)]
pub(crate) struct Taken {
    messages: usize,
    bytes: usize,
}

impl Taken {
    /// Counts one more message, and returns whether it is within the limits.
    pub fn add(&mut self, read: &Read<'_>, bytes: usize) -> bool {
        let fits =
            self.messages == 0 || self.messages < read.max_messages && self.bytes + bytes <= read.max_bytes;
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + bytes);
        fits
    }
}

/// The entries that one read will serve, all from one segment.
struct Plan {
    entries: Vec<Entry>,
    messages: usize,
    bytes: usize,
    scanned: usize,
    /// The first offset that the index has from the read's on, and the one after the last that was looked at.
    first: Option<QueueOffset>,
    next: QueueOffset,
}

impl Plan {
    fn starting_at(next: QueueOffset) -> Self {
        Self { entries: Vec::new(), messages: 0, bytes: 0, scanned: 0, first: None, next }
    }

    fn consider(&mut self, read: &Read<'_>, end: QueueOffset, entry: Entry) -> ControlFlow<()> {
        let follows = *self.first.get_or_insert(entry.offset) == entry.offset || entry.offset == self.next;
        let wanted = read.tags.is_none_or(|tags| Entry::may_have(entry.tag, tags));
        let too_much =
            wanted && !self.entries.is_empty() && self.bytes + entry.span.size as usize > read.max_bytes;
        if self.scanned == 0 {
            // This passes over a gap that a salvage left.
            self.next = self.next.max(entry.offset.min(end));
        }
        if !follows || entry.offset >= end || too_much {
            return ControlFlow::Break(());
        }
        (self.next, self.scanned) = (entry.end(), self.scanned + 1);
        if wanted {
            self.bytes += entry.span.size as usize;
            self.messages += (entry.end() - entry.offset.max(read.offset)) as usize;
            self.entries.push(entry);
        }
        let is_done = self.messages >= read.max_messages || self.scanned >= MAX_SCANNED;
        if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl<S: State> Store<S> {
    /// Visits some of a queue's messages from `read.offset` on, and returns the offset to read next. That
    /// is `read.offset` itself if it is outside the queue's [`Bounds`](crate::Bounds).
    ///
    /// It stops short before a message that is damaged or out of reach, and fails if that is the first.
    pub fn read(&self, read: &Read<'_>, mut visit: impl FnMut(Message<'_>)) -> Result<QueueOffset, Error> {
        if self.core.lock().ledger.dead_letters(read.queue).is_some() {
            return self.read_dead_letters(read, visit);
        }
        let (mut taken, mut failure) = (Taken::default(), None);
        let kept = self.unpacked.lock().find(read.queue, read.offset);
        if let Some(kept) = kept.filter(|_| self.sequencer().bounds(read.queue).first <= read.offset) {
            let end = kept.end();
            return Ok(self.read_unpacked(kept, read, &mut taken, &mut visit).break_value().unwrap_or(end));
        }
        let next = self.read_stored(read, |stored| match stored {
            Stored::Message(message) if taken.add(read, message.payload.len()) => {
                visit(message);
                ControlFlow::Continue(())
            }
            Stored::Message(message) => ControlFlow::Break(message.offset),
            Stored::Batch(batch) => match self.unpack(&batch, read.reach) {
                Ok(unpacked) => self.read_unpacked(unpacked, read, &mut taken, &mut visit),
                Err(error) => {
                    failure = Some(error);
                    ControlFlow::Break(batch.place.offset)
                }
            },
        })?;
        failure.filter(|_| next <= read.offset).map_or(Ok(next), Err)
    }

    /// Like [`Self::read`], but it gives a batch whole, and no dead letters. The visitor may break with the offset to
    /// return.
    pub fn read_stored(
        &self,
        read: &Read<'_>,
        mut visit: impl FnMut(Stored<'_>) -> ControlFlow<QueueOffset>,
    ) -> Result<QueueOffset, Error> {
        let result = self.plan(read).and_then(|(base, plan)| {
            let mut served = 0;
            let mut stopped: Option<QueueOffset> = None;
            let spans: Vec<SpanRow> = plan.entries.iter().map(|entry| entry.span).collect();
            let fetched = self.fetch(base, &spans, read.reach, |record| {
                let stored = Stored::of(base, record).ok_or("the index names no message")?;
                if stored.place() != (read.queue, plan.entries[served].offset) {
                    return Err("the index names another message");
                }
                if stopped.is_none() {
                    stopped = visit(stored).break_value();
                }
                served += 1;
                Ok(())
            });
            match (fetched, stopped) {
                (_, Some(offset)) => Ok(offset),
                (Ok(()), _) => Ok(plan.next),
                (Err(_), _) if served > 0 => Ok(plan.entries[served].offset),
                (Err(error), _) => Err(error),
            }
        });
        // A trim can take the files from under a read. That is no fault, and the bounds tell the caller.
        result.or_else(|error| {
            let bounds = self.sequencer().bounds(read.queue);
            if (bounds.first..bounds.next).contains(&read.offset) { Err(error) } else { Ok(read.offset) }
        })
    }

    /// When the message at `offset` was stored, if it is retained. It may wait for the disk.
    pub fn time_at(&self, queue: QueueKey, offset: QueueOffset) -> Result<Option<Timestamp>, Error> {
        if self.core.lock().ledger.dead_letters(queue).is_some() {
            return Ok(self.dead_letter_from(queue, offset)?.map(|(_, time)| time));
        }
        let (_, plan) = self.plan(&Read::one(queue, offset))?;
        Ok(plan.entries.first().map(|entry| entry.time))
    }

    /// Finds the segment that holds `read.offset`, and plans the read there.
    fn plan(&self, read: &Read<'_>) -> Result<(LogPosition, Plan), Error> {
        let nothing = |next| Ok((LogPosition(0), Plan::starting_at(next)));
        let (end, run) = {
            let mut sequencer = self.sequencer();
            let (bounds, ledger) = (sequencer.bounds(read.queue), &mut sequencer.core.ledger);
            if !(bounds.first..bounds.next).contains(&read.offset) {
                return nothing(read.offset);
            }
            let Some(queue) = ledger.log.queues.0.get_mut(&read.queue) else { return nothing(read.offset) };
            match queue.run_of(read.offset).cloned() {
                Some(run) => (bounds.next, run),
                // A dead letter has come since the caller looked.
                None if ledger.dead_letters(read.queue).is_some() => return nothing(read.offset),
                None => return nothing(bounds.next),
            }
        };
        let probe = |base| {
            let mut plan = Plan::starting_at(read.offset);
            let consider = |entry| plan.consider(read, end, entry);
            let damaged_at = self.scan_entries(base, read.queue, read.offset, read.reach, consider)?;
            Ok::<_, Error>((plan, damaged_at))
        };

        // A consumer is usually where the last one was, or in the segment after that.
        let (mut candidates, hint) = (run.segments.clone(), run.hint);
        // A segment with nothing of the queue does not say on which side to look, so gaps are searched in order.
        let in_order = |candidates: &RangeInclusive<_>| run.has_gaps.then_some(*candidates.start());
        let guess = Some(hint).filter(|hint| candidates.contains(hint)).or(in_order(&candidates));
        let mut next = self.pivot(&candidates, guess);
        while let Some(base) = next {
            let (plan, _) = probe(base)?;
            candidates = match plan.first {
                Some(first) if first <= read.offset => {
                    if base != hint
                        && let Some(queue) = self.core.lock().ledger.log.queues.0.get_mut(&read.queue)
                        && let Some(run) = queue.run_of(read.offset)
                    {
                        run.hint = base;
                    }
                    return Ok((base, plan));
                }
                Some(_) if base == *candidates.start() => break,
                Some(_) => *candidates.start()..=LogPosition(base.0 - 1),
                None => base + 1..=*candidates.end(),
            };
            next = self.pivot(&candidates, in_order(&candidates).or((base == hint).then_some(base + 1)));
        }

        // No index has the offset. A salvage gave it up, unless an index was rebuilt from damaged bytes.
        let segments: Vec<_> = self.core.lock().ledger.log.segments(&run.segments).collect();
        let mut suspect = None;
        for base in segments.iter().map(|segment| segment.base) {
            let (plan, damaged_at) = probe(base)?;
            suspect = damaged_at.map(|at| (base, at)).or(suspect);
            match plan.first {
                Some(first) if first <= read.offset || suspect.is_none() => return Ok((base, plan)),
                Some(_) => break,
                None => {}
            }
        }
        match suspect {
            Some((base, at)) => Err(self.damaged(base, at, "a record cannot be read")),
            None => nothing(run.end.min(end)),
        }
    }

    /// The segment of `candidates` to try next: the first from `guess` on, or else the middle one.
    fn pivot(
        &self,
        candidates: &RangeInclusive<LogPosition>,
        guess: Option<LogPosition>,
    ) -> Option<LogPosition> {
        if candidates.is_empty() {
            return None;
        }
        let (first, last) = (*candidates.start(), *candidates.end());
        let from =
            guess.filter(|guess| candidates.contains(guess)).unwrap_or(LogPosition(first.0.midpoint(last.0)));
        let log = &self.core.lock().ledger.log;
        log.segments(&(from..=last))
            .next()
            .or_else(|| log.segments(candidates).next_back())
            .map(|found| found.base)
    }

    /// Visits a queue's entries in one segment, from the one that holds `from`. Returns where
    /// the segment was damaged, if its index was rebuilt from damaged bytes.
    pub(crate) fn scan_entries(
        &self,
        base: LogPosition,
        queue: QueueKey,
        from: QueueOffset,
        reach: Reach,
        mut visit: impl FnMut(Entry) -> ControlFlow<()>,
    ) -> Result<Option<LogPosition>, Error> {
        if let Some(index) = self.core.lock().ledger.index_in_memory(base) {
            let _ = index.entries(queue, from).iter().try_for_each(|entry| visit(*entry));
            return Ok(None);
        }
        // If the index proves spoiled halfway, the scan of the new one goes on from there.
        let mut from = from;
        self.segments.with_index(base, reach, |index| {
            index.scan(QueueRow::key_of(queue, from), reach, |QueueRow(found, entry)| {
                if found != queue || entry.end() <= from {
                    return ControlFlow::Break(());
                }
                from = entry.end();
                visit(entry)
            })?;
            Ok(index.damaged_at())
        })
    }
}
