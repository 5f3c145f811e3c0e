//! Sending. A message waits in the `line` for room, then in one of the `lanes` for its queue to be free,
//! and leaves in a `batch`. One task, the `dispatcher`, moves it along.

mod batch;
mod dispatcher;
mod lanes;
mod line;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use apogee_common::message_id::HexId;
use apogee_common::names;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::batch::Outgoing;
use self::dispatcher::Dispatcher;
use self::line::{Line, Ticket};
use crate::client::MAX_TIMEOUT;
use crate::{Client, Error, Message, Queue, Result};

const DEFAULT_SEND_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_IN_FLIGHT_BYTES: usize = 16 << 20;

/// The options of [`Client::producer`]. Await it for the [`Producer`].
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct ProducerBuilder {
    client: Client,
    topic: String,
    send_timeout: Duration,
    max_in_flight_bytes: usize,
}

impl ProducerBuilder {
    pub(crate) fn new(client: Client, topic: String) -> Self {
        Self {
            client,
            topic,
            send_timeout: DEFAULT_SEND_TIMEOUT,
            max_in_flight_bytes: DEFAULT_IN_FLIGHT_BYTES,
        }
    }

    /// How long a send may take, with all its waiting and retries. The default is 30 seconds.
    pub fn send_timeout(self, timeout: Duration) -> Self {
        Self { send_timeout: timeout.min(MAX_TIMEOUT), ..self }
    }

    /// How many bytes may be unconfirmed before further sends wait their turn. The default is 16 MiB.
    pub fn max_in_flight_bytes(self, bytes: usize) -> Self {
        Self { max_in_flight_bytes: bytes, ..self }
    }

    async fn run(self) -> Result<Producer> {
        names::check_topic(&self.topic).map_err(Error::name)?;
        let (topic, send_timeout) = (self.topic.clone(), self.send_timeout);
        let line = Arc::new(Line::new(self.max_in_flight_bytes));
        let dispatcher = Dispatcher::new(self, line.clone()).await?;
        let finished = CancellationToken::new();
        tokio::spawn(dispatcher.run(finished.clone().drop_guard()));
        let _close_on_drop = line.closing.clone().drop_guard();
        Ok(Producer(Arc::new(Shared { topic, send_timeout, line, finished, _close_on_drop })))
    }
}

awaitable!(ProducerBuilder => Producer);

/// Sends to one topic. Clones share its batches and its limits.
#[derive(Clone)]
pub struct Producer(Arc<Shared>);

struct Shared {
    topic: String,
    send_timeout: Duration,
    line: Arc<Line>,
    finished: CancellationToken,
    _close_on_drop: DropGuard,
}

impl Producer {
    /// Sends a message. Once the future returns `Ok`, a broker has it.
    ///
    /// The message takes its place in line during this call, so messages with one key are stored in the order
    /// of the calls, however their futures are awaited. Sends that overlap travel in batches. A lost
    /// connection is retried, which can store a message twice under one [id](Receipt::id).
    pub fn send(&self, message: impl Into<Message>) -> Sending {
        let (reply, outcome) = oneshot::channel();
        let ticket =
            Outgoing::new(message.into(), self.0.send_timeout, reply).and_then(|m| self.0.line.join(m));
        Sending { outcome, ticket }
    }

    /// Waits until the unconfirmed sends are under [the limit](ProducerBuilder::max_in_flight_bytes).
    ///
    /// Call it before each send when you start sends faster than you await them.
    pub async fn ready(&self) {
        self.0.line.held.room().await;
    }

    /// Refuses further sends, from clones too, and waits for the outcome of every earlier one.
    pub async fn close(&self) {
        self.0.line.closing.cancel();
        self.0.finished.cancelled().await;
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("topic", &self.0.topic).finish_non_exhaustive()
    }
}

/// The outcome of [`Producer::send`]. If it is dropped early, the message may or may not be stored.
#[must_use = "a send that is not awaited may be withdrawn"]
pub struct Sending {
    outcome: oneshot::Receiver<Result<Receipt>>,
    ticket: Result<Ticket>,
}

impl Future for Sending {
    type Output = Result<Receipt>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Err(error) = &self.ticket {
            return Poll::Ready(Err(error.clone()));
        }
        Poll::Ready(ready!(Pin::new(&mut self.outcome).poll(context)).unwrap_or(Err(Error::Closed)))
    }
}

impl fmt::Debug for Sending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sending").finish_non_exhaustive()
    }
}

/// Where a broker stored a message.
#[derive(Clone)]
pub struct Receipt {
    id: HexId,
    offset_id: String,
    queue: Queue,
    offset: u64,
}

impl Receipt {
    /// The message's unique id, which consumers see too.
    pub fn id(&self) -> &str {
        self.id.as_str()
    }

    /// The id of the stored copy, made of its broker's address and its place in the log.
    pub fn offset_id(&self) -> &str {
        &self.offset_id
    }

    /// The queue that holds it.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Its number in that queue, from 0.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Receipt").field("id", &self.id()))
            .field("queue", &self.queue)
            .field("offset", &self.offset)
            .finish_non_exhaustive()
    }
}
