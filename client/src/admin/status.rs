//! How the nameservers and the broker sets stand.

use std::fmt;

use apogee_common::remoting::{Command, control, request};
use futures_util::StreamExt;

use super::Admin;
use crate::{Error, Result};

/// What one nameserver knows of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Nodes use no feature above it. It rises only by [`Admin::finalize`].
    pub feature_level: u32,
    /// Why no failover can be decided just now, if that is so.
    pub problem: Option<String>,
    /// The nameservers.
    pub nameservers: Vec<Node>,
    /// The broker sets.
    pub sets: Vec<BrokerSet>,
}

/// A nameserver or a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// Sixteen hex digits, kept in its data directory.
    pub id: String,
    /// Where the other nodes reach it.
    pub address: String,
    /// The part that it has just now.
    pub state: NodeState,
    /// Its binary's version. Unknown while it is down.
    pub version: Option<String>,
    /// The highest feature level that it supports. Unknown while it is down.
    pub max_feature_level: Option<u32>,
}

/// How a node stands. It is displayed as the CLI writes it, as in `leader`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// The nameserver that leads the others.
    Leader,
    /// A nameserver that votes, and does not lead.
    Follower,
    /// A nameserver that does not vote yet.
    Joining,
    /// A nameserver that is a peer of these, but is in another group.
    Rival,
    /// The broker that takes its set's sends.
    Master,
    /// A broker that copies its master's log.
    Slave,
    /// A broker that is neither master nor slave yet.
    Waiting,
    /// A broker that may not take part. Its [problem](Replica::problem) says why.
    Refused,
    /// A nameserver or a broker that is not heard from.
    Down,
    /// A state that is newer than this SDK.
    Unknown,
}

impl NodeState {
    const ON_THE_WIRE: [(Self, &'static str); 9] = [
        (Self::Leader, "leader"),
        (Self::Follower, "follower"),
        (Self::Joining, "joining"),
        (Self::Rival, "rival"),
        (Self::Master, "master"),
        (Self::Slave, "slave"),
        (Self::Waiting, "waiting"),
        (Self::Refused, "refused"),
        (Self::Down, "down"),
    ];

    fn decode(sent: &str) -> Self {
        let known = Self::ON_THE_WIRE.into_iter().find(|(_, word)| *word == sent);
        known.map_or(Self::Unknown, |(state, _)| state)
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = Self::ON_THE_WIRE.into_iter().find(|(state, _)| state == self);
        f.pad(known.map_or("unknown", |(_, word)| word))
    }
}

/// The brokers that share a name, and so keep copies of one log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerSet {
    /// The name that routes and [queues](crate::Queue::set) know it by.
    pub name: String,
    /// The name of its cluster.
    pub cluster: String,
    /// It rises each time a replica starts as master.
    pub epoch: u64,
    /// The [id](Node::id) of the replica that is serving as master.
    pub master: Option<String>,
    /// Whether it is routed for reading only.
    pub draining: bool,
    /// With fewer replicas in sync, it refuses sends.
    pub min_in_sync: u32,
    /// The same for the zones that they are in.
    pub min_zones: u32,
    /// The zone that it prefers for its master.
    pub master_zone: Option<String>,
    /// Why it takes no sends, and what to do, if that is so.
    pub problem: Option<String>,
    /// Its brokers, the master among them.
    pub replicas: Vec<Replica>,
}

/// One broker of a set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replica {
    /// Who and where it is.
    pub node: Node,
    /// Its zone, if it was given one.
    pub zone: Option<String>,
    /// Whether it has all that was acknowledged, and so can be elected.
    pub in_sync: bool,
    /// The position at which its log ends.
    pub end: Option<u64>,
    /// How much of the master's log it has yet to confirm.
    pub lag_bytes: Option<u64>,
    /// Why it cannot take part, if that is so.
    pub problem: Option<String>,
}

impl Admin {
    /// The answer of a nameserver that is in touch with a majority, or else of any that is up.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        Ok(self.best_informed().await?.1)
    }

    /// A nameserver's address, and its answer.
    pub(super) async fn best_informed(&self) -> Result<(&str, ClusterStatus)> {
        let mut answers = self.client.nameservers.ask_each(Command::request(request::CLUSTER_STATUS));
        let (mut best, mut silent) = (None, Vec::new());
        while let Some((address, reply)) = answers.next().await {
            match reply.and_then(|reply| reply.json()).map(cluster) {
                Ok(status) if status.problem.is_none() => return Ok((address, status)),
                Ok(status) => best = Some(Ok((address, status))),
                Err(Error::Unreachable { reason, .. }) => silent.push(reason),
                Err(error) => best = best.or(Some(Err(error.needing_apogee()))),
            }
        }
        best.unwrap_or_else(|| Err(Error::NoNameserver { reasons: silent.join("; ") }))
    }
}

// These are not `From`s, which would put internal types in the public API.

fn cluster(status: control::ClusterStatus) -> ClusterStatus {
    ClusterStatus {
        feature_level: status.feature_level,
        problem: status.problem,
        nameservers: status.nameservers.into_iter().map(node).collect(),
        sets: status.sets.into_iter().map(set).collect(),
    }
}

fn node(status: control::NodeStatus) -> Node {
    let control::NodeStatus { id, address, state, version, max_feature_level, .. } = status;
    Node { id, address, state: NodeState::decode(&state), version, max_feature_level }
}

fn set(status: control::SetStatus) -> BrokerSet {
    BrokerSet {
        name: status.name,
        cluster: status.cluster,
        epoch: status.epoch,
        master: status.master,
        draining: status.draining,
        min_in_sync: status.min_in_sync,
        min_zones: status.min_zones,
        master_zone: status.master_zone,
        problem: status.problem,
        replicas: status.replicas.into_iter().map(replica).collect(),
    }
}

fn replica(status: control::ReplicaStatus) -> Replica {
    let control::ReplicaStatus { zone, in_sync, end, lag_bytes, problem, .. } = status;
    Replica { node: node(status.node), zone, in_sync, end: end.map(|end| end.0), lag_bytes, problem }
}
