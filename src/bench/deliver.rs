//! Times messages from when they were due to be sent until a consumer has them.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use apogee_common::remoting::request;
use tokio::task::JoinSet;

use super::message::Bodies;
use super::paced::{self, Pace, Schedule};
use super::pull::{Consumer, Intake, NO_END};
use super::report::{CatchUp, Report};
use super::send::Producer;
use super::tally::{Shared, Tally};
use super::topic::{RETRY_PAUSE, Topic};

/// A consumer has caught up once it lacks no more acknowledged messages than are sent in this time.
const CAUGHT_UP_WITHIN: Duration = Duration::from_millis(100);

/// The consumer starts at the end of each queue, and polls from before the first send or `behind` after it.
pub async fn run(
    topic: &Topic,
    bodies: &Bodies,
    connections: u32,
    pace: Pace,
    behind: Option<Duration>,
) -> Result<Report> {
    let mut consumers = Vec::new();
    for broker in &topic.brokers {
        let ends = broker.offsets(request::MAX_OFFSET).await?;
        let ranges: Vec<_> = ends.into_iter().map(|end| end..NO_END).collect();
        consumers.extend(Consumer::connect(broker, &ranges, connections).await?);
    }
    let producers = Producer::connect(topic, bodies, connections).await?;
    let schedule = Schedule::starting_soon(pace);
    let (tally, intake) = (Shared::<Tally>::default(), Shared::<Intake>::default());
    let caught_up_at = Arc::new(OnceLock::new());
    let slack = (f64::from(pace.rate) * CAUGHT_UP_WITHIN.as_secs_f64()) as u64;

    let mut tasks = JoinSet::new();
    for consumer in consumers {
        let (tally, intake, caught_up_at, ours) =
            (tally.clone(), intake.clone(), caught_up_at.clone(), bodies.clone());
        let reading = consumer.read(bodies.clone(), move |found, _| {
            let (now, mut intake) = (Instant::now(), intake.lock());
            for sequence in found.iter().filter_map(|body| ours.sequence_of(body)) {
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
        let deadline = Instant::now() + topic.brokers[0].timeout;
        while intake.lock().messages < tally.lock().acknowledged && Instant::now() < deadline {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        anyhow::Ok(caught_up_at)
    };
    let caught_up_at = tokio::select! {
        outcome = sending => outcome?,
        Some(ended) = tasks.join_next() => return Err(ended?.expect_err("a range with no end is never finished")),
    };
    tasks.shutdown().await;

    let polls_from = schedule.start + behind.unwrap_or_default();
    let delivered = Some(intake.lock().summary(polls_from.elapsed()));
    let catch_up =
        behind.map(|_| CatchUp { seconds: caught_up_at.map(|at| (at - polls_from).as_secs_f64()) });
    let sent = Some(tally.close(topic, bodies, schedule.start).await?);
    Ok(Report { sent, delivered, catch_up, ..Report::default() })
}
