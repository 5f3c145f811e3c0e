//! Serves one connection while another broker is master. A classic client asks for its route only every 30
//! seconds, so what it sends here is passed on, over a connection of its own, or held until there is a master.
//!
//! Invariant: a request is sent a second time only if it is a pull or a pop, or was not carried out.

mod local;
mod upstream;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use apogee_broker::{MAX_COLD_READS, Member, Replica, Standing};
use apogee_common::Malformed;
use apogee_common::net::{Share, Socket};
use apogee_common::remoting::{Command, Envelope, IDLE_LIMIT, Language, request, response};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::upstream::{Upstream, dial};
use super::connection::{MAX_PENDING, MAX_PENDING_BYTES};
use super::consume::{is_poll, without_commit};
use super::line::{Flow, Line, Next};
use super::refusal::{Refusal, Telling, within_budget};
use crate::Ends;

/// How long a request waits for a master. Clients wait three seconds, and then it is better left undone.
const HOLD_LIMIT: Duration = Duration::from_millis(2800);
/// How long a master that is no longer one has to answer what it was sent.
const PARTING_LIMIT: Duration = Duration::from_secs(1);
/// Before a master that was not ready is tried again. The pause doubles up to the second.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));
const MAX_BACKLOG_READS: usize = 32;

struct Request {
    command: Command,
    since: Instant,
}

impl Request {
    fn bytes(&self) -> usize {
        self.command.body.len()
            + self.command.header.fields().map(|(key, value)| key.len() + value.len()).sum::<usize>()
    }
}

struct Relay<'a> {
    replica: &'a Replica,
    line: &'a mut Line,
    ends: Ends,
    share: Share,
    /// By their order of arrival, which is also their id towards the master.
    waiting: BTreeMap<u64, Request>,
    sent: BTreeMap<u64, Request>,
    arrivals: u64,
    bytes: usize,
    upstream: Option<Upstream>,
    retry_pause: Duration,
    /// By group, from the client's heartbeat.
    members: HashMap<String, Arc<Member>>,
    cold_reads: &'a Semaphore,
    /// What this broker tries to answer itself.
    reads: FuturesUnordered<BoxFuture<'a, (Command, Option<Command>)>>,
    /// It has told a relay to go away. Were it to serve that one's later requests, they would overtake.
    has_sent_away: bool,
}

pub(super) async fn serve(
    replica: &Replica,
    standing: &mut watch::Receiver<Standing>,
    stream: &mut Socket,
    line: &mut Line,
    ends: Ends,
    stop: &CancellationToken,
) -> io::Result<Next> {
    let cold_reads = &Semaphore::new(MAX_COLD_READS);
    let (waiting, sent, members, reads) = Default::default();
    let mut relay = Relay {
        replica,
        line,
        ends,
        share: stream.share().clone(),
        waiting,
        sent,
        arrivals: 0,
        bytes: 0,
        upstream: None,
        retry_pause: Duration::ZERO,
        members,
        cold_reads,
        reads,
        has_sent_away: false,
    };
    let _ = relay.line.heartbeat.clone().map(|heartbeat| relay.learn(&heartbeat));
    let outcome = relay.run(standing, stream, stop).await;
    relay.part();
    let waiting = std::mem::take(&mut relay.waiting).into_values().map(|request| request.command);
    match outcome {
        Ok(Next::Switch) if !relay.line.is_hanging_up => relay.line.inbox.put_back(waiting),
        _ => waiting.for_each(|command| relay.refuse(&command, "the connection is closing")),
    }
    outcome
}

impl Relay<'_> {
    async fn run(
        &mut self,
        standing: &mut watch::Receiver<Standing>,
        stream: &mut Socket,
        stop: &CancellationToken,
    ) -> io::Result<Next> {
        let mut dialling: Option<(String, BoxFuture<'static, Option<Socket>>)> = None;
        // Once the client has stopped sending, or this broker is stopping, what is under way is seen through.
        let (mut ending_since, mut heard_at) = (None::<Instant>, Instant::now());
        loop {
            let (is_master, master) = match &*standing.borrow_and_update() {
                Standing::Relaying(master) => (false, master.clone()),
                serving => (serving.term().is_some() && !self.has_sent_away, None),
            };
            let takes_frames = !is_master && ending_since.is_none();
            while takes_frames
                && self.has_room()
                && let Some(command) = self.line.inbox.take().map_err(malformed)?
            {
                self.take(command);
            }
            let (now, had_room) = (Instant::now(), self.has_room());
            self.tend(master.as_ref(), ending_since.is_some(), now);
            self.line.outbox.write_to(stream)?;
            if !had_room && self.has_room() {
                tokio::task::consume_budget().await;
                continue;
            }
            let is_done = self.upstream.is_none() && self.reads.is_empty();
            match ending_since {
                _ if self.line.is_hanging_up => return Ok(Next::Close),
                Some(since)
                    if is_done && (self.waiting.is_empty() || stop.is_cancelled())
                        || now >= since + HOLD_LIMIT =>
                {
                    return Ok(Next::Close);
                }
                _ if is_master && is_done => return Ok(Next::Switch),
                _ if now >= heard_at + IDLE_LIMIT => return Err(io::ErrorKind::TimedOut.into()),
                _ => {}
            }
            let needs_master =
                !self.waiting.is_empty() || self.line.is_in_use() && self.line.heartbeat.is_some();
            let wanted =
                master.filter(|_| self.upstream.is_none() && needs_master && !self.ends.origin.is_relayed);
            if dialling.as_ref().map(|(address, _)| address) != wanted.as_ref() {
                let dialer = self.replica.dialer().relaying(self.ends.origin);
                dialling =
                    wanted.map(|address| (address.clone(), dial(dialer, address, self.retry_pause).boxed()));
            }
            let deadline = self.next_deadline(heard_at, ending_since);
            let (may_read, is_full) = (takes_frames && self.has_room(), self.line.outbox.is_full());
            let other_bytes = self.bytes
                + self.upstream.as_mut().map_or(0, |it| it.inbox.capacity() + it.outbox.fit(false));
            let exchange =
                OptionFuture::from(self.upstream.as_mut().map(|upstream| upstream.exchange(!is_full)));
            tokio::select! {
                biased;
                () = stop.cancelled(), if ending_since.is_none() => ending_since = Some(now),
                _ = standing.changed() => self.retry_pause = Duration::ZERO,
                Some(exchanged) = exchange => {
                    heard_at = Instant::now();
                    if exchanged.and_then(|()| self.pass_back().map_err(malformed)).is_err() {
                        self.part();
                    }
                }
                Some((pull, answer)) = self.reads.next(), if !is_full => match answer {
                    Some(answer) => self.tell(answer, pull.header.envelope),
                    None => self.enqueue(pull),
                },
                Some(stream) = OptionFuture::from(dialling.as_mut().map(|(_, dialled)| dialled)) => {
                    self.retry_pause = (2 * self.retry_pause).clamp(RETRY_PAUSE.0, RETRY_PAUSE.1);
                    let (address, _) = dialling.take().expect("it has just ended");
                    if let Some(stream) = stream {
                        self.upstream = Some(Upstream::new(address, stream, self.line.repeated_heartbeat()));
                    }
                }
                flow = self.line.exchange(stream, may_read, other_bytes) => {
                    heard_at = Instant::now();
                    if flow? == Flow::Ended {
                        ending_since = Some(heard_at);
                        // Its client may have given up long ago, while this process was frozen, and asked elsewhere.
                        self.give_up(|request| !request.command.header.envelope.is_one_way(), "the connection is closing");
                    }
                }
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// When the first of the time limits runs out.
    fn next_deadline(&self, heard_at: Instant, ending_since: Option<Instant>) -> Instant {
        let parting_since = self.upstream.as_ref().and_then(|upstream| upstream.parting_since);
        let deadlines = [
            self.waiting.values().next().map(|oldest| oldest.since + HOLD_LIMIT),
            parting_since.map(|since| since + PARTING_LIMIT),
            ending_since.map(|since| since + HOLD_LIMIT),
        ];
        deadlines.into_iter().flatten().fold(heard_at + IDLE_LIMIT, Ord::min)
    }

    fn has_room(&self) -> bool {
        self.waiting.len() + self.sent.len() < MAX_PENDING
            && self.bytes < MAX_PENDING_BYTES
            && self.reads.len() < MAX_BACKLOG_READS
            && !self.line.outbox.is_full()
            && self.upstream.as_ref().is_none_or(|upstream| !upstream.outbox.is_full())
    }

    fn enqueue(&mut self, command: Command) {
        self.line.mark_in_use(command.code());
        let request = Request { command, since: Instant::now() };
        (self.arrivals, self.bytes) = (self.arrivals + 1, self.bytes + request.bytes());
        self.waiting.insert(self.arrivals, request);
    }

    /// Sends what waits, if `master` is at the other end. Otherwise it parts as soon as it may.
    fn tend(&mut self, master: Option<&String>, is_ending: bool, now: Instant) {
        if let Some(upstream) = &mut self.upstream {
            if upstream.parting_since.is_none() && Some(&upstream.address) == master {
                while let Some((number, request)) = self.waiting.pop_first() {
                    let mut command = request.command.clone();
                    let envelope = &mut command.header.envelope;
                    // Each gets an answer, so that it is known whether it was carried out.
                    *envelope = Envelope { opaque: number as i32, ..envelope.two_way() };
                    if envelope.code == request::SEND_BACK {
                        envelope.language = Language::OTHER;
                    }
                    upstream.outbox.push_any(command);
                    self.sent.insert(number, request);
                }
            }
            if is_ending || Some(&upstream.address) != master {
                upstream.parting_since.get_or_insert(now);
            }
            let is_settled = || self.sent.values().all(|request| is_poll(request.command.code()));
            if upstream.parting_since.is_some_and(|since| now >= since + PARTING_LIMIT || is_settled()) {
                self.part();
            }
        }
        let is_late = |request: &Request| now >= request.since + HOLD_LIMIT;
        if self.waiting.values().next().is_some_and(is_late) {
            self.give_up(is_late, "this broker's set has no master just now; see `apogee cluster status`");
        }
    }

    /// Handles what the master has sent.
    fn pass_back(&mut self) -> Result<(), Malformed> {
        while let Some(upstream) = &mut self.upstream
            && let Some(command) = upstream.inbox.take()?
        {
            if !command.header.envelope.is_response() {
                self.line.outbox.push_any(command);
                continue;
            }
            let age = (self.arrivals as u32).wrapping_sub(command.header.envelope.opaque as u32);
            let Some((number, request)) = self.sent.remove_entry(&self.arrivals.wrapping_sub(age.into()))
            else {
                continue;
            };
            if command.code() == response::GO_AWAY {
                upstream.parting_since.get_or_insert_with(Instant::now);
                self.wait_again(number, request);
            } else {
                (self.bytes, self.retry_pause) = (self.bytes - request.bytes(), Duration::ZERO);
                self.tell(command, request.command.header.envelope);
            }
        }
        Ok(())
    }

    fn wait_again(&mut self, number: u64, mut request: Request) {
        if is_poll(request.command.code()) {
            request.command = without_commit(request.command);
            // It may have been held for long, and nothing is lost by holding it longer.
            request.since = self.waiting.values().next().map_or_else(Instant::now, |oldest| oldest.since);
        }
        self.waiting.insert(number, request);
    }

    /// Closes the connection to the master.
    fn part(&mut self) {
        self.upstream = None;
        for (number, request) in std::mem::take(&mut self.sent) {
            if is_poll(request.command.code()) {
                self.wait_again(number, request);
            } else {
                self.bytes -= request.bytes();
                self.refuse(
                    &request.command,
                    "the master was lost before it answered; it may have done as asked",
                );
            }
        }
    }

    fn give_up(&mut self, is_in_vain: impl Fn(&Request) -> bool, reason: &str) {
        for (_, request) in Vec::from_iter(self.waiting.extract_if(.., |_, request| is_in_vain(request))) {
            self.bytes -= request.bytes();
            self.refuse(&request.command, reason);
        }
    }

    fn refuse(&mut self, command: &Command, reason: &str) {
        self.line.refuse(command.header.envelope, Refusal::new(response::UNAVAILABLE, reason));
    }

    fn tell(&mut self, reply: Command, request: Envelope) {
        self.line.tell(Telling::of(within_budget(reply, request, &self.share), request));
    }
}

fn malformed(error: Malformed) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
