//! What the controller has decided about one broker set.
//!
//! Invariant: every replica in `in_sync` has had all that was ever committed, in the run that is named there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{NodeId, Run};
use crate::LogPosition;

pub type InSync = BTreeMap<NodeId, Run>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Set {
    /// Rises with each change. A change that was worked out from an older one is dropped.
    pub version: u64,
    pub cluster: String,
    pub log_id: u64,
    pub secret: Secret,
    pub epoch: u64,
    /// It is in `in_sync`, and is the master only in the run that is named there.
    pub master: NodeId,
    /// Whether an operator elected it, whatever its log lacks.
    pub is_forced: bool,
    /// Positions before this may have named messages that are lost, so no master gives them out.
    pub resume_past: LogPosition,
    /// At least this much was committed.
    pub floor: LogPosition,
    pub members: BTreeMap<NodeId, Member>,
    pub in_sync: InSync,
    /// The most members that have been in sync at once. The majority is of these, so that neither adding a
    /// replica nor replacing one stops a send.
    pub size: u32,
    /// The master is to hand over to this slave.
    pub successor: Option<NodeId>,
    pub policy: Policy,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its broker id in routes, while it is a slave.
    pub number: u64,
    /// As it last advertised it.
    pub address: String,
    pub zone: Option<String>,
}

/// The master's settings for the set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// `None` for a majority.
    pub min_in_sync: Option<u32>,
    pub min_zones: u32,
    pub master_zone: Option<String>,
}

impl Policy {
    pub fn is_met_alone(&self) -> bool {
        self.min_in_sync.unwrap_or(1).max(self.min_zones) <= 1
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self { min_in_sync: None, min_zones: 1, master_zone: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Open,
    /// Routed for reading only. With what it still held when it was last to be removed.
    Draining(Vec<String>),
    /// Its master takes no messages, and is to say whether it holds any.
    Closing,
    /// Kept so that its brokers do not found it again.
    Removed,
}

/// What a slave shows its master, to prove that the controller made it a member.
#[derive(Clone, Copy, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    /// As one number, so that the time it takes tells nothing.
    fn eq(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.0) == u128::from_ne_bytes(other.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Set {
    pub const MAX_MEMBERS: usize = 9;

    pub fn is_led_by(&self, node: NodeId, run: Run) -> bool {
        self.master == node && self.in_sync.get(&node) == Some(&run) && self.phase != Phase::Removed
    }

    pub fn min_in_sync(&self) -> u32 {
        self.policy.min_in_sync.unwrap_or(if self.size <= 2 { 1 } else { self.size / 2 + 1 })
    }

    pub fn remove(&mut self, node: NodeId) {
        self.members.remove(&node);
        self.in_sync.remove(&node);
        self.size = self.size.min(self.members.len() as u32);
    }

    /// Whether copies on these replicas are enough to acknowledge a message.
    pub fn is_quorum<'a>(&self, replicas: impl IntoIterator<Item = &'a NodeId>) -> bool {
        let zones: Vec<_> = replicas.into_iter().filter_map(|id| Some(&self.members.get(id)?.zone)).collect();
        let named: BTreeSet<_> = zones.iter().copied().flatten().collect();
        zones.len() >= self.min_in_sync() as usize && named.len().max(1) >= self.policy.min_zones as usize
    }
}
