//! One client connection's standing with the broker. Dropping it leaves every group that it joined.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use apogee_common::names;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::broker::Turn;
use crate::members::{STRICT, SessionId};
use crate::producers::Role;
use crate::topics::{plain_topic, put_topic, switch};
use crate::trails::note_filters;
use crate::{Broker, Error, Member, Producer, ProducerGroup, Question, Reply, Sends};

const MAX_NOTICES: usize = 1024;
const MAX_GROUPS_PER_SESSION: usize = 10_000;
/// Over all the groups of a connection.
const MAX_SUBSCRIBED_BYTES: usize = 4 << 20;
pub(crate) const MAX_CLIENT_ID_BYTES: usize = 1024;
/// Reads that wait for the disk at once, so that one consumer holds neither every thread nor much memory.
pub const MAX_COLD_READS: usize = 4;

/// Something that the broker tells a client unasked.
#[derive(Debug)]
pub enum Notice {
    /// The group's members should share out its queues again.
    MembersChanged {
        group: String,
    },
    /// The connection should call [`Session::take_checks`], once it has room to send them.
    ChecksDue(ProducerGroup),
    Reply(Reply),
    Question(Box<Question>),
}

pub struct Session {
    pub(crate) broker: Arc<Broker>,
    pub(crate) id: SessionId,
    pub(crate) cold_reads: Semaphore,
    notices: mpsc::Sender<Notice>,
    joined: Mutex<Joined>,
}

#[derive(Default)]
struct Joined {
    /// With the bytes that each one's subscriptions take.
    groups: BTreeMap<String, usize>,
    bytes: usize,
    roles: BTreeSet<Role>,
}

impl Broker {
    pub fn open_session(self: &Arc<Self>) -> (Session, mpsc::Receiver<Notice>) {
        let (notices, receiver) = mpsc::channel(MAX_NOTICES);
        let id = self.members.lock().next_session();
        let cold_reads = Semaphore::new(MAX_COLD_READS);
        (Session { broker: self.clone(), id, cold_reads, notices, joined: Mutex::default() }, receiver)
    }

    /// One for each connection, so a client that has two is there twice.
    pub fn members(&self, group: &str) -> Vec<Member> {
        self.members.lock().of(group).cloned().collect()
    }

    /// The ids among which clients share out queues. A member that pops takes no share.
    pub fn puller_ids(&self, group: &str) -> BTreeSet<String> {
        let members = self.members.lock();
        members
            .of(group)
            .filter(|it| it.consume_type != Member::POPS && !it.is_kafka())
            .map(|it| it.client_id.to_string())
            .collect()
    }

    pub(crate) fn member_ids(&self, group: &str) -> BTreeSet<String> {
        self.members.lock().of(group).map(|member| member.client_id.to_string()).collect()
    }

    /// Those that have sent a heartbeat.
    pub fn producers(&self, group: &str) -> Vec<Producer> {
        self.producers.lock().members(ProducerGroup::named(group.as_bytes()))
    }

    pub fn leave_group(&self, group: &str, client_id: &str) {
        self.members.lock().leave(group, client_id);
    }
}

impl Session {
    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    /// Joins each group, or stays in it. A group that refuses does not keep the client out of the others.
    /// By the time it returns, their retry topics are routable.
    pub async fn heartbeat(&self, memberships: Vec<(String, Member)>) -> Result<(), Error> {
        let broker = &*self.broker;
        let joining = broker.decide(|turn| {
            let (revision, mut outcome) = (turn.state().revision, Ok(()));
            for (group, member) in memberships {
                let joined = self.join_group(turn, &group, member);
                outcome = outcome.and(joined);
            }
            Ok((turn.state().revision != revision, outcome))
        });
        let (has_new_topics, outcome) = joining.await?;
        if has_new_topics {
            // The client is a member whether or not a nameserver is up.
            let _ = broker.publish_routes().await;
        }
        outcome
    }

    fn join_group(&self, turn: &mut Turn<'_>, group: &str, member: Member) -> Result<(), Error> {
        let broker = &*self.broker;
        self.admit(group, &member)?;
        broker.members.lock().check_no_kafka(group)?;
        let config = broker.use_group(turn, group)?;
        if switch(&config.attributes, STRICT) == Some(true) {
            broker.members.lock().vet(group, self.id, &member, Instant::now())?;
        }
        let (queues, retry_topic) = (config.retry_queues, names::retry_topic(group));
        if queues > 0 && !member.is_broadcast && !turn.state().topics.contains_key(&retry_topic) {
            put_topic(turn, &retry_topic, plain_topic(queues))?;
        }
        note_filters(turn, group, &member, &broker.members);
        broker.members.lock().join(group, self.id, member, self.notices.clone(), Instant::now());
        Ok(())
    }

    /// A heartbeat's other half: from now on this connection may get the client's replies, and its groups' checks.
    pub fn produce_as<'a>(&self, mut producer: Producer, groups: impl Iterator<Item = &'a str>) {
        let groups = groups.map(|group| Role::Member(ProducerGroup::named(group.as_bytes())));
        self.take_roles([Role::requester(producer.client_id.as_bytes())].into_iter().chain(groups));
        producer.client_id.truncate(producer.client_id.floor_char_boundary(MAX_CLIENT_ID_BYTES));
        self.broker.producers.lock().clients.insert(self.id, producer);
    }

    /// Whoever sends a half message can be asked about its group's, without waiting for a heartbeat.
    pub fn note_halves(&self, sends: &Sends) {
        let mut last = None;
        let groups = sends.requests.iter().filter_map(|request| request.terms.half_of);
        self.take_roles(groups.filter(|group| last.replace(*group) != Some(*group)).map(Role::Member));
    }

    pub fn stop_producing(&self, group: &str) {
        let role = Role::Member(ProducerGroup::named(group.as_bytes()));
        self.joined.lock().roles.remove(&role);
        self.broker.producers.lock().leave(role, self.id);
    }

    /// Past the limit a connection is simply not asked.
    fn take_roles(&self, roles: impl Iterator<Item = Role>) {
        for role in roles {
            let taken = &mut self.joined.lock().roles;
            if taken.len() < MAX_GROUPS_PER_SESSION || taken.contains(&role) {
                taken.insert(role);
                self.broker.producers.lock().join(role, self.id, &self.notices, Instant::now());
            }
        }
    }

    /// Counts a membership against this connection's limits.
    fn admit(&self, group: &str, member: &Member) -> Result<(), Error> {
        names::check_group(group)?;
        let joined = &mut *self.joined.lock();
        if joined.groups.len() >= MAX_GROUPS_PER_SESSION && !joined.groups.contains_key(group) {
            // Its client may have left some, on any connection.
            let members = self.broker.members.lock();
            joined.groups.retain(|group, _| members.client_id(group, self.id).is_some());
            joined.bytes = joined.groups.values().sum();
        }
        let (before, bytes) = (joined.groups.get(group), member.subscribed_bytes());
        let total = joined.bytes - before.unwrap_or(&0) + bytes;
        let (what, limit) = if before.is_none() && joined.groups.len() >= MAX_GROUPS_PER_SESSION {
            ("this connection's groups", MAX_GROUPS_PER_SESSION)
        } else if total > MAX_SUBSCRIBED_BYTES {
            ("the bytes of this connection's subscriptions", MAX_SUBSCRIBED_BYTES)
        } else if member.client_id.len() > MAX_CLIENT_ID_BYTES {
            ("the bytes of the client id", MAX_CLIENT_ID_BYTES)
        } else {
            joined.groups.insert(group.into(), bytes);
            joined.bytes = total;
            return Ok(());
        };
        Err(Error::Limit { what, limit })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Joined { groups, roles, .. } = self.joined.get_mut();
        groups.keys().for_each(|group| self.broker.members.lock().disconnect(group, self.id));
        roles.iter().for_each(|role| self.broker.producers.lock().leave(*role, self.id));
        self.broker.producers.lock().clients.remove(&self.id);
        self.broker.renewals.leave(self.id);
    }
}
