//! Counts what the consumers of one workload have read.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use apogee_common::Timestamp;

use super::message::stamp_of;
use super::report::{Flow, Latencies, Received};

/// An option is `None` in a workload that does not look for it.
#[derive(Default)]
pub struct Intake {
    pub messages: u64,
    pub bytes: u64,
    pub latencies: Latencies,
    early: Option<u64>,
    repeated: Option<u64>,
    /// A bit for each message, by its run and a 64th of its sequence number.
    seen: HashMap<(u64, u64), u64>,
}

impl Intake {
    /// Counts a message, unless it has come before.
    pub fn take_once(&mut self, body: &[u8]) -> bool {
        let is_repeat = stamp_of(body).is_some_and(|(run, sequence)| {
            let (word, bit) = (self.seen.entry((run, sequence / 64)).or_default(), 1 << (sequence % 64));
            std::mem::replace(word, *word | bit) & bit != 0
        });
        *self.repeated.get_or_insert_default() += u64::from(is_repeat);
        if !is_repeat {
            self.messages += 1;
            self.bytes += body.len() as u64;
        }
        !is_repeat
    }

    /// A timer's latency is how late it came. An early one is counted, and has a latency of zero.
    pub fn take_timer(&mut self, body: &[u8], due: Timestamp, arrived: SystemTime) {
        if self.take_once(body) {
            let lateness = arrived.duration_since(due.into());
            *self.early.get_or_insert_default() += u64::from(lateness.is_err());
            self.latencies.record(lateness.unwrap_or_default());
        }
    }

    pub fn summary(&self, elapsed: Duration) -> Received {
        Received {
            flow: Flow::new(self.messages, self.bytes, elapsed),
            latency_us: self.latencies.summary(),
            early: self.early,
            repeated: self.repeated,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_and_repeated_timers_are_counted_and_a_repeat_stands_in_for_no_other() {
        let mut intake = Intake::default();
        for (run, sequence, arrived) in [(1, 0, 999), (1, 64, 1000), (2, 0, 1002), (1, 64, 9000)] {
            let body = [run, sequence].map(u64::to_be_bytes);
            intake.take_timer(body.as_flattened(), Timestamp(1000), Timestamp(arrived).into());
        }
        let summary = serde_json::to_value(intake.summary(Duration::ZERO)).unwrap();
        assert_eq!(["messages", "early", "repeated"].map(|key| &summary[key]), [3, 1, 1]);
        assert_eq!((summary["latency_us"]["max"].as_f64().unwrap() / 1e3).round(), 2.0);
    }
}
