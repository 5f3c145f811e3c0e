//! Raft's vote, log and snapshot, and the facts that follow from them.
//!
//! ```text
//! "APNS" | u32 format version | u32 CRC of what follows | `Saved`, in bincode
//! ```

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use apogee_common::cluster::{GroupId, NodeId};
use apogee_common::{codec, machine};
use openraft::storage::{LogFlushed, RaftLogStorage, RaftStateMachine};
use openraft::{
    BasicNode, EntryPayload, ErrorSubject, ErrorVerb, LogState, RaftLogReader, RaftSnapshotBuilder,
    SnapshotMeta, StoredMembership, Vote,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::forms::{Ballot, Entry, LogId, Place, RaftEntry, Roster};
use super::{Facts, Stable, Types};

const HEAD: &[u8; 8] = b"APNS\x01\0\0\0";

type Snapshot = openraft::Snapshot<Types>;
type Result<T> = std::result::Result<T, openraft::StorageError<NodeId>>;

/// The fold of the log up to `last`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Applied {
    last: Option<Place>,
    roster: (Option<Place>, Roster),
    facts: Arc<Facts>,
}

impl Applied {
    fn members(&self) -> StoredMembership<NodeId, BasicNode> {
        StoredMembership::new(self.roster.0.map(Into::into), self.roster.1.clone().into())
    }

    pub fn into_snapshot(self) -> Snapshot {
        let last_log_id = self.last.map(LogId::from);
        let meta = SnapshotMeta {
            last_log_id,
            last_membership: self.members(),
            snapshot_id: format!("{last_log_id:?}"),
        };
        Snapshot { meta, snapshot: Box::new(self) }
    }
}

/// The state is saved with the log, so it is its own snapshot.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    id: NodeId,
    /// The only group whose messages it takes.
    group: Option<GroupId>,
    vote: Option<Ballot>,
    purged: Option<Place>,
    log: BTreeMap<u64, Entry>,
    applied: Applied,
}

#[derive(Clone)]
pub(super) struct Storage {
    saved: Arc<Mutex<Saved>>,
    /// Locked from taking a copy of the state until that is on disk, so that no older one lands later.
    stable: Arc<Mutex<Box<dyn Stable>>>,
    pub facts: watch::Sender<Arc<Facts>>,
}

impl Storage {
    pub fn load(stable: Box<dyn Stable>) -> io::Result<Self> {
        let saved = match stable.load()? {
            None => Saved { id: NodeId::random(), ..Saved::default() },
            Some(bytes)
                if let Some(version) = version_of(&bytes).filter(|it| Some(*it) > version_of(HEAD)) =>
            {
                return Err(codec::newer_file(&stable.path(), version.into()));
            }
            Some(bytes) => decode(&bytes).ok_or_else(|| {
                io::Error::other(format!(
                    "{} is damaged; remove it, and this nameserver starts anew and learns from the others",
                    stable.path()
                ))
            })?,
        };
        let facts = watch::Sender::new(saved.applied.facts.clone());
        Ok(Self { saved: Arc::new(saved.into()), stable: Arc::new(stable.into()), facts })
    }

    pub fn id(&self) -> NodeId {
        self.saved.lock().id
    }

    pub fn group(&self) -> Option<GroupId> {
        self.saved.lock().group
    }

    /// Takes `group` for its own, unless it has one. Returns whether that is its group now. It is saved with
    /// the first vote or entry, and until then nobody relies on it.
    pub fn bind(&self, group: GroupId) -> bool {
        *self.saved.lock().group.get_or_insert(group) == group
    }

    /// Becomes another node, which has never voted.
    pub async fn forget(&self) -> io::Result<()> {
        *self.saved.lock() = Saved { id: NodeId::random(), ..Saved::default() };
        self.save().await
    }

    /// Makes its id durable. If an earlier founding failed before anything was logged, it is free to try again.
    pub async fn prepare(&self) -> io::Result<()> {
        {
            let mut saved = self.saved.lock();
            if saved.vote.is_some() || !saved.log.is_empty() {
                return Ok(());
            }
            saved.group = None;
        }
        self.save().await
    }

    async fn save(&self) -> io::Result<()> {
        let this = self.clone();
        machine::blocking(move || {
            let stable = this.stable.lock();
            let bytes = encode(&this.saved.lock());
            stable.save(&bytes)
        })
        .await
    }

    async fn change(&self, change: impl FnOnce(&mut Saved)) -> Result<()> {
        change(&mut self.saved.lock());
        let failure =
            |error| openraft::StorageError::from_io_error(ErrorSubject::Store, ErrorVerb::Write, error);
        self.save().await.map_err(failure)
    }

    fn publish(&self) {
        let facts = self.saved.lock().applied.facts.clone();
        self.facts.send_if_modified(|known| *std::mem::replace(known, facts) != **known);
    }
}

fn encode(saved: &Saved) -> Vec<u8> {
    let body = codec::encode(saved);
    [&HEAD[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

fn version_of(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.strip_prefix(&HEAD[..4])?.first_chunk()?))
}

fn decode(bytes: &[u8]) -> Option<Saved> {
    let (crc, body) = bytes.strip_prefix(HEAD)?.split_first_chunk()?;
    codec::decode(body).ok().filter(|_| crc32fast::hash(body) == u32::from_le_bytes(*crc))
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Result<Vec<RaftEntry>> {
        Ok(self.saved.lock().log.range(range).map(|(_, entry)| entry.clone().into()).collect())
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Result<LogState<Types>> {
        let saved = self.saved.lock();
        let last = saved.log.last_key_value().map(|(_, Entry(place, _))| *place).or(saved.purged);
        Ok(LogState { last_purged_log_id: saved.purged.map(Into::into), last_log_id: last.map(Into::into) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<NodeId>) -> Result<()> {
        self.change(|saved| saved.vote = Some((*vote).into())).await
    }

    async fn read_vote(&mut self) -> Result<Option<Vote<NodeId>>> {
        Ok(self.saved.lock().vote.map(Into::into))
    }

    async fn append<I: IntoIterator<Item = RaftEntry, IntoIter: Send> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Result<()> {
        let entries = entries.into_iter().map(|entry| (entry.log_id.index, entry.into()));
        self.change(|saved| saved.log.extend(entries)).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> Result<()> {
        self.change(|saved| drop(saved.log.split_off(&from.index))).await
    }

    /// It is saved with the next change.
    async fn purge(&mut self, to: LogId) -> Result<()> {
        let mut saved = self.saved.lock();
        (saved.log, saved.purged) = (saved.log.split_off(&(to.index + 1)), Some(to.into()));
        Ok(())
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    async fn build_snapshot(&mut self) -> Result<Snapshot> {
        Ok(self.saved.lock().applied.clone().into_snapshot())
    }
}

impl RaftStateMachine<Types> for Storage {
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> Result<(Option<LogId>, StoredMembership<NodeId, BasicNode>)> {
        let applied = &self.saved.lock().applied;
        Ok((applied.last.map(Into::into), applied.members()))
    }

    async fn apply<I: IntoIterator<Item = RaftEntry, IntoIter: Send> + Send>(
        &mut self,
        entries: I,
    ) -> Result<Vec<()>> {
        let mut saved = self.saved.lock();
        let Saved { group, applied, .. } = &mut *saved;
        let answers = entries.into_iter().map(|RaftEntry { log_id, payload }| {
            let facts = Arc::make_mut(&mut applied.facts);
            (applied.last, facts.group) = (Some(log_id.into()), *group);
            match payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(command) => facts.apply(command),
                EntryPayload::Membership(members) => applied.roster = (applied.last, (&members).into()),
            }
        });
        let answers = answers.collect();
        drop(saved);
        self.publish();
        Ok(answers)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Result<Box<Applied>> {
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMeta<NodeId, BasicNode>,
        applied: Box<Applied>,
    ) -> Result<()> {
        self.change(|saved| saved.applied = *applied).await?;
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> Result<Option<Snapshot>> {
        let applied = self.saved.lock().applied.clone();
        Ok(applied.last.is_some().then(|| applied.into_snapshot()))
    }
}

#[cfg(test)]
mod tests {
    use apogee_common::LogPosition;
    use apogee_common::cluster::{Member, Phase, Policy, Run, Secret, Set};

    use super::*;
    use crate::consensus::Command;
    use crate::consensus::forms::Content;

    /// These bytes are on users' disks. If this fails, the format has changed.
    #[test]
    fn the_bytes_of_the_file_are_pinned() {
        let member = Member { number: 1, address: "a".into(), zone: Some("z".into()) };
        let set = Set {
            version: 2,
            cluster: "c".into(),
            log_id: 3,
            secret: Secret([9; 16]),
            epoch: 4,
            master: NodeId(5),
            is_forced: false,
            resume_past: LogPosition(6),
            floor: LogPosition(7),
            members: [(NodeId(5), member)].into(),
            in_sync: [(NodeId(5), Run(8))].into(),
            size: 1,
            successor: None,
            policy: Policy::default(),
            phase: Phase::Draining(vec!["x".into()]),
        };
        let roster = Roster { voters: vec![[NodeId(1)].into()], addresses: [(NodeId(1), "n".into())].into() };
        let put = Command::Put { name: "s".into(), after: Some(1), set: set.into() };
        let commands = [put, Command::RaiseLevel(2), Command::Expel(NodeId(3))].map(Content::Command);
        let contents = [Content::Blank, Content::Roster(roster)].into_iter().chain(commands);
        let log = (0..)
            .zip(contents)
            .map(|(index, content)| (index, Entry(Place(1, NodeId(1), index), content)))
            .collect();
        let saved = Saved {
            id: NodeId(1),
            group: Some(GroupId(2)),
            vote: Some(Ballot(1, NodeId(1), true)),
            log,
            ..Saved::default()
        };
        let mut bytes = encode(&saved);
        assert_eq!(
            bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
            "41504e5301000000bd1ce48c010102010101010005000101000001010101020101010101016e0201010201000173\
             010102016303090909090909090909090909090909090405000607010501016101017a0105080100000100010101\
             780301010301010204010104010203000000000000000000"
        );
        assert!(decode(&bytes).is_some());
        bytes[20] ^= 1;
        assert!(decode(&bytes).is_none());
    }
}
