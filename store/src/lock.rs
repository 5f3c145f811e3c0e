//! The locks that the writer takes.
//!
//! These are std's. A thread that finds one of `parking_lot`'s taken yields its core, and on a busy machine Linux
//! gives that back only milliseconds later. Every send would wait so long with the writer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// It is not fair, so whoever takes it in a loop has to do some of its work outside.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Wakes one thread, and costs no system call while that is awake.
#[derive(Default)]
pub(crate) struct Bell {
    condvar: Condvar,
    /// Only the waiter changes it, under the lock. If a ring cleared it, one that came early would silence the next.
    is_awaited: AtomicBool,
}

impl Bell {
    /// Lets go of the lock, and waits. Returns whether the time ran out.
    pub fn wait<T>(&self, guard: MutexGuard<'_, T>, limit: Duration) -> bool {
        self.is_awaited.store(true, Ordering::Relaxed);
        let (_guard, waited) =
            self.condvar.wait_timeout(guard, limit).unwrap_or_else(PoisonError::into_inner);
        self.is_awaited.store(false, Ordering::Relaxed);
        waited.timed_out()
    }

    /// Best after letting go of the lock, which the woken thread wants first.
    pub fn ring(&self) {
        if self.is_awaited.load(Ordering::Relaxed) {
            self.condvar.notify_one();
        }
    }
}

/// Rings when it is dropped.
pub(crate) struct Ringing<'a>(pub &'a Bell);

impl Drop for Ringing<'_> {
    fn drop(&mut self) {
        self.0.ring();
    }
}
