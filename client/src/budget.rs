//! Counts the bytes that a producer or a consumer holds, so that their source can wait for room.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

/// What a message costs beside its own bytes, so that a limit on bytes bounds tiny messages too.
pub(crate) const MESSAGE_OVERHEAD_BYTES: usize = 256;

pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
}

/// Bytes that count against a budget until this is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.max(1), used: AtomicUsize::new(0), freed: Notify::new() })
    }

    /// Never refuses, so that a message larger than the whole budget still gets through.
    pub fn charge(self: &Arc<Self>, message_bytes: usize) -> Charge {
        let bytes = message_bytes + MESSAGE_OVERHEAD_BYTES;
        self.used.fetch_add(bytes, Ordering::SeqCst);
        Charge { budget: self.clone(), bytes }
    }

    pub fn has_room(&self) -> bool {
        self.used.load(Ordering::SeqCst) < self.limit
    }

    pub async fn room(&self) {
        while !self.has_room() {
            let freed = self.freed.notified();
            if !self.has_room() {
                freed.await;
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let before = self.budget.used.fetch_sub(self.bytes, Ordering::SeqCst);
        if before >= self.budget.limit && before - self.bytes < self.budget.limit {
            self.budget.freed.notify_waiters();
        }
    }
}
