//! One task serves one connection: it handles every frame that a read brought, and answers in one write.
//!
//! Sends are staged and sequenced together, and their replies held until the commit point passes them. Any
//! other request is a future, begun in its turn, that only takes a place among the pending if it has to wait.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use apogee_broker::{Broker, Notice, ProducerGroup};
use apogee_common::Malformed;
use apogee_common::remoting::{Command, Envelope, Header, IDLE_LIMIT, Language, request, response};
use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::dispatch::{self, Client};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::push::{self, Unconfirmed};
use super::refusal::Refusal;
use super::send::{self, Stage};

/// Requests that wait, most of them held pulls: one for each queue that a consumer reads.
const MAX_PENDING: usize = 100_000;
const MAX_PENDING_BYTES: usize = 32 << 20;
/// A filter takes up to about this many times its text once it is parsed.
const FILTER_GROWTH: usize = 16;
/// While this many requests wait for the broker itself, no more frames are handled: each may hold a large answer.
const MAX_OWED: usize = 32;
/// How long a connection that is ending may take to deliver what it owes.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// It then waits for the peer to close or fall silent: closing with bytes unread would discard our replies.
const LINGER: Duration = Duration::from_millis(200);
const MAX_LINGER: Duration = Duration::from_secs(2);

enum Done {
    /// With the bytes of the request, and its reply if it gets one.
    Request(usize, Option<Command>),
    Checks(ProducerGroup, Vec<Command>),
    Routes,
    HangUp,
}

struct Connection<'a> {
    client: &'a Client,
    /// Cancelled when the broker stops, or this connection does.
    closing: &'a CancellationToken,
    inbox: Inbox,
    header: Header,
    stage: Stage,
    outbox: Outbox,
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
    is_hanging_up: bool,
}

pub(super) async fn serve(
    broker: Arc<Broker>,
    mut stream: TcpStream,
    peer: SocketAddr,
    store_host: SocketAddr,
    stop: CancellationToken,
) {
    let (session, notices) = broker.open_session();
    let client = Client { session, peer, store_host };
    let mut connection = Connection {
        client: &client,
        closing: &stop,
        inbox: Inbox::default(),
        header: Header::default(),
        stage: Stage::default(),
        outbox: Outbox::default(),
        unconfirmed: Unconfirmed::default(),
        checking: BTreeSet::new(),
        pending: FuturesUnordered::new(),
        pending_bytes: 0,
        owed: FuturesUnordered::new(),
        publishing: 0,
        needs_room: false,
        is_hanging_up: false,
    };
    match connection.run(&mut stream, notices).await {
        Err(error) if error.kind() != io::ErrorKind::InvalidData => return,
        Err(error) => tracing::warn!("closed the connection from {peer}: {error}"),
        Ok(()) => {}
    }
    let _ = timeout(DRAIN_LIMIT, connection.drain(&mut stream)).await;
    drop(connection);
    drop(client);
    let _ = stream.shutdown().await;
    let mut unread = vec![0; 4 << 10];
    let linger = async { while let Ok(Ok(1..)) = timeout(LINGER, stream.read(&mut unread)).await {} };
    let _ = timeout(MAX_LINGER, linger).await;
}

impl<'a> Connection<'a> {
    /// Returns when the peer stops sending, or the broker stops.
    async fn run(&mut self, stream: &mut TcpStream, mut notices: mpsc::Receiver<Notice>) -> io::Result<()> {
        let broker = self.client.session.broker();
        let (mut input, output) = stream.split();
        let (mut stopped, mut idle_check) = (pin!(self.closing.cancelled()), pin!(sleep(IDLE_LIMIT / 2)));
        let mut quiet_checks = 0;
        // It outlives the turns of the loop, so that each of them does not leave a waiter behind.
        let mut commit = pin!(OptionFuture::from(None));
        let mut awaited = None;
        loop {
            self.handle_frames().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            if self.is_hanging_up {
                return Ok(());
            }
            let was_full = self.outbox.is_full();
            if self.outbox.write_to(&output)? {
                quiet_checks = 0;
            }
            let is_full = self.outbox.is_full();
            if was_full && !is_full {
                tokio::task::coop::consume_budget().await;
                continue;
            }
            if awaited.is_none() && self.publishing == 0 {
                awaited = self.outbox.awaited();
                commit.set(awaited.map(|position| broker.committed(position)).into());
            }
            tokio::select! {
                biased;
                () = &mut stopped => return Ok(()),
                Some(outcome) = &mut commit, if awaited.is_some() => {
                    awaited = None;
                    self.settle(outcome);
                }
                Some(done) = self.owed.next() => self.finish(done),
                Some(done) = self.pending.next(), if !is_full => {
                    self.finish(done);
                    while !self.outbox.is_full() && let Some(Some(done)) = self.pending.next().now_or_never() {
                        self.finish(done);
                    }
                }
                Some(notice) = notices.recv(), if !is_full => self.pass_on(notice),
                writable = output.writable(), if self.outbox.has_unsent() => writable?,
                () = broker.room(), if self.needs_room => {}
                read = self.inbox.read_from(&mut input), if self.takes_frames() && !self.needs_room => {
                    if read? == 0 {
                        return Ok(());
                    }
                    quiet_checks = 0;
                }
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

    /// Answers all that was taken.
    async fn drain(&mut self, stream: &mut TcpStream) -> io::Result<()> {
        self.closing.cancel();
        while let Some(done) = self.pending.next().await {
            self.finish(done);
            if self.outbox.is_full() {
                self.flush(stream).await?;
            }
        }
        while let Some(done) = self.owed.next().await {
            self.finish(done);
        }
        while let Some(position) = self.outbox.awaited() {
            let outcome = self.client.session.broker().committed(position).await;
            self.settle(outcome);
        }
        self.flush(stream).await
    }

    async fn flush(&mut self, stream: &mut TcpStream) -> io::Result<()> {
        let (_, output) = stream.split();
        while self.outbox.has_unsent() {
            output.writable().await?;
            self.outbox.write_to(&output)?;
        }
        Ok(())
    }

    fn settle(&mut self, outcome: Result<(), apogee_broker::Error>) {
        if self.publishing == 0 || outcome.is_err() {
            self.outbox.release(self.client.session.broker().commit_point());
        }
        if let Err(error) = outcome {
            self.outbox.refuse_held(&error.into());
        }
    }

    fn pass_on(&mut self, notice: Notice) {
        match notice {
            Notice::MembersChanged { group } => self.outbox.push(push::rebalance(&group)),
            Notice::Reply(reply) => {
                self.unconfirmed.push(reply).into_iter().for_each(|push| self.outbox.push(push))
            }
            Notice::ChecksDue(group) if self.takes_frames() && self.checking.insert(group) => {
                self.owed.push(
                    push::checks(self.client, group).map(move |checks| Done::Checks(group, checks)).boxed(),
                );
            }
            // They are offered again.
            Notice::ChecksDue(_) => {}
        }
    }

    fn finish(&mut self, done: Done) {
        match done {
            Done::Request(bytes, reply) => {
                self.pending_bytes -= bytes;
                reply.into_iter().for_each(|reply| self.outbox.push(reply));
            }
            Done::Checks(group, checks) => {
                self.checking.remove(&group);
                checks.into_iter().for_each(|check| self.outbox.push(check));
            }
            Done::Routes => self.publishing -= 1,
            Done::HangUp => self.is_hanging_up = true,
        }
    }

    fn takes_frames(&self) -> bool {
        !self.outbox.is_full() && self.owed.len() < MAX_OWED
    }

    /// Handles the frames that are here, until one has to wait for room. Those before a malformed one count.
    fn handle_frames(&mut self) -> Result<(), Malformed> {
        self.needs_room = false;
        let mut result = Ok(true);
        while result == Ok(true) && self.takes_frames() {
            result = self.handle_frame();
        }
        self.sequence_sends();
        result.map(drop).inspect_err(|_| self.explain_oversize_send())
    }

    /// A send that no frame can hold ends its connection, but its sender still learns the limit.
    fn explain_oversize_send(&mut self) {
        let waiting = self.inbox.waiting();
        if let (Some(length), Ok(body)) = (waiting.first_chunk(), self.header.decode(waiting))
            && send::is_send(self.header.envelope.code)
            && let Some(size) =
                (4 + u32::from_be_bytes(*length) as usize).checked_sub(waiting.len() - body.len())
            && let Err(error) = self.client.session.broker().check_size(size)
        {
            self.refuse(self.header.envelope, error.into());
        }
    }

    fn handle_frame(&mut self) -> Result<bool, Malformed> {
        let Some(frame) = self.inbox.peek()? else { return Ok(false) };
        let (length, body) = (frame.len(), self.header.decode(frame)?);
        let envelope = self.header.envelope;
        if envelope.is_response() {
            self.unconfirmed.answered(envelope);
        } else if send::needs_room(envelope.code)
            && self.stage.is_empty()
            && !self.client.session.broker().has_room()
        {
            self.needs_room = true;
            return Ok(false);
        } else if send::is_send(envelope.code) {
            if let Err(refusal) = self.stage.add(self.client, &self.header, body) {
                self.refuse(envelope, refusal);
            }
        } else {
            let command = Command { header: self.header.clone(), body: Bytes::copy_from_slice(body) };
            self.sequence_sends();
            let filter_bytes = command.header.get("subscription").map_or(0, str::len);
            self.begin(command, length + FILTER_GROWTH * filter_bytes);
        }
        self.inbox.advance(length);
        Ok(true)
    }

    fn sequence_sends(&mut self) {
        if self.stage.is_empty() {
            return;
        }
        let (broker, start) = (self.client.session.broker(), self.outbox.held.len());
        let sequenced = self.stage.sequence(self.client, &mut self.outbox.held);
        self.outbox.hold(start, sequenced.end);
        if sequenced.created_topic {
            self.publishing += 1;
            // The messages are stored whether or not a nameserver is up.
            self.owed.push(broker.publish_routes().map(|_| Done::Routes).boxed());
        }
    }

    fn begin(&mut self, command: Command, bytes: usize) {
        let (client, envelope) = (self.client, command.header.envelope);
        // These wait for other clients. A reply's requester may even be this one, which then has to be read.
        let is_held = matches!(
            envelope.code,
            request::PULL | request::LITE_PULL | request::REPLY | request::REPLY_SHORT
        );
        let is_swamped =
            self.pending.len() + self.owed.len() >= MAX_PENDING || self.pending_bytes >= MAX_PENDING_BYTES;
        let mut answer = async move {
            let outcome = match is_swamped {
                true => Err(Refusal::new(response::BUSY, "this connection has too many requests waiting")),
                false => dispatch::answer(client, &command).await,
            };
            match outcome {
                // Java 4.9 and C++ take any error here for "no offset", and would skip their backlog.
                Err(refusal) if envelope.code == request::READ_OFFSET && refusal.is_passing() => Done::HangUp,
                _ if envelope.is_one_way() => Done::Request(bytes, None),
                // Go takes any reply to a send-back for success, and would drop the message. After none it retries.
                Err(_) if envelope.code == request::SEND_BACK && envelope.language == Language::GO => {
                    Done::Request(bytes, None)
                }
                outcome => Done::Request(
                    bytes,
                    Some(outcome.unwrap_or_else(Refusal::into_command).answering(envelope)),
                ),
            }
        }
        .boxed();
        self.pending_bytes += bytes;
        match (&mut answer).now_or_never() {
            Some(done) => self.finish(done),
            None if is_held => {
                // Java 4.9 waits out a pull's 30 seconds if its connection merely closes.
                let cut_short = move || {
                    let refusal = Refusal::new(response::UNAVAILABLE, "the connection is closing");
                    Done::Request(
                        bytes,
                        Some(refusal.into_command().answering(envelope)).filter(|_| !envelope.is_one_way()),
                    )
                };
                let held = self.closing.run_until_cancelled(answer);
                self.pending.push(held.map(move |done| done.unwrap_or_else(cut_short)).boxed());
            }
            None => self.owed.push(answer),
        }
    }

    fn refuse(&mut self, request: Envelope, refusal: Refusal) {
        if !request.is_one_way() {
            self.outbox.push(refusal.into_command().answering(request));
        }
    }
}
