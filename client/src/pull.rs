//! The requests that read one queue: its messages, and the offsets that say where to begin.

use std::time::{Duration, SystemTime};

use apogee_common::Timestamp;
use apogee_common::remoting::bodies::MASTER;
use apogee_common::remoting::{Command, pull_flag, request, response};
use bytes::Bytes;

use crate::pool::Pool;
use crate::{Error, Queue, Result};

pub(crate) const MAX_PULL_MESSAGES: usize = 512;
pub(crate) const MAX_PULL_BYTES: usize = 1 << 20;
/// Apache RocketMQ looks at held pulls only this often, so it may answer this much late.
const HOLD_GRACE: Duration = Duration::from_secs(5);

/// Where in a queue reading begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message that is still kept.
    #[default]
    Earliest,
    /// After the newest message.
    Latest,
    /// At the first message stored at or after this time.
    Time(SystemTime),
    /// At this offset.
    Offset(u64),
}

/// One queue, and the way to its broker.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub pool: &'a Pool,
    pub address: &'a str,
    pub group: &'a str,
    pub topic: &'a str,
    pub queue: &'a Queue,
}

/// Which messages a broker is to return.
#[derive(Clone, Debug)]
pub(crate) enum Filter {
    /// None takes every message.
    Tags(Vec<String>),
    Sql(String),
}

impl Filter {
    pub const ALL: &Self = &Self::Tags(Vec::new());

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Tags(_) => "TAG",
            Self::Sql(_) => "SQL92",
        }
    }

    pub fn expression(&self) -> String {
        match self {
            Self::Tags(tags) if tags.is_empty() => "*".into(),
            Self::Tags(tags) => tags.join("||"),
            Self::Sql(expression) => expression.clone(),
        }
    }

    pub fn tags(&self) -> &[String] {
        if let Self::Tags(tags) = self { tags } else { &[] }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pull<'a> {
    pub offset: u64,
    pub filter: &'a Filter,
    pub max_messages: usize,
    pub max_bytes: usize,
    /// How long the broker may wait for a message.
    pub hold: Duration,
}

pub(crate) enum Pulled {
    /// Encoded records, perhaps none, the offset to pull next, and the id of the replica to ask for it.
    Records { records: Bytes, next: u64, suggested: u64 },
    /// The offset is outside the queue, or the group has been reset.
    Moved { to: u64, is_past_end: bool },
}

impl Source<'_> {
    pub async fn pull(self, pull: Pull<'_>) -> Result<Pulled> {
        let may_hold = if pull.hold.is_zero() { 0 } else { pull_flag::MAY_HOLD };
        let request = (self.request(request::PULL).field("consumerGroup", self.group))
            .field("queueOffset", pull.offset)
            .field("maxMsgNums", pull.max_messages)
            .field("maxMsgBytes", pull.max_bytes)
            .field("sysFlag", pull_flag::HAS_SUBSCRIPTION | may_hold)
            .field("commitOffset", 0)
            .field("suspendTimeoutMillis", pull.hold.as_millis())
            .field("subscription", pull.filter.expression())
            .field("subVersion", 0)
            .field("expressionType", pull.filter.kind());
        let reply = self.pool.call(self.address, request, self.pool.timeout + pull.hold + HOLD_GRACE).await?;
        let next = reply.field("nextBeginOffset");
        let suggested = reply.field("suggestWhichBrokerId").unwrap_or(MASTER.0);
        match reply.command.code() {
            response::SUCCESS => Ok(Pulled::Records { records: reply.command.body, next: next?, suggested }),
            response::NOTHING_NEW | response::NOTHING_MATCHED => {
                Ok(Pulled::Records { records: Bytes::new(), next: next?, suggested })
            }
            response::OFFSET_MOVED => {
                Ok(Pulled::Moved { to: next?, is_past_end: pull.offset > reply.field("maxOffset")? })
            }
            response::NO_TOPIC => Err(Error::NoTopic { topic: self.topic.into() }),
            response::NO_GROUP => Err(Error::NoGroup { group: self.group.into() }),
            response::SYSTEM_ERROR => Err(self.unreadable(pull.offset, reply.command.header.remark)),
            _ => Err(reply.refusal()),
        }
    }

    pub async fn offset_of(self, start: Start) -> Result<u64> {
        let request = match start {
            Start::Earliest => self.request(request::MIN_OFFSET),
            Start::Latest => self.request(request::MAX_OFFSET),
            Start::Time(time) => {
                self.request(request::OFFSET_BY_TIME).field("timestamp", Timestamp::from(time))
            }
            Start::Offset(offset) => return Ok(offset),
        };
        // Apache RocketMQ says -1 for a queue that has never had a message.
        Ok(self.pool.ask(self.address, request).await?.field::<i64>("offset")?.try_into().unwrap_or(0))
    }

    pub async fn committed(self) -> Result<Option<u64>> {
        // Left to itself, a broker answers 0 for a young queue, which would override `Start::Latest`.
        let request = self
            .request(request::READ_OFFSET)
            .field("consumerGroup", self.group)
            .field("setZeroIfNotFound", false);
        let reply = self.pool.find(self.address, request, response::NOT_FOUND).await?;
        reply.map(|reply| reply.field("offset")).transpose()
    }

    pub async fn commit(self, offset: u64) -> Result<()> {
        let request = self
            .request(request::COMMIT_OFFSET)
            .field("consumerGroup", self.group)
            .field("commitOffset", offset);
        self.pool.ask(self.address, request).await.map(drop)
    }

    pub fn unreadable(self, offset: u64, reason: impl ToString) -> Error {
        Error::Unreadable {
            topic: self.topic.into(),
            queue: self.queue.clone(),
            offset,
            reason: reason.to_string(),
        }
    }

    fn request(self, code: i32) -> Command {
        Command::request(code).field("topic", self.topic).field("queueId", self.queue.id())
    }
}
