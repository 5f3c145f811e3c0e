//! Follows a master: makes the log a prefix of the master's, copies the rest, and confirms what is written.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::LogPosition;
use apogee_common::cluster::{Channel, HEARTBEAT_INTERVAL, Input, NodeId, Output, Set};
use apogee_common::remoting::request;
use apogee_store::{Error, Options, Store};
use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Replica;
use super::local::Local;
use super::wire::{Ask, Confirmation, Feed, Hello, Welcome};
use crate::Catalog;

/// Above any frame, and any run of them that a master has written at once.
const MAX_FEED_BYTES: usize = Options::MAX_SEGMENT_BYTES as usize;
/// After this it calls anew, since the master may have trimmed past it, which lets it empty its disk.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// How one attempt to follow ended.
pub(super) enum Followed {
    /// The orders or the log have changed, so the next can begin at once.
    Moved,
    Failed(io::Error),
}

impl Replica {
    pub(super) async fn call(
        &self,
        set: &Set,
        node: NodeId,
        ask: Ask,
    ) -> io::Result<(Channel, Welcome, Bytes)> {
        let address = self.orders.borrow().address(node).cloned().unwrap_or_default();
        let calling = async {
            let mut channel = Channel::open(self.dialer(), &address, request::REPLICATE).await?;
            channel.input.allow_bulk(MAX_FEED_BYTES);
            let hello = Hello {
                node: self.identity.node,
                run: self.identity.run,
                secret: set.secret,
                version: set.version,
                ask,
            };
            match channel.ask(&hello).await? {
                (Welcome::Refused(reason), _) => Err(io::Error::other(format!("{reason:.255}"))),
                (welcome, payload) => Ok((channel, welcome, payload)),
            }
        };
        calling.await.map_err(|error: io::Error| io::Error::other(format!("{address}: {error}")))
    }

    /// An error is the store's, and final.
    pub(super) async fn follow(
        &self,
        local: &mut Local,
        set: &Set,
        stop: &CancellationToken,
    ) -> Result<Followed, Error> {
        let origin = self.badge().log.map(|(_, start)| start).unwrap_or_default();
        let log = local.store().map(|store| (store.history(), origin));
        if log.as_ref().is_some_and(|(history, _)| history.last_epoch() > set.epoch) {
            return Ok(Followed::Failed(io::Error::other(format!(
                "this log is newer than epoch {}",
                set.epoch
            ))));
        }
        let calling = self.call(set, set.master, Ask::Follow { epoch: set.epoch, log });
        let (Channel { mut input, mut output, .. }, welcome, _) =
            match self.while_ordered(local, set, stop, calling).await {
                Some(Ok(answered)) => answered,
                Some(Err(error)) => return Ok(Followed::Failed(error)),
                None => return Ok(Followed::Moved),
            };
        let (end, commit) = match welcome {
            Welcome::Resume { at, commit } => (at, commit),
            Welcome::Restart { commit, .. } => (LogPosition(0), commit),
            _ => return Ok(Followed::Failed(io::Error::other("the master's answer does not fit"))),
        };
        let noting = self.amend_badge(|badge| {
            (badge.is_shared, badge.log) = (true, Some((set.log_id, origin)));
            badge.owes = badge.owes.max(if end < commit { commit } else { LogPosition(0) });
        });
        if let Err(error) = noting.await {
            return Ok(Followed::Failed(error));
        }
        let Some(store) = self.reconcile(local, set, welcome).await? else { return Ok(Followed::Moved) };

        tracing::info!("following the master of epoch {}, from position {end}", set.epoch);
        let copying = async {
            tokio::select! {
                ended = self.copy(&store, &mut input) => ended,
                Err(error) = confirm(&store, &mut output) => Ok(error),
            }
        };
        let ended = self.while_ordered(local, set, stop, copying).await;
        self.set_following(false);
        Ok(ended.transpose()?.map_or(Followed::Moved, Followed::Failed))
    }

    /// Runs `work` until another master is elected, or the replica stops.
    async fn while_ordered<T>(
        &self,
        local: &Local,
        set: &Set,
        stop: &CancellationToken,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut orders = self.orders.subscribe();
        let is_other =
            |now: &Set| !self.may_follow(now) || (now.epoch, now.log_id) != (set.epoch, set.log_id);
        tokio::select! {
            biased;
            _ = async { orders.wait_for(|orders| orders.set.as_ref().is_some_and(is_other)).await.map(drop) } => None,
            () = self.interrupted(local, stop) => None,
            done = work => Some(done),
        }
    }

    /// Returns the store if it can go on as it is. Otherwise it takes one step towards that.
    async fn reconcile(
        &self,
        local: &mut Local,
        set: &Set,
        welcome: Welcome,
    ) -> Result<Option<Arc<Store<Catalog>>>, Error> {
        let store = local.store().cloned();
        // The last writes may have been acknowledged without a mark of it in the log, if the set has since given some up.
        let acknowledged =
            store.as_ref().map(|store| store.commit_point().max(store.tip().1.min(set.resume_past)));
        let lost_from = |common: Option<LogPosition>| common.filter(|at| Some(*at) < acknowledged);
        match (welcome, &*local) {
            (Welcome::Resume { at, .. }, Local::Open(open)) => match open.broker.store.tip().1 {
                end if end == at => return Ok(store),
                _ if lost_from(Some(at)).is_some() => {
                    tracing::error!(
                        "the set has lost what it committed from position {at} on; copying its log anew"
                    );
                    self.erase(local, Some(at)).await?;
                }
                end => {
                    tracing::info!("cutting positions {at} to {end}, which the new master does not have");
                    self.cut(local, at).await?;
                }
            },
            (Welcome::Restart { common, .. }, Local::Open(_)) => {
                tracing::warn!("this log is too far behind the master's to go on; copying that anew");
                // With nothing in common it cannot tell what a forced election since has given up, so it keeps all.
                let may_be_lost = store.as_ref().is_some_and(|store| store.commit_point() < set.resume_past);
                self.erase(local, lost_from(common.or(may_be_lost.then_some(LogPosition(0))))).await?;
            }
            (_, Local::Damaged(damage)) => {
                let end = damage.position;
                self.cut(local, end).await?;
            }
            (Welcome::Restart { start, .. }, Local::Empty) => {
                let log_id = set.log_id;
                self.amend_badge(|badge| badge.log = Some((log_id, start))).await?;
                let opened = self
                    .on_disk(move |disk, options| Store::begin_copy(disk, options, log_id, start))
                    .await?;
                self.adopt(local, opened)?;
            }
            _ => {}
        }
        Ok(None)
    }

    /// Returns why the master's feed ended.
    async fn copy(&self, store: &Store<Catalog>, input: &mut Input) -> Result<io::Error, Error> {
        loop {
            if store.room_to_copy().now_or_never().is_none()
                && timeout(STALL_LIMIT, store.room_to_copy()).await.is_err()
            {
                return Ok(io::Error::other("this broker's disk is full or stalled"));
            }
            let (Feed { frames, commit, is_routed }, payload) = match input.expect().await {
                Ok(fed) => fed,
                Err(error) => return Ok(error),
            };
            match frames.map(|(position, next)| store.copy(position, &payload, next)) {
                Some(Err(error @ Error::BadCopy { .. })) => {
                    return Ok(io::Error::other(format!(
                        "{error}; if this goes on, start it with a new --data-dir"
                    )));
                }
                copied => copied.transpose()?,
            };
            store.set_replicated(commit);
            self.set_following(is_routed);
        }
    }

    fn set_following(&self, is_following: bool) {
        if self.is_following.swap(is_following, Ordering::Relaxed) != is_following {
            self.links.stir();
        }
    }
}

async fn confirm(store: &Store<Catalog>, output: &mut Output) -> io::Result<Infallible> {
    loop {
        let written = store.written();
        output.send(&Confirmation { written, is_full: store.is_full() }).await?;
        let _ = timeout(HEARTBEAT_INTERVAL, store.written_past(written)).await;
    }
}
