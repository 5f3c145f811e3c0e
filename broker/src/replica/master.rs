//! One epoch as master: when it serves, what it asks of the controller, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::LogPosition;
use apogee_common::cluster::{self, Phase, Set, Wish};
use apogee_store::{Error, WriteError};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::local::Local;
use super::quorum::Quorum;
use super::{Replica, Standing, Term};
use crate::Broker;

const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// For the requests that are under way to be answered, before a handover goes ahead without them.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);
/// For the controller to complete a handover, before the master serves again. Clients wait three seconds.
const HANDOVER_LIMIT: Duration = Duration::from_millis(1500);
/// A master whose own disk takes nothing for this long makes way.
const DISK_STALL_LIMIT: Duration = Duration::from_secs(10);

/// What a master's task shares with the connections of its slaves.
pub(super) struct Reign {
    pub epoch: u64,
    pub broker: Arc<Broker>,
    /// Taken before the store's lock, so that the commit point obeys it as it is.
    quorum: Mutex<Quorum>,
    /// Asks for a review now.
    pub wake: Notify,
    pub ended: CancellationToken,
    report: Mutex<Report>,
}

#[derive(Clone, Default, PartialEq)]
struct Report {
    is_short: bool,
    is_stalled: bool,
    wish: Option<(u64, Wish)>,
}

impl Reign {
    pub fn with_quorum<T>(&self, change: impl FnOnce(&mut Quorum) -> T) -> T {
        let mut quorum = self.quorum.lock();
        let outcome = change(&mut quorum);
        self.broker.store.set_replicated(quorum.replicated());
        outcome
    }

    pub fn is_stalled(&self) -> bool {
        self.report.lock().is_stalled
    }

    pub fn describe(&self) -> cluster::Reign {
        let (store, Report { is_short, wish, .. }) = (&self.broker.store, self.report.lock().clone());
        let attached: Vec<_> = self.quorum.lock().attached().collect();
        let lags =
            attached.into_iter().map(|(node, confirmed)| (node, store.bytes_after(confirmed))).collect();
        cluster::Reign { epoch: self.epoch, is_short, lags, wish }
    }
}

/// Clients are served for as long as this lives.
struct Serving {
    term: Term,
    _timers: AbortOnDropHandle<()>,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.term.ended.cancel();
    }
}

enum Handover {
    None,
    Paused(Instant),
    GivenUp,
}

impl Replica {
    /// Logs the epoch, leaving out the positions before `past`. From now on it is reported as master.
    pub(super) fn begin_reign(&self, broker: Arc<Broker>, set: Option<Set>, epoch: u64, past: LogPosition) {
        let quorum = Quorum::new(set, self.setup.replication.max_slave_lag, Instant::now()).into();
        let (wake, ended, report) = Default::default();
        self.last_led.store(epoch, Ordering::Relaxed);
        self.reign.send_modify(|reign| {
            broker.store.lead(epoch, past);
            *reign = Some(Arc::new(Reign { epoch, broker, quorum, wake, ended, report }));
        });
        self.links.stir();
    }

    /// Returns once it is deposed, with the store reopened as a slave's; or on `stop`, with the store as it is.
    pub(super) async fn reign(
        &self,
        local: &mut Local,
        reign: &Reign,
        stop: &CancellationToken,
    ) -> Result<(), Error> {
        let _ending = reign.ended.clone().drop_guard();
        let (broker, store) = (&reign.broker, &reign.broker.store);
        let (begun_at, mut orders) = (store.tip().1, self.orders.subscribe());
        let (mut serving, mut handover, mut leftovers) = (None, Handover::None, None);
        let (mut written, mut has_failed) = ((LogPosition(0), Instant::now()), false);
        loop {
            let news = orders.borrow_and_update().clone();
            let set = news.set.as_ref().filter(|set| set.log_id == store.log_id());
            let is_ours =
                |set: &&Set| set.epoch == reign.epoch && set.is_led_by(self.identity.node, self.identity.run);
            let is_deposing = |set: &Set| {
                set.phase == Phase::Removed
                    || set.epoch > reign.epoch
                    || set.epoch == reign.epoch && set.master != self.identity.node
            };
            if set.is_some_and(is_deposing) {
                break;
            }
            let own = set.filter(is_ours);
            if let Some(set) = own {
                let shared = self.amend_badge(|badge| {
                    badge.is_shared = set.members.len() > 1;
                    badge.log = badge
                        .log
                        .filter(|(id, _)| *id == set.log_id)
                        .or(badge.is_shared.then_some((set.log_id, LogPosition(0))));
                });
                // Until that is noted no slave is let in, but a full disk must not stop a lone broker.
                match shared.await {
                    Err(error) if !std::mem::replace(&mut has_failed, true) => tracing::error!("{error}"),
                    _ => {}
                }
                store.raise_level(news.level);
            }

            let now = Instant::now();
            let (known, in_sync, is_short, is_full) = reign.with_quorum(|quorum| {
                own.into_iter().for_each(|set| quorum.learn(set));
                quorum.review(store.tip().1, store.commit_point(), news.is_in_contact && own.is_some(), now);
                *broker.backlog_readers.lock() = quorum.readers();
                (
                    quorum.set.clone(),
                    quorum.wish().cloned(),
                    quorum.is_short(now),
                    quorum.needs_a_full_slave(),
                )
            });
            store.set_short(is_short);
            let is_closing = known.as_ref().is_some_and(|set| set.phase == Phase::Closing);
            store.refuse_messages(
                is_closing.then_some(WriteError::Retiring).or(is_full.then_some(WriteError::SlaveFull)),
            );
            if !is_closing
                || leftovers
                    .as_ref()
                    .is_some_and(|(version, _)| own.is_some_and(|set| set.version != *version))
            {
                leftovers = None;
            }
            if let Some(set) = own.filter(|_| is_closing && leftovers.is_none()) {
                leftovers = timeout(REVIEW_INTERVAL, broker.leftovers())
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .map(|found| (set.version, found));
            }

            handover = match (handover, own.and_then(|set| set.successor)) {
                (_, None) => Handover::None,
                (Handover::None, Some(_)) => {
                    self.pause(serving.take()).await;
                    Handover::Paused(Instant::now())
                }
                (Handover::Paused(since), _) if now < since + HANDOVER_LIMIT => Handover::Paused(since),
                _ => Handover::GivenUp,
            };
            let has_begun = store.commit_point() >= begun_at || is_short;
            if serving.is_none() && has_begun && !matches!(handover, Handover::Paused(_)) {
                serving = Some(self.serve(broker));
            }

            if store.written() > written.0 || store.written() >= store.tip().1 {
                written = (store.written(), now);
            }
            let wish = match handover {
                _ if own.is_none() => {
                    Some(Wish::Claim(known.filter(|set| set.members.len() > 1).map(Box::new)))
                }
                Handover::Paused(_) => Some(Wish::HandOver),
                Handover::GivenUp => Some(Wish::Stay),
                Handover::None => {
                    in_sync.map(Wish::InSync).or(leftovers.clone().map(|(_, found)| Wish::Close(found)))
                }
            };
            let wish = wish.map(|wish| (own.map_or(0, |set| set.version), wish));
            self.report_reign(
                reign,
                Report { is_short, is_stalled: now >= written.1 + DISK_STALL_LIMIT, wish },
            );

            tokio::select! {
                _ = orders.changed() => {}
                () = reign.wake.notified() => {}
                _ = store.committed(begun_at), if !has_begun => {}
                () = sleep(REVIEW_INTERVAL) => {}
                () = self.interrupted(local, stop) => return Ok(()),
            }
        }
        tracing::info!("no longer the master, after epoch {}", reign.epoch);
        store.resign();
        reign.ended.cancel();
        self.standing.send_replace(Standing::Relaying(None));
        self.reign.send_replace(None);
        self.show_standing();
        self.links.stir();
        drop(serving);
        self.reopen(local).await
    }

    fn report_reign(&self, reign: &Reign, report: Report) {
        let before = std::mem::replace(&mut *reign.report.lock(), report.clone());
        match (before.is_short, report.is_short) {
            (false, true) => tracing::error!("{}", WriteError::TooFewReplicas),
            (true, false) => tracing::info!("enough replicas are in sync again, and sends are accepted"),
            _ => {}
        }
        if before != report {
            self.links.stir();
        }
    }

    fn serve(&self, broker: &Arc<Broker>) -> Serving {
        let term =
            Term { broker: broker.clone(), ended: CancellationToken::new(), users: TaskTracker::new() };
        self.standing.send_replace(Standing::Serving(term.clone()));
        let broker = broker.clone();
        Serving {
            term,
            _timers: AbortOnDropHandle::new(tokio::spawn(async move { broker.run_timers().await })),
        }
    }

    /// Has connections answer what they have taken, and hold the rest.
    async fn pause(&self, serving: Option<Serving>) {
        let Some(Term { broker, users, .. }) = serving.as_ref().map(|serving| serving.term.clone()) else {
            return;
        };
        self.standing.send_replace(Standing::Relaying(None));
        drop(serving);
        users.close();
        let draining = async {
            users.wait().await;
            broker.log_noted_offsets();
            broker.committed(broker.store.tip().1).await
        };
        let _ = timeout(DRAIN_LIMIT, draining).await;
    }
}
