//! Makes frames durable, one write and one fdatasync each, and moves the commit point.
//!
//! Invariant: a segment's file is created only once the segment before it is durable to its last frame.
//! A failed write is tried again, as we still hold its bytes. A failed sync is final: the kernel has
//! dropped what it could not write, and would report success the next time.

use std::io;
use std::sync::Arc;

use apogee_common::LogPosition;
use futures_channel::oneshot::Sender;

use crate::aligned::{Aligned, BLOCK};
use crate::disk::{Access, File};
use crate::format::{FORMAT_VERSION, FrameHeader, flag};
use crate::sequencer::Group;
use crate::{Flush, State, Store, WriteError, layout};

/// Overwriting a block costs half as much as adding one. So a frame under the first size that reaches the
/// end of its file brings the second size of zeros along, for the small frames after it to land on.
const SMALL_FRAME_BYTES: usize = 32 << 10;
const ZEROS_AHEAD_BYTES: u64 = 256 << 10;
/// With [`Flush::Async`], the most that is written between syncs.
const MAX_UNSYNCED_BYTES: u64 = 64 << 20;
/// Larger buffers are freed after use.
const MAX_KEPT_BUFFER_BYTES: usize = 2 << 20;
const MAX_KEPT_BUFFERS: usize = 4;

struct OpenFile {
    base: LogPosition,
    file: Arc<dyn File>,
    size: u64,
}

pub struct Writer<S> {
    store: Arc<Store<S>>,
    open: Option<OpenFile>,
    /// The bytes of the last block written, which the next write has to repeat.
    partial_block: Vec<u8>,
    previous_crc: u32,
    written_to: LogPosition,
    synced_to: LogPosition,
    /// The end of the last frame written that has records or begins a segment.
    content_to: LogPosition,
    /// The `synced_to` of the last frame written.
    vouched_to: LogPosition,
    /// A frame whose write failed.
    unwritten: Option<Group>,
    failure: Option<WriteError>,
    closing: bool,
    ready: Vec<Sender<()>>,
}

impl<S: State> Writer<S> {
    /// Carries on from a log that is durable up to the store's end.
    pub(crate) fn new(store: Arc<Store<S>>, partial_block: Vec<u8>, previous_crc: u32) -> Self {
        let end = store.commit_point();
        Self {
            store,
            open: None,
            partial_block,
            previous_crc,
            written_to: end,
            synced_to: end,
            content_to: end,
            vouched_to: end,
            unwritten: None,
            failure: None,
            closing: false,
            ready: Vec::new(),
        }
    }

    /// Commits the frames that wait, until there are none. After an error other than
    /// [`WriteError::Failed`], call it again.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        while self.step()? {}
        Ok(())
    }

    /// Commits one frame, if one waits.
    pub(crate) fn step(&mut self) -> Result<bool, WriteError> {
        self.check_sound()?;
        let mut core = self.store.core.lock();
        let Some(mut group) = self.unwritten.take().or_else(|| core.groups.pop_front()) else {
            return Ok(false);
        };
        drop(core);
        let frame = group.lead()..group.buffer.len();
        if let Err(error) = self.write(&mut group) {
            group.buffer.resize(frame.end);
            self.unwritten = Some(group);
            return Err(error);
        }
        let ends_segment = group.flags & flag::LAST != 0;
        let is_due = self.written_to - self.synced_to.max(group.segment) >= MAX_UNSYNCED_BYTES;
        if self.store.options.flush == Flush::BeforeAck || ends_segment || is_due {
            self.sync()?;
        }
        self.partial_block.clear();
        if ends_segment {
            self.open = None;
        } else {
            self.partial_block.extend_from_slice(&group.buffer[frame.end - frame.end % BLOCK..frame.end]);
        }
        let free_buffer = self.store.tail.lock().push(group.position, group.buffer, frame);
        self.commit(free_buffer);
        Ok(true)
    }

    /// Whether [`Self::rest`] has anything to do.
    pub(crate) fn needs_rest(&self) -> bool {
        self.vouched_to < self.content_to
    }

    /// Makes all that is written durable, and adds a frame that says so. Only then can recovery tell
    /// damage to the last records from a torn write. Call it on going idle.
    pub fn rest(&mut self) -> Result<(), WriteError> {
        self.flush()?;
        if self.needs_rest() || self.closing {
            self.sync()?;
            self.store.sequencer().frame();
            self.flush()?;
            self.sync()?;
        }
        Ok(())
    }

    /// Refuses further writes, and ends the log with a frame that says nothing is at risk.
    pub fn close(mut self) -> Result<(), WriteError> {
        self.store.core.lock().stopped.get_or_insert(WriteError::Closed);
        self.flush()?;
        self.closing = true;
        self.rest()?;
        if let Some(open) = &self.open {
            // Only tidiness: recovery cuts off whatever follows the last frame.
            let _ = open.file.truncate(self.written_to - open.base);
        }
        Ok(())
    }

    fn check_sound(&self) -> Result<(), WriteError> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn sync(&mut self) -> Result<(), WriteError> {
        self.check_sound()?;
        if let Some(open) = self.open.as_ref().filter(|_| self.synced_to < self.written_to) {
            open.file.sync().map_err(|error| self.failure.insert(self.store.fail(&error)).clone())?;
            self.synced_to = self.written_to;
            if self.store.options.flush == Flush::Async {
                self.store.core.lock().synced_to = self.content_to;
            }
        }
        Ok(())
    }

    fn write(&mut self, group: &mut Group) -> Result<(), WriteError> {
        if self.open.is_none() {
            let open = self.with_space(|| self.open_segment(group))?;
            let synced = self.store.disk.sync_folder(layout::LOG);
            synced.map_err(|error| self.failure.insert(self.store.fail(&error)).clone())?;
            self.open = Some(open);
        }
        let (lead, length) = (group.lead(), group.buffer.len() - group.lead());
        let at_risk = self.store.options.flush == Flush::Async && !self.closing;
        let header = FrameHeader {
            version: FORMAT_VERSION,
            flags: group.flags | if at_risk { flag::AT_RISK } else { 0 },
            length: length as u32,
            log_id: self.store.log_id,
            epoch: group.epoch,
            commit: self.store.commit_point(),
            synced_to: self.synced_to,
            previous_crc: self.previous_crc,
            body_crc: group.body_crc.clone().finalize(),
        };
        group.buffer[..lead].copy_from_slice(&self.partial_block);
        let crc = header.encode(group.position, &mut group.buffer[lead..]);

        let open = self.open.as_ref().expect("it was just opened");
        let at = group.position - group.segment - lead as u64;
        let mut end = at + group.buffer.len().next_multiple_of(BLOCK) as u64;
        if end > open.size && length < SMALL_FRAME_BYTES && self.store.reserve.check().is_ok() {
            end +=
                ZEROS_AHEAD_BYTES.min(self.store.options.roll_at_bytes() / 2).next_multiple_of(BLOCK as u64);
        }
        group.buffer.resize((end - at) as usize);
        self.with_space(|| open.file.write_at(&group.buffer, at))?;

        let open = self.open.as_mut().expect("it was just opened");
        open.size = open.size.max(end);
        (self.previous_crc, self.vouched_to) = (crc, self.synced_to);
        self.written_to = group.position + length as u64;
        if length > FrameHeader::BYTES || group.position == group.segment {
            self.content_to = self.written_to;
        }
        Ok(())
    }

    fn open_segment(&self, group: &Group) -> io::Result<OpenFile> {
        let (disk, name) = (&*self.store.disk, layout::segment(group.segment));
        if group.position == group.segment {
            self.store.spare.move_to(disk, &name)?;
        }
        let file = disk.open(&name, Access::DirectWrite)?;
        Ok(OpenFile { base: group.segment, size: file.size()?, file })
    }

    /// Runs `attempt`; on a full disk, once more with the reserve given up.
    fn with_space<T>(&self, attempt: impl Fn() -> io::Result<T>) -> Result<T, WriteError> {
        let result =
            attempt().or_else(|error| if self.store.make_space(&error) { attempt() } else { Err(error) });
        result.map_err(|error| {
            let mut core = self.store.core.lock();
            core.blocked = Some(error.to_string());
            core.waiters.room.clear();
            WriteError::Blocked(error.to_string())
        })
    }

    fn commit(&mut self, free_buffer: Option<Aligned>) {
        let mut core = self.store.core.lock();
        core.blocked = None;
        if self.synced_to == self.written_to {
            core.synced_to = self.content_to;
        }
        if !core.ledger.unsealed.is_empty() {
            self.store.wake_maintenance.notify_one();
        }
        if core.used_buffers.len() < MAX_KEPT_BUFFERS {
            core.used_buffers.extend(free_buffer.filter(|buffer| buffer.capacity() <= MAX_KEPT_BUFFER_BYTES));
        }
        self.store.set_commit_point(&mut core, self.written_to);
        core.waiters.reached(self.written_to, &mut self.ready);
        drop(core);
        for waiter in self.ready.drain(..) {
            let _ = waiter.send(());
        }
    }
}
