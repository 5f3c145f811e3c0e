//! Which queues a pop reads, in what order, where its group begins in them, and how far ahead it may go.

use std::ops::Range;

use apogee_common::catalog::{GroupConfig, MessageType};
use apogee_common::{QueueId, QueueKey, QueueOffset, Timestamp, TopicId, names};
use apogee_store::Signal;

use super::{Lease, Pop, Window};
use crate::broker::Turn;
use crate::catalog::{Topic, check_queue};
use crate::offsets::{YoungQueue, put_offsets, start_of};
use crate::pull::{check_may_consume, check_readable};
use crate::retries::max_retries;
use crate::topics::switch;
use crate::trails::note_arrival;
use crate::{Broker, Catalog, Error, Filter};

/// The group attribute that, if `true`, has its pops ignore every order.
pub(crate) const UNORDERED: &str = "pop.unordered";
/// The group attribute that has the percentage of its pops that read a priority topic by priority.
const PRIORITY_FACTOR: &str = "priority.factor";
/// How many messages of a queue may wait behind earlier ones with their key, before no later one is looked at.
pub(crate) const LOOK_AHEAD: usize = 10_000;
const MAX_LEASES_PER_GROUP: usize = 2_000_000;
const MAX_LEASES: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Never,
    ByKey,
    /// Messages with no key also wait for each other.
    Always,
}

/// The queues that a pop reads, by the order in which it tries them: the retry topic's, and then its own.
pub(super) struct Lanes {
    retries: Option<(TopicId, u32)>,
    pub topic: TopicId,
    queues: Range<u32>,
    /// `None` for the last first.
    start: Option<u32>,
    pub order: Order,
    pub max_retries: i32,
}

impl Lanes {
    pub fn new(catalog: &Catalog, pop: &Pop<'_>, group: &GroupConfig) -> Result<Self, Error> {
        let Topic { id, config } = check_readable(catalog, pop.topic)?;
        check_may_consume(pop.group, group, false)?;
        let queues = match pop.queue {
            Some(queue) => {
                check_queue(pop.topic, queue, config.queues.read).map(|()| queue.0..queue.0 + 1)?
            }
            None => 0..config.queues.read,
        };
        let retries = pop.with_retries.then(|| catalog.topics.get(&names::retry_topic(pop.group))).flatten();
        let factor =
            group.attributes.get(PRIORITY_FACTOR).and_then(|factor| factor.parse().ok()).unwrap_or(100);
        let by_priority =
            config.message_type() == Some(MessageType::Priority) && fastrand::u32(..100) < factor;
        let order = if switch(&group.attributes, UNORDERED) == Some(true) {
            Order::Never
        } else if pop.is_ordered || group.ordered || config.message_type() == Some(MessageType::Fifo) {
            Order::Always
        } else {
            Order::ByKey
        };
        Ok(Self {
            retries: retries.filter(|it| it.id != *id).map(|it| (it.id, it.config.queues.read)),
            topic: *id,
            start: (!by_priority).then(|| fastrand::u32(..queues.len().max(1) as u32)),
            queues,
            order,
            max_retries: max_retries(group, None),
        })
    }

    /// A retry was wanted once, so it is not filtered again.
    pub fn filter_in<'p>(&self, pop: &'p Pop<'_>, queue: QueueKey) -> Option<&'p Filter> {
        pop.subscription.filter.as_ref().ok().filter(|_| queue.topic == self.topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = QueueKey> + Send {
        let count = self.queues.len() as u32;
        let own = (0..count)
            .map(move |index| self.start.map_or(count - 1 - index, |start| (start + index) % count));
        let retries =
            self.retries.into_iter().flat_map(|(topic, count)| (0..count).map(move |queue| (topic, queue)));
        (retries.chain(own.map(|index| (self.topic, self.queues.start + index))))
            .map(|(topic, queue)| QueueKey { topic, queue: QueueId(queue) })
    }
}

/// The first offset that the group has not looked at.
pub(crate) fn next_of(catalog: &Catalog, group: &str, queue: QueueKey) -> Option<QueueOffset> {
    let window = catalog.leases.window(group, queue);
    window.map(|window| window.next).or_else(|| Some(catalog.committed(group, queue)?.offset))
}

pub(super) fn check_room(catalog: &Catalog, group: &str) -> Result<(), Error> {
    match (catalog.leases.count_of(group), catalog.leases.count) {
        (MAX_LEASES_PER_GROUP.., _) => Err(Error::InFlight("the group", MAX_LEASES_PER_GROUP)),
        (_, MAX_LEASES..) => Err(Error::InFlight("this broker", MAX_LEASES)),
        _ => Ok(()),
    }
}

pub(crate) fn may_look_further(window: Option<&Window>) -> bool {
    window.is_none_or(|window| window.undelivered < LOOK_AHEAD)
}

/// Gives the group an offset in each queue that it has none in, so that all that is sent from now on is its.
pub(super) fn begin(turn: &mut Turn<'_>, pop: &Pop<'_>, lanes: &Lanes, now: Timestamp) -> Result<(), Error> {
    let retries = lanes.retries.map(|(id, count)| (id, 0..count));
    for (topic, queues) in retries.into_iter().chain([(lanes.topic, lanes.queues.clone())]) {
        let reading = turn.state().reading(pop.group, topic);
        let since = reading.map(|reading| reading.since);
        let new =
            queues.map(QueueId).filter(|queue| reading.is_none_or(|it| !it.offsets.contains_key(queue)));
        let start = |queue| {
            let bounds = turn.bounds(QueueKey { topic, queue });
            let asked = if pop.starts_at_first || topic != lanes.topic { bounds.first } else { bounds.next };
            (queue, start_of(bounds, since, YoungQueue::StartsAtZero, now).unwrap_or(asked))
        };
        let offsets: Vec<_> = new.map(start).collect();
        for &(queue, offset) in &offsets {
            note_arrival(turn, pop.group, QueueKey { topic, queue }, offset);
        }
        put_offsets(turn, pop.group, topic, offsets, false)?;
    }
    Ok(())
}

impl Broker {
    /// What tells of a message that the pop may take, and when the first of its group's leases is up.
    pub(super) fn watch_lanes(&self, pop: &Pop<'_>) -> (Vec<Signal>, Timestamp) {
        let mut turn = self.store.sequencer();
        let (mut signals, mut earliest) = (Vec::new(), Lease::BLOCKED);
        let lanes =
            turn.state().groups.get(pop.group).and_then(|group| Lanes::new(turn.state(), pop, group).ok());
        for (lanes, queue) in lanes.iter().flat_map(|lanes| lanes.iter().map(move |queue| (lanes, queue))) {
            let window = turn.state().leases.window(pop.group, queue);
            earliest = window.map_or(earliest, |window| earliest.min(window.earliest()));
            if let Some(next) = next_of(turn.state(), pop.group, queue).filter(|_| may_look_further(window)) {
                let tags = lanes.filter_in(pop, queue).and_then(Filter::tag_hashes).cloned();
                signals.push(turn.watch(queue, next, tags));
            }
        }
        (signals, earliest)
    }
}
