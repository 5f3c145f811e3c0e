//! Our own forms of what Raft stores and sends, so that files and links outlive any version of openraft.

use std::collections::{BTreeMap, BTreeSet};

use apogee_common::cluster::NodeId;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use openraft::{BasicNode, CommittedLeaderId, EntryPayload, Membership, Vote};
use serde::{Deserialize, Serialize};

use super::{Command, Types};

pub(super) type LogId = openraft::LogId<NodeId>;
pub(super) type RaftEntry = openraft::Entry<Types>;

/// An entry's term, its leader and its index.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Place(pub u64, pub NodeId, pub u64);

impl From<LogId> for Place {
    fn from(id: LogId) -> Self {
        Self(id.leader_id.term, id.leader_id.node_id, id.index)
    }
}

impl From<Place> for LogId {
    fn from(Place(term, leader, index): Place) -> Self {
        Self::new(CommittedLeaderId::new(term, leader), index)
    }
}

/// A vote's term, its candidate, and whether that has won.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ballot(pub u64, pub NodeId, pub bool);

impl From<Vote<NodeId>> for Ballot {
    fn from(vote: Vote<NodeId>) -> Self {
        Self(vote.leader_id.term, vote.leader_id.node_id, vote.committed)
    }
}

impl From<Ballot> for Vote<NodeId> {
    fn from(Ballot(term, candidate, committed): Ballot) -> Self {
        Self { committed, ..Self::new(term, candidate) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Roster {
    /// Two while they are being changed.
    pub voters: Vec<BTreeSet<NodeId>>,
    pub addresses: BTreeMap<NodeId, String>,
}

impl From<&Membership<NodeId, BasicNode>> for Roster {
    fn from(members: &Membership<NodeId, BasicNode>) -> Self {
        let addresses = members.nodes().map(|(id, node)| (*id, node.addr.clone())).collect();
        Self { voters: members.get_joint_config().clone(), addresses }
    }
}

impl From<Roster> for Membership<NodeId, BasicNode> {
    fn from(roster: Roster) -> Self {
        let nodes = roster.addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr }));
        Self::new(roster.voters, BTreeMap::from_iter(nodes))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Content {
    Blank,
    Command(Command),
    Roster(Roster),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry(pub Place, pub Content);

impl From<RaftEntry> for Entry {
    fn from(RaftEntry { log_id, payload }: RaftEntry) -> Self {
        let content = match payload {
            EntryPayload::Blank => Content::Blank,
            EntryPayload::Normal(command) => Content::Command(command),
            EntryPayload::Membership(members) => Content::Roster((&members).into()),
        };
        Self(log_id.into(), content)
    }
}

impl From<Entry> for RaftEntry {
    fn from(Entry(place, content): Entry) -> Self {
        let payload = match content {
            Content::Blank => EntryPayload::Blank,
            Content::Command(command) => EntryPayload::Normal(command),
            Content::Roster(roster) => EntryPayload::Membership(roster.into()),
        };
        Self { log_id: place.into(), payload }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Append {
    vote: Ballot,
    previous: Option<Place>,
    entries: Vec<Entry>,
    committed: Option<Place>,
}

impl From<AppendEntriesRequest<Types>> for Append {
    fn from(request: AppendEntriesRequest<Types>) -> Self {
        Self {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        }
    }
}

impl From<Append> for AppendEntriesRequest<Types> {
    fn from(append: Append) -> Self {
        Self {
            vote: append.vote.into(),
            prev_log_id: append.previous.map(Into::into),
            entries: append.entries.into_iter().map(Into::into).collect(),
            leader_commit: append.committed.map(Into::into),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Appended {
    All,
    UpTo(Option<Place>),
    Conflict,
    Outvoted(Ballot),
}

impl From<AppendEntriesResponse<NodeId>> for Appended {
    fn from(response: AppendEntriesResponse<NodeId>) -> Self {
        match response {
            AppendEntriesResponse::Success => Self::All,
            AppendEntriesResponse::PartialSuccess(last) => Self::UpTo(last.map(Into::into)),
            AppendEntriesResponse::Conflict => Self::Conflict,
            AppendEntriesResponse::HigherVote(vote) => Self::Outvoted(vote.into()),
        }
    }
}

impl From<Appended> for AppendEntriesResponse<NodeId> {
    fn from(appended: Appended) -> Self {
        match appended {
            Appended::All => Self::Success,
            Appended::UpTo(last) => Self::PartialSuccess(last.map(Into::into)),
            Appended::Conflict => Self::Conflict,
            Appended::Outvoted(vote) => Self::HigherVote(vote.into()),
        }
    }
}
