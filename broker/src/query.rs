//! Looks messages up by key, by position and by time.

use std::net::SocketAddr;
use std::ops::{ControlFlow, RangeInclusive};

use apogee_common::record::Record;
use apogee_common::{LogPosition, QueueId, QueueKey, QueueOffset, Timestamp, properties};

use crate::pull::serve;
use crate::{Broker, Error};

const MAX_MATCHES: usize = 64;
/// The newest match is returned whatever its size.
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    UniqueId,
    /// A key or a unique id: clients before RocketMQ 5.5 do not always say which.
    Either,
}

#[derive(Clone, Debug)]
pub struct KeyQuery {
    pub topic: String,
    pub key: String,
    pub kind: KeyKind,
    pub stored: RangeInclusive<Timestamp>,
    pub max_messages: usize,
    pub store_host: SocketAddr,
}

impl KeyQuery {
    fn matches(&self, mut record: &[u8]) -> bool {
        let Ok(record) = Record::decode(&mut record) else { return false };
        let get = |name| properties::get(record.content.properties, name).unwrap_or_default();
        get(properties::UNIQUE_ID) == self.key.as_bytes()
            || self.kind == KeyKind::Either
                && properties::split_keys(get(properties::KEYS)).any(|key| key == self.key.as_bytes())
    }
}

impl Broker {
    /// The newest matches, as classic records in the order that they were stored.
    pub async fn find_by_key(&self, query: KeyQuery) -> Result<Vec<u8>, Error> {
        let topic =
            self.decide(|turn| Ok(turn.state().topic(&query.topic).ok().map(|topic| topic.id))).await?;
        let Some(topic) = topic else { return Ok(Vec::new()) };
        self.read_disk(move |store| {
            let (mut found, mut bytes) = (Vec::new(), 0);
            store.search(topic, query.key.as_bytes(), query.stored.clone(), |message| {
                if query.matches(message.payload) {
                    bytes += message.payload.len();
                    if bytes > MAX_BYTES && !found.is_empty() {
                        return ControlFlow::Break(());
                    }
                    serve(message, query.store_host, found.push_mut(Vec::new()));
                }
                let has_enough = found.len() >= query.max_messages.clamp(1, MAX_MATCHES);
                if has_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            found.reverse();
            Ok(found.concat())
        })
        .await
    }

    /// The classic record of the message at `position`, if there is one and its topic still exists.
    pub async fn find_by_position(
        &self,
        position: LogPosition,
        store_host: SocketAddr,
    ) -> Result<Option<Vec<u8>>, Error> {
        let reading = self.read_disk(move |store| {
            let mut record = Vec::new();
            let topic = store.message_at(position, |message| {
                serve(message, store_host, &mut record);
                message.queue.topic
            })?;
            Ok((topic, record))
        });
        let (topic, record) = reading.await?;
        self.decide(|turn| Ok(topic.filter(|id| turn.state().topic_names.contains_key(id)).map(|_| record)))
            .await
    }

    /// The offset of the first message stored at or after `time`; the queue's next offset if there is none.
    pub async fn offset_at(
        &self,
        topic: &str,
        queue: QueueId,
        time: Timestamp,
    ) -> Result<QueueOffset, Error> {
        let Some(queue) = self.find_queue(topic, queue).await? else { return Ok(QueueOffset(0)) };
        self.read_disk(move |store| store.offset_at(queue, time)).await
    }

    /// When the queue's oldest retained message was stored.
    pub async fn earliest_time(&self, topic: &str, queue: QueueId) -> Result<Option<Timestamp>, Error> {
        let Some(queue) = self.find_queue(topic, queue).await? else { return Ok(None) };
        self.read_disk(move |store| {
            let first = store.sequencer().bounds(queue).first;
            store.time_at(queue, first)
        })
        .await
    }

    async fn find_queue(&self, topic: &str, queue: QueueId) -> Result<Option<QueueKey>, Error> {
        self.decide(|turn| Ok(turn.state().topics.get(topic).map(|topic| topic.queue(queue)))).await
    }
}
