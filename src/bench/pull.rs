//! Pulls as a consumer does, with one request in flight for each queue, and checks what comes.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apogee_common::record::Record;
use apogee_common::remoting::{Command, Header, pull_flag, request, response};
use tokio::task::JoinSet;

use super::intake::Intake;
use super::link::{Link, accepted, refusal};
use super::message::Bodies;
use super::report::{Report, with_progress};
use super::tally::Shared;
use super::topic::{Broker, GROUP, RETRY_PAUSE, Topic};

/// What the Java push consumer asks for.
pub const BATCH: u64 = 32;
const MAX_REPLY_BYTES: u32 = 256 << 10;
const HOLD: Duration = Duration::from_secs(15);
/// As the end of a range: follow the queue with long polls, for ever.
const NO_END: u64 = u64::MAX;

/// One connection's share of a broker's queues.
pub struct Consumer {
    broker: Broker,
    link: Link,
    /// A pull's opaque is its queue's index here.
    queues: Vec<Queue>,
}

struct Queue {
    id: u32,
    unread: Range<u64>,
    asked_at: Instant,
}

impl Consumer {
    /// Deals a broker's queues, each with the offsets to read, out to at most `connections` consumers.
    pub async fn connect(broker: &Broker, ranges: &[Range<u64>], connections: u32) -> Result<Vec<Self>> {
        let mut consumers = Vec::new();
        for first in 0..connections.min(broker.queues) {
            let queues = (first..broker.queues)
                .step_by(connections as usize)
                .map(|id| Queue { id, unread: ranges[id as usize].clone(), asked_at: Instant::now() })
                .filter(|queue| !queue.unread.is_empty())
                .collect();
            consumers.push(Self { broker: broker.clone(), link: broker.connect().await?, queues });
        }
        Ok(consumers)
    }

    /// Consumers that wait at the end of each of the topic's queues.
    pub async fn at_ends(topic: &Topic, connections: u32) -> Result<Vec<Self>> {
        let mut consumers = Vec::new();
        for broker in &topic.brokers {
            let ends = broker.offsets(request::MAX_OFFSET).await?;
            let ranges: Vec<_> = ends.into_iter().map(|end| end..NO_END).collect();
            consumers.extend(Self::connect(broker, &ranges, connections).await?);
        }
        Ok(consumers)
    }

    /// Reads every range to its end. `on_reply` gets each reply's bodies, and when they were asked for.
    ///
    /// Every message's offset is checked, and the body of the first one in each reply.
    pub async fn read(self, bodies: Bodies, mut on_reply: impl FnMut(&[&[u8]], Instant)) -> Result<()> {
        let Self { broker, mut link, mut queues } = self;
        if queues.iter().any(|queue| queue.unread.end == NO_END) {
            link.patience += HOLD;
        }
        for (opaque, queue) in (0..).zip(&mut queues) {
            queue.ask(&broker, opaque, &mut link);
        }
        let (mut open, mut header) = (queues.len(), Header::default());
        while open > 0 {
            link.exchange().await?;
            while let Some(frame) = link.inbox.take()? {
                let records = header.decode(frame)?;
                let opaque = header.envelope.opaque;
                let queue = queues.get_mut(opaque as usize).filter(|queue| !queue.unread.is_empty());
                let queue = queue.context("a reply answers no pull")?;
                let found = queue.advance(&header, records, &bodies).with_context(|| {
                    format!(
                        "cannot read offset {} of queue {} on {}",
                        queue.unread.start, queue.id, broker.name
                    )
                })?;
                on_reply(&found, queue.asked_at);
                if queue.unread.is_empty() {
                    open -= 1;
                } else {
                    queue.ask(&broker, opaque, &mut link);
                }
            }
        }
        Ok(())
    }
}

/// Runs `work`, and then stops the `readers` of [`Consumer::at_ends`]. If one fails, so does the work.
pub async fn while_reading<T>(
    work: impl Future<Output = Result<T>>,
    mut readers: JoinSet<Result<()>>,
) -> Result<T> {
    let outcome = tokio::select! {
        outcome = work => outcome,
        Some(ended) = readers.join_next() => Err(ended?.expect_err("a range with no end is never finished")),
    };
    readers.shutdown().await;
    outcome
}

impl Queue {
    fn ask(&mut self, broker: &Broker, opaque: i32, link: &mut Link) {
        let mut request = pull(broker, self.id, &self.unread);
        request.header.envelope.opaque = opaque;
        link.push(request);
        self.asked_at = Instant::now();
    }

    fn advance<'a>(&mut self, header: &Header, records: &'a [u8], bodies: &Bodies) -> Result<Vec<&'a [u8]>> {
        match header.envelope.code {
            response::SUCCESS => {}
            response::FLOW_CONTROL => return Ok(Vec::new()),
            response::NOTHING_NEW if self.unread.end == NO_END => return Ok(Vec::new()),
            _ => bail!(refusal(header)),
        }
        let mut found = Vec::with_capacity(BATCH as usize);
        for record in Record::iter(records) {
            let Record { content, placement } = record?;
            let (queue, offset) = (content.queue.0, placement.offset.0);
            let is_next = queue == self.id && offset == self.unread.start && !self.unread.is_empty();
            ensure!(is_next, "got offset {offset} of queue {queue}");
            ensure!(
                !found.is_empty() || bodies.is_intact(content.body),
                "the body is damaged, or was not sent by `apogee bench`"
            );
            found.push(content.body);
            self.unread.start += 1;
        }
        ensure!(!found.is_empty(), "a successful pull held no message");
        let next: u64 = header.required("nextBeginOffset")?;
        ensure!(next == self.unread.start, "the broker says to go on from offset {next}");
        Ok(found)
    }
}

/// A pull that carries its own subscription, so that it needs no heartbeat. It commits no offset.
pub fn pull(broker: &Broker, queue: u32, offsets: &Range<u64>) -> Command {
    let may_hold = if offsets.end == NO_END { pull_flag::MAY_HOLD } else { 0 };
    broker
        .request(request::PULL, queue)
        .field("consumerGroup", GROUP)
        .field("queueOffset", offsets.start)
        .field("maxMsgNums", BATCH.min(offsets.end - offsets.start))
        .field("maxMsgBytes", MAX_REPLY_BYTES)
        .field("sysFlag", pull_flag::HAS_SUBSCRIPTION | may_hold)
        .field("commitOffset", 0)
        .field("suspendTimeoutMillis", HOLD.as_millis())
        .field("subscription", "*")
        .field("subVersion", 0)
        .field("expressionType", "TAG")
}

/// The body of an acknowledged message. Apache RocketMQ indexes it a little later, so this waits.
pub async fn one_body(link: &mut Link, broker: &Broker, queue: u32, offset: u64) -> Result<Vec<u8>> {
    let deadline = Instant::now() + broker.timeout;
    loop {
        let reply = link.call(pull(broker, queue, &(offset..offset.saturating_add(1)))).await?;
        if matches!(reply.code(), response::NOTHING_NEW | response::OFFSET_MOVED) && Instant::now() < deadline
        {
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        }
        let reply = accepted(reply).with_context(|| {
            format!("cannot read back offset {offset} of queue {queue} on {}", broker.name)
        })?;
        return Ok(Record::decode(&mut &reply.body[..])?.content.body.to_vec());
    }
}

/// Reads the topic's backlog, or an equal share of `limit` from the end of each queue.
pub async fn run(
    topic: &Topic,
    bodies: &Bodies,
    connections: u32,
    limit: Option<u64>,
    distinct: bool,
) -> Result<Report> {
    let queues: u64 = topic.brokers.iter().map(|broker| u64::from(broker.queues)).sum();
    let share = limit.map(|limit| limit.div_ceil(queues));
    let (mut consumers, mut total) = (Vec::new(), 0);
    for broker in &topic.brokers {
        let ranges = broker.newest(share).await?;
        total += ranges.iter().map(|range| range.end - range.start).sum::<u64>();
        consumers.extend(Consumer::connect(broker, &ranges, connections).await?);
    }
    ensure!(total > 0, "the topic is empty; fill it with `apogee bench send`");

    let (intake, start) = (Shared::<Intake>::default(), Instant::now());
    let mut tasks = JoinSet::new();
    for consumer in consumers {
        let intake = intake.clone();
        tasks.spawn(consumer.read(bodies.clone(), move |found, asked_at| {
            let mut intake = intake.lock();
            if distinct {
                for body in found {
                    intake.take_once(body);
                }
            } else {
                intake.messages += found.len() as u64;
                intake.bytes += found.iter().map(|body| body.len() as u64).sum::<u64>();
            }
            intake.latencies.record(asked_at.elapsed());
        }));
    }
    let progress = || {
        let messages = intake.lock().messages;
        (messages as f64 / total as f64, messages)
    };
    with_progress(tasks.join_all(), progress).await.into_iter().collect::<Result<()>>()?;
    let pulled = Some(intake.lock().summary(start.elapsed()));
    Ok(Report { pulled, ..Report::default() })
}
