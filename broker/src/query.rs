//! Looks messages up by key, by position and by time.

use std::net::SocketAddr;
use std::ops::{ControlFlow, RangeInclusive};
use std::time::{Duration, Instant};

use apogee_common::{LogPosition, QueueId, QueueKey, QueueOffset, Timestamp, names, properties};
use apogee_store::{Held, Hold, Message, Purpose, Reach, Search, Store};

use crate::broker::Turn;
use crate::copy::{content, property};
use crate::held::{StoreResult, Whereabouts};
use crate::pull::serve;
use crate::{Broker, Catalog, Error, May, Pass};

const MAX_MATCHES: usize = 64;
/// The newest match is returned whatever its size.
const MAX_BYTES: usize = 8 << 20;
/// For a search of many topics, after which it says how far back it has come.
pub(crate) const SEARCH_LIMIT: Duration = Duration::from_secs(1);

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
    fn matches(&self, payload: &[u8]) -> bool {
        match self.kind {
            KeyKind::UniqueId => property(payload, properties::UNIQUE_ID) == self.key.as_bytes(),
            KeyKind::Either => has_key(payload, self.key.as_bytes()),
        }
    }
}

/// As one of its keys, or as its unique id.
pub(crate) fn has_key(payload: &[u8], key: &[u8]) -> bool {
    property(payload, properties::UNIQUE_ID) == key
        || properties::split_keys(property(payload, properties::KEYS)).any(|found| found == key)
}

/// The message that a position names.
pub(crate) struct Found {
    pub queue: QueueKey,
    pub offset: QueueOffset,
    /// As a consumer gets it.
    pub record: Vec<u8>,
    /// False for a half message or a timer, which no consumer has had.
    pub is_in_a_queue: bool,
}

/// One message that [`Broker::find`] has met, by the copy that stands for it: the one in its own topic's queue,
/// or still held for that, or else its newest.
struct Match {
    /// The same for all its copies.
    name: Vec<u8>,
    /// It is of the first kind. Two of those are two messages, though they have one id.
    is_main: bool,
    record: Vec<u8>,
}

impl Match {
    /// `is_current` is false for a held record that has been settled.
    fn new(message: Message<'_>, is_current: bool, store_host: SocketAddr) -> Self {
        let held = message.to_held();
        let message = held.as_ref().map_or(message, Held::as_message);
        let topic = content(message.payload).topic;
        let is_groups = names::belongs_to_group(topic);
        let own_topic =
            if is_groups { property(message.payload, properties::ORIGINAL_TOPIC) } else { topic.as_bytes() };
        let name: Vec<u8> = match property(message.payload, properties::UNIQUE_ID) {
            [] => message.position.0.to_be_bytes().into(),
            id => [own_topic, b" ", id].concat(),
        };
        let mut record = Vec::new();
        serve(message, store_host, &mut record);
        Self { name, is_main: is_current && !is_groups, record }
    }

    fn is_same_message(&self, other: &Self) -> bool {
        self.name == other.name && !(self.is_main && other.is_main)
    }
}

fn is_dead_letter(hold: &Hold) -> bool {
    hold.shelf.purpose() == Some(Purpose::DeadLetter)
}

pub(crate) fn read_position(
    store: &Store<Catalog>,
    position: LogPosition,
    store_host: SocketAddr,
) -> StoreResult<Option<Found>> {
    let found = |message: Message<'_>| {
        let mut record = Vec::new();
        serve(message, store_host, &mut record);
        let is_in_a_queue = message.held.is_none_or(|(_, hold)| is_dead_letter(&hold));
        Found { queue: message.queue, offset: message.offset, record, is_in_a_queue }
    };
    match store.message_at(position, Reach::Disk, |message| message.held.is_none().then(|| found(message)))? {
        Some(Some(plain)) => Ok(Some(plain)),
        _ => Ok(Whereabouts::read(store, position)?.record().map(|held| found(held.as_message()))),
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
            let search = Search {
                topic,
                key: query.key.as_bytes(),
                stored: query.stored.clone(),
                from: LogPosition(0),
            };
            store.search(&search, |message| {
                // Of what is held, only dead letters are in the topic, and each has one record that is unsettled.
                let is_in_the_topic = (message.held).is_none_or(|(ticket, hold)| {
                    is_dead_letter(&hold) && store.sequencer().is_unsettled(ticket)
                });
                if is_in_the_topic && query.matches(message.payload) {
                    let held = message.to_held();
                    let message = held.as_ref().map_or(message, Held::as_message);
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

    /// The newest messages with a key or unique id, in one topic or in any, held or not: one copy of each, as
    /// classic records. Also returns the time before which it did not look, if any.
    pub async fn find(
        &self,
        pass: &Pass,
        topic: Option<&str>,
        key: &str,
        store_host: SocketAddr,
    ) -> Result<(Vec<u8>, Option<Timestamp>), Error> {
        let listing = self.decide(|turn| {
            let all = turn.state().topic_names.iter().filter(|(_, name)| pass.allows(May::LIST.topic(name)));
            Ok(topic.map_or_else(
                || all.map(|(id, _)| *id).collect(),
                |topic| Vec::from_iter(turn.state().topic(topic).map(|topic| topic.id)),
            ))
        });
        let (topics, key, pass) = (listing.await?, key.as_bytes().to_vec(), pass.clone());
        self.read_disk(move |store| {
            let (mut found, began) = (Vec::<Match>::new(), Instant::now());
            let stopped = store.search_topics(
                &topics,
                &key,
                || began.elapsed() > SEARCH_LIMIT,
                |message| {
                    if !has_key(message.payload, &key) || !topics.contains(&message.queue.topic) {
                        return ControlFlow::Continue(());
                    }
                    let is_current =
                        message.held.is_none_or(|(ticket, _)| store.sequencer().is_unsettled(ticket));
                    let new = Match::new(message, is_current, store_host);
                    let bytes: usize = found.iter().map(|known| known.record.len()).sum();
                    let is_full = found.len() == MAX_MATCHES || bytes + new.record.len() > MAX_BYTES;
                    match found.iter().position(|known| known.is_same_message(&new)) {
                        Some(index) if new.is_main => found[index] = new,
                        Some(_) => {}
                        None if is_full && !found.is_empty() => return ControlFlow::Break(()),
                        None => found.push(new),
                    }
                    ControlFlow::Continue(())
                },
            )?;
            let records: Vec<u8> = found.into_iter().flat_map(|known| known.record).collect();
            Ok((pass.screened(&records), stopped))
        })
        .await
    }

    /// The classic record of the message at `position`, if there is one and its topic still exists.
    pub async fn find_by_position(
        &self,
        position: LogPosition,
        store_host: SocketAddr,
    ) -> Result<Option<Vec<u8>>, Error> {
        let found = self.read_disk(move |store| read_position(store, position, store_host)).await?;
        let has_topic =
            |turn: &Turn<'_>, found: &Found| turn.state().topic_names.contains_key(&found.queue.topic);
        self.decide(|turn| Ok(found.filter(|found| has_topic(turn, found)).map(|found| found.record))).await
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
