//! Finds messages by position, by key and by time. All of these may wait for the disk.

use std::ops::{ControlFlow, RangeInclusive};

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, TopicId};

use crate::index::{Entry, KeyRow, SpanRow};
use crate::ledger::Segment;
use crate::{Error, Message, Reach, State, Store, text_hash};

const WHOLE_LOG: RangeInclusive<LogPosition> = LogPosition(0)..=LogPosition(u64::MAX);

impl<S: State> Store<S> {
    /// The committed message at `position`. The number may be anything, so only the index is trusted with it.
    pub fn message_at<T>(
        &self,
        position: LogPosition,
        visit: impl FnOnce(Message<'_>) -> T,
    ) -> Result<Option<T>, Error> {
        let segment = self.core.lock().ledger.log.segments(&(LogPosition(0)..=position)).next_back();
        let holds =
            |segment: &Segment| position - segment.base < segment.bytes && position < self.commit_point();
        let Some(Segment { base, .. }) = segment.filter(holds) else { return Ok(None) };
        let (mut visit, mut found) = (Some(visit), None);
        let result = self.span_at(base, (position - base) as u32).and_then(|span| {
            self.fetch(base, span.as_slice(), Reach::Disk, |message| {
                found = visit.take().map(|visit| visit(message));
                Ok(())
            })
        });
        self.unless_trimmed(base, result).map(|()| found)
    }

    /// Visits, newest first, the topic's committed messages that were stored in `times` and may have `key`
    /// as a key or as their unique id.
    pub fn search(
        &self,
        topic: TopicId,
        key: &[u8],
        times: RangeInclusive<Timestamp>,
        mut visit: impl FnMut(Message<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let hash = KeyRow::hash_of(topic, text_hash(key));
        let segments: Vec<_> = self.core.lock().ledger.log.segments(&WHOLE_LOG).collect();
        let first = segments.partition_point(|segment| segment.last_time < *times.start());
        let last = segments.partition_point(|segment| segment.last_time <= *times.end());
        for &Segment { base, .. } in segments.iter().take(last + 1).skip(first).rev() {
            let mut places = self.unless_trimmed(base, self.keyed(base, hash))?;
            places.dedup();
            for at in places.into_iter().rev() {
                let flow = self.message_at(base + u64::from(at), |message| match message.stored_at {
                    time if time < *times.start() => ControlFlow::Break(()),
                    time if time <= *times.end() && message.queue.topic == topic => visit(message),
                    _ => ControlFlow::Continue(()),
                })?;
                if flow.is_some_and(|flow| flow.is_break()) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The offset of the queue's first message stored at or after `time`; its next offset if there is none.
    pub fn offset_at(&self, queue: QueueKey, time: Timestamp) -> Result<QueueOffset, Error> {
        let bounds = self.sequencer().bounds(queue);
        Ok(self
            .first_entry(queue, bounds.first, time)?
            .map_or(bounds.next, |entry| entry.offset.min(bounds.next)))
    }

    fn first_entry(
        &self,
        queue: QueueKey,
        from: QueueOffset,
        time: Timestamp,
    ) -> Result<Option<Entry>, Error> {
        let segments: Vec<_> = {
            let log = &self.core.lock().ledger.log;
            let runs = log.queues.0.get(&queue).into_iter().flat_map(|queue| &queue.runs);
            runs.flat_map(|run| log.segments(&run.segments))
                .filter(|segment| segment.last_time >= time)
                .collect()
        };
        let mut found = None;
        for Segment { base, .. } in segments {
            let scanned = self.scan_entries(base, queue, from, Reach::Disk, |entry| {
                found = Some(entry).filter(|entry| entry.time >= time);
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            if self.unless_trimmed(base, scanned).map(|_| found)?.is_some() {
                break;
            }
        }
        Ok(found)
    }

    fn span_at(&self, base: LogPosition, at: u32) -> Result<Option<SpanRow>, Error> {
        let in_memory = self.core.lock().ledger.index_in_memory(base).map(|index| index.span_from(at));
        let span = match in_memory {
            Some(span) => span,
            None => self.segments.with_index(base, Reach::Disk, |index| {
                let mut found = None;
                index.scan(at.into(), Reach::Disk, |span| {
                    found = Some(span);
                    ControlFlow::Break(())
                })?;
                Ok(found)
            })?,
        };
        Ok(span.filter(|span| span.at == at))
    }

    fn keyed(&self, base: LogPosition, hash: u32) -> Result<Vec<u32>, Error> {
        if let Some(index) = self.core.lock().ledger.index_in_memory(base) {
            return Ok(index.keyed(hash).collect());
        }
        self.segments.with_index(base, Reach::Disk, |index| {
            let mut places = Vec::new();
            index.scan(hash.into(), Reach::Disk, |row: KeyRow| {
                places.extend((row.hash == hash).then_some(row.at));
                if row.hash == hash { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            Ok(places)
        })
    }

    /// A trim can take the files from under a lookup, which then has found nothing.
    fn unless_trimmed<T: Default>(&self, base: LogPosition, result: Result<T, Error>) -> Result<T, Error> {
        result.or_else(
            |error| if base < self.core.lock().ledger.log.start { Ok(T::default()) } else { Err(error) },
        )
    }
}
