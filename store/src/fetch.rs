//! Fetches the records that an index names, from the newest frames or from the file, in as few reads as it can.
//!
//! Invariant: a record is handed out only if it passes both its CRCs.

use std::cell::RefCell;
use std::sync::Arc;

use apogee_common::LogPosition;

use crate::format::Record;
use crate::index::SpanRow;
use crate::tail::CachedFrame;
use crate::{Error, Reach, State, Store, layout};

/// Copying this many unwanted bytes costs about as much as another system call.
const MAX_GAP_BYTES: u32 = 4 << 10;
const MAX_COALESCED_BYTES: u32 = 256 << 10;
/// A cold read starts fetching this much of what follows, unless its queue has under a 64th of the bytes.
/// The log's next write waits for the disk behind it.
const READ_AHEAD_BYTES: u64 = 1 << 20;
const MIN_DENSITY: u32 = 64;

impl<S: State> Store<S> {
    /// Visits the records at `spans`, which are in order. An error from `visit` is reported as damage.
    pub(crate) fn fetch(
        &self,
        base: LogPosition,
        mut spans: &[SpanRow],
        reach: Reach,
        mut visit: impl FnMut(Record<'_>) -> Result<(), &'static str>,
    ) -> Result<(), Error> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let mut serve = |span: &SpanRow, bytes: &[u8]| {
            let position = base + u64::from(span.at);
            Record::at(position, &bytes[..bytes.len().min(span.size as usize)])
                .filter(Record::is_intact)
                .ok_or("a message fails its checksum")
                .and_then(&mut visit)
                .map_err(|reason| self.damaged(base, position, reason))
        };
        let mut frame: Option<Arc<CachedFrame>> = None;
        let mut file = None;
        while let Some(first) = spans.first() {
            let position = base + u64::from(first.at);
            frame = frame
                .filter(|frame| frame.from(position).is_some())
                .or_else(|| self.tail.lock().frame_with(position));
            if let Some(bytes) = frame.as_ref().and_then(|frame| frame.from(position)) {
                serve(first, bytes)?;
                spans = &spans[1..];
                continue;
            }
            let file = match &file {
                Some(file) => file,
                None => {
                    let opened = file.insert(self.segments.log(base, reach)?);
                    if reach == Reach::Disk && is_dense(spans) {
                        opened.prefetch(first.at.into(), READ_AHEAD_BYTES);
                    }
                    opened
                }
            };
            let (near, rest) = spans.split_at(coalesce(spans));
            let length = (near[near.len() - 1].end() - first.at) as usize;
            let is_oversize = length > MAX_COALESCED_BYTES as usize;
            if is_oversize && length as u64 > file.size()? {
                return Err(self.damaged(base, position, "the file ends early"));
            }
            BUFFER.with_borrow_mut(|kept| {
                let mut oversize = Vec::new();
                let buffer = if is_oversize { &mut oversize } else { kept };
                buffer.resize(length.max(buffer.len()), 0);
                reach.read(&**file, &mut buffer[..length], first.at.into()).ok_or(Error::NotInMemory)??;
                near.iter().try_for_each(|span| serve(span, &buffer[(span.at - first.at) as usize..]))
            })?;
            spans = rest;
        }
        Ok(())
    }

    /// Also notes the segment for [`Self::take_suspect`].
    pub(crate) fn damaged(&self, base: LogPosition, position: LogPosition, reason: &str) -> Error {
        *self.suspect.lock() = Some(base);
        Error::Damaged(layout::damage(&*self.disk, base, position, reason))
    }
}

/// How many of the first spans one read should fetch.
fn coalesce(spans: &[SpanRow]) -> usize {
    let joins = |[before, span]: &&[SpanRow; 2]| {
        span.at.checked_sub(before.end()).is_some_and(|gap| gap <= MAX_GAP_BYTES)
            && span.end() - spans[0].at <= MAX_COALESCED_BYTES
    };
    1 + spans.array_windows().take_while(joins).count()
}

fn is_dense(spans: &[SpanRow]) -> bool {
    let [first, .., last] = spans else { return false };
    u64::from(last.end().abs_diff(first.at) / MIN_DENSITY)
        <= spans.iter().map(|span| u64::from(span.size)).sum()
}
