//! Serves one connection as master: it handles every frame that a read brought, and answers in one write.
//!
//! Sends are staged and sequenced together, and their replies held until the commit point passes them. Any
//! other request is a future, begun in its turn, that only takes a place among the pending if it has to wait.

use std::collections::BTreeSet;
use std::io;
use std::pin::pin;
use std::sync::Arc;

use apogee_broker::{Notice, ProducerGroup, Term};
use apogee_common::Malformed;
use apogee_common::net::{Share, Socket};
use apogee_common::remoting::{Command, Header, IDLE_LIMIT, request, response};
use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::consume::{is_poll, without_commit};
use super::dispatch::{self, Client};
use super::guard;
use super::line::{DRAIN_LIMIT, Flow, Line, Next};
use super::push::{self, Unconfirmed};
use super::refusal::{Refusal, Telling, within_budget};
use super::send::{self, Stage};
use crate::{Ends, Gateway};

/// Requests that wait, most of them held pulls: one for each queue that a consumer reads.
pub(super) const MAX_PENDING: usize = 100_000;
pub(super) const MAX_PENDING_BYTES: usize = 32 << 20;
/// What one takes beside its own bytes.
const PENDING_OVERHEAD_BYTES: usize = 3 << 10;
/// A filter takes up to about this many times its text once it is parsed.
const FILTER_GROWTH: usize = 16;
/// While this many requests wait for the broker itself, no more frames are handled: each may hold a large answer.
const MAX_OWED: usize = 32;
/// A connection with this many requests waiting is busy.
const BUSY_FRAMES: usize = 8;
/// Of acknowledgements that are held: about eight.
const CROWDING_BYTES: usize = 2 << 10;
const CROWDING: &str = "the broker is overloaded, and this connection has many sends under way; try again";

enum Done {
    /// With the bytes of the request.
    Request(usize, Telling),
    /// It was held when the connection or the term ended.
    CutShort(usize, Command),
    Checks(ProducerGroup, Vec<Command>),
    Routes,
}

struct Connection<'a> {
    client: &'a Client,
    /// Cancelled when no more requests are taken.
    closing: &'a CancellationToken,
    line: &'a mut Line,
    header: Header,
    stage: Stage,
    unconfirmed: Unconfirmed,
    /// The groups whose checks are being read.
    checking: BTreeSet<ProducerGroup>,
    pending: FuturesUnordered<BoxFuture<'a, Done>>,
    pending_bytes: usize,
    /// Requests that wait for the broker itself, which are worth waiting for before closing.
    owed: FuturesUnordered<BoxFuture<'a, Done>>,
    /// Held replies also wait while this many new topics are being made routable.
    publishing: usize,
    /// The next frame adds a message, and the broker has no room for it.
    needs_room: bool,
    /// The next frame is a send, which waits for those before it to commit.
    is_giving_way: bool,
    /// The pulls to be made of the next master, once the term has ended.
    unanswered: Option<Vec<Command>>,
}

/// All that it has taken is answered, in the outbox, or back in the inbox by the time it returns.
pub(super) async fn serve(
    gateway: &Arc<Gateway>,
    term: Term,
    stream: &mut Socket,
    line: &mut Line,
    ends: Ends,
    stop: &CancellationToken,
) -> io::Result<Next> {
    let (_using, (session, notices)) = (term.users.token(), term.broker.open_session());
    let (Ends { origin, store_host }, share) = (ends, stream.share().clone());
    let client = Client { gateway: gateway.clone(), session, origin, share, store_host };
    let heartbeat = line.repeated_heartbeat();
    line.inbox.put_back(heartbeat);
    let mut connection = Connection {
        client: &client,
        closing: &stop.child_token(),
        line,
        header: Header::default(),
        stage: Stage::default(),
        unconfirmed: Unconfirmed::default(),
        checking: BTreeSet::new(),
        pending: FuturesUnordered::new(),
        pending_bytes: 0,
        owed: FuturesUnordered::new(),
        publishing: 0,
        needs_room: false,
        is_giving_way: false,
        unanswered: None,
    };
    let outcome = connection.run(stream, notices, &term.ended).await;
    match outcome {
        Err(ref error) if error.kind() != io::ErrorKind::InvalidData => return outcome,
        Ok(Next::Switch) => {
            connection.unanswered = Some(Vec::new());
            connection.drain(stream).await?;
            connection.line.inbox.put_back(connection.unanswered.take().into_iter().flatten());
        }
        _ => drop(timeout(DRAIN_LIMIT, connection.drain(stream)).await),
    }
    outcome
}

impl<'a> Connection<'a> {
    /// Returns when the peer stops sending, the broker stops, or the term has `ended`.
    async fn run(
        &mut self,
        stream: &mut Socket,
        mut notices: mpsc::Receiver<Notice>,
        ended: &CancellationToken,
    ) -> io::Result<Next> {
        let broker = self.client.session.broker();
        let (mut stopped, mut idle_check) = (pin!(self.closing.cancelled()), pin!(sleep(IDLE_LIMIT / 2)));
        // A child, so that connections do not contend for the term's own.
        let (mut ended, mut quiet_checks) = (pin!(ended.child_token().cancelled_owned()), 0);
        // It outlives the turns of the loop, so that each of them does not leave a waiter behind.
        let mut commit = pin!(OptionFuture::from(None));
        let mut awaited = None;
        loop {
            let share = &self.client.share;
            let is_busy = share.is_tight() && self.takes_frames() && self.line.inbox.has_frames(BUSY_FRAMES);
            let turn = if is_busy { Box::pin(share.turn()).await } else { None };
            self.handle_frames().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            if self.line.is_hanging_up {
                return Ok(Next::Close);
            }
            let was_full = self.line.outbox.is_full();
            if self.line.outbox.write_to(stream)? {
                quiet_checks = 0;
            }
            drop(turn);
            let is_full = self.line.outbox.is_full();
            if was_full && !is_full {
                tokio::task::coop::consume_budget().await;
                continue;
            }
            if awaited.is_none() && self.publishing == 0 {
                awaited = self.line.outbox.awaited();
                commit.set(awaited.map(|position| broker.committed(position)).into());
            }
            let may_read = self.takes_frames() && !self.needs_room && !self.is_giving_way;
            let other_bytes = self.other_bytes();
            tokio::select! {
                biased;
                () = &mut stopped => return Ok(Next::Close),
                () = &mut ended => return Ok(Next::Switch),
                Some(outcome) = &mut commit, if awaited.is_some() => {
                    awaited = None;
                    self.settle(outcome);
                }
                Some(done) = self.owed.next() => self.finish(done),
                Some(done) = self.pending.next(), if !is_full => {
                    self.finish(done);
                    while !self.line.outbox.is_full() && let Some(Some(done)) = self.pending.next().now_or_never() {
                        self.finish(done);
                    }
                }
                Some(notice) = notices.recv(), if !is_full => self.pass_on(notice),
                () = broker.room(), if self.needs_room => {}
                flow = self.line.exchange(stream, may_read, other_bytes) => match flow? {
                    Flow::Ended => return Ok(Next::Close),
                    Flow::Wrote | Flow::Read => quiet_checks = 0,
                    Flow::Refitted => {}
                },
                () = &mut idle_check => {
                    idle_check.as_mut().reset(Instant::now() + IDLE_LIMIT / 2);
                    // Waiting for our disk is not the peer's silence.
                    quiet_checks += usize::from(!self.needs_room && awaited.is_none() && self.owed.is_empty());
                    if quiet_checks > 2 {
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                }
            }
        }
    }

    fn other_bytes(&mut self) -> usize {
        if self.client.share.is_tight() {
            self.stage.shrink();
            self.header = Header::default();
        }
        let heartbeat = self.line.heartbeat.as_ref().map_or(0, |heartbeat| heartbeat.body.len());
        self.stage.capacity()
            + heartbeat
            + self.pending_bytes
            + (self.pending.len() + self.owed.len()) * PENDING_OVERHEAD_BYTES
    }

    /// Answers all that was taken.
    async fn drain(&mut self, stream: &mut Socket) -> io::Result<()> {
        self.closing.cancel();
        while let Some(done) = self.pending.next().await {
            self.finish(done);
            if self.line.outbox.is_full() && self.unanswered.is_none() {
                self.line.outbox.flush(stream).await?;
            }
        }
        while let Some(done) = self.owed.next().await {
            self.finish(done);
        }
        while let Some(position) = self.line.outbox.awaited() {
            let outcome = self.client.session.broker().committed(position).await;
            self.settle(outcome);
        }
        Ok(())
    }

    fn settle(&mut self, outcome: Result<(), apogee_broker::Error>) {
        if self.publishing == 0 || outcome.is_err() {
            let broker = self.client.session.broker();
            self.line
                .outbox
                .release(broker.commit_point(), |sends, took| broker.count_acknowledged(sends, took));
        }
        if let Err(error) = outcome {
            self.line.outbox.refuse_held(&error.into());
        }
    }

    fn pass_on(&mut self, notice: Notice) {
        match notice {
            Notice::MembersChanged { group } => self.line.outbox.push(push::rebalance(&group)),
            Notice::Reply(reply) => {
                self.unconfirmed.push(reply).into_iter().for_each(|push| self.line.outbox.push(push))
            }
            Notice::Question(question) => self.line.outbox.push(self.unconfirmed.ask(*question)),
            Notice::ChecksDue(group) if self.takes_frames() && self.checking.insert(group) => {
                self.owed.push(
                    push::checks(self.client, self.line.pass.clone(), group)
                        .map(move |checks| Done::Checks(group, checks))
                        .boxed(),
                );
            }
            // They are offered again.
            Notice::ChecksDue(_) => {}
        }
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Request(bytes, telling) => {
                self.pending_bytes -= bytes;
                self.line.tell(telling);
            }
            Done::CutShort(bytes, command) => {
                self.pending_bytes -= bytes;
                match &mut self.unanswered {
                    Some(pulls) if is_poll(command.code()) => pulls.push(without_commit(command)),
                    // Java 4.9 waits out a pull's 30 seconds if its connection merely closes.
                    _ => self.line.refuse(
                        command.header.envelope,
                        Refusal::new(response::UNAVAILABLE, "the connection is closing"),
                    ),
                }
            }
            Done::Checks(group, checks) => {
                self.checking.remove(&group);
                checks.into_iter().for_each(|check| self.line.outbox.push(check));
            }
            Done::Routes => self.publishing -= 1,
        }
    }

    fn takes_frames(&self) -> bool {
        !self.line.outbox.is_full() && self.owed.len() < MAX_OWED
    }

    /// Handles the frames that are here, until one has to wait for room. Those before a malformed one count.
    fn handle_frames(&mut self) -> Result<(), Malformed> {
        (self.needs_room, self.is_giving_way) = (false, false);
        let mut result = Ok(true);
        while result == Ok(true) && self.takes_frames() {
            result = self.handle_frame();
        }
        self.sequence_sends();
        result.map(drop).inspect_err(|_| self.explain_oversize_send())
    }

    /// A send that no frame can hold ends its connection, but its sender still learns the limit.
    fn explain_oversize_send(&mut self) {
        let waiting = self.line.inbox.waiting();
        if let (Some(length), Ok(body)) = (waiting.first_chunk(), self.header.decode(waiting))
            && send::is_send(self.header.envelope.code)
            && let Some(size) =
                (4 + u32::from_be_bytes(*length) as usize).checked_sub(waiting.len() - body.len())
            && let Err(error) = self.client.session.broker().check_size(size)
        {
            self.line.refuse(self.header.envelope, error.into());
        }
    }

    fn handle_frame(&mut self) -> Result<bool, Malformed> {
        let Some(frame) = self.line.inbox.peek()? else { return Ok(false) };
        let (length, body) = (frame.len(), self.header.decode(frame)?);
        let envelope = self.header.envelope;
        if envelope.is_response() {
            self.unconfirmed.answered(&self.header, body);
        } else if send::is_send(envelope.code) && self.is_crowding() {
            if !self.client.share.is_tight() {
                self.is_giving_way = true;
                return Ok(false);
            }
            self.client.session.broker().count_refused();
            self.line.refuse(envelope, Refusal::new(response::UNAVAILABLE, CROWDING));
        } else if send::needs_room(envelope.code)
            && self.stage.is_empty()
            && !self.client.session.broker().has_room()
        {
            self.needs_room = true;
            return Ok(false);
        } else if let Err(error) = guard::log_in(&mut self.line.pass, &self.header, body) {
            self.line.refuse(envelope, error.into());
        } else if send::is_send(envelope.code) {
            if let Err(refusal) = self.stage.add(self.client, &self.line.pass, &self.header, body) {
                self.client.session.broker().count_refused();
                self.line.refuse(envelope, refusal);
            }
        } else {
            let command = Command { header: self.header.clone(), body: Bytes::copy_from_slice(body) };
            self.sequence_sends();
            let filter_bytes = command.header.get("subscription").map_or(0, str::len);
            match self.line.note(&command) {
                Ok(()) => self.begin(command, length + FILTER_GROWTH * filter_bytes),
                Err(refusal) => self.line.refuse(envelope, refusal),
            }
        }
        self.line.inbox.advance(length);
        self.line.mark_in_use(envelope.code);
        Ok(true)
    }

    /// Whether the disk is behind, and this connection has many sends waiting for it already. It then waits, or is refused
    /// if memory is tight, so that those that have few do not queue behind it.
    fn is_crowding(&self) -> bool {
        self.stage.is_empty()
            && self.line.outbox.held.len() >= CROWDING_BYTES
            && self.client.session.broker().is_behind(self.client.share.is_tight())
    }

    fn sequence_sends(&mut self) {
        if self.stage.is_empty() {
            return;
        }
        let (broker, start) = (self.client.session.broker(), self.line.outbox.held.len());
        let (sequenced, taken) = self.stage.sequence(self.client, &mut self.line.outbox.held);
        self.line.outbox.hold(start, sequenced.end, taken);
        if sequenced.created_topic {
            self.publishing += 1;
            // The messages are stored whether or not a nameserver is up.
            self.owed.push(broker.publish_routes().map(|_| Done::Routes).boxed());
        }
    }

    fn begin(&mut self, command: Command, bytes: usize) {
        let (client, closing, envelope) = (self.client, self.closing, command.header.envelope);
        // These wait for other clients. A reply's requester may even be this one, which then has to be read.
        let is_held = is_poll(envelope.code)
            || matches!(
                envelope.code,
                request::REPLY | request::REPLY_SHORT | request::CONSUMER_STATUS | request::CONSUME_DIRECTLY
            );
        let is_swamped =
            self.pending.len() + self.owed.len() >= MAX_PENDING || self.pending_bytes >= MAX_PENDING_BYTES;
        let unaccounted = (self.pending_bytes + self.pending.len() * PENDING_OVERHEAD_BYTES)
            .saturating_sub(client.share.bytes());
        let admitted = match envelope.code {
            _ if is_swamped => {
                Err(Refusal::new(response::BUSY, "this connection has too many requests waiting"))
            }
            // These give memory back, or keep the cluster together.
            request::ACK | request::END_TRANSACTION | request::COMMIT_OFFSET | request::ERRAND => Ok(()),
            _ if !client.share.may_grow(unaccounted + bytes) => {
                Err(Refusal::new(response::BUSY, Share::SPENT))
            }
            request::REPLY | request::REPLY_SHORT => Ok(()),
            _ => dispatch::check_body(&command.body),
        };
        let pass = self.line.pass.clone();
        let mut answer = async move {
            let outcome = match admitted {
                Err(refusal) => Some(Err(refusal)),
                Ok(()) => tokio::select! {
                    biased;
                    () = closing.cancelled(), if is_held => None,
                    outcome = dispatch::answer(client, &pass, &command) => Some(outcome),
                },
            };
            match outcome {
                Some(outcome) => {
                    let reply = outcome.unwrap_or_else(Refusal::into_command);
                    Done::Request(bytes, Telling::of(within_budget(reply, envelope, &client.share), envelope))
                }
                None => Done::CutShort(bytes, command),
            }
        }
        .boxed();
        self.pending_bytes += bytes;
        match (&mut answer).now_or_never() {
            Some(done) => self.finish(done),
            None if is_held => self.pending.push(answer),
            None => self.owed.push(answer),
        }
    }
}
