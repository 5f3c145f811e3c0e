//! Times messages from when they were due to be sent, or timers from when they were due, until a consumer
//! has them.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio::task::JoinSet;

use super::due::{Cadence, Due};
use super::intake::Intake;
use super::message::{Bodies, Kind};
use super::paced::{self, Pace, Schedule};
use super::pull::{Consumer, while_reading};
use super::report::{CatchUp, Report};
use super::send::Producer;
use super::tally::{Shared, Tally};
use super::topic::{RETRY_PAUSE, Topic};

/// A consumer has caught up once it lacks no more acknowledged messages than are sent in this time.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(100);

/// The consumer starts at the end of each queue, and polls from before the first send or `behind` after it.
/// With a `delay`, the messages are timers.
pub async fn run(
    topic: &Topic,
    bodies: &Bodies,
    connections: u32,
    pace: Pace,
    behind: Option<Duration>,
    delay: Option<Duration>,
) -> Result<Report> {
    let consumers = Consumer::at_ends(topic, connections).await?;
    let cadence = delay.map(|delay| Cadence {
        first: (SystemTime::now() + paced::LEAD + delay).into(),
        per_second: pace.rate,
    });
    let kind = cadence.map_or(Kind::Plain, |cadence| Kind::Timer(Due::Steady(cadence)));
    let producers = Producer::connect(topic, bodies, kind, connections).await?;
    let schedule = Schedule::starting_soon(pace);
    let (tally, intake) = (Tally::shared(kind), Shared::<Intake>::default());
    let caught_up_at = Arc::new(OnceLock::new());
    let slack = (f64::from(pace.rate) * CAUGHT_UP_WITHIN.as_secs_f64()) as u64;

    let mut tasks = JoinSet::new();
    for consumer in consumers {
        let (tally, intake, caught_up_at, ours) =
            (tally.clone(), intake.clone(), caught_up_at.clone(), bodies.clone());
        let reading = consumer.read(bodies.clone(), move |found, _| {
            let (now, mut intake) = (Instant::now(), intake.lock());
            for body in found {
                let Some(sequence) = ours.sequence_of(body) else { continue };
                if let Some(cadence) = cadence {
                    intake.take_timer(body, cadence.due(sequence), SystemTime::now());
                    continue;
                }
                intake.messages += 1;
                intake.bytes += ours.size as u64;
                intake.latencies.record(now - schedule.due(sequence));
            }
            if intake.messages + slack >= tally.lock().acknowledged {
                caught_up_at.get_or_init(|| now);
            }
        });
        tasks.spawn(async move {
            if let Some(behind) = behind {
                tokio::time::sleep_until((schedule.start + behind).into()).await;
            }
            reading.await
        });
    }

    let sending = async {
        paced::send(producers, schedule, &tally).await?;
        // Catching up with a producer that has stopped does not count.
        let caught_up_at = caught_up_at.get().copied();
        let deadline = Instant::now() + delay.unwrap_or_default() + topic.brokers[0].timeout;
        while intake.lock().messages < tally.lock().acknowledged && Instant::now() < deadline {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        anyhow::Ok(caught_up_at)
    };
    let caught_up_at = while_reading(sending, tasks).await?;

    let polls_from = schedule.start + behind.or(delay).unwrap_or_default();
    let delivered = Some(intake.lock().summary(polls_from.elapsed()));
    let catch_up =
        behind.map(|_| CatchUp { seconds: caught_up_at.map(|at| (at - polls_from).as_secs_f64()) });
    let sent = Some(tally.close(topic, bodies, schedule.start).await?);
    Ok(Report { sent, delivered, catch_up, ..Report::default() })
}
