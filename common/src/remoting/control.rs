//! What an operator asks a nameserver about the cluster, and orders it to do. All of it is JSON.

use serde::{Deserialize, Serialize};

use crate::LogPosition;

/// The reply to [`request::CLUSTER_STATUS`](super::request::CLUSTER_STATUS): one nameserver's knowledge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    pub feature_level: u32,
    /// Why no failover can be decided just now, if that is so.
    pub problem: Option<String>,
    pub nameservers: Vec<NodeStatus>,
    pub sets: Vec<SetStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// Sixteen hex digits, kept in its data directory.
    pub id: String,
    pub address: String,
    /// Of a nameserver: `leader`, `follower`, `joining`, `rival` or `down`. Of a broker: `master`, `slave`,
    /// `waiting`, `refused` or `down`.
    pub state: String,
    /// The binary's version and the highest feature level that it supports. Unknown while it is down.
    pub version: Option<String>,
    pub max_feature_level: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SetStatus {
    pub name: String,
    pub cluster: String,
    pub epoch: u64,
    /// The id of the replica that is serving as master.
    pub master: Option<String>,
    pub draining: bool,
    pub min_in_sync: u32,
    pub min_zones: u32,
    pub master_zone: Option<String>,
    /// Why it takes no sends, and what to do, if that is so.
    pub problem: Option<String>,
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaStatus {
    #[serde(flatten)]
    pub node: NodeStatus,
    pub zone: Option<String>,
    pub in_sync: bool,
    /// The position at which its log ends.
    pub end: Option<LogPosition>,
    /// How much of the master's log it has yet to confirm.
    pub lag_bytes: Option<u64>,
    /// Why it cannot take part, if that is so.
    pub problem: Option<String>,
}

/// The body of [`request::CLUSTER_ORDER`](super::request::CLUSTER_ORDER). Any nameserver takes one, and answers
/// within 15 seconds, once it has been carried out. A node is named by its id or its address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "kebab-case")]
pub enum Order {
    /// With no `to`, the controller chooses an in-sync slave.
    Handover {
        set: String,
        to: Option<String>,
    },
    /// Elects a replica that is not in sync; with no `to`, the one with the newest log. Without `force` it
    /// changes nothing, and the reply says what may be lost.
    Elect {
        set: String,
        to: Option<String>,
        force: bool,
    },
    /// A draining set is routed for reading only.
    Drain {
        set: String,
        is_draining: bool,
    },
    /// Refused while the set holds anything unread or pending, or has no master to say so, unless `force`.
    RemoveSet {
        set: String,
        force: bool,
    },
    /// Refused while it runs.
    RemoveReplica {
        set: String,
        replica: String,
    },
    RemoveNameserver {
        nameserver: String,
    },
    /// Raises the feature level to the highest that every node supports.
    Finalize,
}

/// The reply to an [`Order`] that was not refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    /// False if nothing was changed.
    pub changed: bool,
    /// One or more sentences for the operator.
    pub summary: String,
}
