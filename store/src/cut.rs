//! Takes from a stopped replica's log what its set's log does not have.
//!
//! Invariant: files go newest first, so a crash halfway leaves a log that is sound and only too long.

use std::io;

use apogee_common::{LogPosition, Timestamp};

use crate::disk::Disk;
use crate::recovery::{Evidence, cut_tail};
use crate::{Error, State, layout};

/// Which log the files are of, even if it cannot be opened.
pub fn log_id<S: State>(disk: &dyn Disk) -> Result<Option<u64>, Error> {
    Ok(Evidence::<S>::gather(disk)?.log_id)
}

/// Ends the log at the frame `end`. Returns false, having changed nothing, if what is left could not be
/// opened: a checkpoint is past it, or nothing is before it.
pub fn cut<S: State>(disk: &dyn Disk, end: LogPosition) -> Result<bool, Error> {
    let Evidence { files, checkpoints, .. } = Evidence::<S>::gather(disk)?;
    let Some(&base) = files.iter().rfind(|base| **base < end) else { return Ok(false) };
    if checkpoints.0.iter().any(|checkpoint| *checkpoint >= Some(end)) {
        return Ok(false);
    }
    disk.remove(layout::WITNESS)?;
    disk.sync_folder("")?;
    remove_segments(disk, files.iter().filter(|later| **later > base), None)?;
    disk.remove(&layout::index(base))?;
    disk.sync_folder(layout::LOG)?;
    cut_tail(disk, base, end)?;
    Ok(true)
}

/// Removes the whole log. Segments that reach past `keep_from` are moved to `cut/`. A crash halfway leaves
/// a damaged log, so the caller has to have noted that it is to go.
pub fn erase(disk: &dyn Disk, keep_from: Option<LogPosition>) -> io::Result<()> {
    for name in layout::CHECKPOINTS.into_iter().chain([layout::WITNESS]) {
        disk.remove(name)?;
    }
    disk.sync_folder("")?;
    let files = layout::list_segments(disk)?;
    let first_kept = keep_from.map(|from| files.iter().copied().rfind(|base| *base <= from).unwrap_or(from));
    remove_segments(disk, files.iter(), first_kept)
}

fn remove_segments<'a>(
    disk: &dyn Disk,
    bases: impl DoubleEndedIterator<Item = &'a LogPosition>,
    first_kept: Option<LogPosition>,
) -> io::Result<()> {
    for &base in bases.rev() {
        disk.remove(&layout::index(base))?;
        if first_kept.is_some_and(|first| base >= first) {
            let name = format!("{}/{:020}-{}.lost", layout::CUT, base.0, Timestamp::now());
            disk.rename(&layout::segment(base), &name)?;
            disk.sync_folder(layout::CUT)?;
            tracing::warn!("moved a segment with messages that the set has lost to {}", disk.path(&name));
        } else {
            disk.remove(&layout::segment(base))?;
        }
        disk.sync_folder(layout::LOG)?;
    }
    Ok(())
}
