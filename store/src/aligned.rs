//! A growable buffer that starts on a block boundary, as `O_DIRECT` needs.

use std::ops::{Deref, DerefMut};

/// Direct reads and writes start and end on a multiple of this. The log's format does not depend on it.
pub(crate) const BLOCK: usize = 4096;

#[derive(Default)]
pub(crate) struct Aligned {
    bytes: Vec<u8>,
    start: usize,
}

impl Aligned {
    /// Only for keeping: it takes no more memory than its bytes, and cannot be written directly.
    pub fn unaligned_copy(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), start: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    /// New bytes are zero.
    pub fn resize(&mut self, length: usize) {
        self.reserve(length.saturating_sub(self.len()));
        self.bytes.resize(self.start + length, 0);
    }

    fn reserve(&mut self, more: usize) {
        if self.bytes.capacity() - self.bytes.len() < more {
            let mut bytes = Vec::<u8>::with_capacity(BLOCK + (self.len() + more).max(2 * self.len()));
            let start = bytes.as_ptr().align_offset(BLOCK);
            bytes.resize(start, 0);
            bytes.extend_from_slice(self);
            *self = Self { bytes, start };
        }
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}
