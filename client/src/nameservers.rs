//! Asks whichever nameserver answers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use apogee_common::remoting::bodies::ClusterInfo;
use apogee_common::remoting::{Command, request, response};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::pool::{Pool, Reply};
use crate::route::{Broker, Route};
use crate::{Error, Result};

/// A nameserver answers from memory, so a slow one is passed over soon.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Nameservers {
    pub addresses: Vec<String>,
    /// The one that answered last, which is asked first.
    preferred: AtomicUsize,
    pub pool: Pool,
}

impl Nameservers {
    pub async fn connect(list: &str) -> Result<Self> {
        let addresses = list.split([';', ',']).map(str::trim).filter(|address| !address.is_empty());
        let addresses: Vec<String> = addresses.map(Into::into).collect();
        let has_port = |at: &String| at.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if addresses.is_empty() || !addresses.iter().all(has_port) {
            return Err(Error::invalid(format_args!(
                "{list:?} is no list of nameservers; write `host:port`, or several separated by `;`"
            )));
        }
        let this = Self { addresses, preferred: AtomicUsize::new(0), pool: Pool::new(REQUEST_TIMEOUT) };
        this.first(Command::request(request::CLUSTER_INFO), |reply| reply.success().map(Some)).await?;
        Ok(this)
    }

    /// `None` if the topic does not exist, or all its brokers are down.
    pub async fn route(&self, topic: &str) -> Result<Option<Route>> {
        self.first(Command::request(request::ROUTE).field("topic", topic), |reply| {
            if reply.command.code() == response::NO_TOPIC {
                return Ok(None);
            }
            let reply = reply.success()?;
            let route = Route::new(reply.json()?).map_err(|reason| reply.malformed(reason))?;
            Ok(Some(route).filter(|route| !route.shares.is_empty()))
        })
        .await
    }

    /// Every master, by name. There is at least one.
    pub async fn brokers(&self) -> Result<Vec<Broker>> {
        let found = self.first(Command::request(request::CLUSTER_INFO), |reply| {
            let cluster: ClusterInfo = reply.success()?.json()?;
            let masters: Vec<_> = cluster.broker_addr_table.values().filter_map(Broker::master).collect();
            Ok(Some(masters).filter(|masters| !masters.is_empty()))
        });
        found.await?.ok_or(Error::NoBroker)
    }

    /// Each one's address and its own answer, as they come.
    pub fn ask_each(&self, request: Command) -> FuturesUnordered<BoxFuture<'_, (&str, Result<Reply>)>> {
        let calls = self.addresses.iter().map(|address| {
            self.pool.ask(address, request.clone()).map(|reply| (address.as_str(), reply)).boxed()
        });
        calls.collect()
    }

    /// Tells each one that is up. One that is down learns from the brokers when it returns.
    pub async fn tell_all(&self, request: Command) -> Result<()> {
        let replies: Vec<_> = self.ask_each(request).collect().await;
        let mut errors = replies.into_iter().filter_map(|(_, reply)| reply.err());
        errors.find(|error| !error.is_passing()).map_or(Ok(()), Err)
    }

    /// The first answer in which `read` finds something. One that has just restarted knows nothing yet, so
    /// "nothing" is believed only after the others have been asked.
    async fn first<T>(
        &self,
        request: Command,
        read: impl Fn(Reply) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let preferred = self.preferred.load(Ordering::Relaxed);
        let mut failures = Vec::new();
        for index in (preferred..self.addresses.len()).chain(0..preferred) {
            let address = &self.addresses[index];
            match self.pool.call(address, request.clone(), REQUEST_TIMEOUT).await.and_then(&read) {
                Ok(None) => {}
                Ok(found) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(found);
                }
                Err(Error::Unreachable { reason, .. }) => failures.push(reason),
                Err(Error::Refused { code: response::UNSUPPORTED, .. }) => {
                    failures.push(format!("{address} is a broker, not a nameserver"));
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        if failures.len() < self.addresses.len() {
            return Ok(None);
        }
        Err(Error::NoNameserver { reasons: failures.join("; ") })
    }
}
