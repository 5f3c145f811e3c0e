//! One client's connection, from its first frame to its last. It outlasts any change of master: while this
//! broker is the master its requests are served, and otherwise they are passed on.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use apogee_broker::{May, Need, Pass};
use apogee_common::net::{Share, Socket};
use apogee_common::remoting::{Command, Envelope, Header, IDLE_LIMIT, request, response};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::dispatch::check_body;
use super::guard::Guard;
use super::inbox::{Inbox, Intake};
use super::outbox::Outbox;
use super::refusal::{Refusal, Telling};
use super::{connection, relay};
use crate::{Ends, Gateway};

/// How long a connection that is ending may take to deliver what it owes.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// It then waits for the peer to close or fall silent: closing with bytes unread would discard our replies.
const LINGER: Duration = Duration::from_millis(200);
const MAX_LINGER: Duration = Duration::from_secs(2);

/// What a connection keeps when the master changes.
pub(super) struct Line {
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// The client's last, to be repeated to the next master. It would not send another for 30 seconds.
    pub heartbeat: Option<Command>,
    /// As of the last request.
    pub pass: Pass,
    /// That is the only way to tell the client of some refusals.
    pub is_hanging_up: bool,
    users: TaskTracker,
    in_use: Option<TaskTrackerToken>,
}

/// How serving or relaying ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Close,
    Switch,
}

/// What happened on a connection.
#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Wrote,
    Read,
    /// Memory has become tight, or is so no more.
    Refitted,
    /// The peer has stopped sending.
    Ended,
}

impl Line {
    /// Returns once the socket has taken or brought anything. `other_bytes` is what the connection holds beside its
    /// inbox and its outbox. Cancel-safe.
    pub async fn exchange(
        &mut self,
        socket: &mut Socket,
        may_read: bool,
        other_bytes: usize,
    ) -> io::Result<Flow> {
        socket.share().note_stranger(!self.pass.allows(Need::User));
        poll_fn(|cx| {
            let polled = match self.outbox.poll_write(cx, socket)? {
                true => Poll::Ready(Ok(Flow::Wrote)),
                false if may_read => self.inbox.poll_read(cx, socket).map_ok(|intake| self.take_in(intake)),
                false => Poll::Pending,
            };
            let (share, was_tight) = (socket.share(), self.outbox.is_tight);
            share.hold(other_bytes + self.inbox.capacity() + self.outbox.fit(share.is_tight()));
            share.note_half_sent(may_read && self.inbox.is_within_a_frame());
            if polled.is_pending() && was_tight != self.outbox.is_tight {
                Poll::Ready(Ok(Flow::Refitted))
            } else {
                polled
            }
        })
        .await
    }

    pub fn tell(&mut self, telling: Telling) {
        match telling {
            Telling::Reply(reply) => self.outbox.push(reply),
            Telling::Nothing => {}
            Telling::HangUp => self.is_hanging_up = true,
        }
    }

    pub fn refuse(&mut self, request: Envelope, refusal: Refusal) {
        self.tell(Telling::of(refusal.into_command(), request));
    }

    fn take_in(&mut self, intake: Intake) -> Flow {
        match intake {
            Intake::End => return Flow::Ended,
            Intake::Dropped(request) if !request.is_response() => {
                self.refuse(request, Refusal::new(response::UNAVAILABLE, Share::SPENT))
            }
            Intake::Bytes | Intake::Dropped(_) => {}
        }
        if self.is_hanging_up { Flow::Ended } else { Flow::Read }
    }

    /// It is left in the inbox. `None` for a malformed one, which whoever handles it reports.
    async fn first_header(&mut self, socket: &mut Socket) -> io::Result<Option<Header>> {
        let mut header = Header::default();
        loop {
            match self.inbox.peek() {
                Ok(Some(frame)) => return Ok(header.decode(frame).is_ok().then_some(header)),
                Ok(None) => {}
                Err(_) => return Ok(None),
            }
            if self.exchange(socket, !self.outbox.is_full(), 0).await? == Flow::Ended {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// Notes that the client has asked for something that takes a master. Another broker finds the next by itself.
    pub fn mark_in_use(&mut self, code: i32) {
        if code != request::ERRAND {
            self.in_use.get_or_insert_with(|| self.users.token());
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.in_use.is_some()
    }

    /// Keeps a heartbeat that is allowed, for as long as it holds. Its sender has logged in.
    pub fn note(&mut self, command: &Command) -> Result<(), Refusal> {
        let needs = Guard { pass: &self.pass, command };
        match command.code() {
            request::HEARTBEAT => {
                check_body(&command.body)?;
                if !self.pass.allows_all() {
                    needs.heartbeat()?;
                }
                self.heartbeat = Some(command.clone());
            }
            request::LEAVE => {
                self.heartbeat = needs.group_if_named(May::SUBSCRIBE, "consumerGroup").map(|()| None)?
            }
            _ => {}
        }
        Ok(())
    }

    /// The last heartbeat, as one that gets no reply.
    pub fn repeated_heartbeat(&self) -> Option<Command> {
        let mut heartbeat = self.heartbeat.clone()?;
        heartbeat.header.envelope = heartbeat.header.envelope.one_way();
        Some(heartbeat)
    }
}

pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    mut socket: Socket,
    ends: Ends,
    stop: CancellationToken,
) -> io::Result<()> {
    let (replica, users) = (&gateway.replica, gateway.users.clone());
    let ((inbox, outbox), pass) = (Default::default(), replica.gate().pass(ends.origin));
    let mut line = Line { inbox, outbox, heartbeat: None, pass, is_hanging_up: false, users, in_use: None };
    let Some(first) = stop.run_until_cancelled(timeout(IDLE_LIMIT, line.first_header(&mut socket))).await
    else {
        return Ok(());
    };
    if let Some(header) = first??.filter(|header| header.envelope.code == request::REPLICATE) {
        socket.share().note_half_sent(false);
        return stop
            .run_until_cancelled(Box::pin(replica.accept(socket, ends.origin, &header)))
            .await
            .unwrap_or(Ok(()));
    }
    // If this process is killed, the client gets a reset. After a plain close Java waits out its pulls' 30 seconds.
    let _ = socket.tcp().map(|tcp| set_socket_linger(tcp, Some(Duration::ZERO)));
    let mut standing = replica.standing();
    let outcome = loop {
        let term = standing.borrow_and_update().term().cloned();
        let next = match term {
            Some(term) => connection::serve(&gateway, term, &mut socket, &mut line, ends, &stop).await,
            None => Box::pin(relay::serve(replica, &mut standing, &mut socket, &mut line, ends, &stop)).await,
        };
        match next {
            Ok(Next::Switch) if !line.is_hanging_up => {}
            Ok(_) => break Ok(()),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => break Err(error),
            Err(error) => return Err(error),
        }
    };
    let _ = socket.tcp().map(|tcp| set_socket_linger(tcp, None));
    let _ = timeout(DRAIN_LIMIT, line.outbox.flush(&mut socket)).await;
    drop(line);
    socket.share().hold(0);
    let _ = timeout(MAX_LINGER, linger(&mut socket)).await;
    outcome
}

/// Ends our side, and reads on until the peer closes or falls silent.
async fn linger(socket: &mut Socket) {
    let mut unread = vec![0; 4 << 10];
    let _ = socket.shutdown().await;
    while let Ok(Ok(1..)) = timeout(LINGER, socket.read(&mut unread)).await {}
}
