//! Sends through a change of master, and then looks on the new one for all that was acknowledged.
//!
//! It reads the route every few milliseconds and repeats no send, so the figures are the cluster's own: no
//! client's backoff lengthens a pause, and no retry hides a failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use apogee_common::Timestamp;
use apogee_common::remoting::{Header, request, response};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Options;
use super::link::Link;
use super::message::{Bodies, Frames, Kind};
use super::pull::{self, Consumer};
use super::report::{Failover, Report, unix_time};
use super::tally::{Attempt, Shared, Tally};
use super::topic::{self, Broker, RETRY_PAUSE, Topic};

const ROUTE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Plan {
    pub in_flight: u32,
    /// For another broker's first acknowledgement.
    pub wait: Duration,
    /// From then to the last send.
    pub after: Duration,
}

/// The acknowledgements of a run.
#[derive(Default)]
struct Ledger {
    /// A bit for each send, by its sequence number.
    acknowledged: Vec<u64>,
    /// When the latest came, and its queue and offset.
    latest: Option<(Instant, u32, u64)>,
    longest_pause: Duration,
    /// When the first came from a broker other than the one that the run began with.
    moved: Option<(Instant, f64)>,
}

impl Ledger {
    fn note(&mut self, sequence: u64, (now, queue, offset): (Instant, u32, u64), is_successor: bool) {
        let word = (sequence / 64) as usize;
        self.acknowledged.resize(self.acknowledged.len().max(word + 1), 0);
        self.acknowledged[word] |= 1 << (sequence % 64);
        if let Some((before, ..)) = self.latest.replace((now, queue, offset)) {
            self.longest_pause = self.longest_pause.max(now - before);
        }
        if is_successor {
            self.moved.get_or_insert_with(|| (now, unix_time()));
        }
    }

    fn found(&mut self, sequence: u64) {
        if let Some(word) = self.acknowledged.get_mut((sequence / 64) as usize) {
            *word &= !(1 << (sequence % 64));
        }
    }

    fn not_found(&self) -> u64 {
        self.acknowledged.iter().map(|word| u64::from(word.count_ones())).sum()
    }
}

/// One connection to a broker that the route has named as master.
#[derive(Clone)]
struct Sender {
    broker: Broker,
    is_successor: bool,
    /// Once set, it sends no more, and ends with its last answer.
    is_retired: Arc<AtomicBool>,
    tally: Shared<Tally>,
    ledger: Shared<Ledger>,
}

impl Sender {
    async fn run(self, bodies: Bodies, in_flight: u32) {
        let mut window = vec![None; in_flight as usize];
        if let Err(reason) = self.keep_full(&bodies, &mut window).await {
            self.tally.lock().abandon(window.iter().flatten().count() as u64, &reason);
        }
        self.retire();
    }

    fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    /// A send's opaque is its slot in `window`.
    async fn keep_full(&self, bodies: &Bodies, window: &mut [Option<Attempt>]) -> Result<()> {
        let mut link = self.broker.connect().await?;
        let mut frames = Frames::new(&self.broker, bodies, Kind::Plain, 0);
        loop {
            for (slot, free) in
                (0..).zip(&mut *window).filter(|(_, sent)| sent.is_none() && !self.is_retired())
            {
                let mut tally = self.tally.lock();
                frames.push(&mut link.outbox, tally.attempted, slot, Timestamp::now());
                *free = Some(Attempt { broker: 0, sequence: tally.attempted, since: Instant::now() });
                tally.attempted += 1;
            }
            if window.iter().all(Option::is_none) {
                return Ok(());
            }
            link.exchange().await?;
            if !self.take_answers(&mut link, window)? {
                // A broker that refuses everything would otherwise get a core's worth of sends.
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Tells whether any of them was an acknowledgement.
    fn take_answers(&self, link: &mut Link, window: &mut [Option<Attempt>]) -> Result<bool> {
        let (now, mut header, mut any) = (Instant::now(), Header::default(), false);
        while let Some(frame) = link.inbox.take()? {
            header.decode(frame)?;
            let (code, slot) = (header.envelope.code, header.envelope.opaque as usize);
            let Some(attempt) = window.get(slot).copied().flatten() else {
                bail!("a reply answers no send");
            };
            if code == response::SUCCESS {
                let place = (now, header.required("queueId")?, header.required("queueOffset")?);
                self.ledger.lock().note(attempt.sequence, place, self.is_successor);
                any = true;
            }
            self.tally.lock().answered(attempt, code, frame, now)?;
            window[slot] = None;
        }
        Ok(any)
    }
}

pub async fn run(options: &Options, bodies: &Bodies, plan: Plan) -> Result<Report> {
    let topic = Topic::find_or_create(options).await?;
    let [first] = &topic.brokers[..] else {
        bail!("`{}` is on several broker sets; name a --topic that is on one", options.topic);
    };
    let starts = first.offsets(request::MAX_OFFSET).await?;
    let (tally, ledger, start) = (Tally::unsampled(), Shared::<Ledger>::default(), Instant::now());
    let mut tasks = JoinSet::new();
    let mut open = |broker: Broker| {
        let (is_successor, tally, ledger) = (broker.address != first.address, tally.clone(), ledger.clone());
        let sender = Sender { broker, is_successor, is_retired: Arc::default(), tally, ledger };
        while tasks.try_join_next().is_some() {}
        tasks.spawn(sender.clone().run(bodies.clone(), plan.in_flight));
        sender
    };

    let (mut sender, mut nameserver) = (open(first.clone()), None);
    let end = || ledger.lock().moved.map_or(start + plan.wait, |(moved, _)| moved + plan.after);
    while Instant::now() < end() {
        sleep(ROUTE_INTERVAL).await;
        let master = master(&mut nameserver, options, &first.name).await;
        let master = master.unwrap_or_else(|| sender.broker.clone());
        if sender.is_retired() || master.address != sender.broker.address {
            sender.retire();
            sender = open(master);
        }
    }
    sender.retire();
    tasks.join_all().await;

    let sent = tally.close(&topic, bodies, start).await?;
    let ledger = std::mem::take(&mut *ledger.lock());
    let Some((_, unix_time)) = ledger.moved else {
        bail!(
            "no broker but {} acknowledged a send within {:?}; stop the master meanwhile, or raise --wait",
            first.address,
            plan.wait
        );
    };
    let longest_pause = ledger.longest_pause.as_secs_f64();
    let lost = count_lost(&sender.broker, starts, bodies, ledger).await?;
    let (from, to) = (first.address.clone(), sender.broker.address);
    let failover = Some(Failover { from, to, unix_time, longest_pause, lost });
    Ok(Report { sent: Some(sent), failover, ..Report::default() })
}

/// `None` while the set has no master, or no nameserver says.
async fn master(nameserver: &mut Option<Link>, options: &Options, set: &str) -> Option<Broker> {
    let mut link = match nameserver.take() {
        Some(link) => link,
        None => topic::nameserver(options).await.ok()?,
    };
    let topic = Topic::look_up(&mut link, options).await.ok()?;
    *nameserver = Some(link);
    topic?.brokers.into_iter().find(|broker| broker.name == set)
}

/// Reads each queue from its offset in `starts`.
async fn count_lost(master: &Broker, starts: Vec<u64>, bodies: &Bodies, mut ledger: Ledger) -> Result<u64> {
    // Apache RocketMQ indexes in the log's order, a little later: once this one is there, all are.
    if let Some((_, queue, offset)) = ledger.latest {
        pull::one_body(&mut master.connect().await?, master, queue, offset).await?;
    }
    let ends = master.offsets(request::MAX_OFFSET).await?;
    let ranges: Vec<_> = starts.into_iter().zip(ends).map(|(start, end)| start..end).collect();
    for consumer in Consumer::connect(master, &ranges, 1).await? {
        let tick_off = |found: &[&[u8]], _| {
            found
                .iter()
                .filter_map(|body| bodies.sequence_of(body))
                .for_each(|sequence| ledger.found(sequence));
        };
        consumer.read(bodies.clone(), tick_off).await?;
    }
    Ok(ledger.not_found())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_lost_if_acknowledged_and_not_found_whatever_else_is_found() {
        let (mut ledger, start) = (Ledger::default(), Instant::now());
        for (sequence, millis, is_successor) in
            [(0, 0, false), (1, 5, false), (70, 305, true), (71, 306, true)]
        {
            ledger.note(sequence, (start + Duration::from_millis(millis), 0, sequence), is_successor);
        }
        // 2 and 900 were stored but never acknowledged, and 70 is there twice.
        for sequence in [0, 2, 70, 70, 71, 900] {
            ledger.found(sequence);
        }
        assert_eq!(ledger.not_found(), 1);
        assert_eq!(ledger.longest_pause, Duration::from_millis(300));
        assert_eq!(ledger.moved.unwrap().0 - start, Duration::from_millis(305));
    }
}
