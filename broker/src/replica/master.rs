//! One epoch as master: when it serves, what it asks of the controller, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::LogPosition;
use apogee_common::cluster::{self, InSync, NodeId, Phase, Set, Wish};
use apogee_store::{Error, Store, WriteError};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::local::Local;
use super::quorum::Quorum;
use super::{Replica, Standing, Term};
use crate::{Broker, Catalog};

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

    fn is_ended_by(&self, set: &Set, node: NodeId) -> bool {
        set.phase == Phase::Removed || set.epoch > self.epoch || set.epoch == self.epoch && set.master != node
    }

    /// Sets what the store takes. Returns whether it is short of replicas, and the in-sync set to ask for.
    fn review(&self, own: Option<&Set>, is_in_contact: bool, now: Instant) -> (bool, Option<InSync>) {
        let store = &self.broker.store;
        let (is_short, wish, refusal) = self.with_quorum(|quorum| {
            if let Some(set) = own {
                quorum.learn(set);
            }
            quorum.review(store.tip().1, store.commit_point(), is_in_contact && own.is_some(), now);
            *self.broker.backlog_readers.lock() = quorum.readers();
            let refusal = match &quorum.set {
                Some(set) if set.phase == Phase::Closing => Some(WriteError::Retiring),
                _ => quorum.needs_a_full_slave().then_some(WriteError::SlaveFull),
            };
            (quorum.is_short(now), quorum.wish().cloned(), refusal)
        });
        store.set_short(is_short);
        store.refuse_messages(refusal);
        (is_short, wish)
    }

    /// To a controller that does not know it as master, with what an earlier one had decided.
    fn claim(&self) -> Wish {
        Wish::Claim(self.quorum.lock().set.clone().filter(|set| set.members.len() > 1).map(Box::new))
    }

    /// What it asks of the controller, and for which version of the set. A handover comes before any `routine` wish.
    fn wish(&self, own: Option<&Set>, handover: &Handover, routine: Option<Wish>) -> Option<(u64, Wish)> {
        let Some(set) = own else { return Some((0, self.claim())) };
        let wish = match handover {
            Handover::Paused(_) => Wish::HandOver,
            Handover::GivenUp => Wish::Stay,
            Handover::None => routine?,
        };
        Some((set.version, wish))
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
        self.term.broker.close_groups();
    }
}

enum Handover {
    None,
    /// It has not served since then, so that its successor can take over.
    Paused(Instant),
    /// That took too long, so it serves again.
    GivenUp,
}

/// What a set that is to be removed still holds, found once for each version of that order.
#[derive(Default)]
struct Leftovers(Option<(u64, Vec<String>)>);

impl Leftovers {
    async fn wish(&mut self, broker: &Broker, set: &Set) -> Option<Wish> {
        self.0.take_if(|(version, _)| *version != set.version);
        if set.phase == Phase::Closing && self.0.is_none() {
            self.0 = Some((set.version, timeout(5 * REVIEW_INTERVAL, broker.leftovers()).await.ok()?.ok()?));
        }
        self.0.clone().map(|(_, found)| Wish::Close(found))
    }
}

/// How far the disk had come, when it last moved or had nothing to do.
struct DiskProgress(LogPosition, Instant);

impl DiskProgress {
    fn is_stalled(&mut self, store: &Store<Catalog>, now: Instant) -> bool {
        if store.written() > self.0 || store.written() >= store.tip().1 {
            *self = Self(store.written(), now);
        }
        now >= self.1 + DISK_STALL_LIMIT
    }
}

impl Replica {
    /// Begins the epoch that it was elected for, with a new log if it has none.
    pub(super) async fn take_over(&self, local: &mut Local, set: Set) -> Result<(), Error> {
        if local.store().is_some_and(|store| store.history().epochs.is_empty()) {
            self.erase(local, None).await?;
        }
        let broker = match &*local {
            Local::Open(open) => open.broker.clone(),
            _ => {
                let log_id = set.log_id;
                self.amend_badge(|badge| badge.log = badge.log.map(|_| (log_id, LogPosition(0)))).await?;
                let opened = self.on_disk(move |disk, options| Store::create(disk, options, log_id)).await?;
                self.amend_badge(|badge| badge.log = Some((log_id, LogPosition(0)))).await?;
                self.adopt(local, opened)?
            }
        };
        tracing::info!("taking over as master, in epoch {}", set.epoch);
        let (epoch, past) = (set.epoch, set.resume_past);
        self.begin_reign(broker, Some(set), epoch, past);
        Ok(())
    }

    /// Logs the epoch, leaving out the positions before `past`. From now on it is reported as master.
    pub(super) fn begin_reign(&self, broker: Arc<Broker>, set: Option<Set>, epoch: u64, past: LogPosition) {
        let quorum = Quorum::new(set, self.setup.replication.slave_timeout, Instant::now()).into();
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
        let (mut serving, mut handover, mut leftovers) = (None, Handover::None, Leftovers::default());
        let (mut disk, mut has_failed) = (DiskProgress(LogPosition(0), Instant::now()), false);
        loop {
            let news = orders.borrow_and_update().clone();
            let set = news.set.as_ref().filter(|set| set.log_id == store.log_id());
            if set.is_some_and(|set| reign.is_ended_by(set, self.identity.node)) {
                return self.step_down(local, reign, serving).await;
            }
            let own = set.filter(|set| {
                set.epoch == reign.epoch && set.is_led_by(self.identity.node, self.identity.run)
            });
            if let Some(set) = own {
                // Until that is noted no slave is let in, but a full disk must not stop a lone broker.
                if let Err(error) = self.note_members(set).await
                    && !std::mem::replace(&mut has_failed, true)
                {
                    tracing::error!("{error}");
                }
                store.raise_level(news.level);
            }
            let now = Instant::now();
            let (is_short, in_sync) = reign.review(own, news.is_in_contact, now);
            let close = OptionFuture::from(own.map(|set| leftovers.wish(broker, set))).await.flatten();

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

            let wish = reign.wish(own, &handover, in_sync.map(Wish::InSync).or(close));
            self.report_reign(reign, Report { is_short, is_stalled: disk.is_stalled(store, now), wish });

            tokio::select! {
                _ = orders.changed() => {}
                () = reign.wake.notified() => {}
                _ = store.committed(begun_at), if !has_begun => {}
                () = sleep(REVIEW_INTERVAL) => {}
                () = self.interrupted(local, stop) => return Ok(()),
            }
        }
    }

    async fn step_down(
        &self,
        local: &mut Local,
        reign: &Reign,
        serving: Option<Serving>,
    ) -> Result<(), Error> {
        tracing::info!("no longer the master, after epoch {}", reign.epoch);
        reign.broker.store.resign();
        reign.ended.cancel();
        self.standing.send_replace(Standing::Relaying(None));
        self.reign.send_replace(None);
        self.show_standing();
        self.links.stir();
        drop(serving);
        self.reopen(local).await
    }

    async fn note_members(&self, set: &Set) -> std::io::Result<()> {
        self.amend_badge(|badge| {
            badge.is_shared = set.members.len() > 1;
            let first = badge.is_shared.then_some((set.log_id, LogPosition(0)));
            badge.log = badge.log.filter(|(id, _)| *id == set.log_id).or(first);
        })
        .await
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
