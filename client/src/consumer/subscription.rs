//! What a consumer asked for, and the state that its tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, SystemTime};

use apogee_common::message_id::unique_id;
use apogee_common::remoting::{Command, request};
use apogee_common::{Timestamp, names};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, OnceCell, mpsc};
use tokio_util::sync::CancellationToken;

use super::ConsumerBuilder;
use super::alarm::Alarm;
use super::delivery::Unacked;
use crate::budget::Budget;
use crate::pool::Pool;
use crate::route::java_hash;
use crate::{Result, Start};

/// How far a broker's clock may be behind ours without hiding a new queue's first messages.
const CLOCK_SLACK: Duration = Duration::from_secs(5);

pub(super) struct Subscription {
    pub options: ConsumerBuilder,
    /// The topic, then the group's retry topic. Java members put failed messages there, and count on every
    /// member to read its share.
    pub feeds: Vec<Arc<Feed>>,
    pub client_id: String,
    began_at: SystemTime,
    /// Its own connections, since a broker knows a member by its connection.
    pub brokers: Pool,
    /// By broker name. An entry outlives its route, for a last commit.
    pub addresses: Mutex<HashMap<Arc<str>, Arc<str>>>,
    /// How many queues it reads now.
    pub queue_count: AtomicUsize,
    pub unacked: Arc<Budget>,
    pub inbox: mpsc::Sender<Result<Unacked>>,
    pub alarm: Alarm,
    pub stop: CancellationToken,
}

/// One topic that a consumer reads.
pub(super) struct Feed {
    pub topic: String,
    /// Empty takes every message.
    tags: Vec<String>,
    pub filter: String,
    pub start: Start,
    /// Woken each time the nameservers have a route for it.
    pub routed: Notify,
    /// By broker name: set once a commit has been made there.
    pub first_commits: Mutex<HashMap<String, Arc<OnceCell<()>>>>,
}

impl Feed {
    fn new(topic: String, tags: Vec<String>, start: Start) -> Arc<Self> {
        let filter = if tags.is_empty() { "*".into() } else { tags.join("||") };
        Arc::new(Self { topic, tags, filter, start, routed: Notify::new(), first_commits: Mutex::default() })
    }

    /// Brokers filter by a tag's hash, which other tags can share.
    pub fn takes(&self, tag: Option<&[u8]>) -> bool {
        self.tags.is_empty() || self.tags.iter().any(|wanted| Some(wanted.as_bytes()) == tag)
    }
}

impl Subscription {
    pub fn new(options: ConsumerBuilder, inbox: mpsc::Sender<Result<Unacked>>) -> Self {
        let own = Feed::new(options.topic.clone(), options.tags.clone(), options.start);
        let retry_topic =
            options.group.as_deref().map(names::retry_topic).filter(|retry| *retry != own.topic);
        let retries = retry_topic.map(|topic| Feed::new(topic, Vec::new(), Start::Earliest));
        Self {
            feeds: [own].into_iter().chain(retries).collect(),
            client_id: format!("rust@{}#{}", std::process::id(), unique_id().as_str()),
            began_at: SystemTime::now(),
            brokers: Pool::new(options.client.brokers.timeout),
            addresses: Mutex::default(),
            queue_count: AtomicUsize::new(0),
            unacked: Budget::new(options.max_unacked_bytes),
            alarm: Alarm::new(inbox.clone()),
            inbox,
            stop: CancellationToken::new(),
            options,
        }
    }

    /// `start` for a queue that is reached after the consumer began: what it got since then is not old.
    pub fn late(&self, start: Start) -> Start {
        if start == Start::Latest { Start::Time(self.began_at - CLOCK_SLACK) } else { start }
    }

    pub fn heartbeat(&self, group: &str) -> Command {
        // Apache RocketMQ filters the pulls of a group's Java members by the newest heartbeat's hashes.
        let feeds = self.feeds.iter().map(|feed| {
            json!({
                "topic": feed.topic,
                "subString": feed.filter,
                "expressionType": "TAG",
                "subVersion": Timestamp::from(self.began_at),
                "tagsSet": feed.tags,
                "codeSet": feed.tags.iter().map(|tag| java_hash(tag)).collect::<Vec<_>>(),
            })
        });
        let from = match self.options.start {
            Start::Earliest | Start::Offset(_) => "CONSUME_FROM_FIRST_OFFSET",
            Start::Latest => "CONSUME_FROM_LAST_OFFSET",
            Start::Time(_) => "CONSUME_FROM_TIMESTAMP",
        };
        Command::request(request::HEARTBEAT).json(&json!({
            "clientID": self.client_id,
            "producerDataSet": [],
            "consumerDataSet": [{
                "groupName": group,
                "consumeType": "CONSUME_PASSIVELY",
                "messageModel": "CLUSTERING",
                "consumeFromWhere": from,
                "subscriptionDataSet": feeds.collect::<Vec<_>>(),
            }],
        }))
    }
}
