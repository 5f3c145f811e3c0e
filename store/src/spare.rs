//! At most one file that waits to become the next segment: a trimmed one, or one written while idle.
//!
//! Its blocks are already on disk, so appending to it changes no metadata, and a sync costs much less.
//! What it holds does not matter: no old frame is valid at a new position.

use std::io;

use parking_lot::Mutex;

use crate::aligned::{Aligned, BLOCK};
use crate::disk::{Access, Disk};
use crate::layout;

const PREWRITE_STEP_BYTES: u64 = 1 << 20;

/// The spare's size, if there is one.
#[derive(Default)]
pub(crate) struct Spare(Mutex<Option<u64>>);

impl Spare {
    /// Renames the spare to `name`, unless there is none or it is busy: the writer never waits for it.
    pub fn move_to(&self, disk: &dyn Disk, name: &str) -> io::Result<()> {
        match self.0.try_lock().as_deref_mut().and_then(Option::take) {
            Some(_) => disk.rename(layout::SPARE, name),
            None => Ok(()),
        }
    }

    /// Makes the file `name` the spare, or removes it if there is one.
    pub fn recycle(&self, disk: &dyn Disk, name: &str) -> io::Result<()> {
        let mut spare = self.0.lock();
        if spare.is_some() {
            drop(spare);
            return disk.remove(name);
        }
        let size = disk.open(name, Access::Read)?.size()?;
        disk.rename(name, layout::SPARE)?;
        // Were the rename lost after the file's reuse, the old segment would return with other bytes.
        disk.sync_folder(layout::LOG)?;
        *spare = Some(size);
        Ok(())
    }

    /// Writes a little more of a spare of `bytes`. Returns whether it wrote any.
    pub fn prewrite(&self, disk: &dyn Disk, bytes: u64) -> io::Result<bool> {
        let mut spare = self.0.lock();
        let at = spare.unwrap_or(0).next_multiple_of(BLOCK as u64);
        if at >= bytes {
            return Ok(false);
        }
        let mut zeros = Aligned::default();
        zeros.resize((PREWRITE_STEP_BYTES.min(bytes - at) as usize).next_multiple_of(BLOCK));
        let file = disk.open(layout::SPARE, Access::DirectWrite)?;
        file.write_at(&zeros, at)?;
        *spare = Some(at + zeros.len() as u64);
        Ok(true)
    }

    pub fn discard(&self, disk: &dyn Disk) -> io::Result<()> {
        let mut spare = self.0.lock();
        *spare = None;
        disk.remove(layout::SPARE)
    }
}
