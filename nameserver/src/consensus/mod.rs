//! The nameservers' Raft group, which is openraft's. It orders [`Command`]s, and knows nothing of failover.

mod facts;
mod forms;
mod peers;
mod roster;
mod stable;
mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use apogee_common::cluster::{Channel, GroupId, NodeId, Versions, level};
use apogee_common::net::Dialer;
use openraft::raft::VoteRequest;
use openraft::{BasicNode, Membership, ServerState, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::facts::{Command, Facts};
use self::peers::{Answer, Call, Network, Peers, Request};
pub use self::stable::{Directory, Stable};
use self::storage::{Applied, Storage};

/// Also how long openraft waits for a follower to answer, so it bounds the distance between nameservers.
const HEARTBEAT_MS: u64 = 250;
/// openraft waits twice this for a leader that has gone silent.
const ELECTION_MS: std::ops::Range<u64> = 600..900;
const ENTRIES_KEPT: u64 = 16;
const TEND_INTERVAL: Duration = Duration::from_millis(100);
const CHANGE_LIMIT: Duration = Duration::from_secs(5);
/// How long, and how many, nameservers that have called us are called back.
const CALLER_EXPIRY: Duration = Duration::from_secs(10);
const MAX_CALLERS: usize = 32;

openraft::declare_raft_types!(Types: D = Command, R = (), NodeId = NodeId, SnapshotData = Applied);
type Raft = openraft::Raft<Types>;

/// One nameserver of the group, as this one sees it.
pub(crate) struct Seat {
    pub id: NodeId,
    pub address: String,
    pub is_voter: bool,
    pub is_leader: bool,
    /// `None` if it does not answer.
    pub versions: Option<Versions>,
}

pub(crate) fn rivalry(address: &str) -> String {
    format!(
        "the nameserver {address} is in another group, and two groups can elect two masters; keep the group whose \
         `cluster status` shows the slaves in sync, and start the other's nameservers with a new --data-dir"
    )
}

fn raft_config() -> openraft::Config {
    let election_ms = fastrand::u64(ELECTION_MS);
    openraft::Config {
        heartbeat_interval: HEARTBEAT_MS,
        // Chosen here, so that a simulation's seed decides it.
        election_timeout_min: election_ms,
        election_timeout_max: election_ms + 1,
        install_snapshot_timeout: CHANGE_LIMIT.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_KEPT),
        max_in_snapshot_log_to_keep: ENTRIES_KEPT,
        ..Default::default()
    }
}

pub(crate) struct Consensus {
    storage: Storage,
    peers: Arc<Peers>,
    /// Where it listens, for want of an entry in `--peers`.
    address: String,
    raft: Mutex<Option<Raft>>,
    callers: Mutex<BTreeMap<String, Instant>>,
}

impl Consensus {
    pub fn new(
        stable: Box<dyn Stable>,
        address: String,
        peers: Vec<String>,
        dialer: Dialer,
    ) -> io::Result<Self> {
        let storage = Storage::load(stable)?;
        let (raft, callers) = Default::default();
        Ok(Self { peers: Peers::new(storage.clone(), peers, dialer), storage, address, raft, callers })
    }

    /// As far as this nameserver has heard.
    pub fn facts(&self) -> Arc<Facts> {
        self.storage.facts.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Facts>> {
        self.storage.facts.subscribe()
    }

    pub fn id(&self) -> NodeId {
        self.storage.id()
    }

    fn raft(&self) -> Option<Raft> {
        self.raft.lock().clone()
    }

    fn leader(&self) -> Option<NodeId> {
        self.raft()?.metrics().borrow().current_leader
    }

    pub fn is_leader(&self) -> bool {
        self.leader() == Some(self.storage.id())
    }

    /// Whether it votes, and has applied an entry of its leader's own term, and so all that came before.
    pub fn is_caught_up(&self) -> bool {
        self.raft().map(|raft| raft.metrics().borrow().clone()).is_some_and(|metrics| {
            metrics.membership_config.voter_ids().any(|voter| voter == metrics.id)
                && metrics.last_applied.is_some_and(|last| last.leader_id.term == metrics.current_term)
        })
    }

    /// Whether it took effect shows in the facts, or never.
    pub async fn propose(&self, command: Command) {
        match self.leader() {
            Some(leader) if leader != self.storage.id() => {
                drop(self.peers.call(leader, Call::Propose(command)))
            }
            _ => self.write(command).await,
        }
    }

    async fn write(&self, command: Command) {
        // A leader that is cut off would otherwise pile up entries.
        let has_room = |raft: &Raft| {
            let metrics = raft.metrics().borrow().clone();
            metrics.last_log_index.unwrap_or(0)
                < metrics.last_applied.map_or(0, |last| last.index) + 4 * ENTRIES_KEPT
        };
        if let Some(raft) = self.raft().filter(|raft| has_room(raft) && !self.facts().is_outdated(&command)) {
            let _ = raft.client_write_ff(command).await;
        }
    }

    pub fn seats(&self) -> Vec<Seat> {
        let Some(metrics) = self.raft().map(|raft| raft.metrics().borrow().clone()) else {
            return Vec::new();
        };
        let (present, members) = (self.peers.present(), metrics.membership_config.membership());
        let seat = |(id, node): (&NodeId, &BasicNode)| Seat {
            id: *id,
            address: present.get(id).map_or(&node.addr, |peer| &peer.address).clone(),
            is_voter: members.voter_ids().any(|voter| voter == *id),
            is_leader: metrics.current_leader == Some(*id),
            versions: if *id == metrics.id {
                Some(Versions::ours())
            } else {
                present.get(id).map(|peer| peer.versions.clone())
            },
        };
        members.nodes().map(seat).collect()
    }

    /// A nameserver that was named as a peer, but has made a group of its own.
    pub fn rival(&self) -> Option<peers::Peer> {
        let own = Some(self.peers.greeting()).filter(|own| own.is_established)?;
        let mut present = self.peers.present().into_values();
        present.find(|peer| peer.greeting.is_rival_of(&own))
    }

    /// Answers another nameserver.
    pub async fn serve(&self, mut channel: Channel) -> io::Result<()> {
        loop {
            let answer = match channel.input.expect().await?.0 {
                Request::Greet(greeting) => {
                    let mut callers = self.callers.lock();
                    let has_room = callers.len() < MAX_CALLERS;
                    let address =
                        greeting.address.filter(|address| has_room || callers.contains_key(address));
                    callers.extend(address.map(|address| (address, Instant::now())));
                    Some(Answer::Greeted(self.peers.greeting()))
                }
                Request::To(group, to, call) if to == self.storage.id() && self.storage.bind(group) => {
                    self.answer(call).await
                }
                Request::To(..) => None,
            };
            channel.output.send(&answer.unwrap_or(Answer::Nothing)).await?;
        }
    }

    async fn answer(&self, call: Call) -> Option<Answer> {
        let raft = self.raft()?;
        match call {
            Call::Append(append) => {
                Some(Answer::Appended(raft.append_entries(append.into()).await.ok()?.into()))
            }
            Call::Vote { vote, last } => {
                let voted = raft.vote(VoteRequest::new(vote.into(), last.map(Into::into))).await.ok()?;
                let last = voted.last_log_id.map(Into::into);
                Some(Answer::Voted { vote: voted.vote.into(), is_granted: voted.vote_granted, last })
            }
            Call::Snapshot(vote, applied) => {
                let installed =
                    raft.install_full_snapshot(vote.into(), applied.into_snapshot()).await.ok()?;
                Some(Answer::Installed(installed.vote.into()))
            }
            Call::Propose(command) => {
                self.write(command).await;
                None
            }
        }
    }

    /// Takes part for as long as it is polled, or until it cannot. It can then be run again.
    pub async fn run(&self) -> io::Error {
        loop {
            let outcome = self.take_part().await;
            let raft = self.raft.lock().take();
            if let Some(raft) = raft {
                let _ = raft.shutdown().await;
            }
            self.peers.hang_up();
            if let Err(error) = outcome {
                return error;
            } else if let Err(error) = self.storage.forget().await {
                return error;
            }
        }
    }

    /// Succeeds if this node has to start anew, since it is in a group that lost the race to be founded.
    async fn take_part(&self) -> io::Result<()> {
        self.storage.prepare().await?;
        let (id, storage) = (self.storage.id(), &self.storage);
        let starting = Raft::new(
            id,
            raft_config().into(),
            Network(self.peers.clone(), id),
            storage.clone(),
            storage.clone(),
        );
        let raft = starting.await.map_err(io::Error::other)?;
        *self.raft.lock() = Some(raft.clone());
        let mut rival = None;
        loop {
            if let Some(new) = self
                .rival()
                .map(|peer| peer.address)
                .filter(|new| rival.replace(new.clone()).as_ref() != Some(new))
            {
                tracing::error!("{}", rivalry(&new));
            }
            let (metrics, facts) = (raft.metrics().borrow().clone(), self.facts());
            metrics.running_state.map_err(io::Error::other)?;
            if facts.level() > level::supported() {
                return Err(io::Error::other(level::too_high(facts.level(), level::supported())));
            } else if facts.expelled.contains(&id) && metrics.state != ServerState::Leader {
                return Err(io::Error::other(
                    "this nameserver has been removed from its group; to add it again, start it with a new --data-dir",
                ));
            }
            let members = metrics.membership_config.membership();
            self.dial(id, members);

            let (own, present) = (self.peers.greeting(), self.peers.present());
            let has_rival = present.values().any(|peer| peer.greeting.is_rival_of(&own));
            if has_rival && !own.is_established && own.group.is_some() {
                return Ok(());
            } else if own.group.is_none() {
                self.found(&raft).await;
            } else if metrics.state == ServerState::Leader && own.is_established {
                let is_ours =
                    |peer: &peers::Peer| peer.greeting.group.is_none() || peer.greeting.group == own.group;
                let known = own.address.clone().or(members.get_node(&id).map(|node| node.addr.clone()));
                let present = present
                    .into_iter()
                    .filter(|(_, peer)| is_ours(peer))
                    .map(|(id, peer)| (id, peer.address));
                let present = present.chain(known.map(|address| (id, address))).collect();
                let matched = metrics.replication.into_iter().flatten();
                let caught_up =
                    matched.filter(|(_, last)| *last >= metrics.last_applied).map(|(id, _)| id).collect();
                if let Some(change) = roster::next_change(members, &present, &caught_up, &facts.expelled) {
                    let _ = timeout(CHANGE_LIMIT, raft.change_membership(change, false)).await;
                }
            }
            sleep(TEND_INTERVAL).await;
        }
    }

    /// Keeps lines to the members other than `id`, and to those who have called lately.
    fn dial(&self, id: NodeId, members: &Membership<NodeId, BasicNode>) {
        let mut addresses: BTreeSet<_> =
            members.nodes().filter(|(other, _)| **other != id).map(|(_, node)| node.addr.clone()).collect();
        self.callers.lock().retain(|_, at| at.elapsed() < CALLER_EXPIRY);
        addresses.extend(self.callers.lock().keys().cloned());
        self.peers.dial(addresses);
    }

    async fn found(&self, raft: &Raft) {
        let id = self.storage.id();
        let members = match self.peers.configured.is_empty() {
            true => Some([(id, BasicNode::new(&self.address))].into()),
            false => self.peers.roll_call().and_then(|found| roster::founding(id, &found)),
        };
        if let Some(members) = members
            && self.storage.bind(GroupId::random())
        {
            // It fails only with the storage, which the metrics then say.
            let _ = raft.initialize::<BTreeMap<_, _>>(members).await;
        }
    }
}
