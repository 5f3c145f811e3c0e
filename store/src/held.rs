//! Reads held messages in the order of their shelf, by merging the runs that its segments have.

use std::ops::{ControlFlow, Range};

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp};
use roaring::RoaringBitmap;

use crate::format::{Hold, Purpose, Rank, Shelf, Ticket};
use crate::index::{HeldRow, SpanRow};
use crate::{Error, Message, PayloadBuf, Reach, Read, State, Store};

/// Timers that are due together may lie all over their segments. A reader that is behind has the disk fetch
/// this much around each at once, since it will soon want the neighbours too.
const PREFETCH_BYTES: u32 = 64 << 10;
const ROWS_PER_TURN: usize = 8192;

/// A held record, settled or not.
#[derive(Clone, Debug)]
pub struct Held {
    pub ticket: Ticket,
    pub hold: Hold,
    pub position: LogPosition,
    /// The queue that it is meant for.
    pub queue: QueueKey,
    pub payload: PayloadBuf,
}

impl Message<'_> {
    pub fn to_held(&self) -> Option<Held> {
        let Self { position, queue, payload, .. } = *self;
        self.held.map(|(ticket, hold)| Held {
            ticket,
            hold,
            position,
            queue,
            payload: PayloadBuf::new(payload.into()),
        })
    }
}

impl Held {
    /// As clients know it, by its first record. Only a dead letter has an offset.
    pub fn as_message(&self) -> Message<'_> {
        let Hold { shelf, rank, since } = self.hold;
        Message {
            queue: self.queue,
            offset: QueueOffset(if shelf.purpose() == Some(Purpose::DeadLetter) { rank.due } else { 0 }),
            position: rank.first,
            stored_at: since,
            payload: &self.payload,
            held: Some((self.ticket, self.hold)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct ShelfRead {
    pub shelf: Shelf,
    pub ranks: Range<Rank>,
    pub max_messages: usize,
    /// The first message is read whatever its size.
    pub max_bytes: usize,
}

/// Messages that were unsettled a moment ago, in order.
#[derive(Default)]
pub struct Shelved {
    pub messages: Vec<Held>,
    /// Whether the range may hold more: past the limits, not yet committed, or unreadable.
    pub has_more: bool,
}

impl<S: State> Store<S> {
    /// It may wait for the disk. It stops short before a damaged message, and fails if that is the first.
    pub fn read_shelf(&self, read: &ShelfRead) -> Result<Shelved, Error> {
        // A message that is carried forward meanwhile could be missed in both of its places.
        let _still = self.carrying.read();
        let mut runs: Vec<_> = match self.core.lock().ledger.log.shelves.0.get(&read.shelf) {
            Some(contents) => contents.runs.iter().map(|(base, run)| (run.floor, *base)).collect(),
            None => return Ok(Shelved::default()),
        };
        runs.retain(|(floor, _)| *floor < read.ranks.end);
        runs.sort_unstable();
        let (mut rows, mut ranks) = (Vec::<(HeldRow, LogPosition)>::new(), read.ranks.clone());
        for (_, base) in runs {
            let found = self.unsettled_rows(read.shelf, base, &ranks, read.max_messages + 1)?;
            if !found.is_empty() {
                rows.extend(found.into_iter().map(|row| (row, base)));
                rows.sort_by_key(|(row, _)| row.rank);
                ranks.end = rows.get(read.max_messages).map_or(ranks.end, |(row, _)| row.rank);
                rows.truncate(read.max_messages + 1);
            }
        }
        let (found, commit, mut bytes) = (rows.len(), self.commit_point(), 0);
        let fits = |(row, base): &&(HeldRow, LogPosition)| {
            let size = row.span.size as usize;
            bytes += size;
            *base + u64::from(row.span.at) < commit && (bytes <= read.max_bytes || bytes == size)
        };
        let wanted = rows.iter().take(read.max_messages).take_while(fits).count();
        let messages = self.fetch_rows(&rows[..wanted], wanted < found)?;
        Ok(Shelved { has_more: messages.len() < found, messages })
    }

    /// Visits the due times of a shelf's messages that rank before `end`, in no order, reading only the index.
    /// Those that are carried forward meanwhile may be missed.
    pub fn due_times(
        &self,
        shelf: Shelf,
        end: u64,
        mut visit: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Error> {
        let bases: Vec<LogPosition> = match self.core.lock().ledger.log.shelves.0.get(&shelf) {
            Some(contents) => contents.runs.keys().copied().collect(),
            None => Vec::new(),
        };
        for base in bases {
            let mut ranks = Rank::default()..Rank::at(end);
            while let rows @ [.., last] =
                &self.unless_trimmed(base, self.unsettled_rows(shelf, base, &ranks, ROWS_PER_TURN))?[..]
            {
                if rows.iter().try_for_each(|row| visit(row.rank.due)).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                ranks.start = last.rank.successor();
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The first `limit` of a run's unsettled rows within `ranks`.
    pub(crate) fn unsettled_rows(
        &self,
        shelf: Shelf,
        base: LogPosition,
        ranks: &Range<Rank>,
        limit: usize,
    ) -> Result<Vec<HeldRow>, Error> {
        let mut core = self.core.lock();
        let Some(run) = core.ledger.log.shelves.run(shelf, base).filter(|run| run.floor < ranks.end) else {
            return Ok(Vec::new());
        };
        let (start, is_from_floor) = (ranks.start.max(run.floor), ranks.start <= run.floor);
        let (mut rows, mut floor) = (Vec::new(), None);
        let mut consider = |unsettled: &RoaringBitmap, row: HeldRow| {
            // An index that is rebuilt halfway through a scan repeats rows.
            if unsettled.contains(row.number) && rows.last().is_none_or(|last| *last < row) {
                floor.get_or_insert(row.rank);
                if row.rank >= ranks.end || rows.len() == limit {
                    return ControlFlow::Break(());
                }
                rows.push(row);
            }
            ControlFlow::Continue(())
        };
        if let Some(index) = core.ledger.index_in_memory(base) {
            let _ = index.held(shelf, start).try_for_each(|row| consider(&run.unsettled, row));
        } else {
            let unsettled = run.unsettled.clone();
            drop(core);
            let damaged_at = self.segments.with_index(base, Reach::Disk, |index| {
                index.scan(HeldRow::key_of(shelf, start), Reach::Disk, |row: HeldRow| {
                    if row.shelf == shelf { consider(&unsettled, row) } else { ControlFlow::Break(()) }
                })?;
                Ok(index.damaged_at())
            })?;
            match damaged_at {
                // What the index lacks may be restored, and must then still be found.
                Some(at) if floor.is_none() && is_from_floor => {
                    return Err(self.damaged(base, at, "a record cannot be read"));
                }
                Some(_) => return Ok(rows),
                None => core = self.core.lock(),
            }
        }
        if is_from_floor {
            core.ledger.log.shelves.raise_floor(shelf, base, floor);
        }
        Ok(rows)
    }

    /// Reads the rows' records in the order of the log, and returns them in the order of the rows.
    pub(crate) fn fetch_rows(
        &self,
        rows: &[(HeldRow, LogPosition)],
        is_behind: bool,
    ) -> Result<Vec<Held>, Error> {
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_unstable_by_key(|index| (rows[*index].1, rows[*index].0.span));
        let (mut messages, mut failure) = (vec![None; rows.len()], None);
        for together in order.chunk_by(|a, b| rows[*a].1 == rows[*b].1) {
            let (base, mut done) = (rows[together[0]].1, 0);
            let spans: Vec<SpanRow> = together.iter().map(|index| rows[*index].0.span).collect();
            for reach in [Reach::Memory, Reach::Disk] {
                let rest = &spans[done..];
                if reach == Reach::Disk && is_behind && !rest.is_empty() {
                    self.prefetch_around(base, rest);
                }
                let fetched = self.fetch(base, rest, reach, |record| {
                    let message = Message::of(base, record).ok_or("the index names no message")?;
                    let index = together[done];
                    let held = message.to_held().filter(|held| held.hold.rank == rows[index].0.rank);
                    messages[index] = Some(held.ok_or("the index names another message")?);
                    done += 1;
                    Ok(())
                });
                failure = failure.or(fetched.err().filter(|_| reach == Reach::Disk));
            }
        }
        let messages: Vec<_> = messages.into_iter().map_while(|held| held).collect();
        failure.filter(|_| messages.is_empty()).map_or(Ok(messages), Err)
    }

    fn prefetch_around(&self, base: LogPosition, spans: &[SpanRow]) {
        let Ok(file) = self.segments.log(base, Reach::Disk) else { return };
        for near in spans.chunk_by(|a, b| a.at / PREFETCH_BYTES == b.at / PREFETCH_BYTES) {
            file.prefetch((near[0].at - near[0].at % PREFETCH_BYTES).into(), PREFETCH_BYTES.into());
        }
    }

    /// [`Self::read`], for a queue of dead letters. Those that are settled leave gaps.
    pub(crate) fn read_dead_letters(
        &self,
        read: &Read<'_>,
        mut visit: impl FnMut(Message<'_>),
    ) -> Result<QueueOffset, Error> {
        if read.reach == Reach::Memory {
            return Err(Error::NotInMemory);
        }
        let end = self.sequencer().bounds(read.queue).next;
        let Shelved { messages, has_more } = self.read_shelf(&ShelfRead {
            shelf: Shelf::of_topic(Purpose::DeadLetter, read.queue.topic),
            ranks: Rank::at(read.offset.0)..Rank::at(end.0),
            max_messages: read.max_messages,
            max_bytes: read.max_bytes,
        })?;
        messages.iter().map(Held::as_message).for_each(&mut visit);
        let after = messages.last().map_or(read.offset, |last| last.as_message().offset + 1);
        Ok(if has_more { after } else { end.max(after) })
    }

    /// The offset and time of the first dead letter from `offset` on.
    pub(crate) fn dead_letter_from(
        &self,
        queue: QueueKey,
        offset: QueueOffset,
    ) -> Result<Option<(QueueOffset, Timestamp)>, Error> {
        let (read, mut found) = (Read::one(queue, offset), None);
        self.read_dead_letters(&read, |message| found = Some((message.offset, message.stored_at)))?;
        Ok(found)
    }
}
