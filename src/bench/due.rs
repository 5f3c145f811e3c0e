//! When each of a run's timers is due.

use std::time::Duration;

use apogee_common::Timestamp;

#[derive(Clone, Copy)]
pub enum Due {
    /// `delay` after it is sent, and a random part of `spread` more.
    After {
        delay: Duration,
        spread: Duration,
    },
    At(Timestamp),
    Steady(Cadence),
}

impl Due {
    pub fn of(self, sequence: u64, sent_at: Timestamp) -> Timestamp {
        match self {
            Self::After { delay, spread } => {
                Timestamp(sent_at.0 + delay.as_millis() as u64 + fastrand::u64(..=spread.as_millis() as u64))
            }
            Self::At(time) => time,
            Self::Steady(cadence) => cadence.due(sequence),
        }
    }
}

/// Timers at a fixed rate, so that a consumer can tell from a body when it was due.
#[derive(Clone, Copy)]
pub struct Cadence {
    pub first: Timestamp,
    pub per_second: u32,
}

impl Cadence {
    pub fn due(self, sequence: u64) -> Timestamp {
        Timestamp(self.first.0.saturating_add(sequence.saturating_mul(1000) / u64::from(self.per_second)))
    }

    /// How many are due no later than `span` after the first.
    pub fn count_within(self, span: Duration) -> u64 {
        ((span.as_millis() as u64 + 1) * u64::from(self.per_second)).div_ceil(1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_counts_exactly_the_timers_that_are_due_in_it() {
        for (per_second, span) in [(100, 0), (100, 9), (100, 10), (3, 1000), (2500, 7)] {
            let cadence = Cadence { first: Timestamp(5000), per_second };
            let count = cadence.count_within(Duration::from_millis(span));
            assert!(cadence.due(count - 1).0 <= 5000 + span && cadence.due(count).0 > 5000 + span);
        }
    }
}
