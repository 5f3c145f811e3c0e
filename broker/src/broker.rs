//! The parts of a broker, and the two ways that its calls reach the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apogee_common::{LogPosition, Timestamp, machine, names};
use apogee_store::{Damage, Sequencer, Shelf, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::coordinator::Coordinator;
use crate::doctor::Watch;
use crate::members::Members;
use crate::offsets::Unlogged;
use crate::partitions::MAX_AHEAD;
use crate::pop::{Desks, Renewals};
use crate::producers::Producers;
use crate::replica::Links;
use crate::schedule::Agenda;
use crate::traffic::Traffic;
use crate::transactions::OutcomeLocks;
use crate::{Catalog, Config, Error, Verdict};

/// The same unreadable bytes are met by every retry, and would flood the log.
const REPEAT_ERRORS_AFTER: Duration = Duration::from_secs(60);
/// Large batches that are being checked at once, each in up to 64 MiB.
const MAX_INFLATING: usize = 2;

/// The one turn at the log and the catalog.
pub(crate) type Turn<'a> = Sequencer<'a, Catalog>;

pub struct Broker {
    pub(crate) config: Config,
    pub(crate) store: Arc<Store<Catalog>>,
    /// It is locked before a turn.
    pub(crate) coordinator: Mutex<Coordinator>,
    /// The coordinator has news for the other sets.
    pub(crate) group_news: Notify,
    /// These three may be locked during a turn, never the other way round.
    pub(crate) members: Mutex<Members>,
    pub(crate) producers: Mutex<Producers>,
    pub(crate) unlogged: Unlogged,
    links: Arc<Links>,
    /// The broker ids to which a consumer that is far behind is sent.
    pub(crate) backlog_readers: Mutex<Vec<u64>>,
    /// What the scrub has found, and could not repair.
    pub(crate) unmended: Mutex<Option<Damage>>,
    pub(crate) traffic: Traffic,
    pub(crate) desks: Desks,
    pub(crate) renewals: Renewals,
    pub(crate) agenda: Agenda,
    /// No dead letter on each shelf was stored before this, so until that expires none has to be read.
    pub(crate) oldest_dead: Mutex<BTreeMap<Shelf, Timestamp>>,
    pub(crate) outcome_locks: OutcomeLocks,
    pub(crate) watch: tokio::sync::Mutex<Watch>,
    pub(crate) inflating: Semaphore,
    /// For Kafka replies that are read before they are asked for.
    pub(crate) reading_ahead: Arc<Semaphore>,
    logged_error_at: Mutex<Option<Instant>>,
}

impl Broker {
    /// One that no nameserver knows of.
    pub fn new(config: Config, store: Arc<Store<Catalog>>) -> Arc<Self> {
        Self::linked(config, store, Arc::default())
    }

    pub(crate) fn linked(config: Config, store: Arc<Store<Catalog>>, links: Arc<Links>) -> Arc<Self> {
        Arc::new(Self {
            config,
            store,
            coordinator: Mutex::default(),
            group_news: Notify::new(),
            members: Mutex::default(),
            producers: Mutex::default(),
            unlogged: Unlogged::default(),
            links,
            backlog_readers: Mutex::default(),
            unmended: Mutex::default(),
            traffic: Traffic::default(),
            desks: Desks::default(),
            renewals: Renewals::default(),
            agenda: Agenda::default(),
            oldest_dead: Mutex::default(),
            outcome_locks: OutcomeLocks::default(),
            watch: tokio::sync::Mutex::default(),
            inflating: Semaphore::new(MAX_INFLATING),
            reading_ahead: Semaphore::new(MAX_AHEAD).into(),
            logged_error_at: Mutex::default(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn is_always_routed(&self, topic: &str) -> bool {
        names::is_always_routed(&self.config.cluster, topic)
    }

    /// Returns once every nameserver that is up knows the topics as they are now.
    pub async fn publish_routes(&self) -> Result<(), Error> {
        self.links.publish().await
    }

    /// [`Self::publish_routes`], for a caller that does not wait. It may be in a turn.
    pub(crate) fn publish_routes_soon(&self) {
        self.links.stir();
    }

    /// All before this is safe to acknowledge.
    pub fn commit_point(&self) -> LogPosition {
        self.store.commit_point()
    }

    pub async fn committed(&self, position: LogPosition) -> Result<(), Error> {
        Ok(self.store.committed(position).await?)
    }

    /// Runs `decide` in one turn, and holds its answer, or its refusal, until all it saw is committed.
    pub(crate) async fn decide<T>(
        &self,
        decide: impl FnOnce(&mut Turn<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (answer, end) = {
            let mut turn = self.store.sequencer();
            (decide(&mut turn), turn.end())
        };
        if !answer.as_ref().is_err_and(Error::is_outage) {
            self.committed(end).await?;
        }
        answer
    }

    /// [`Self::decide`], for a request about partitions.
    pub(crate) async fn decide_as<T>(&self, decide: impl FnOnce(&mut Turn<'_>) -> Verdict<T>) -> Verdict<T> {
        self.decide(|turn| Ok(decide(turn))).await?
    }

    /// Runs a read that may wait for the disk, away from the async workers.
    pub(crate) async fn read_disk<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store<Catalog>) -> Result<T, apogee_store::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.store.clone();
        machine::blocking(move || read(&store)).await.map_err(|error| self.unreadable(&error))
    }

    pub(crate) fn unreadable(&self, error: &apogee_store::Error) -> Error {
        let mut logged_at = self.logged_error_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= REPEAT_ERRORS_AFTER) {
            *logged_at = Some(Instant::now());
            tracing::error!("{error}");
        }
        Error::Unreadable(error.to_string())
    }
}
