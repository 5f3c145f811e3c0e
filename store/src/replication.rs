//! A store's part in a broker set: it copies the master's frames, or writes its own and learns who has them.
//!
//! Invariant: the commit point never passes what this replica has written, nor what it was told that the
//! others have. A store only ever goes from slave to master. To go back, it is stopped and opened again.

use apogee_common::LogPosition;
use apogee_common::cluster::{History, level};

use crate::format::{Control, MAX_NUMBER, flag};
use crate::recovery::End;
use crate::scan::{BROKEN_CHAIN, Frame, follows};
use crate::sequencer::{BACKLOG_BYTES, Group, MAX_UNSEALED};
use crate::store::Core;
use crate::waiters::wait_in;
use crate::{Error, State, Store, WriteError};

/// For [`Store::set_replicated`], when there is nobody to wait for.
pub const ALONE: LogPosition = LogPosition(u64::MAX);

pub(crate) struct Replication {
    pub is_master: bool,
    /// Frames before this have their headers, and can be sent to slaves.
    pub sealed: LogPosition,
    /// This replica may acknowledge all before this.
    pub written: LogPosition,
    /// The others have all before this. A slave has the master's word for it.
    pub replicated: LogPosition,
    pub is_short: bool,
    /// Why the set takes no messages, though it takes changes of state.
    pub refusal: Option<WriteError>,
    /// What the next frame that is copied has to name.
    link: Option<u32>,
}

impl Replication {
    pub fn new(end: &End) -> Self {
        Self {
            is_master: false,
            sealed: end.position,
            written: end.position,
            replicated: end.commit,
            is_short: false,
            refusal: None,
            link: end.link,
        }
    }
}

impl<S: State> Store<S> {
    pub fn history(&self) -> History {
        let core = self.core.lock();
        History { epochs: core.ledger.log.epochs.clone(), end: core.end }
    }

    /// The log's last epoch, and its end.
    pub fn tip(&self) -> (u64, LogPosition) {
        let core = self.core.lock();
        (core.ledger.log.epoch(), core.end)
    }

    /// How much of the retained log follows `position`, without what was skipped.
    pub fn bytes_after(&self, position: LogPosition) -> u64 {
        let core = self.core.lock();
        let log = &core.ledger.log;
        let closed = log.closed.iter().rev().map(|segment| segment.base..segment.base + segment.bytes);
        let later = std::iter::once(log.open_base..core.end)
            .chain(closed)
            .take_while(|segment| segment.end > position);
        later.map(|segment| segment.end - segment.start.max(position)).sum()
    }

    /// This replica may acknowledge all before this.
    pub fn written(&self) -> LogPosition {
        self.core.lock().replication.written
    }

    /// Makes it the master, and logs the epoch. It leaves out every position before `past`. Nothing commits
    /// until [`Self::set_replicated`] allows it.
    pub fn lead(&self, epoch: u64, past: LogPosition) {
        let mut turn = self.sequencer();
        let core = &mut *turn.core;
        assert!(epoch > core.ledger.log.epoch(), "epoch {epoch} after {}", core.ledger.log.epoch());
        core.ledger.log.epochs.push((epoch, core.end));
        core.replication.is_master = true;
        core.replication.replicated = self.commit_point();
        turn.start_frame();
        if turn.end() < past {
            tracing::warn!("messages that were acknowledged may be lost; their positions are skipped");
        }
        turn.skip_past(past);
        let feature_level = turn.core.ledger.log.feature_level.max(level::FIRST);
        turn.control(Control::Epoch { epoch, feature_level });
    }

    /// Logs a higher feature level. From then on a binary that lacks it cannot open the log.
    pub fn raise_level(&self, feature_level: u32) {
        let mut turn = self.sequencer();
        let log = &turn.core.ledger.log;
        if feature_level > log.feature_level && turn.admit_change().is_ok() {
            let epoch = log.epoch();
            turn.control(Control::Epoch { epoch, feature_level });
        }
    }

    /// Stops for good: nothing more is logged or copied, and whoever waits for a commit is refused.
    pub fn resign(&self) {
        let mut core = self.core.lock();
        core.stopped.get_or_insert(WriteError::NotMaster);
        core.replication.is_master = false;
        core.waiters.interrupt_all();
    }

    /// Says how far the commit point may go, as far as the other replicas are concerned.
    pub fn set_replicated(&self, position: LogPosition) {
        let mut core = self.core.lock();
        if std::mem::replace(&mut core.replication.replicated, position) < position {
            self.advance_commit(core);
        }
    }

    /// While too few replicas are in sync, changes are refused, and so is each wait for a commit.
    pub fn set_short(&self, is_short: bool) {
        let mut core = self.core.lock();
        if std::mem::replace(&mut core.replication.is_short, is_short) != is_short {
            core.waiters.interrupt_all();
        }
    }

    /// Changes of state are taken all the same.
    pub fn refuse_messages(&self, refusal: Option<WriteError>) {
        self.core.lock().replication.refusal = refusal;
    }

    /// Whether the disk has only the reserve left.
    pub fn is_full(&self) -> bool {
        self.reserve.check().is_err()
    }

    /// Checks and applies the master's frames, and hands them to the writer. The frame after them begins at `next`.
    pub fn copy(&self, position: LogPosition, bytes: &[u8], next: LogPosition) -> Result<(), Error> {
        let refused = |reason| Error::BadCopy { position, reason };
        let frames = Frame::all_in(position, bytes, self.log_id).map_err(refused)?;
        let (first, last) = (&frames[0], &frames[frames.len() - 1]);
        let mut guard = self.core.lock();
        let core = &mut *guard;
        if let Some(error) = &core.stopped {
            return Err(error.clone().into());
        }
        assert!(!core.replication.is_master, "a master copies nothing");
        if position != core.end || last.next(Some(next)) != next || next < last.end() {
            return Err(refused("they are not the next"));
        } else if next.0 >= MAX_NUMBER || last.end() - core.ledger.log.open_base > u32::MAX.into() {
            return Err(refused("they lead past the end of any segment"));
        } else if !follows(&first.header, core.replication.link) {
            return Err(refused(BROKEN_CHAIN));
        }
        let mut group = core
            .groups
            .pop_back_if(|group| group.flags & flag::LAST == 0)
            .unwrap_or_else(|| Group::new(core));
        group.buffer.extend(bytes);
        group.copied = Some((last.crc, next));
        // One frame that has to be synced makes the whole group so.
        let is_new = group.position == position;
        let is_at_risk = (is_new || group.flags & flag::AT_RISK != 0)
            && frames.iter().all(|frame| frame.header.has(flag::AT_RISK));
        group.flags = last.header.flags & flag::LAST | if is_at_risk { flag::AT_RISK } else { 0 };
        let mut keys = Vec::new();
        if let Err(error) = frames.iter().try_for_each(|frame| core.ledger.replay(frame, next, &mut keys)) {
            // Part of them is applied, so the ledger no longer matches any log.
            core.stopped = Some(WriteError::Closed);
            return Err(error);
        }
        core.groups.push_back(group);
        (core.end, core.replication.link) = (next, last.link());
        drop(guard);
        self.wake_writer.ring();
        Ok(())
    }

    /// Waits until more can be copied without memory growing.
    pub async fn room_to_copy(&self) {
        self.wait_until(
            |core| &mut core.waiters.room,
            |core| {
                // A segment is sealed only once it is committed, and that may take what is copied next.
                let sealable =
                    core.ledger.unsealed.iter().filter(|next| next.next_base < self.commit_point());
                core.groups.iter().map(|group| group.buffer.len()).sum::<usize>() < BACKLOG_BYTES
                    && sealable.count() < MAX_UNSEALED
            },
        )
        .await;
    }

    /// Waits until this replica has written something past `position`.
    pub async fn written_past(&self, position: LogPosition) {
        self.wait_until(|core| &mut core.waiters.written, |core| core.replication.written > position).await;
    }

    /// Waits until the frame at `position` can be sent to a slave.
    pub async fn sealed_past(&self, position: LogPosition) {
        self.wait_until(|core| &mut core.waiters.sealed, |core| core.replication.sealed > position).await;
    }

    async fn wait_until(
        &self,
        list: fn(&mut Core<S>) -> &mut Vec<futures_channel::oneshot::Sender<()>>,
        is_met: impl Fn(&Core<S>) -> bool,
    ) {
        loop {
            let signal = {
                let mut core = self.core.lock();
                if is_met(&core) {
                    return;
                }
                wait_in(list(&mut core))
            };
            let _ = signal.await;
        }
    }
}
