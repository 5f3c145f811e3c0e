//! The parts of a broker, and the two ways that its calls reach the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use apogee_common::LogPosition;
use apogee_store::{Sequencer, Store};
use parking_lot::Mutex;

use crate::doctor::Watch;
use crate::link::Links;
use crate::members::Members;
use crate::offsets::Unlogged;
use crate::producers::Producers;
use crate::schedule::Agenda;
use crate::transactions::Lanes;
use crate::{Catalog, Config, Error};

/// The same unreadable bytes are met by every retry, and would flood the log.
const REPEAT_ERRORS_AFTER: Duration = Duration::from_secs(60);

/// The one turn at the log and the catalog.
pub(crate) type Turn<'a> = Sequencer<'a, Catalog>;

pub struct Broker {
    pub(crate) config: Config,
    pub(crate) store: Arc<Store<Catalog>>,
    /// These three may be locked during a turn, never the other way round.
    pub(crate) members: Mutex<Members>,
    pub(crate) producers: Mutex<Producers>,
    pub(crate) unlogged: Unlogged,
    pub(crate) links: Links,
    pub(crate) agenda: Agenda,
    pub(crate) outcome_lanes: Lanes,
    pub(crate) watch: tokio::sync::Mutex<Watch>,
    logged_error_at: Mutex<Option<Instant>>,
}

impl Broker {
    pub fn new(config: Config, store: Arc<Store<Catalog>>) -> Arc<Self> {
        let (members, producers, unlogged, links, agenda, outcome_lanes, watch, logged_error_at) =
            Default::default();
        Arc::new(Self {
            config,
            store,
            members,
            producers,
            unlogged,
            links,
            agenda,
            outcome_lanes,
            watch,
            logged_error_at,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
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

    /// Runs a read that may wait for the disk, away from the async workers.
    pub(crate) async fn read_disk<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store<Catalog>) -> Result<T, apogee_store::Error> + Send + 'static,
    ) -> Result<T, Error> {
        if tokio::runtime::Handle::try_current().is_err() {
            // There is no worker to keep free. Whoever polls by hand decides what else happens meanwhile.
            let result = read(&self.store);
            tokio::task::yield_now().await;
            return result.map_err(|error| self.unreadable(&error));
        }
        let store = self.store.clone();
        match tokio::task::spawn_blocking(move || read(&store)).await {
            Ok(result) => result.map_err(|error| self.unreadable(&error)),
            Err(error) => Err(Error::Unreadable(error.to_string())),
        }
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
