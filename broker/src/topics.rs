//! Creating, changing, describing and deleting topics.

use apogee_common::catalog::{Attributes, MessageType, Permission, Queues, TopicConfig};
use apogee_common::{QueueId, TopicId, names};
use apogee_store::Bounds;

use crate::broker::Turn;
use crate::config::{MAX_ATTRIBUTE_BYTES, MAX_QUEUES, MAX_TOPICS};
use crate::error::quoted;
use crate::{Broker, Change, Error, members, pop, repeats};

/// For the attributes of later releases.
const RESERVED_PREFIX: &str = "apogee.";
const SWITCHES: [&str; 3] = [repeats::ATTRIBUTE, members::STRICT, pop::UNORDERED];

/// The attribute that gives a topic a lower limit than the broker's `max_message_size`.
pub(crate) const MAX_BYTES_ATTRIBUTE: &str = "max.message.bytes";

pub const NO_COMPACTION: &str = "Apogee has no compacted topics; `cleanup.policy` can only be `delete`";
pub const NO_LITE: &str = "Apogee has no lite topics; use a FIFO topic with a message group, or a filter";

/// Attributes to set, and with `None` to remove. Those that it does not name stay.
#[derive(Clone, Debug, Default)]
pub struct AttributePatch(pub Vec<(String, Option<String>)>);

impl AttributePatch {
    pub(crate) fn applied_to(self, attributes: Option<&Attributes>) -> Result<Attributes, Error> {
        let mut attributes = attributes.cloned().unwrap_or_default();
        for (key, value) in self.0 {
            match value {
                Some(value) => {
                    check_attribute(&key, &value).map_err(Error::Invalid)?;
                    attributes.insert(key, value)
                }
                None => attributes.remove(&key),
            };
        }
        if attributes.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_ATTRIBUTE_BYTES
        {
            return Err(Error::Limit { what: "the bytes of the attributes", limit: MAX_ATTRIBUTE_BYTES });
        }
        Ok(attributes)
    }
}

/// One that means nothing to us is kept, and can never come to mean anything: an upgrade would change what it does.
fn check_attribute(key: &str, value: &str) -> Result<(), String> {
    let is = |word: &str| value.eq_ignore_ascii_case(word);
    let needs = |what| format!("the attribute `{key}` is {what}, not `{}`", quoted(value));
    Err(match key {
        _ if SWITCHES.contains(&key) && !is("true") && !is("false") => needs("true or false"),
        MAX_BYTES_ATTRIBUTE if value.parse::<usize>().is_err() => needs("a number of bytes"),
        MessageType::ATTRIBUTE if is("LITE") => NO_LITE.into(),
        "cleanup.policy" if !is("delete") => NO_COMPACTION.into(),
        "reserve.time" if is("-1") => return Ok(()),
        "reserve.time" | "retention.ms" => {
            format!("a topic cannot have a `{key}` of its own; all have the broker's `retention`")
        }
        _ if key.starts_with(RESERVED_PREFIX) => {
            format!("this Apogee has no attribute `{}`, and `{RESERVED_PREFIX}` is reserved", quoted(key))
        }
        _ => return Ok(()),
    })
}

/// One of the [`SWITCHES`], or `None` if it is not set.
pub(crate) fn switch(attributes: &Attributes, name: &str) -> Option<bool> {
    attributes.get(name).map(|value| value.eq_ignore_ascii_case("true"))
}

pub(crate) fn check_queue_count(count: u32) -> Result<(), Error> {
    if count > MAX_QUEUES {
        return Err(Error::Limit { what: "the topic's queues", limit: MAX_QUEUES as usize });
    }
    Ok(())
}

pub(crate) fn own_max_bytes(config: &TopicConfig) -> Option<usize> {
    config.attributes.get(MAX_BYTES_ATTRIBUTE)?.parse().ok()
}

pub(crate) fn plain_topic(queues: u32) -> TopicConfig {
    TopicConfig { queues: Queues::new(queues), ordered: false, attributes: Attributes::new() }
}

/// Creates or changes a topic. The caller then has [`Broker::publish_routes`] tell the nameservers.
pub(crate) fn put_topic(turn: &mut Turn<'_>, name: &str, config: TopicConfig) -> Result<TopicId, Error> {
    names::check_topic(name)?;
    check_queue_count(config.queues.count())?;
    let catalog = turn.state();
    let id = match catalog.topics.get(name) {
        Some(topic) if topic.config == config => return Ok(topic.id),
        Some(topic) => topic.id,
        None if catalog.topics.len() >= MAX_TOPICS || catalog.next_topic_id.0 == u32::MAX => {
            return Err(Error::Limit { what: "this broker's topics", limit: MAX_TOPICS });
        }
        None => catalog.next_topic_id,
    };
    turn.admit_change()?;
    turn.log(Change::Topic { id, name: name.into(), config });
    Ok(id)
}

impl Broker {
    /// Of one body, or of a whole batch.
    pub(crate) fn max_bytes(&self, config: &TopicConfig) -> usize {
        own_max_bytes(config).unwrap_or(usize::MAX).min(self.config.max_message_bytes)
    }

    /// Kafka producers hash keys over the partitions, so none can go.
    fn check_partitions_stay(&self, turn: &Turn<'_>, name: &str, count: u32) -> Result<(), Error> {
        let has = turn.state().topic(name).map_or(0, |topic| topic.config.queues.count());
        match turn.state().maps.get(name).map_or(0, |map| map.count_on(&self.config.name)).min(has) {
            mapped if mapped > count => Err(Error::Invalid(format!(
                "Kafka clients know {mapped} queues of `{name}` on this broker as partitions, so it cannot have fewer"
            ))),
            _ => Ok(()),
        }
    }

    /// Creates a topic that is being used, unless that is switched off. Once it returns, the topic is routable.
    pub async fn use_topic(&self, name: &str) -> Result<(), Error> {
        self.decide(|turn| match turn.state().topic(name) {
            Err(_) if self.config.auto_create_topics && !names::belongs_to_group(name) => {
                put_topic(turn, name, plain_topic(self.config.default_queues)).map(drop)
            }
            found => found.map(drop),
        })
        .await?;
        self.publish_routes().await
    }

    /// Once it returns, the topic is routable. Fewer queues than before hide the others' messages.
    pub async fn upsert_topic(
        &self,
        name: &str,
        queues: Queues,
        ordered: bool,
        patch: AttributePatch,
    ) -> Result<(), Error> {
        if queues.count() == 0 {
            return Err(Error::Invalid("a topic needs at least one queue".into()));
        }
        // RocketMQ also knows 8, "priority", and gives it no meaning.
        if queues.permission.0 > Permission::TEMPLATE.0 | 8 {
            return Err(Error::Invalid(format!(
                "{} is no permission; use 2 (write), 4 (read) or 6",
                queues.permission.0
            )));
        }
        self.decide(|turn| {
            self.check_partitions_stay(turn, name, queues.count())?;
            let attributes =
                patch.applied_to(turn.state().topics.get(name).map(|topic| &topic.config.attributes))?;
            put_topic(turn, name, TopicConfig { queues, ordered, attributes })
        })
        .await?;
        self.publish_routes().await
    }

    /// Deletes a topic with its messages and offsets. Succeeds if there is none.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        names::check_topic(name)?;
        self.decide(|turn| {
            if let Ok(id) = turn.state().topic(name).map(|topic| topic.id) {
                turn.admit_change()?;
                turn.log(Change::TopicDeleted { id });
                turn.drop_queues(id);
                self.traffic.prune(turn.state());
            }
            Ok(())
        })
        .await?;
        self.publish_routes().await
    }

    pub async fn topic(&self, name: &str) -> Result<TopicConfig, Error> {
        self.decide(|turn| Ok(turn.state().topic(name)?.config.clone())).await
    }

    pub async fn topics(&self) -> Result<Vec<(String, TopicConfig)>, Error> {
        let listed = |(name, topic): (&String, &crate::catalog::Topic)| (name.clone(), topic.config.clone());
        self.decide(|turn| Ok(turn.state().topics.iter().map(listed).collect())).await
    }

    /// Each queue's committed messages, by queue id.
    pub async fn topic_bounds(&self, name: &str) -> Result<Vec<Bounds>, Error> {
        self.decide(|turn| {
            let topic = turn.state().topic(name)?;
            Ok((0..topic.config.queues.count())
                .map(|queue| turn.bounds(topic.queue(QueueId(queue))))
                .collect())
        })
        .await
    }

    /// A queue that does not exist is an empty one: clients ask while a topic is still being created.
    pub async fn queue_bounds(&self, topic: &str, queue: QueueId) -> Result<Bounds, Error> {
        self.decide(|turn| Ok(bounds_of(turn, topic, queue))).await
    }

    /// [`Self::queue_bounds`] as this replica has them, master or not. The topic's deletion may not be committed.
    pub fn committed_bounds(&self, topic: &str, queue: QueueId) -> Bounds {
        bounds_of(&self.store.sequencer(), topic, queue)
    }
}

fn bounds_of(turn: &Turn<'_>, topic: &str, queue: QueueId) -> Bounds {
    turn.state().topics.get(topic).map(|topic| turn.bounds(topic.queue(queue))).unwrap_or_default()
}
