//! The one place where records get their order, positions and offsets.
//!
//! All that is logged in one turn lands in one frame, so a crash keeps all of it or none. It takes effect
//! in memory at once, so a reply that relies on it has to wait for [`Sequencer::end`] to commit.

use std::sync::{Arc, MutexGuard};

use apogee_common::record_batch::Batch;
use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, TopicId, codec};

use crate::aligned::{Aligned, BLOCK};
use crate::format::{
    Control, Envelope, Fate, FrameHeader, Hold, Outcome, Place, Purpose, SKIP_DISTANCE, Shelf, Ticket, flag,
    kind,
};
use crate::index::KeyRow;
use crate::lock::Ringing;
use crate::store::Core;
use crate::waiters::wait_in;
use crate::{ALONE, Bounds, Held, Keeping, Payload, Signal, State, Stock, Store, Summary, WriteError};

/// Senders wait while this much is sequenced and not committed.
pub(crate) const BACKLOG_BYTES: usize = 8 << 20;
/// Nothing waits to log a change of state, so past this it is refused.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
/// Senders also wait while this many closed segments have their index in memory.
pub(crate) const MAX_UNSEALED: usize = 3;
const QUEUES_PER_RECORD: usize = 10_000;

/// A frame that is not written yet.
pub(crate) struct Group {
    pub segment: LogPosition,
    pub position: LogPosition,
    pub epoch: u64,
    pub flags: u16,
    /// Starts at the block boundary before the frame, so that it can be written as it is.
    pub buffer: Aligned,
    pub body_crc: crc32fast::Hasher,
    /// If it is the master's frames, whole: the CRC of the last, and where the next begins.
    pub copied: Option<(u32, LogPosition)>,
}

impl Group {
    /// Begins at the log's end.
    pub fn new<S>(core: &mut Core<S>) -> Self {
        let mut group = Self {
            segment: core.ledger.log.open_base,
            position: core.end,
            epoch: core.ledger.log.epoch(),
            flags: 0,
            buffer: core.buffers.take(),
            body_crc: crc32fast::Hasher::new(),
            copied: None,
        };
        group.buffer.resize(group.lead());
        group
    }

    /// How far into its first block the frame starts.
    pub fn lead(&self) -> usize {
        (self.position - self.segment) as usize % BLOCK
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    pub offset: QueueOffset,
    pub position: LogPosition,
}

pub struct Sequencer<'a, S> {
    store: &'a Store<S>,
    pub(crate) core: MutexGuard<'a, Core<S>>,
    has_logged: bool,
    /// After `core`, so that the writer wakes to a free lock.
    ringing: Option<Ringing<'a>>,
}

impl<'a, S: State> Sequencer<'a, S> {
    pub(crate) fn new(store: &'a Store<S>) -> Self {
        Self { store, core: store.core.lock(), has_logged: false, ringing: None }
    }

    pub fn state(&self) -> &S {
        &self.core.ledger.state
    }

    pub fn keeping(&self) -> Keeping {
        self.state().keeping(&self.store.options)
    }

    pub fn epoch(&self) -> u64 {
        self.core.ledger.log.epoch()
    }

    /// Where the retained log begins.
    pub fn start(&self) -> LogPosition {
        self.core.ledger.log.start
    }

    /// The end of all that is sequenced.
    pub fn end(&self) -> LogPosition {
        self.core.end
    }

    /// The queue's committed messages.
    pub fn bounds(&self, queue: QueueKey) -> Bounds {
        self.core.ledger.committed_bounds(queue, self.store.commit_point())
    }

    /// The same with those that are not committed yet.
    pub fn sequenced(&self, queue: QueueKey) -> Bounds {
        self.core.ledger.log.queues.bounds(queue)
    }

    /// Every queue that has ever had a message.
    pub fn queues(&self) -> impl Iterator<Item = QueueKey> {
        self.core.ledger.log.queues.0.keys().copied()
    }

    /// Must pass before anything is logged in this turn.
    pub fn admit_change(&self) -> Result<(), WriteError> {
        match &self.core.stopped {
            Some(error) => Err(error.clone()),
            None if !self.core.replication.is_master => Err(WriteError::NotMaster),
            None if self.core.replication.is_short => Err(WriteError::TooFewReplicas),
            None if self.backlog() > MAX_BACKLOG_BYTES => Err(WriteError::Overloaded),
            None => Ok(()),
        }
    }

    /// Must pass before a message is appended in this turn. A full disk takes changes of state, but no messages.
    pub fn admit_messages(&self) -> Result<(), WriteError> {
        self.admit_change()?;
        self.store.reserve.check()?;
        self.core.replication.refusal.clone().map_or(Ok(()), Err)?;
        self.core.blocked.clone().map_or(Ok(()), |reason| Err(WriteError::Blocked(reason)))
    }

    /// Whether senders should go on. If not, [`Store::room`] waits until they should.
    pub fn has_room(&self) -> bool {
        self.backlog() < BACKLOG_BYTES && self.core.ledger.unsealed.len() < MAX_UNSEALED
            || self.admit_messages().is_err()
    }

    pub(crate) fn wait_for_room(&mut self) -> Option<Signal> {
        (!self.has_room()).then(|| wait_in(&mut self.core.waiters.room))
    }

    /// The bytes that are sequenced and not committed.
    pub fn backlog(&self) -> usize {
        ((self.core.end - self.store.commit_point()) % SKIP_DISTANCE) as usize
    }

    pub fn append(&mut self, queue: QueueKey, payload: Payload<'_>, now: Timestamp) -> Placed {
        self.enqueue(kind::MESSAGE, self.place(queue, 1, now), payload, &[])
    }

    pub fn append_batch(
        &mut self,
        queue: QueueKey,
        batch: Batch<'_>,
        summary: &Summary,
        now: Timestamp,
    ) -> Placed {
        let payload = Payload { bytes: batch.bytes(), crc: summary.crc, digest: summary.digest() };
        self.enqueue(kind::BATCH, self.place(queue, batch.count(), now), payload, &summary.trailer)
    }

    fn place(&self, queue: QueueKey, count: u32, now: Timestamp) -> Place {
        let log = &self.core.ledger.log;
        Place { queue, offset: log.queues.bounds(queue).next, count, time: now.max(log.last_time) }
    }

    fn enqueue(&mut self, kind: u16, place: Place, payload: Payload<'_>, trailer: &[u8]) -> Placed {
        let envelope = Envelope { kind, place: Some(place), hold: None, payload_crc: payload.crc };
        let position = self.push(envelope, payload.bytes, trailer);
        let core = &mut *self.core;
        core.ledger.add_message(position, (core.end - position) as usize, &place, payload.digest);
        core.waiters.message_sequenced(place.queue, payload.digest.tag, core.end);
        Placed { offset: place.offset, position }
    }

    /// Puts a message that is meant for `queue` on a shelf, and returns its record's position.
    pub fn hold(
        &mut self,
        queue: QueueKey,
        mut hold: Hold,
        payload: Payload<'_>,
        now: Timestamp,
    ) -> LogPosition {
        let position = self.next_position();
        if hold.rank.first == LogPosition(0) {
            hold.rank.first = position;
        }
        let ledger = &self.core.ledger;
        let offset = QueueOffset(ledger.open_index.next_number(hold.shelf).into());
        let place = Place { queue, offset, count: 1, time: now.max(ledger.log.last_time) };
        let envelope =
            Envelope { kind: kind::HELD, place: Some(place), hold: Some(hold), payload_crc: payload.crc };
        self.push(envelope, payload.bytes, &[]);
        let core = &mut *self.core;
        core.ledger.add_held(position, (core.end - position) as usize, &place, &hold, payload.digest);
        position
    }

    /// Gives a message the next offset of `topic`'s queue 0, and holds it until it is settled.
    pub fn append_dead_letter(&mut self, topic: TopicId, payload: Payload<'_>, now: Timestamp) -> Placed {
        let (queue, log) = (QueueKey { topic, ..QueueKey::default() }, &self.core.ledger.log);
        let (offset, now) = (log.queues.bounds(queue).next, now.max(log.last_time));
        let hold = Hold::new(Shelf::of_topic(Purpose::DeadLetter, topic), offset.0, now);
        let position = self.hold(queue, hold, payload, now);
        let core = &mut *self.core;
        core.waiters.message_sequenced(queue, payload.digest.tag, core.end);
        Placed { offset, position }
    }

    pub fn is_unsettled(&self, ticket: Ticket) -> bool {
        self.core.ledger.log.shelves.holds(ticket)
    }

    /// False only if no fate of the message at `first` was logged at or after `since`. So what was read
    /// of its fates, once the commit point had reached `since`, is all there is.
    pub fn may_have_fate_since(&self, first: LogPosition, since: LogPosition) -> bool {
        let (hash, mut indexes) =
            (KeyRow::hash_of_fate(first), self.core.ledger.indexes_in_memory().peekable());
        indexes.peek().is_some_and(|(oldest, _)| *oldest > since)
            || indexes.any(|(base, index)| {
                index.keys_from(since.max(base) - base).iter().any(|row| row.hash == hash)
            })
    }

    /// `None` if the shelf is empty.
    pub fn stock(&self, shelf: Shelf) -> Option<Stock> {
        self.core.ledger.log.shelves.stock(shelf)
    }

    /// The shelves for `purpose` that are not empty, in order.
    pub fn stocks(&self, purpose: Purpose) -> impl Iterator<Item = (Shelf, Stock)> {
        self.core.ledger.log.shelves.stocks(purpose)
    }

    /// Takes a record off its shelf. `next` is the record that this turn has made of it.
    pub fn settle(&mut self, held: &Held, outcome: Outcome, next: Option<LogPosition>, now: Timestamp) {
        assert!(self.is_unsettled(held.ticket), "{:?} is settled already", held.ticket);
        self.log_fate(Fate {
            first: held.hold.rank.first,
            outcome,
            at: now,
            settles: Some(held.ticket),
            next,
        });
    }

    /// Settles a record by making the next one of the same message.
    pub fn hold_again(
        &mut self,
        held: &Held,
        outcome: Outcome,
        hold: Hold,
        payload: Payload<'_>,
        now: Timestamp,
    ) {
        let copy = self.hold(held.queue, hold, payload, now);
        self.settle(held, outcome, Some(copy), now);
    }

    pub fn log_fate(&mut self, mut fate: Fate) {
        fate.at = fate.at.max(self.core.ledger.log.last_time);
        let position = self.push_change(kind::FATE, &codec::encode(&fate));
        let core = &mut *self.core;
        *core.outcomes.entry(fate.outcome.word()).or_default() += 1;
        core.ledger.add_fate(position, (core.end - position) as usize, &fate);
    }

    /// Logs a change of state, and applies it.
    pub fn log(&mut self, record: S::Record) {
        self.push_change(kind::STATE, &codec::encode(&record));
        self.core.ledger.state.apply(record);
    }

    /// Forgets a topic's queues and shelves. Their messages stay in the log, unreachable, until they are trimmed.
    pub fn drop_queues(&mut self, topic: TopicId) {
        self.control(Control::DropQueues(topic));
        self.interrupt(topic);
    }

    /// Leaves a gap in a queue, so that its next message gets an offset of at least `next`.
    pub fn skip_to(&mut self, queue: QueueKey, next: QueueOffset) {
        let bounds = Bounds { next, ..self.sequenced(queue) };
        self.control(Control::Queues(vec![(queue, bounds)]));
    }

    /// Fires once a message at or past `offset` is committed, and may have one of these tags.
    pub fn watch(&mut self, queue: QueueKey, offset: QueueOffset, tags: Option<Arc<[u32]>>) -> Signal {
        let core = &mut *self.core;
        match core.ledger.log.queues.0.get(&queue).filter(|found| found.bounds.next > offset) {
            None => core.waiters.for_message(queue, tags),
            Some(found) if found.last_position >= self.store.commit_point() => {
                core.waiters.for_commit(found.last_position + 1)
            }
            // A signal with no sender is ready at once.
            Some(_) => futures_channel::oneshot::channel().1,
        }
    }

    /// Makes [`Self::end`] commit only if this broker is still the master, for an answer that logs nothing
    /// and that a deposed one must not give.
    pub fn prove_mastery(&mut self) -> Result<(), WriteError> {
        if self.core.replication.replicated != ALONE {
            self.admit_change()?;
            self.frame();
        }
        Ok(())
    }

    /// Ends every [`watch`](Self::watch) on a topic's queues.
    pub fn interrupt(&mut self, topic: TopicId) {
        self.core.waiters.interrupt(|queue| queue.topic == topic);
    }

    /// Logs all the live state again, so that the log before this point is not needed to rebuild it.
    pub fn log_snapshot(&mut self) {
        let log = &self.core.ledger.log;
        let epoch = Control::Epoch { epoch: log.epoch(), feature_level: log.feature_level };
        let mut queues: Vec<_> = log.queues.0.iter().map(|(key, queue)| (*key, queue.bounds)).collect();
        queues.sort_unstable_by_key(|(key, _)| *key);
        let chunks = queues.chunks(QUEUES_PER_RECORD).map(|chunk| Control::Queues(chunk.into()));
        let controls =
            [epoch].into_iter().chain(chunks).map(|control| (kind::CONTROL, codec::encode(&control)));
        let changes = self.state().snapshot().into_iter().map(|record| (kind::STATE, codec::encode(&record)));
        for (kind, payload) in controls.chain(changes) {
            // Only the trim after it relies on a snapshot, so it need not be one frame.
            if self.core.groups.back().is_some_and(|group| group.buffer.len() > BACKLOG_BYTES) {
                self.start_frame();
            }
            self.push_change(kind, &payload);
        }
    }

    pub(crate) fn log_trim(&mut self, before: LogPosition, starts: &[(QueueKey, QueueOffset)]) {
        starts.chunks(QUEUES_PER_RECORD).for_each(|chunk| self.control(Control::QueueStarts(chunk.into())));
        self.control(Control::Trim { before });
    }

    pub(crate) fn control(&mut self, control: Control) {
        self.push_change(kind::CONTROL, &codec::encode(&control));
        self.core.ledger.apply(control);
    }

    /// Ends the open segment.
    pub(crate) fn roll(&mut self) {
        self.end_segment(flag::LAST);
    }

    /// Leaves out every position before `past`.
    pub(crate) fn skip_past(&mut self, past: LogPosition) {
        while self.end() < past {
            self.end_segment(flag::LAST | flag::skipping(past - self.end()));
        }
    }

    fn end_segment(&mut self, flags: u16) {
        self.frame().flags = flags;
        let core = &mut *self.core;
        let end = core.end;
        core.end = end + flag::skipped(flags);
        core.ledger.roll(end, core.end);
        self.start_frame();
    }

    /// The frame that is gathering.
    pub(crate) fn frame(&mut self) -> &mut Group {
        self.has_logged = true;
        if self.core.groups.is_empty() {
            self.start_frame();
        }
        self.core.groups.back_mut().expect("one was just started")
    }

    pub(crate) fn start_frame(&mut self) {
        let core = &mut *self.core;
        let mut group = Group::new(core);
        group.buffer.resize(group.lead() + FrameHeader::BYTES);
        core.groups.push_back(group);
        core.end = core.end + FrameHeader::BYTES as u64;
    }

    fn push_change(&mut self, kind: u16, payload: &[u8]) -> LogPosition {
        let envelope = Envelope { kind, place: None, hold: None, payload_crc: crc32fast::hash(payload) };
        self.push(envelope, payload, &[])
    }

    /// Where the next record will be. A segment is rolled only before the first record of a turn.
    fn next_position(&mut self) -> LogPosition {
        let ledger = &self.core.ledger;
        let open_bytes = self.core.end - ledger.log.open_base;
        if !self.has_logged
            && (open_bytes >= self.store.options.roll_at_bytes(self.keeping().max_bytes)
                || ledger.open_index.is_full())
        {
            self.roll();
        }
        self.frame();
        self.core.end
    }

    fn push(&mut self, envelope: Envelope, payload: &[u8], trailer: &[u8]) -> LogPosition {
        let position = self.next_position();
        let core = &mut *self.core;
        let group = core.groups.back_mut().expect("a frame is gathering");
        let mut head = [0; Envelope::HELD_BYTES];
        let length = envelope.encode(position, payload.len() + trailer.len(), &mut head);
        group.body_crc.update(&head[..4]);
        group.buffer.extend(&head[..length]);
        group.buffer.extend(payload);
        group.buffer.extend(trailer);
        core.end = position + (length + payload.len() + trailer.len()) as u64;
        position
    }
}

impl<S> Drop for Sequencer<'_, S> {
    fn drop(&mut self) {
        if self.has_logged {
            if std::thread::panicking() {
                // Half a turn must not reach the disk, and recovery mends what is in memory.
                std::process::abort();
            }
            self.ringing = Some(Ringing(&self.store.wake_writer));
        }
    }
}
