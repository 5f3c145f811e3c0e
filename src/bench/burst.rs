//! Times how long timers that are all due at once take to reach their queues, and how late that makes the
//! timers of another topic.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use apogee_common::Timestamp;
use tokio::task::JoinSet;

use super::due::{Cadence, Due};
use super::growth::Growth;
use super::intake::Intake;
use super::message::{Bodies, Kind};
use super::pull::{Consumer, while_reading};
use super::report::{Burst, OtherTopic, Report, with_progress};
use super::send::{self, IN_FLIGHT, Limit};
use super::tally::Shared;
use super::topic::Topic;

const OTHERS_PER_SECOND: u32 = 100;
/// Loading stops this long before the due time, finished or not.
pub const QUIET: Duration = Duration::from_secs(1);
const LOOK_PAUSE: Duration = Duration::from_millis(20);

pub struct Plan {
    pub timers: u64,
    /// From the start of loading to the due time, at least.
    pub delay: Duration,
    /// From the due time to giving up.
    pub wait: Duration,
}

pub async fn run(
    topic: &Topic,
    other: &Topic,
    bodies: &Bodies,
    connections: u32,
    plan: Plan,
) -> Result<Report> {
    // A whole second loses nothing to Apache RocketMQ's rounding.
    let due_ms = Timestamp::from(SystemTime::now() + plan.delay).0.next_multiple_of(1000);
    let due = SystemTime::from(Timestamp(due_ms));
    let until_due = || due.duration_since(SystemTime::now()).unwrap_or_default();
    // Each of the others is due after the whole burst, so a broker with one line for all keeps it waiting.
    let cadence = Cadence { first: Timestamp(due_ms + 1), per_second: OTHERS_PER_SECOND };

    let mut growth = Growth::from_now(topic).await?;
    let consumers = Consumer::at_ends(other, 1).await?;
    let (kind, limit) = (Kind::Timer(Due::Steady(cadence)), Limit::Messages(cadence.count_within(plan.wait)));
    let others_sent = send::run(other, bodies, kind, 1, IN_FLIGHT, limit).await?;
    let limit = Limit::Either(plan.timers, until_due().saturating_sub(QUIET));
    let kind = Kind::Timer(Due::At(Timestamp(due_ms)));
    let sent = send::run(topic, bodies, kind, connections, IN_FLIGHT, limit).await?;
    ensure!(!until_due().is_zero(), "the timers were due before they were loaded; raise --delay");
    let loaded = sent.acknowledged.messages;

    let (intake, drain) = (Shared::<Intake>::default(), Shared::<Drain>::default());
    let mut tasks = JoinSet::new();
    for consumer in consumers {
        let (intake, drain, ours) = (intake.clone(), drain.clone(), bodies.clone());
        tasks.spawn(consumer.read(bodies.clone(), move |found, _| {
            let (now, wanted) =
                (SystemTime::now(), cadence.count_within(drain.lock().took.unwrap_or(plan.wait)));
            for body in found {
                if let Some(sequence) = ours.sequence_of(body).filter(|sequence| *sequence < wanted) {
                    intake.lock().take_timer(body, cadence.due(sequence), now);
                }
            }
        }));
    }
    let watching = async {
        loop {
            let messages = growth.messages().await?;
            let since_due = SystemTime::now().duration_since(due).ok();
            let took = drain.lock().saw(messages, loaded, since_due);
            let others_due = cadence.count_within(took.unwrap_or(plan.wait).min(plan.wait));
            if took.is_some() && intake.lock().messages >= others_due || since_due >= Some(plan.wait) {
                return anyhow::Ok((since_due.unwrap_or_default(), others_due));
            }
            tokio::time::sleep(LOOK_PAUSE).await;
        }
    };
    let progress = || {
        let messages = drain.lock().in_queues;
        (messages as f64 / loaded as f64, messages)
    };
    let (waited, others_due) = while_reading(with_progress(watching, progress), tasks).await?;

    let Drain { in_queues, early, took } = *drain.lock();
    let delivered = intake.lock().summary(waited);
    let other_topic = OtherTopic { due: others_due, failed: others_sent.failed, delivered };
    let seconds = took.unwrap_or(waited).as_secs_f64();
    let burst = Some(Burst { timers: plan.timers, in_queues, early, seconds, other_topic });
    Ok(Report { sent: Some(sent), burst, ..Report::default() })
}

/// What the offsets of the burst's queues have shown.
#[derive(Clone, Copy, Default)]
struct Drain {
    in_queues: u64,
    early: u64,
    /// From the due time until all were there.
    took: Option<Duration>,
}

impl Drain {
    /// `since_due` is `None` before the due time.
    fn saw(&mut self, in_queues: u64, loaded: u64, since_due: Option<Duration>) -> Option<Duration> {
        self.in_queues = in_queues;
        match since_due {
            None => self.early = in_queues,
            Some(elapsed) if in_queues >= loaded => self.took = self.took.or(Some(elapsed)),
            Some(_) => {}
        }
        self.took
    }
}
