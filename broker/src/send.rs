//! Sends, in two steps. [`Broker::stage`] checks and encodes each request on its connection's thread;
//! [`Broker::sequence`] then gives all that one read brought their offsets, in one turn.

use std::net::SocketAddr;
use std::ops::Range;

use apogee_common::batch::Item;
use apogee_common::catalog::Permission;
use apogee_common::record::{self, Content, system_flag};
use apogee_common::{
    LogPosition, Malformed, QueueId, QueueKey, QueueOffset, Timestamp, message_id, names, properties,
};
use apogee_store::{Digest, Payload, Placed};

use crate::broker::Turn;
use crate::catalog::check_queue;
use crate::topics::{plain_topic, put_topic};
use crate::{Broker, Error};

/// The reply names each message of a batch, and has to fit in a frame.
const MAX_BATCH_MESSAGES: usize = 100_000;
/// What a producer gets that does not say how many queues a new topic should have.
const QUEUES_IF_UNASKED: u32 = 4;
/// Larger buffers are freed after use.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// What the messages of one request have in common.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub topic: &'a str,
    /// `None` lets the broker choose.
    pub queue: Option<QueueId>,
    /// How many queues the topic should have if this send creates it.
    pub new_topic_queues: Option<u32>,
    pub system_flag: i32,
    pub born_at: Timestamp,
    pub born_host: SocketAddr,
    pub reconsume_times: i32,
    /// The bytes that count against the size limit: the body, or the whole batch.
    pub size: usize,
    /// A batch's own properties. They are not stored, but may ask for what we must refuse.
    pub batch_properties: Option<&'a [u8]>,
}

/// Staged requests. Reuse one, and a send allocates nothing.
#[derive(Default)]
pub struct Sends {
    requests: Vec<Request>,
    messages: Vec<Message>,
    topics: String,
    payloads: Vec<u8>,
    keys: Vec<u32>,
    properties: Vec<u8>,
    order: Vec<(QueueKey, usize)>,
    next_queue: u32,
}

struct Request {
    topic: Range<usize>,
    queue: Option<QueueId>,
    new_topic_queues: Option<u32>,
    messages: Range<usize>,
    outcome: Result<QueueId, Error>,
}

struct Message {
    payload: Range<usize>,
    crc: u32,
    tag: u32,
    keys: Range<usize>,
    placed: Placed,
}

/// Where a request's messages went. They have consecutive offsets.
pub struct Sent<'a> {
    pub queue: QueueId,
    messages: &'a [Message],
}

impl Sent<'_> {
    pub fn first_offset(&self) -> QueueOffset {
        self.messages[0].placed.offset
    }

    pub fn positions(&self) -> impl Iterator<Item = LogPosition> {
        self.messages.iter().map(|message| message.placed.position)
    }
}

/// What has to happen before any of the outcomes may be told.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sequenced {
    /// [`Broker::committed`] has to reach this.
    pub end: LogPosition,
    /// If set, [`Broker::publish_routes`] has to run too.
    pub created_topic: bool,
}

impl Sends {
    /// After [`Broker::sequence`], one for each request that was staged, in order.
    pub fn outcomes(&self) -> impl Iterator<Item = Result<Sent<'_>, &Error>> {
        self.requests.iter().map(|request| {
            request
                .outcome
                .as_ref()
                .map(|&queue| Sent { queue, messages: &self.messages[request.messages.clone()] })
        })
    }

    pub fn clear(&mut self) {
        if self.payloads.capacity() > MAX_KEPT_BYTES {
            *self = Self { next_queue: self.next_queue, ..Self::default() };
        }
        self.requests.clear();
        self.messages.clear();
        self.topics.clear();
        self.payloads.clear();
        self.keys.clear();
    }
}

/// Refuses a property that asks for something other than plain delivery, so that it is never stored as that.
fn check_is_plain(name: &[u8], value: &[u8]) -> Result<(), Error> {
    let is_positive =
        || str::from_utf8(value).ok().and_then(|text| text.parse::<i64>().ok()).is_none_or(|n| n > 0);
    match name {
        b"TRAN_MSG" if value.eq_ignore_ascii_case(b"true") => Err(unsupported("transactional")),
        b"DELAY" if is_positive() => Err(unsupported("delayed")),
        b"TIMER_DELAY_SEC" | b"TIMER_DELAY_MS" | b"TIMER_DELIVER_MS" => Err(unsupported("delayed")),
        _ => Ok(()),
    }
}

fn unsupported(kind: &str) -> Error {
    Error::BadMessage(format!("{kind} messages are not supported by this broker; nothing was stored"))
}

impl Broker {
    /// Whether senders should go on. If not, they wait for [`Self::room`], and memory does not grow.
    pub fn has_room(&self) -> bool {
        self.store.sequencer().has_room()
    }

    pub async fn room(&self) {
        self.store.room().await;
    }

    pub fn check_size(&self, size: usize) -> Result<(), Error> {
        let limit = self.config.max_message_bytes;
        if size > limit { Err(Error::TooLarge { size, limit }) } else { Ok(()) }
    }

    /// Adds a request to `sends`: all its messages, or on an error none.
    pub fn stage<'a>(
        &self,
        sends: &mut Sends,
        outgoing: &Outgoing<'_>,
        mut items: impl Iterator<Item = Result<Item<'a>, Malformed>>,
    ) -> Result<(), Error> {
        names::check_topic(outgoing.topic)?;
        self.check_size(outgoing.size)?;
        if outgoing.system_flag & system_flag::TRANSACTION == system_flag::PREPARED {
            return Err(unsupported("transactional"));
        }
        if let Some(batch_properties) = outgoing.batch_properties {
            if outgoing.topic.starts_with(names::RETRY_PREFIX) {
                return Err(Error::BadMessage("a batch cannot be sent to a retry topic".into()));
            }
            properties::iter(batch_properties).try_for_each(|(name, value)| check_is_plain(name, value))?;
        }
        let (first, payload_bytes, keys) = (sends.messages.len(), sends.payloads.len(), sends.keys.len());
        let staged = items.try_for_each(|item| match sends.messages.len() - first {
            MAX_BATCH_MESSAGES => {
                Err(Error::BadMessage(format!("a batch exceeds {MAX_BATCH_MESSAGES} messages")))
            }
            _ => self.stage_message(sends, outgoing, item?),
        });
        staged.inspect_err(|_| {
            sends.messages.truncate(first);
            sends.payloads.truncate(payload_bytes);
            sends.keys.truncate(keys);
        })?;
        if sends.messages.len() == first {
            return Err(Error::BadMessage("the batch is empty".into()));
        }
        let topic = sends.topics.len()..sends.topics.len() + outgoing.topic.len();
        sends.topics.push_str(outgoing.topic);
        let Outgoing { queue, new_topic_queues, .. } = *outgoing;
        let messages = first..sends.messages.len();
        sends.requests.push(Request { topic, queue, new_topic_queues, messages, outcome: Ok(QueueId(0)) });
        Ok(())
    }

    fn stage_message(&self, sends: &mut Sends, outgoing: &Outgoing<'_>, item: Item<'_>) -> Result<(), Error> {
        let Sends { payloads, keys, properties: stored, .. } = sends;
        stored.clear();
        let mut has_unique_id = false;
        for (name, value) in properties::iter(item.properties) {
            check_is_plain(name, value)?;
            has_unique_id |= name == properties::UNIQUE_ID.as_bytes();
            // A message that is consumed and sent on still carries what its last broker added.
            if name != properties::CLUSTER.as_bytes() && name != b"POP_CK" {
                properties::push(stored, name, value);
            }
        }
        if !has_unique_id {
            properties::push(stored, properties::UNIQUE_ID, message_id::unique_id().as_str());
        }
        properties::push(stored, properties::CLUSTER, &self.config.cluster);
        if stored.len() > properties::MAX_BYTES {
            let (size, limit) = (stored.len(), properties::MAX_BYTES);
            return Err(Error::BadMessage(format!(
                "{size} bytes of properties, with those that the broker adds, exceed the limit of {limit}"
            )));
        }
        let (payload_start, keys_start) = (payloads.len(), keys.len());
        Content {
            topic: outgoing.topic,
            queue: outgoing.queue.unwrap_or_default(),
            flag: item.flag,
            system_flag: outgoing.system_flag,
            born_at: outgoing.born_at,
            born_host: outgoing.born_host,
            reconsume_times: outgoing.reconsume_times,
            body: item.body,
            properties: stored,
        }
        .encode(payloads);
        sends.messages.push(Message {
            payload: payload_start..payloads.len(),
            crc: Payload::crc_of(&payloads[payload_start..]),
            tag: Digest::gather(stored, keys),
            keys: keys_start..keys.len(),
            placed: Placed::default(),
        });
        Ok(())
    }

    /// Appends what is staged to the log, and leaves each request's outcome in `sends`.
    pub fn sequence(&self, sends: &mut Sends, now: Timestamp) -> Sequenced {
        let mut turn = self.store.sequencer();
        if let Err(refusal) = turn.admit_messages() {
            sends.requests.iter_mut().for_each(|request| request.outcome = Err(refusal.clone().into()));
            return Sequenced { end: LogPosition(0), created_topic: false };
        }
        let revision = turn.state().revision;
        sends.order.clear();
        for (index, request) in sends.requests.iter_mut().enumerate() {
            let queue = self.choose_queue(
                &mut turn,
                &sends.topics[request.topic.clone()],
                request,
                &mut sends.next_queue,
            );
            sends.order.extend(queue.as_ref().map(|queue| (*queue, index)));
            request.outcome = queue.map(|queue| queue.queue);
        }
        // Order holds only within a queue, so each queue's messages can lie together, for a pull to read at once.
        sends.order.sort_unstable();
        for &(queue, index) in &sends.order {
            let request = &sends.requests[index];
            for message in &mut sends.messages[request.messages.clone()] {
                let bytes = &mut sends.payloads[message.payload.clone()];
                if request.queue.is_none() {
                    record::set_queue(bytes, queue.queue);
                    message.crc = Payload::crc_of(bytes);
                }
                let digest = Digest { tag: message.tag, keys: &sends.keys[message.keys.clone()] };
                message.placed = turn.append(queue, Payload { bytes, crc: message.crc, digest }, now);
            }
        }
        Sequenced { end: turn.end(), created_topic: turn.state().revision != revision }
    }

    fn choose_queue(
        &self,
        turn: &mut Turn<'_>,
        name: &str,
        request: &Request,
        next: &mut u32,
    ) -> Result<QueueKey, Error> {
        let topic = match turn.state().topic(name) {
            Err(_) if self.config.auto_create_topics => {
                let asked = request
                    .new_topic_queues
                    .unwrap_or(QUEUES_IF_UNASKED)
                    .clamp(1, self.config.default_queues);
                let queues = if names::belongs_to_group(name) { 1 } else { asked };
                // A producer that borrowed the template's route may pick any of the template's queues.
                let needed = request.queue.map_or(0, |queue| queue.0.saturating_add(1)).max(queues);
                check_queue(name, request.queue.unwrap_or_default(), self.config.default_queues)?;
                put_topic(turn, name, plain_topic(needed))?;
                turn.state().topic(name)?
            }
            found => found?,
        };
        let queues = topic.config.queues;
        if !queues.permission.allows(Permission::WRITE) || queues.write == 0 {
            return Err(Error::Forbidden(format!("the topic `{name}` does not permit sends")));
        }
        let queue = request.queue.unwrap_or_else(|| {
            *next = next.wrapping_add(1);
            QueueId(*next % queues.write)
        });
        check_queue(name, queue, queues.count()).map(|()| topic.queue(queue))
    }
}
