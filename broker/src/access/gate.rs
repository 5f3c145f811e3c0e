//! What one process knows of who may come in. It outlasts any change of master, and of the store.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use apogee_common::Timestamp;
use apogee_common::access::{Edit, Password, Quota, Role};
use apogee_common::net::{ClusterSecret, host_of};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Register;
use super::book::Book;
use super::meter::{BURST, Meter};
use super::trail::Unlogged;
use crate::Broker;

/// After so many failures in a row, one user can be tried from one address once a second.
const FREE_FAILURES: u32 = 10;
const MAX_FAILING: usize = 65_536;

#[derive(Clone, Debug, Default)]
pub struct AccessConfig {
    pub authenticates: bool,
    /// Without it, the role `user` may do all but manage users.
    pub authorizes: bool,
    /// It is made if the cluster has no user.
    pub first_admin: Option<(String, Password)>,
}

pub struct Gate {
    pub(super) config: AccessConfig,
    pub(super) cluster: String,
    secret: Option<ClusterSecret>,
    broker: watch::Receiver<Option<Arc<Broker>>>,
    book: Mutex<Arc<Book>>,
    /// Counts the books, so that a request can tell without a lock that its own is still the one.
    pub(super) edition: AtomicU64,
    /// By a hash of address and name.
    failures: Mutex<HashMap<u64, Meter>>,
    pub(crate) unlogged: Unlogged,
    began: Instant,
}

impl Gate {
    pub(crate) fn new(
        config: AccessConfig,
        cluster: String,
        secret: Option<ClusterSecret>,
        broker: watch::Receiver<Option<Arc<Broker>>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            cluster,
            secret,
            broker,
            book: Mutex::default(),
            edition: AtomicU64::new(0),
            failures: Mutex::default(),
            unlogged: Unlogged::default(),
            began: Instant::now(),
        })
    }

    pub fn authenticates(&self) -> bool {
        self.config.authenticates
    }

    /// Whether this replica's log has any.
    pub fn has_users(&self) -> bool {
        self.broker
            .borrow()
            .as_ref()
            .is_some_and(|it| !it.store.sequencer().state().register.users.is_empty())
    }

    pub(super) fn secret(&self) -> Option<&ClusterSecret> {
        self.secret.as_ref()
    }

    /// For meters.
    pub(super) fn now(&self) -> Duration {
        self.began.elapsed() + BURST
    }

    /// With its edition.
    pub(super) fn book(&self) -> (u64, Arc<Book>) {
        let book = self.book.lock();
        (self.edition.load(Ordering::Acquire), book.clone())
    }

    /// Whether the home may have something to log: its first users, or what an older key has sealed.
    pub(crate) fn needs_upkeep(&self) -> bool {
        let book = self.book.lock();
        book.has_old_seals || self.config.authenticates && book.accounts.is_empty()
    }

    /// Only the home makes it. On a new replica its password may be one that was changed long ago.
    pub(super) fn with_first_admin(&self, register: &Register) -> Register {
        let mut register = register.clone();
        if let Some((user, password)) = self.config.first_admin.clone().filter(|_| register.users.is_empty())
        {
            // It was checked as a setting.
            let _ = register.edit(
                Edit::CreateUser { user, password, role: Role::Admin },
                self.secret(),
                Timestamp::now(),
            );
        }
        register
    }

    /// Takes up what this replica's log says now. It must not be called in a turn.
    pub(crate) fn refresh(&self) {
        let Some(broker) = self.broker.borrow().clone() else { return };
        let ((edition, last), register) = (self.book(), broker.store.sequencer().state().register.clone());
        if last.version == Some(register.version) {
            return;
        }
        let book = Book::new(&register, self.secret(), &last);
        let mut current = self.book.lock();
        let is_first =
            self.edition.compare_exchange(edition, edition + 1, Ordering::AcqRel, Ordering::Relaxed).is_ok();
        if is_first {
            *current = book.into();
        } else {
            drop(current);
            self.refresh();
        }
    }

    /// Whether a login is to be refused untried. It is the same for a name that is not known.
    pub(super) fn is_shut(&self, address: IpAddr, login: &str) -> bool {
        let failures = self.failures.lock();
        failures
            .get(&failures.hasher().hash_one((host_of(address), login)))
            .is_some_and(|it| it.debt(self.now()) >= BURST * (FREE_FAILURES - 1))
    }

    pub(super) fn note_failure(&self, address: IpAddr, login: &str) {
        let (mut failures, now) = (self.failures.lock(), self.now());
        if failures.len() >= MAX_FAILING {
            // Those that have failed least are forgotten, and at least half of all.
            let mut debts = Vec::from_iter(failures.values().map(|meter| meter.debt(now)));
            let middle = *debts.select_nth_unstable(MAX_FAILING / 2).1;
            failures.retain(|_, meter| meter.debt(now) > middle);
        }
        let once_a_second = || Meter::new(Quota { messages: 1.try_into().ok(), bytes: None });
        let key = failures.hasher().hash_one((host_of(address), login));
        failures.entry(key).or_insert_with(once_a_second).spend(1, 0, now);
    }
}
