//! What a run measured, as JSON or as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

use crate::output;

/// A workload fills in the parts that it measures.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<Sent>,
    /// Its latency is that of a message, from when its send was due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivered: Option<Received>,
    /// Its latency is that of a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pulled: Option<Received>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub catch_up: Option<CatchUp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_send: Option<FirstSend>,
}

#[derive(Serialize)]
pub struct Sent {
    pub attempted: u64,
    #[serde(flatten)]
    pub acknowledged: Flow,
    pub failed: u64,
    pub failures: BTreeMap<String, u64>,
    pub read_back: usize,
    pub latency_us: Option<Percentiles>,
}

#[derive(Serialize)]
pub struct Received {
    #[serde(flatten)]
    pub flow: Flow,
    pub latency_us: Option<Percentiles>,
}

#[derive(Serialize)]
pub struct CatchUp {
    /// From the consumer's start. `None` if the producer finished first.
    pub seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct FirstSend {
    pub seconds: f64,
    pub attempts: u64,
    /// Lets a script count from a moment of its own, such as the start of the server's process.
    pub unix_time: f64,
}

#[derive(Serialize)]
pub struct Flow {
    messages: u64,
    body_bytes: u64,
    seconds: f64,
    per_second: f64,
}

impl Flow {
    pub fn new(messages: u64, body_bytes: u64, elapsed: Duration) -> Self {
        let seconds = elapsed.as_secs_f64();
        Self { messages, body_bytes, seconds, per_second: messages as f64 / seconds.max(1e-9) }
    }
}

#[derive(Serialize)]
pub struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

/// In nanoseconds, to three significant digits.
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(u64::MAX, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    /// In microseconds.
    pub fn summary(&self) -> Option<Percentiles> {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| self.0.value_at_quantile(quantile) as f64 / 1e3);
        (!self.0.is_empty()).then_some(Percentiles { p50, p90, p99, p999, max })
    }
}

impl Report {
    /// An error if the cluster failed a send or kept a message back.
    pub fn check(&self) -> Result<()> {
        let Some(sent) = &self.sent else { return Ok(()) };
        ensure!(sent.failed == 0, "{} of {} sends failed", sent.failed, sent.attempted);
        let Some(delivered) = &self.delivered else { return Ok(()) };
        let missing = sent.acknowledged.messages.saturating_sub(delivered.flow.messages);
        ensure!(missing == 0, "{missing} acknowledged messages were not delivered within --timeout");
        Ok(())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        if let Some(sent) = &self.sent {
            lines.push(("Acknowledged", sent.acknowledged.to_string()));
            lines.extend(sent.latency_us.as_ref().map(|latency| ("Send latency", latency.to_string())));
            lines
                .extend(sent.failures.iter().map(|(reason, count)| ("Failed", format!("{count}: {reason}"))));
            lines.push(("Read back", format!("{} messages, as they were sent", sent.read_back)));
        }
        let parts = [(&self.delivered, "Delivered", "End to end"), (&self.pulled, "Pulled", "Each pull")];
        for (part, flow_label, latency_label) in parts {
            let Some(Received { flow, latency_us }) = part else { continue };
            lines.push((flow_label, flow.to_string()));
            lines.extend(latency_us.as_ref().map(|latency| (latency_label, latency.to_string())));
        }
        if let Some(CatchUp { seconds }) = self.catch_up {
            let when = seconds.map(|seconds| format!("{seconds:.2} s after the consumer started"));
            lines.push(("Caught up", when.unwrap_or("not while the producer ran".into())));
        }
        if let Some(FirstSend { seconds, attempts, .. }) = self.first_send {
            lines.push(("First send", format!("acknowledged after {seconds:.3} s, at try {attempts}")));
        }
        let lines: Vec<_> = lines.iter().map(|(label, text)| format!("{label:14}{text}")).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, body_bytes, seconds, per_second } = *self;
        let (messages, rate) = (indicatif::HumanCount(messages), indicatif::HumanCount(per_second as u64));
        let megabytes = body_bytes as f64 / 1e6 / seconds.max(1e-9);
        write!(f, "{messages} messages in {seconds:.2} s: {rate}/s, {megabytes:.1} MB/s")
    }
}

impl Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p90, p99, p999, max] =
            [self.p50, self.p90, self.p99, self.p999, self.max].map(|us| us / 1e3);
        write!(f, "p50 {p50:.2} ms, p90 {p90:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms, max {max:.2} ms")
    }
}

/// Runs `work`. On a terminal it shows what `progress` returns: the share done, and the messages so far.
pub async fn with_progress<T>(work: impl Future<Output = T>, progress: impl Fn() -> (f64, u64)) -> T {
    const STEPS: u64 = 1000;
    let bar = output::progress(STEPS, "{bar:40} {percent:>3}%  {msg}");
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            done = &mut work => {
                bar.finish_and_clear();
                return done;
            }
            () = tokio::time::sleep(Duration::from_millis(200)), if !bar.is_hidden() => {
                let (share, messages) = progress();
                bar.set_message(format!("{} messages", indicatif::HumanCount(messages)));
                bar.set_position((share * STEPS as f64) as u64);
            }
        }
    }
}
