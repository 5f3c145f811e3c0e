//! The messages of one send request: its bytes, and what its answer means for each.

use std::time::Duration;

use apogee_common::batch::Item;
use apogee_common::message_id::{HexId, unique_id};
use apogee_common::remoting::{Command, request};
use apogee_common::{Timestamp, names};
use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Receipt;
use crate::budget::Charge;
use crate::pool::Reply;
use crate::route::java_hash;
use crate::{Error, Message, Queue, Result};

/// The queues of a topic that a send creates.
pub(super) const NEW_TOPIC_QUEUES: u32 = 4;
const PRODUCER_GROUP: &str = "apogee-client";

/// A message that has passed its checks, and whoever waits for it.
pub(super) struct Outgoing {
    id: HexId,
    pub body: Bytes,
    properties: Vec<u8>,
    pub key_hash: Option<i32>,
    pub deadline: Instant,
    pub failures: u32,
    /// Failures in which a broker said no.
    pub refusals: u32,
    /// A batch that held it was refused, so it goes by itself to learn whose fault that was.
    pub goes_alone: bool,
    /// Against the budget of what is held, and then of what is in flight.
    pub charges: [Option<Charge>; 2],
    reply: oneshot::Sender<Result<Receipt>>,
}

impl Outgoing {
    pub fn new(message: Message, timeout: Duration, reply: oneshot::Sender<Result<Receipt>>) -> Result<Self> {
        let id = unique_id();
        Ok(Self {
            id,
            properties: message.encode_properties(id.as_str())?,
            key_hash: message.keys.first().map(|key| java_hash(key)),
            body: message.body,
            deadline: Instant::now() + timeout,
            failures: 0,
            refusals: 0,
            goes_alone: false,
            charges: [None, None],
            reply,
        })
    }

    #[cfg(test)]
    pub fn sample(body: impl Into<Bytes>, key: Option<&str>) -> Self {
        let message = key.into_iter().fold(Message::new(body), Message::key);
        Self::new(message, Duration::from_secs(60), oneshot::channel().0).unwrap()
    }

    pub fn size(&self) -> usize {
        self.item().encoded_len()
    }

    pub fn settle(self, outcome: Result<Receipt>) {
        drop(self.charges);
        // The caller may have stopped waiting.
        let _ = self.reply.send(outcome);
    }

    fn item(&self) -> Item<'_> {
        Item { flag: 0, body: &self.body, properties: &self.properties }
    }
}

/// Never empty.
pub(super) struct Batch {
    pub queue: Queue,
    pub messages: Vec<Outgoing>,
}

impl Batch {
    pub fn is_keyed(&self) -> bool {
        self.messages[0].key_hash.is_some()
    }

    pub fn request(&self, topic: &str) -> Command {
        let request = match &self.messages[..] {
            [only] => (Command::request(request::SEND_SHORT).body(only.body.clone()))
                .field("i", String::from_utf8_lossy(&only.properties)),
            messages => {
                let mut body = Vec::with_capacity(messages.iter().map(Outgoing::size).sum());
                messages.iter().for_each(|message| message.item().encode(&mut body));
                Command::request(request::SEND_BATCH).body(body).field("i", "WAIT\u{1}true").field("m", true)
            }
        };
        // The short names of: group, topic, template, its queues, queue, system flag, born time, flag.
        (request.field("a", PRODUCER_GROUP).field("b", topic))
            .field("c", names::AUTO_CREATE_TOPIC)
            .field("d", NEW_TOPIC_QUEUES)
            .field("e", self.queue.id())
            .field("f", 0)
            .field("g", Timestamp::now())
            .field("h", 0)
    }

    /// Gives each message its receipt from a successful reply.
    pub fn confirm(self, reply: &Reply) {
        let stored = (|| {
            let queue = Queue::new(self.queue.broker(), reply.field("queueId")?);
            Ok::<_, Error>((queue, reply.field::<u64>("queueOffset")?, reply.field::<String>("msgId")?))
        })();
        let (queue, first, offset_ids) = match stored {
            Ok(stored) => stored,
            Err(error) => {
                return self.messages.into_iter().for_each(|message| message.settle(Err(error.clone())));
            }
        };
        let mut offset_ids = offset_ids.split(',');
        for (message, index) in self.messages.into_iter().zip(0..) {
            let offset_id = offset_ids.next().unwrap_or_default().into();
            let receipt = Receipt {
                id: message.id,
                offset_id,
                queue: queue.clone(),
                offset: first.saturating_add(index),
            };
            message.settle(Ok(receipt));
        }
    }
}
