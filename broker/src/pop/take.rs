//! Takes what is there to be had, a queue at a time: one turn chooses, the messages are read, and a second turn
//! grants the leases of those for which nothing has changed meanwhile.

use std::iter::Peekable;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::Ordering;

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, properties, record};
use apogee_store::{Message, Reach, Read, Store, text_hash};

use super::lanes::{Lanes, Order, begin, check_room, may_look_further, next_of};
use super::renewal::Kept;
use super::{Handle, Lease, LeaseChange, Nack, Pop, Popped};
use crate::broker::Turn;
use crate::copy::content;
use crate::held::StoreResult;
use crate::pull::{MAX_BYTES, MAX_MESSAGES, serve};
use crate::trails::note_filter;
use crate::{Backoff, Broker, Catalog, Change, Error, Filter, Session};

/// Of one take, before it lets the group's other pops have a turn.
const MAX_READS: usize = 64;
/// The key of the messages that have none, where they are ordered all the same.
const WHOLE_QUEUE: u32 = 1;

/// What to read of one queue.
#[derive(Clone)]
struct Plan {
    queue: QueueKey,
    due: Vec<(QueueOffset, Lease)>,
    next: QueueOffset,
    /// How many to read from `next` on.
    fresh: usize,
}

impl Plan {
    /// `None` if the queue has nothing for the group.
    fn new(turn: &mut Turn<'_>, group: &str, queue: QueueKey, wanted: usize, now: Timestamp) -> Option<Self> {
        let (bounds, was_next) = (turn.bounds(queue), next_of(turn.state(), group, queue)?);
        let (next, committed) =
            (was_next.clamp(bounds.first, bounds.next), turn.state().committed(group, queue)?);
        // Retention has taken some, or a pulling member has left an offset that is not in the queue.
        if next != was_next || committed.offset < bounds.first || committed.is_reset {
            let ended = [QueueOffset(0)..bounds.first, bounds.next..QueueOffset(u64::MAX)].into();
            turn.log(Change::Leases(LeaseChange { ended, ..LeaseChange::new(group, queue, next) }));
        }
        let window = turn.state().leases.window(group, queue);
        let due: Vec<_> = window.into_iter().flat_map(|window| window.due_by(now)).take(wanted).collect();
        let has_fresh =
            next < bounds.next && may_look_further(window) && check_room(turn.state(), group).is_ok();
        let fresh = if has_fresh { wanted - due.len() } else { 0 };
        (fresh > 0 || !due.is_empty()).then_some(Self { queue, due, next, fresh })
    }

    fn read(
        &self,
        store: &Store<Catalog>,
        reach: Reach,
        filter: &Filter,
        max_bytes: usize,
        store_host: SocketAddr,
    ) -> StoreResult<Found> {
        let mut found = Found { next: self.next, ..Found::default() };
        let read =
            Read { queue: self.queue, offset: self.next, max_messages: 1, max_bytes, tags: None, reach };
        let add = |found: &mut Found, message: Message<'_>, lease| {
            let start = found.records.len();
            serve(message, store_host, &mut found.records);
            let bytes = start..found.records.len();
            found.messages.push(Candidate {
                offset: message.offset,
                position: message.position,
                bytes,
                lease,
            });
        };
        for &(offset, lease) in &self.due {
            let before = found.messages.len();
            let after = store.read(&Read { offset, ..read }, |message| {
                if message.offset == offset {
                    add(&mut found, message, Some(lease));
                }
            })?;
            found.lost.extend((found.messages.len() == before && after > offset).then_some(offset));
            if found.records.len() >= max_bytes {
                return Ok(found);
            }
        }
        if self.fresh > 0 {
            let (tags, max_bytes) =
                (filter.tag_hashes().map(|tags| &**tags), max_bytes - found.records.len());
            let reading =
                store.read(&Read { max_messages: self.fresh, max_bytes, tags, ..read }, |message| {
                    if filter.matches(message.payload) {
                        add(&mut found, message, None);
                    }
                });
            // Damage further on does not hold up those that are due.
            found.next = match reading {
                Err(apogee_store::Error::Damaged(_)) if !found.messages.is_empty() => self.next,
                other => other?,
            };
        }
        Ok(found)
    }
}

struct Candidate {
    offset: QueueOffset,
    position: LogPosition,
    bytes: Range<usize>,
    /// `None` if the group meets it for the first time.
    lease: Option<Lease>,
}

#[derive(Default)]
struct Found {
    records: Vec<u8>,
    messages: Vec<Candidate>,
    /// They had leases, and a salvage or an operator has taken them out of the queue.
    lost: Vec<QueueOffset>,
    next: QueueOffset,
}

struct Take<'a> {
    broker: &'a Broker,
    pop: &'a Pop<'a>,
    lanes: &'a Lanes,
    now: Timestamp,
    ticket: u32,
    popped: Popped,
    kept: Vec<Kept>,
}

impl Take<'_> {
    fn wanted(&self) -> usize {
        let has_room = self.popped.records.len() < MAX_BYTES;
        if has_room { self.pop.max_messages.clamp(1, MAX_MESSAGES) - self.popped.handles.len() } else { 0 }
    }

    /// For the first of `queues` that has something. Those before it are passed.
    fn plan(&self, queues: &mut Peekable<impl Iterator<Item = QueueKey>>, stride: usize) -> Option<Plan> {
        let wanted = (self.wanted() * stride).min(MAX_MESSAGES);
        let mut turn = self.broker.store.sequencer();
        while let Some(&queue) = queues.peek()
            && wanted > 0
            && turn.admit_change().is_ok()
        {
            if let Some(plan) = Plan::new(&mut turn, self.pop.group, queue, wanted, self.now) {
                return Some(plan);
            }
            queues.next();
        }
        None
    }

    /// For a message that the group meets for the first time.
    fn first_lease(&self, record: &[u8], is_retry: bool) -> Lease {
        let message = content(record);
        let key = match (self.lanes.order, properties::get(message.properties, properties::ORDER_KEY)) {
            (Order::Never, _) => 0,
            (_, Some(key)) => text_hash(key).max(WHOLE_QUEUE + 1),
            (Order::Always, None) if !is_retry => WHOLE_QUEUE,
            _ => 0,
        };
        let attempts = message.reconsume_times.clamp(0, u16::MAX.into()) as u16;
        Lease { key, attempts, ..Lease::default() }
    }

    /// Returns whether the group got any further in the queue.
    fn grant(&mut self, turn: &mut Turn<'_>, plan: &Plan, mut found: Found) -> Result<bool, Error> {
        let (&Pop { group, store_host, .. }, queue, now) = (self.pop, plan.queue, self.now);
        turn.admit_change()?;
        if next_of(turn.state(), group, queue) != Some(plan.next) {
            return Ok(true);
        }
        let (is_retry, before) = (queue.topic != self.lanes.topic, self.popped.handles.len());
        let (mut change, mut keys) = (LeaseChange::new(group, queue, found.next), Vec::new());
        found.lost.into_iter().for_each(|offset| change.end(offset));
        for Candidate { offset, position, bytes, lease } in found.messages {
            let (record, window) = (&mut found.records[bytes], turn.state().leases.window(group, queue));
            if lease != window.and_then(|window| window.get(offset)) {
                continue;
            }
            let lease = lease.unwrap_or_else(|| self.first_lease(record, is_retry));
            let is_blocked = lease.key != 0
                && (keys.contains(&lease.key)
                    || window.and_then(|it| it.first_with(lease.key)).is_some_and(|first| first < offset));
            if is_blocked {
                change.grant(offset, Lease { until: Lease::BLOCKED, ..lease });
                continue;
            }
            if lease.ticket != 0 && i32::from(lease.attempts) > self.lanes.max_retries {
                let nack =
                    Nack { backoff: Backoff::GiveUp, error: "no attempt was acknowledged", store_host };
                // One that there is no room for is delivered again.
                if self.broker.copy_out(turn, group, (position, record), lease, nack, now).is_ok() {
                    change.end(offset);
                    continue;
                }
            }
            if self.wanted() == 0 {
                change.next = offset.max(plan.next);
                break;
            }
            let (until, attempts) = (now + self.pop.invisible, lease.attempts.saturating_add(1));
            change.grant(offset, Lease { until, ticket: self.ticket, attempts, ..lease });
            keys.extend(Some(lease.key).filter(|key| *key != 0));
            record::set_reconsume_times(record, lease.attempts.into());
            self.popped.records.extend_from_slice(record);
            self.popped.handles.push(Handle { is_retry, queue: queue.queue, offset, ticket: self.ticket });
        }
        let delivered = &self.popped.handles[before..];
        self.broker.traffic.count_delivered(group, queue, delivered.len() as u64, change.next, now);
        if self.pop.is_renewed && !delivered.is_empty() {
            self.kept.push(Kept::new(self.pop, queue, delivered, now));
        }
        let is_further = change.next != plan.next || !change.granted.is_empty() || !change.ended.is_empty();
        if change.next != plan.next && !is_retry {
            note_filter(turn, group, queue.topic, &self.pop.subscription, |_| false);
        }
        if is_further {
            turn.log(Change::Leases(change));
        }
        Ok(is_further)
    }
}

impl Session {
    pub(super) async fn take(&self, pop: &Pop<'_>, now: Timestamp) -> Result<(Popped, Vec<Kept>), Error> {
        let broker = &*self.broker;
        let (lanes, revision) = {
            let mut turn = broker.store.sequencer();
            turn.admit_change()?;
            broker.use_group(&mut turn, pop.group)?;
            broker.unlogged.log(&mut turn);
            let lanes = Lanes::new(turn.state(), pop, &turn.state().groups[pop.group])?;
            begin(&mut turn, pop, &lanes, now)?;
            (lanes, turn.state().revision)
        };
        let ticket = fastrand::u32(1..=i32::MAX as u32);
        let mut take =
            Take { broker, pop, lanes: &lanes, now, ticket, popped: Popped::default(), kept: Vec::new() };
        let (mut queues, mut failure, mut stride) = (lanes.iter().peekable(), None, 1);
        for _ in 0..MAX_READS {
            let Some(plan) = take.plan(&mut queues, stride) else { break };
            let filter = lanes.filter_in(pop, plan.queue).cloned().unwrap_or_default();
            let (max_bytes, store_host, planned) =
                (MAX_BYTES - take.popped.records.len(), pop.store_host, plan.clone());
            let reading = broker.read_soon(&self.cold_reads, move |store, reach| {
                planned.read(store, reach, &filter, max_bytes, store_host)
            });
            let before = take.popped.handles.len();
            let outcome =
                reading.await.and_then(|found| take.grant(&mut broker.store.sequencer(), &plan, found));
            // Much that is filtered out or blocked is passed over in larger steps.
            stride = if take.popped.handles.len() == before { (stride * 4).min(MAX_MESSAGES) } else { 1 };
            if outcome != Ok(true) {
                failure = failure.or(outcome.err());
                queues.next();
            }
        }
        broker.traffic.delivered_bytes.fetch_add(take.popped.records.len() as u64, Ordering::Relaxed);
        let (has_new_topics, room) = {
            let turn = broker.store.sequencer();
            (turn.state().revision != revision, check_room(turn.state(), pop.group))
        };
        if has_new_topics {
            broker.publish_routes_soon();
        }
        match failure.or(room.err()) {
            Some(error) if take.popped.handles.is_empty() => Err(error),
            _ => Ok((take.popped, take.kept)),
        }
    }
}
