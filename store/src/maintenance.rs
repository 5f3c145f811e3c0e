//! The slow work that is kept off the write path: sealing, checkpoints, retention and upkeep.
//!
//! Nothing acknowledged depends on it, so whatever fails here is simply tried again.

use std::sync::Arc;
use std::time::Duration;

use apogee_common::{LogPosition, Timestamp};

use crate::checkpoint::Checkpoints;
use crate::disk::Access;
use crate::index::SealedIndex;
use crate::retention::Retention;
use crate::witness::Witness;
use crate::{Error, State, Store, layout};

/// A sweep visits every held poll, under the sequencer's lock.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub struct Maintenance<S> {
    store: Arc<Store<S>>,
    checkpoints: Checkpoints,
    retention: Retention,
    /// Segments whose index has not been looked at since the start.
    unchecked: Vec<LogPosition>,
    witnessed: LogPosition,
    swept_at: Timestamp,
    /// The log's end when it was last seen to move, and when that was.
    activity: (LogPosition, Timestamp),
}

impl<S: State> Maintenance<S> {
    pub(crate) fn new(store: Arc<Store<S>>, checkpoints: Checkpoints) -> Self {
        let core = store.core.lock();
        let unchecked = core.ledger.log.closed.iter().map(|segment| segment.base).collect();
        drop(core);
        Self {
            store,
            checkpoints,
            retention: Retention::default(),
            unchecked,
            witnessed: LogPosition(0),
            swept_at: Timestamp(0),
            activity: Default::default(),
        }
    }

    /// Does a little of each job that is due. Returns whether there is more to do right away.
    pub fn step(&mut self, now: Timestamp) -> Result<bool, Error> {
        // On a full disk the jobs that free space must run even though others fail.
        let results = [
            self.seal(),
            self.retention.trim(&self.store, now),
            self.retention.delete(&self.store, &mut self.checkpoints),
            self.upkeep(now),
        ];
        results.into_iter().try_fold(false, |busy, result| {
            if let Err(Error::Io(error)) = &result {
                self.store.make_space(error);
            }
            Ok(busy | result?)
        })
    }

    /// Writes the index and the checkpoint of the oldest closed segment that has none.
    pub(crate) fn seal(&mut self) -> Result<bool, Error> {
        let (store, disk) = (&self.store, &*self.store.disk);
        let core = store.core.lock();
        let safe_to = core.synced_to.min(store.commit_point());
        let oldest = core.ledger.unsealed.front().filter(|oldest| oldest.next_base < safe_to);
        let Some(unsealed) = oldest.cloned() else { return Ok(false) };
        drop(core);
        let segment = unsealed.segment;
        {
            let _writing = store.segments.writing.lock();
            // The file may have had zeros ahead, or an earlier life.
            let file = disk.open(&layout::segment(segment.base), Access::Write)?;
            file.truncate(segment.bytes.min(file.size()?))?;
            SealedIndex::write(disk, store.log_id, segment.base, &unsealed.index, None)?;
        }
        self.checkpoints.write(disk, unsealed.next_base, &unsealed.checkpoint)?;
        let mut core = store.core.lock();
        core.ledger.unsealed.pop_front();
        core.waiters.room.clear();
        Ok(true)
    }

    fn upkeep(&mut self, now: Timestamp) -> Result<bool, Error> {
        let (store, disk) = (&self.store, &*self.store.disk);
        if store.reserve.take(disk)? {
            tracing::info!("the disk has room again, and sends are accepted");
        }
        let mut core = store.core.lock();
        if !(self.swept_at..self.swept_at + SWEEP_INTERVAL).contains(&now) {
            core.waiters.sweep();
            self.swept_at = now;
        }
        let (end, open_bytes) = (core.end, core.end - core.ledger.log.open_base);
        let unchecked = self.unchecked.pop();
        let to_check = unchecked.filter(|base| core.ledger.is_sealed(*base));
        drop(core);
        self.witness()?;
        let (store, disk) = (&self.store, &*self.store.disk);
        self.checkpoints.bring_past(disk, LogPosition(0))?;
        if let Some(base) = to_check {
            store.segments.check_index(base)?;
        }
        if self.activity.0 != end {
            self.activity = (end, now);
        }
        // A broker that has not filled half a segment is in no hurry, and gets no spare to waste its disk.
        let segment_bytes = store.options.roll_at_bytes(store.sequencer().keeping().max_bytes);
        let wants_spare = now.since(self.activity.1).as_secs() >= 1
            && open_bytes > segment_bytes / 2
            && store.reserve.check().is_ok()
            && disk.free_bytes()? / 4 > segment_bytes;
        Ok(wants_spare && store.spare.prewrite(disk, segment_bytes)? || unchecked.is_some())
    }

    /// Notes how much of the log is durable.
    pub fn witness(&mut self) -> Result<(), Error> {
        let synced_to = self.store.core.lock().synced_to;
        if synced_to > self.witnessed {
            Witness { log_id: self.store.log_id, synced_to }.save(&*self.store.disk)?;
            self.witnessed = synced_to;
        }
        Ok(())
    }
}
