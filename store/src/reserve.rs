//! Space that is held back, so that a full disk stops sends and nothing else.
//!
//! When a write finds the disk full, the reserve is given up. That lets what was already sequenced be
//! written, and offsets, deletions and trims after it. Sends are refused until it can be taken again.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::disk::{Access, Disk};
use crate::{State, Store, WriteError, layout};

pub(crate) struct Reserve {
    bytes: u64,
    held: AtomicBool,
    changing: Mutex<()>,
}

impl Reserve {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, held: AtomicBool::new(false), changing: Mutex::default() }
    }

    /// More than the reserve itself, or the very next send would fill the disk again.
    fn needed_bytes(&self) -> u64 {
        self.bytes + self.bytes / 4
    }

    pub fn check(&self) -> Result<(), WriteError> {
        if self.held.load(Ordering::Relaxed) {
            Ok(())
        } else {
            Err(WriteError::Full(self.needed_bytes() >> 20))
        }
    }

    /// Takes the reserve if it is not held and there is room. Returns whether this call took it.
    pub fn take(&self, disk: &dyn Disk) -> io::Result<bool> {
        let _changing = self.changing.lock();
        if self.check().is_ok() || disk.free_bytes()? < self.needed_bytes() {
            return Ok(false);
        }
        if let Err(error) =
            disk.open(layout::RESERVE, Access::Write).and_then(|file| file.allocate(self.bytes))
        {
            disk.remove(layout::RESERVE)?;
            return if error.kind() == io::ErrorKind::StorageFull { Ok(false) } else { Err(error) };
        }
        self.held.store(true, Ordering::Relaxed);
        Ok(true)
    }
}

impl<S: State> Store<S> {
    /// If `error` is a full disk, frees what can be freed, and returns whether there was anything.
    pub(crate) fn make_space(&self, error: &io::Error) -> bool {
        let _changing = self.reserve.changing.lock();
        if error.kind() != io::ErrorKind::StorageFull || !self.reserve.held.swap(false, Ordering::Relaxed) {
            return false;
        }
        tracing::error!("{error}; sends are refused until space is freed");
        self.core.lock().waiters.room.clear();
        self.spare.discard(&*self.disk).and(self.disk.remove(layout::RESERVE)).is_ok()
    }
}
