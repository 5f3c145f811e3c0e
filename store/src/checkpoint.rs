//! A checkpoint is the ledger as of the start of a segment. Recovery loads one, and replays from there.
//!
//! There are two files, written in turn, so a crash spoils at most one. A checkpoint is written only once
//! its segment's first frame is durable and committed. One that cannot be read, for any reason, is simply not used.

use std::io;

use apogee_common::{LogPosition, codec};

use crate::disk::Disk;
use crate::format::{seal, unseal};
use crate::ledger::{Ledger, Log};
use crate::{State, layout};

pub(crate) const VERSION: u64 = 5;

pub(crate) fn encode<S: State>(ledger: &Ledger<S>) -> Vec<u8> {
    seal(VERSION, codec::encode(&(ledger.log_id, &ledger.log, ledger.state.snapshot())))
}

fn decode<S: State>(bytes: &[u8]) -> Option<Ledger<S>> {
    let (log_id, log, records): (u64, Log, Vec<S::Record>) =
        codec::decode_large(unseal(VERSION, bytes)?).ok()?;
    if !log.is_plausible() || !records.iter().all(S::is_plausible) {
        return None;
    }
    let mut state = S::default();
    records.into_iter().for_each(|record| state.apply(record));
    Some(Ledger { log_id, log, state, ..Ledger::default() })
}

/// Where each of the two checkpoints stands, if it is sound.
#[derive(Default)]
pub(crate) struct Checkpoints(pub [Option<LogPosition>; 2]);

impl Checkpoints {
    /// Also returns the newer checkpoint's ledger. Those of a log other than `log_id` do not count.
    pub fn load<S: State>(disk: &dyn Disk, log_id: Option<u64>) -> io::Result<(Self, Option<Ledger<S>>)> {
        let mut ledgers = [None, None];
        for (name, ledger) in layout::CHECKPOINTS.iter().zip(&mut ledgers) {
            let found = disk.read(name)?.and_then(|bytes| decode::<S>(&bytes));
            *ledger = found.filter(|found| log_id.is_none_or(|id| id == found.log_id));
        }
        let positions = ledgers.each_ref().map(|ledger| ledger.as_ref().map(|ledger| ledger.log.open_base));
        Ok((Self(positions), ledgers.into_iter().flatten().max_by_key(|ledger| ledger.log.open_base)))
    }

    fn older(&self) -> usize {
        usize::from(self.0[1] < self.0[0])
    }

    /// Replaces the older checkpoint. If its sync fails it counts as unsound, and is written anew.
    pub fn write(&mut self, disk: &dyn Disk, position: LogPosition, bytes: &[u8]) -> io::Result<()> {
        let slot = self.older();
        self.0[slot] = None;
        disk.write(layout::CHECKPOINTS[slot], bytes)?.sync()?;
        disk.sync_folder("")?;
        self.0[slot] = Some(position);
        Ok(())
    }

    /// Copies the newer checkpoint over the older if only the newer is at or past `position`. Returns
    /// whether both are, so that neither needs the log before it.
    pub fn bring_past(&mut self, disk: &dyn Disk, position: LogPosition) -> io::Result<bool> {
        let (older, newer) = (self.older(), 1 - self.older());
        if let Some(newest) = self.0[newer]
            && newest >= position
            && self.0[older] < Some(position)
            && let Some(bytes) = disk.read(layout::CHECKPOINTS[newer])?
        {
            self.write(disk, newest, &bytes)?;
        }
        Ok(self.0.iter().all(|at| *at >= Some(position)))
    }
}
