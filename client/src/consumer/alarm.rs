//! Decides which of a consumer's failures its caller hears of: those that last, and not too often.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::delivery::Unacked;
use crate::{Error, Result, backoff};

/// An outage shorter than this is taken for a restart.
const OUTAGE_GRACE: Duration = Duration::from_secs(30);
/// A refusal gets time for a fresh route or a heartbeat to lift it.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);
/// The same error is reported again after this long.
const REPEAT_AFTER: Duration = Duration::from_secs(30);

/// The failures of one loop since its last success.
#[derive(Default)]
pub(super) struct Streak {
    count: u32,
    since: Option<Instant>,
    refused_since: Option<Instant>,
    has_lasted: bool,
}

impl Streak {
    /// Whether the caller should hear of it, as of the last failure.
    pub fn has_lasted(&self) -> bool {
        self.has_lasted
    }

    /// Counts a failure, and says whether the trouble has lasted.
    fn add(&mut self, error: &Error, now: Instant) -> bool {
        self.count = self.count.saturating_add(1);
        self.refused_since = (!error.is_passing()).then(|| self.refused_since.unwrap_or(now));
        // Damage does not heal, and a caller who stops when nothing comes must not take it for the end.
        self.has_lasted = matches!(error, Error::Unreadable { .. })
            || now >= *self.since.get_or_insert(now) + OUTAGE_GRACE
            || self.refused_since.is_some_and(|since| now >= since + REFUSAL_GRACE);
        self.has_lasted
    }
}

pub(super) struct Alarm {
    inbox: mpsc::Sender<Result<Unacked>>,
    /// By text, so that a thousand queues on one lost broker make one report.
    reported_at: Mutex<HashMap<String, Instant>>,
}

impl Alarm {
    pub fn new(inbox: mpsc::Sender<Result<Unacked>>) -> Self {
        Self { inbox, reported_at: Mutex::default() }
    }

    /// Takes note of a failure, and returns how long to pause before the next try.
    pub async fn failed(&self, streak: &mut Streak, error: Error) -> Duration {
        tracing::debug!("a consumer will try again: {error}");
        let now = Instant::now();
        if streak.add(&error, now) && self.is_news(&error, now) {
            tracing::warn!("{error}");
            // A busy inbox soon has room. A caller who is not reading hears of it next time.
            let _ = tokio::time::timeout(REFUSAL_GRACE, self.inbox.send(Err(error))).await;
        }
        backoff::pause(streak.count - 1)
    }

    fn is_news(&self, error: &Error, now: Instant) -> bool {
        let mut reported_at = self.reported_at.lock();
        reported_at.retain(|_, at| now < *at + REPEAT_AFTER);
        let known = reported_at.len();
        reported_at.entry(error.to_string()).or_insert(now);
        reported_at.len() > known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_passes_in_silence_but_a_long_outage_or_a_refusal_does_not() {
        let (start, mut streak) = (Instant::now(), Streak::default());
        let refusal = Error::Refused { address: "a:1".into(), code: 16, reason: "no".into() };
        let mut lasted = |error: &Error, second| streak.add(error, start + Duration::from_secs(second));
        assert!(!lasted(&Error::NoBroker, 0) && !lasted(&Error::NoBroker, 10));
        assert!(!lasted(&refusal, 11) && lasted(&refusal, 13));
        assert!(!lasted(&Error::NoBroker, 29) && lasted(&Error::NoBroker, 30));
    }

    #[test]
    fn damage_is_reported_at_once() {
        let (topic, queue) = ("orders".into(), crate::Queue::new("a", 0));
        let damage = Error::Unreadable { topic, queue, offset: 7, reason: "damaged".into() };
        assert!(Streak::default().add(&damage, Instant::now()));
    }
}
