//! A message as a broker returns it.

use std::net::SocketAddr;
use std::time::SystemTime;

use apogee_common::message_id::offset_id;
use apogee_common::record::{Record, system_flag};
use apogee_common::{LogPosition, Timestamp, names, properties};
use bytes::Bytes;

use crate::inflate::inflate;
use crate::message::is_system_property;
use crate::{Error, Queue, Result};

/// The last millisecond of the year 9999. A sender's clock can say anything, and not every `SystemTime` can.
pub(crate) const MAX_TIME: Timestamp = Timestamp(253_402_300_799_999);

/// A message that a broker holds, with its body decompressed.
#[derive(Clone, Debug)]
pub struct StoredMessage {
    topic: String,
    queue: Queue,
    offset: u64,
    position: LogPosition,
    store_host: SocketAddr,
    sent_at: Timestamp,
    stored_at: Timestamp,
    body: Bytes,
    /// Still encoded: most readers look at one or two.
    properties: String,
    pub(crate) retries: u32,
}

impl StoredMessage {
    /// Copies out of `record`, so that one message kept for long does not keep its whole pull alive.
    pub(crate) fn new(record: &Record<'_>, queue: Queue) -> Result<Self> {
        let Record { content, placement } = record;
        let body = if content.system_flag & system_flag::COMPRESSED == 0 {
            content.body.to_vec()
        } else {
            inflate(content.system_flag, content.body).map_err(|error| Error::Unreadable {
                topic: content.topic.into(),
                queue: queue.clone(),
                offset: placement.offset.0,
                reason: format!(
                    "its body cannot be decompressed ({error}); move a group past it with `apogee group reset`"
                ),
            })?
        };
        Ok(Self {
            topic: content.topic.into(),
            queue,
            offset: placement.offset.0,
            position: placement.position,
            store_host: placement.store_host,
            sent_at: content.born_at.min(MAX_TIME),
            stored_at: placement.stored_at.min(MAX_TIME),
            body: body.into(),
            properties: String::from_utf8_lossy(content.properties).into_owned(),
            retries: content.reconsume_times.try_into().unwrap_or(0),
        })
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The id that its producer gave it, which a resend keeps. Some clients give none: then it is empty.
    pub fn id(&self) -> &str {
        self.property(properties::UNIQUE_ID).unwrap_or_default()
    }

    /// The id of this stored copy, made of its broker's address and its place in the log.
    pub fn offset_id(&self) -> String {
        offset_id(self.store_host, self.position).as_str().into()
    }

    /// The topic that it was sent to, even if this copy waits in a group's retry topic.
    pub fn topic(&self) -> &str {
        let original = self.topic.starts_with(names::RETRY_PREFIX).then(|| self.property("RETRY_TOPIC"));
        original.flatten().unwrap_or(&self.topic)
    }

    /// The queue that holds it.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Its number in that queue, from 0.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The tag, if it has one.
    pub fn tag(&self) -> Option<&str> {
        self.property(properties::TAG)
    }

    /// The keys, in the order they were given.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.property(properties::KEYS).unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// Any property by name, RocketMQ's own included.
    pub fn property(&self, name: &str) -> Option<&str> {
        str::from_utf8(properties::get(self.properties.as_bytes(), name)?).ok()
    }

    /// The properties that its sender set, without RocketMQ's own.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        properties::iter(self.properties.as_bytes())
            .filter_map(|(name, value)| str::from_utf8(name).ok().zip(str::from_utf8(value).ok()))
            .filter(|(name, _)| !is_system_property(name))
    }

    /// When it was sent, by its producer's clock.
    pub fn sent_at(&self) -> SystemTime {
        self.sent_at.into()
    }

    /// When it was stored, by its broker's clock.
    pub fn stored_at(&self) -> SystemTime {
        self.stored_at.into()
    }

    pub(crate) fn size(&self) -> usize {
        self.body.len() + self.properties.len()
    }
}
