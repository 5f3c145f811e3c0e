//! The newest frames, kept in memory. Direct writes leave nothing in the page cache, and this is where
//! consumers and slaves that keep up are served from.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use apogee_common::LogPosition;

use crate::aligned::Aligned;

const MAX_BYTES: usize = 24 << 20;
/// A smaller frame is copied. A larger one keeps its buffer, as copying it would hold up the next write.
pub(crate) const MAX_COPIED_BYTES: usize = 32 << 10;

/// One frame, or on a slave several that were written together.
pub(crate) struct CachedFrame {
    pub position: LogPosition,
    /// Where the frame after it begins.
    pub next: LogPosition,
    pub buffer: Aligned,
    pub frame: Range<usize>,
}

impl CachedFrame {
    pub fn copy(position: LogPosition, next: LogPosition, bytes: &[u8]) -> Self {
        Self { position, next, buffer: Aligned::unaligned_copy(bytes), frame: 0..bytes.len() }
    }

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
    /// Returns a buffer to gather another frame in, if one has come free. The newest always stays, as it may
    /// not be on disk yet.
    pub fn push(&mut self, cached: Arc<CachedFrame>) -> Option<Aligned> {
        let (mut free, newest) = (None, cached.position);
        self.bytes += cached.buffer.capacity();
        self.frames.push_back(cached);
        while let Some(oldest) =
            self.frames.pop_front_if(|oldest| self.bytes > MAX_BYTES && oldest.position < newest)
        {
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
