//! The newest frames, kept in memory. Direct writes leave nothing in the page cache, and this is where
//! consumers that keep up are served from.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use apogee_common::LogPosition;

use crate::aligned::Aligned;

const MAX_BYTES: usize = 24 << 20;
/// A smaller frame is copied. A larger one keeps its buffer, as copying it would hold up the next write.
const MAX_COPIED_BYTES: usize = 32 << 10;

pub(crate) struct CachedFrame {
    position: LogPosition,
    buffer: Aligned,
    frame: Range<usize>,
}

impl CachedFrame {
    /// The frame from `position` on, if that is within it.
    pub fn from(&self, position: LogPosition) -> Option<&[u8]> {
        let at = position.0.checked_sub(self.position.0)? as usize;
        self.buffer[self.frame.clone()].get(at..).filter(|bytes| !bytes.is_empty())
    }
}

#[derive(Default)]
pub(crate) struct Tail {
    frames: VecDeque<Arc<CachedFrame>>,
    bytes: usize,
}

impl Tail {
    /// Keeps the `frame` of `buffer`. Returns a buffer to gather another in, if one has come free.
    pub fn push(&mut self, position: LogPosition, buffer: Aligned, frame: Range<usize>) -> Option<Aligned> {
        let (cached, mut free) = match frame.len() {
            length @ ..=MAX_COPIED_BYTES => (
                CachedFrame { position, buffer: Aligned::unaligned_copy(&buffer[frame]), frame: 0..length },
                Some(buffer),
            ),
            _ => (CachedFrame { position, buffer, frame }, None),
        };
        self.bytes += cached.buffer.capacity();
        self.frames.push_back(cached.into());
        while let Some(oldest) = self.frames.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.buffer.capacity();
            let unread = Arc::into_inner(oldest).filter(|oldest| oldest.frame.len() > MAX_COPIED_BYTES);
            free = free.or(unread.map(|oldest| oldest.buffer));
        }
        free
    }

    pub fn frame_with(&self, position: LogPosition) -> Option<Arc<CachedFrame>> {
        let index = self.frames.partition_point(|frame| frame.position <= position).checked_sub(1)?;
        self.frames[index].from(position).map(|_| self.frames[index].clone())
    }
}
