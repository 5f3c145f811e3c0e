//! A connection to each address at which another nameserver may be. Raft knows nodes by id, and only their
//! greetings say which is where, so any of them can come back on a new address.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use apogee_common::cluster::{Channel, GroupId, HEARTBEAT_INTERVAL, NodeId, RECONNECT_INTERVAL, Versions};
use apogee_common::net::Dialer;
use apogee_common::remoting::request;
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetwork, RaftNetworkFactory, Snapshot, Vote};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::forms::{Append, Appended, Ballot, Place};
use super::storage::{Applied, Storage};
use super::{Command, Types};

const MAX_QUEUED_CALLS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub id: NodeId,
    pub group: Option<GroupId>,
    /// Whether that group has committed anything. At most one of those that the same nodes found ever does.
    pub is_established: bool,
    /// The entry of its `--peers` at which it has found itself.
    pub address: Option<String>,
}

impl Greeting {
    /// Whether it is of an established group, which is not that of `own`.
    pub fn is_rival_of(&self, own: &Self) -> bool {
        self.is_established && self.group != own.group
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Greet(Greeting),
    To(GroupId, NodeId, Call),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Append(Append),
    Vote { vote: Ballot, last: Option<Place> },
    Snapshot(Ballot, Applied),
    Propose(Command),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Greeted(Greeting),
    Appended(Appended),
    Voted { vote: Ballot, is_granted: bool, last: Option<Place> },
    Installed(Ballot),
    Nothing,
}

/// A nameserver that answers.
#[derive(Clone)]
pub(crate) struct Peer {
    /// The one that it goes by, or else the one that was dialled.
    pub address: String,
    pub greeting: Greeting,
    pub versions: Versions,
    calls: mpsc::Sender<(Request, oneshot::Sender<Answer>)>,
}

struct Line {
    peer: Option<Peer>,
    was_tried: bool,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Peers {
    storage: Storage,
    /// `--peers`.
    pub configured: Vec<String>,
    dialer: Dialer,
    lines: Mutex<BTreeMap<String, Line>>,
}

impl Peers {
    pub fn new(storage: Storage, configured: Vec<String>, dialer: Dialer) -> Arc<Self> {
        Arc::new(Self { storage, configured, dialer, lines: Mutex::default() })
    }

    pub fn greeting(&self) -> Greeting {
        let (id, lines) = (self.storage.id(), self.lines.lock());
        let is_own = |address: &&String| {
            lines.get(*address).and_then(|line| line.peer.as_ref()).is_some_and(|peer| peer.greeting.id == id)
        };
        let is_established = self.storage.facts.borrow().group.is_some();
        Greeting {
            id,
            group: self.storage.group(),
            is_established,
            address: self.configured.iter().find(is_own).cloned(),
        }
    }

    /// Keeps lines to the configured addresses and to these, and to no others.
    pub fn dial(self: &Arc<Self>, mut addresses: BTreeSet<String>) {
        addresses.extend(self.configured.iter().cloned());
        let mut lines = self.lines.lock();
        lines.retain(|address, _| addresses.contains(address));
        for address in addresses {
            lines.entry(address.clone()).or_insert_with(|| {
                let _task = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_line(address)));
                Line { peer: None, was_tried: false, _task }
            });
        }
    }

    pub fn hang_up(&self) {
        self.lines.lock().clear();
    }

    /// The other nameservers that answer.
    pub fn present(&self) -> BTreeMap<NodeId, Peer> {
        let (id, lines) = (self.storage.id(), self.lines.lock());
        let peers = lines.values().filter_map(|line| line.peer.clone());
        peers.map(|peer| (peer.greeting.id, peer)).filter(|(other, _)| *other != id).collect()
    }

    /// Who is at each configured address, once all have been tried.
    pub fn roll_call(&self) -> Option<Vec<(String, Option<Greeting>)>> {
        let lines = self.lines.lock();
        let found = |address: &String| {
            let line = lines.get(address).filter(|line| line.was_tried)?;
            Some((address.clone(), line.peer.as_ref().map(|peer| peer.greeting.clone())))
        };
        self.configured.iter().map(found).collect()
    }

    /// It is queued at once. `None` if the node cannot be reached.
    pub fn call(&self, to: NodeId, call: Call) -> impl Future<Output = Option<Answer>> + use<> {
        let (answer, answered) = oneshot::channel();
        if let Some((peer, group)) = self.present().get(&to).zip(self.storage.group()) {
            let _ = peer.calls.try_send((Request::To(group, to, call), answer));
        }
        async { answered.await.ok() }
    }

    async fn keep_line(self: Arc<Self>, address: String) {
        let mut last_failure = None;
        loop {
            let Err(error) = self.converse(&address, &mut last_failure).await;
            self.note(&address, None);
            if last_failure.replace(error.to_string()).is_none() && self.configured.contains(&address) {
                tracing::warn!("cannot reach the nameserver {address}, and will keep trying: {error}");
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn converse(
        &self,
        address: &str,
        last_failure: &mut Option<String>,
    ) -> io::Result<std::convert::Infallible> {
        let mut channel = Channel::open(&self.dialer, address, request::CONSENSUS).await?;
        let (calls, mut queued) = mpsc::channel(MAX_QUEUED_CALLS);
        loop {
            let Answer::Greeted(greeting) = channel.ask(&Request::Greet(self.greeting())).await?.0 else {
                return Err(io::Error::other("it did not answer a greeting"));
            };
            let known_as = greeting.address.clone().unwrap_or_else(|| address.into());
            self.note(
                address,
                Some(Peer {
                    address: known_as,
                    greeting,
                    versions: channel.peer.clone(),
                    calls: calls.clone(),
                }),
            );
            *last_failure = None;
            let next_greeting = Instant::now() + HEARTBEAT_INTERVAL / 2;
            while Instant::now() < next_greeting
                && let Ok(Some((request, answer))) = timeout_at(next_greeting, queued.recv()).await
            {
                // Raft repeats what it gave up on, and nobody waits for a proposal.
                if !answer.is_closed() || matches!(request, Request::To(_, _, Call::Propose(_))) {
                    let _ = answer.send(channel.ask(&request).await?.0);
                }
            }
        }
    }

    fn note(&self, address: &str, peer: Option<Peer>) {
        if let Some(line) = self.lines.lock().get_mut(address) {
            (line.peer, line.was_tried) = (peer, true);
        }
    }
}

/// The way to one node.
pub(super) struct Network(pub Arc<Peers>, pub NodeId);

fn unreachable() -> Unreachable {
    Unreachable::new(&io::Error::from(io::ErrorKind::NotConnected))
}

type Rpc<T> = Result<T, RPCError<NodeId, BasicNode, RaftError<NodeId>>>;

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, target: NodeId, _: &BasicNode) -> Self {
        Self(self.0.clone(), target)
    }
}

impl RaftNetwork<Types> for Network {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<NodeId>> {
        match self.0.call(self.1, Call::Append(request.into())).await {
            Some(Answer::Appended(appended)) => Ok(appended.into()),
            _ => Err(unreachable().into()),
        }
    }

    async fn vote(&mut self, request: VoteRequest<NodeId>, _: RPCOption) -> Rpc<VoteResponse<NodeId>> {
        let call = Call::Vote { vote: request.vote.into(), last: request.last_log_id.map(Into::into) };
        match self.0.call(self.1, call).await {
            Some(Answer::Voted { vote, is_granted, last }) => Ok(VoteResponse {
                vote: vote.into(),
                vote_granted: is_granted,
                last_log_id: last.map(Into::into),
            }),
            _ => Err(unreachable().into()),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote<NodeId>,
        snapshot: Snapshot<Types>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<NodeId>, StreamingError<Types, Fatal<NodeId>>> {
        match self.0.call(self.1, Call::Snapshot(vote.into(), *snapshot.snapshot)).await {
            Some(Answer::Installed(vote)) => Ok(SnapshotResponse::new(vote.into())),
            _ => Err(unreachable().into()),
        }
    }

    /// Trying costs nothing while a line is down, and a node that has just returned must not wait for us.
    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RECONNECT_INTERVAL / 2))
    }
}
