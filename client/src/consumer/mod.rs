//! Receiving. The `member` task learns which queues are this consumer's and runs a `reader` for each, which
//! pulls into the consumer's inbox and commits the `progress` that acknowledgements make.

mod alarm;
mod allocation;
mod delivery;
mod member;
mod progress;
mod reader;
mod subscription;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use apogee_common::names;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

pub use self::delivery::Delivery;
use self::delivery::{Returns, Unacked};
use self::member::Member;
use self::subscription::Subscription;
use crate::message::check_tag;
use crate::{Client, Error, Result, Start};

/// Messages that are ready for `next`. Beside them, each queue holds at most one pull.
const INBOX_MESSAGES: usize = 256;
const DEFAULT_UNACKED_BYTES: usize = 64 << 20;

/// The options of [`Client::consumer`]. Await it for the [`Consumer`].
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct ConsumerBuilder {
    client: Client,
    topic: String,
    group: Option<String>,
    tags: Vec<String>,
    start: Start,
    max_unacked_bytes: usize,
}

impl ConsumerBuilder {
    pub(crate) fn new(client: Client, topic: String) -> Self {
        let max_unacked_bytes = DEFAULT_UNACKED_BYTES;
        Self { client, topic, group: None, tags: Vec::new(), start: Start::Earliest, max_unacked_bytes }
    }

    /// Joins a group, whose members share the topic's queues and whose place the brokers keep. All members
    /// must ask for the same topic and tags.
    ///
    /// Without a group, the consumer reads every queue and leaves nothing behind.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// Takes only messages with this tag. Call it again to take several.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Where to begin in a queue for which the group has committed nothing. The default is the earliest message.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// How many bytes may be fetched and not yet acknowledged before fetching pauses. The default is 64 MiB.
    pub fn max_unacked_bytes(self, bytes: usize) -> Self {
        Self { max_unacked_bytes: bytes, ..self }
    }

    async fn run(self) -> Result<Consumer> {
        names::check_topic(&self.topic).map_err(Error::name)?;
        self.group.iter().try_for_each(|group| names::check_group(group)).map_err(Error::name)?;
        self.tags.iter().try_for_each(|tag| check_tag(tag))?;
        let (arrivals, inbox) = mpsc::channel(INBOX_MESSAGES);
        let subscription = Arc::new(Subscription::new(self, arrivals));
        let stop = subscription.stop.clone().drop_guard();
        let member = tokio::spawn(Member::join(subscription.clone()).await?.run());
        Ok(Consumer { subscription, inbox, returns: Returns::new(), member, stop })
    }
}

awaitable!(ConsumerBuilder => Consumer);

/// An endless stream of [`Delivery`], each at least once.
///
/// It rides out restarts of brokers and nameservers. An error in the stream reports trouble that has lasted,
/// such as a damaged message or a broker that stays away; the consumer keeps trying, so you may read on.
pub struct Consumer {
    subscription: Arc<Subscription>,
    inbox: mpsc::Receiver<Result<Unacked>>,
    returns: Returns,
    member: JoinHandle<Result<()>>,
    stop: DropGuard,
}

impl Consumer {
    /// Waits for the next delivery. It is cancel-safe: no message is lost if it loses a `select!`.
    pub async fn next(&mut self) -> Option<Result<Delivery>> {
        StreamExt::next(self).await
    }

    /// Commits what has been acknowledged, and leaves the group. The rest goes to the next member.
    ///
    /// Dropping a consumer does the same in the background, if the runtime lives long enough.
    pub async fn close(self) -> Result<()> {
        drop(self.stop);
        self.member.await.unwrap_or(Err(Error::Closed))
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            let next = match self.returns.poll_due(context) {
                Poll::Ready(returned) => Some(Ok(returned)),
                Poll::Pending => ready!(self.inbox.poll_recv(context)),
            };
            if !matches!(&next, Some(Ok(unacked)) if !unacked.is_current()) {
                return Poll::Ready(next.map(|next| next.map(|unacked| self.returns.lend(unacked))));
            }
        }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ConsumerBuilder { topic, group, .. } = &self.subscription.options;
        f.debug_struct("Consumer").field("topic", topic).field("group", group).finish_non_exhaustive()
    }
}
