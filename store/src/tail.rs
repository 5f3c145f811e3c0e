//! The newest frames, kept in memory. Direct writes leave nothing in the page cache, and this is where
//! consumers that keep up are served from.

use std::collections::VecDeque;
use std::sync::Arc;

use apogee_common::LogPosition;

const MAX_BYTES: usize = 24 << 20;

#[derive(Clone)]
pub(crate) struct CachedFrame {
    pub position: LogPosition,
    pub bytes: Arc<[u8]>,
}

impl CachedFrame {
    /// The frame from `position` on, if that is within it.
    pub fn from(&self, position: LogPosition) -> Option<&[u8]> {
        self.bytes.get(position.0.checked_sub(self.position.0)? as usize..).filter(|bytes| !bytes.is_empty())
    }
}

#[derive(Default)]
pub(crate) struct Tail {
    frames: VecDeque<CachedFrame>,
    bytes: usize,
}

impl Tail {
    pub fn push(&mut self, frame: CachedFrame) {
        self.bytes += frame.bytes.len();
        self.frames.push_back(frame);
        while self.bytes > MAX_BYTES {
            self.bytes -= self.frames.pop_front().map_or(0, |oldest| oldest.bytes.len());
        }
    }

    pub fn frame_with(&self, position: LogPosition) -> Option<CachedFrame> {
        let index = self.frames.partition_point(|frame| frame.position <= position).checked_sub(1)?;
        self.frames[index].from(position).map(|_| self.frames[index].clone())
    }
}
