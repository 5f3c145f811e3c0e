//! What a consumer can be asked to do.

use std::fmt::Display;
use std::time::Duration;

use apogee_common::names;

use super::{Consumer, Worker};
use crate::message::check_tag;
use crate::{Client, Error, Result, Start, StoredMessage};

const DEFAULT_UNACKED_BYTES: usize = 64 << 20;
/// The rest are ignored, so that an endless iterator will do.
const MAX_BACKOFF_STEPS: usize = 1024;

/// The options of [`Client::consumer`]. Await it for the [`Consumer`], or give it a [handler](Self::handle).
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct ConsumerBuilder {
    pub(super) client: Client,
    pub(super) topic: String,
    pub(super) group: Option<String>,
    pub(super) tags: Vec<String>,
    pub(super) sql: Option<String>,
    pub(super) start: Start,
    pub(super) is_ordered: bool,
    pub(super) is_broadcast: bool,
    pub(super) max_attempts: Option<u32>,
    pub(super) backoff: Option<Vec<Duration>>,
    pub(super) max_unacked_bytes: usize,
}

impl ConsumerBuilder {
    pub(crate) fn new(client: Client, topic: String) -> Self {
        Self {
            client,
            topic,
            group: None,
            tags: Vec::new(),
            sql: None,
            start: Start::Earliest,
            is_ordered: false,
            is_broadcast: false,
            max_attempts: None,
            backoff: None,
            max_unacked_bytes: DEFAULT_UNACKED_BYTES,
        }
    }

    /// Joins a group, whose members share the topic's queues and whose place the brokers keep. All members
    /// must ask for the same topic and filter, and all or none be ordered, or broadcast.
    ///
    /// Without a group, the consumer reads every queue and leaves nothing behind: it retries in its own
    /// memory, and skips a message that has run out of attempts.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// Takes only messages with this tag. Call it again to take several.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Takes only messages whose properties meet an SQL92 condition, such as `region = 'eu' AND total > 100`.
    ///
    /// If the brokers cannot run it, the consumer fails to start, with their reason. It cannot be combined
    /// with [`tag`](Self::tag): write `TAGS = 'paid'`.
    pub fn sql(self, condition: impl Into<String>) -> Self {
        Self { sql: Some(condition.into()), ..self }
    }

    /// Where to begin in a queue for which the group has committed nothing. The default is the earliest message.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Delivers each queue's messages one at a time, in order. A message that fails holds up its queue until
    /// it succeeds or runs out of attempts.
    ///
    /// The members of a group lock their queues, so the order holds when a queue moves between them.
    pub fn ordered(self) -> Self {
        Self { is_ordered: true, ..self }
    }

    /// Gives every member of the [group](Self::group) every message.
    ///
    /// The brokers keep no place, retries or dead letters for such a group. A member begins at
    /// [`start`](Self::start) each time, retries in its own memory, and skips a message that has run out of
    /// attempts.
    pub fn broadcast(self) -> Self {
        Self { is_broadcast: true, ..self }
    }

    /// How many attempts a message gets, the first included, before it becomes a dead letter.
    ///
    /// The default is one more than the group's `max_retries`, which makes 17 unless that was changed.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    /// How long a message waits after its first failure, its second, and so on. The last delay repeats, and
    /// any past the 1,024th are ignored. The default is the group's retry policy.
    pub fn backoff(self, delays: impl IntoIterator<Item = Duration>) -> Self {
        Self { backoff: Some(delays.into_iter().take(MAX_BACKOFF_STEPS).collect()), ..self }
    }

    /// How many bytes may be fetched and not yet acknowledged before fetching pauses. The default is 64 MiB.
    pub fn max_unacked_bytes(self, bytes: usize) -> Self {
        Self { max_unacked_bytes: bytes, ..self }
    }

    /// Starts the consumer, and runs `handler` on each message as a task, up to `concurrency` at a time.
    ///
    /// `Ok` acknowledges the message. `Err` [retries](crate::Delivery::retry) it with the error's text, and so
    /// does a panic.
    ///
    /// ```no_run
    /// # async fn charge(_: &[u8]) -> std::io::Result<()> { Ok(()) }
    /// # async fn example(client: apogee_client::Client) -> apogee_client::Result<()> {
    /// let billing = client.consumer("orders").group("billing").max_attempts(5);
    /// let worker = billing.handle(16, async |message| charge(message.body()).await).await?;
    /// // Later, at shutdown:
    /// worker.close().await
    /// # }
    /// ```
    pub async fn handle<H, F, E>(self, concurrency: usize, handler: H) -> Result<Worker>
    where
        H: Fn(StoredMessage) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Display + 'static,
    {
        if concurrency == 0 {
            return Err(Error::invalid("a concurrency of 0 would handle nothing; use 1 or more"));
        }
        Ok(Worker::start(self.await?, concurrency, handler))
    }

    /// The group, if its members share the queues. Only such a group has offsets, retries, dead letters and
    /// locks on the brokers.
    pub(super) fn shared_group(&self) -> Option<&str> {
        self.group.as_deref().filter(|_| !self.is_broadcast)
    }

    pub(super) fn reading_group(&self) -> &str {
        self.group.as_deref().unwrap_or(names::TOOLS_GROUP)
    }

    fn check(&self) -> Result<()> {
        names::check_topic(&self.topic).map_err(Error::name)?;
        self.group.iter().try_for_each(|group| names::check_group(group)).map_err(Error::name)?;
        self.tags.iter().try_for_each(|tag| check_tag(tag))?;
        let mistake = if self.sql.is_some() && !self.tags.is_empty() {
            "a consumer filters by tags or by SQL, not both; name the tag in the SQL, as in `TAGS = 'paid'`"
        } else if self.sql.as_ref().is_some_and(|condition| condition.trim().is_empty()) {
            "the SQL filter is empty; fill it in or leave it out"
        } else if self.is_broadcast && self.group.is_none() {
            "a broadcast consumer needs a group; name one, or leave both out to read every queue alone"
        } else if self.max_attempts == Some(0) {
            "`max_attempts` counts the first attempt too; use 1 for no retries"
        } else if self.backoff.as_ref().is_some_and(Vec::is_empty) {
            "the backoff has no delay; give at least one, or leave it out for the group's policy"
        } else {
            return Ok(());
        };
        Err(Error::invalid(mistake))
    }

    async fn run(self) -> Result<Consumer> {
        self.check()?;
        Consumer::start(self).await
    }
}

awaitable!(ConsumerBuilder => Consumer);
