//! Keeps each nameserver told of this broker and its topics, over a connection that is always open.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use apogee_common::catalog::{Permission, Queues};
use apogee_common::cluster::{BrokerIdentity, RECONNECT_INTERVAL, REPORT_INTERVAL, Report};
use apogee_common::remoting::{Command, Connection, request, response};
use apogee_common::{codec, names};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::{Broker, Catalog, Error};

const CALL_LIMIT: Duration = Duration::from_secs(3);
/// How long a change waits for a nameserver that neither answers nor refuses. Clients wait three seconds.
const PUBLISH_LIMIT: Duration = Duration::from_secs(1);
/// Even with the longest names, a report fits in a frame.
const TOPICS_PER_REPORT: usize = 20_000;

/// How a link's last report went, and the request for one that it answered.
#[derive(Clone, Copy, Default)]
struct Attempt {
    round: u64,
    succeeded: bool,
}

#[derive(Default)]
pub(crate) struct Links {
    /// Counts the requests to report now.
    round: watch::Sender<u64>,
    attempts: Mutex<Vec<watch::Receiver<Attempt>>>,
}

impl Broker {
    /// Clients need routes for these before anything has been sent to them, which creates them.
    fn always_routed(&self) -> [String; 2] {
        [names::TRACE_TOPIC.into(), names::reply_topic(&self.config.cluster)]
    }

    pub(crate) fn is_always_routed(&self, topic: &str) -> bool {
        self.always_routed().iter().any(|name| name == topic)
    }

    /// Returns once every nameserver that is up knows the topics as they are now.
    pub async fn publish_routes(&self) -> Result<(), Error> {
        self.links.round.send_modify(|round| *round += 1);
        let (round, mut attempts) = (*self.links.round.borrow(), self.links.attempts.lock().clone());
        let told = join_all(attempts.iter_mut().map(async |attempts| {
            let attempt = timeout(PUBLISH_LIMIT, attempts.wait_for(|attempt| attempt.round >= round)).await;
            matches!(attempt, Ok(Ok(attempt)) if attempt.succeeded)
        }))
        .await;
        if told.is_empty() || told.contains(&true) { Ok(()) } else { Err(Error::Unrouted) }
    }

    /// The broker stays registered at `nameserver` for as long as the future is polled. `addresses` are its
    /// own, by listener name.
    pub fn link(
        self: &Arc<Self>,
        nameserver: String,
        addresses: BTreeMap<String, String>,
    ) -> impl Future<Output = ()> + use<> {
        let (cluster, name) = (self.config.cluster.clone(), self.config.name.clone());
        let identity = BrokerIdentity { cluster, name, log_id: self.store.log_id(), addresses };
        let (attempts, watching) = watch::channel(Attempt::default());
        self.links.attempts.lock().push(watching);
        let mut rounds = self.links.round.subscribe();
        let mut link = Link { broker: self.clone(), nameserver, identity, open: None };
        async move {
            let mut last_outcome = None;
            loop {
                let round = *rounds.borrow_and_update();
                let was_open = link.open.is_some();
                let mut outcome = link.report().await;
                if outcome.is_err() && was_open {
                    outcome = link.report().await;
                }
                attempts.send_replace(Attempt { round, succeeded: outcome.is_ok() });
                match &outcome {
                    same if last_outcome.as_ref() == Some(same) => {}
                    Ok(()) => tracing::info!("registered with the nameserver {}", link.nameserver),
                    Err(reason) => {
                        tracing::warn!("not registered with a nameserver, and will keep trying: {reason}")
                    }
                }
                last_outcome = Some(outcome);
                tokio::select! {
                    _ = rounds.changed() => {}
                    () = link.next_report_is_due() => {}
                }
            }
        }
    }
}

struct Link {
    broker: Arc<Broker>,
    nameserver: String,
    identity: BrokerIdentity,
    /// With the catalog's revision that the nameserver has.
    open: Option<(Connection, u64)>,
}

impl Link {
    async fn next_report_is_due(&self) {
        match &self.open {
            Some((connection, _)) => drop(timeout(REPORT_INTERVAL, connection.closed()).await),
            None => sleep(RECONNECT_INTERVAL).await,
        }
    }

    async fn report(&mut self) -> Result<(), String> {
        let (connection, known) = match self.open.take() {
            Some((connection, known)) => (connection, Some(known)),
            None => {
                let opening = Connection::open(&self.nameserver, CALL_LIMIT, |asked| {
                    Command::unsupported(asked.code())
                });
                (opening.await.map_err(|error| error.to_string())?, None)
            }
        };
        let (revision, reports, end) = {
            let turn = self.broker.store.sequencer();
            (turn.state().revision, self.reports(turn.state(), known), turn.end())
        };
        // A heartbeat relies on nothing, and must go out even while the disk stalls.
        let mut committed = std::pin::pin!(self.broker.committed(end));
        while known != Some(revision) && timeout(REPORT_INTERVAL, &mut committed).await.is_err() {
            if known.is_some() {
                self.call(&connection, &Report::Update { topics: Vec::new() }).await?;
            }
        }
        if known != Some(revision) && self.broker.commit_point() < end {
            return Err("the commitlog has stopped".into());
        }
        for report in reports {
            self.call(&connection, &report).await?;
        }
        self.open = Some((connection, revision));
        Ok(())
    }

    async fn call(&self, connection: &Connection, report: &Report) -> Result<(), String> {
        let request = Command::request(request::REPORT).body(codec::encode(report));
        let reply = connection.call(request, CALL_LIMIT).await.map_err(|error| error.to_string())?;
        match reply.code() {
            response::SUCCESS => Ok(()),
            response::UNSUPPORTED => Err(format!("{} is not an Apogee nameserver", self.nameserver)),
            _ => Err(format!("{} refused: {}", self.nameserver, reply.header.remark)),
        }
    }

    fn reports(&self, catalog: &Catalog, known: Option<u64>) -> Vec<Report> {
        let queues = |name: &String| {
            let stand_in = || self.broker.is_always_routed(name).then(|| Queues::new(1));
            (name.clone(), catalog.topics.get(name).map(|topic| topic.config.queues).or_else(stand_in))
        };
        if let Some(changed) = known.and_then(|known| catalog.topics_changed_since(known)) {
            return vec![Report::Update { topics: changed.map(queues).collect() }];
        }
        let config = &self.broker.config;
        let template = Queues { permission: Permission::TEMPLATE, ..Queues::new(config.default_queues) };
        let template = config.auto_create_topics.then(|| (names::AUTO_CREATE_TOPIC.to_owned(), template));
        let mut topics = catalog.topics.iter().map(|(name, topic)| (name.clone(), topic.config.queues));
        let stand_ins = self.broker.always_routed().map(|name| (name, Queues::new(1)));
        let first =
            template.into_iter().chain(stand_ins).chain(topics.by_ref().take(TOPICS_PER_REPORT)).collect();
        let rest: Vec<_> = topics.map(|(name, queues)| (name, Some(queues))).collect();
        let rest = rest.chunks(TOPICS_PER_REPORT).map(|chunk| Report::Update { topics: chunk.into() });
        [Report::Register { broker: self.identity.clone(), topics: first }].into_iter().chain(rest).collect()
    }
}
