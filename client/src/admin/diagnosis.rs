//! What is wrong in a cluster: what its brokers say, and what shows only from outside them.

use std::collections::{BTreeMap, BTreeSet};

use apogee_common::remoting::bodies::ClusterInfo;
use apogee_common::remoting::extensions::{self, Diagnosis};
use apogee_common::remoting::{Command, request};
use futures_util::future::join_all;

use super::Admin;
use crate::route::Broker;
use crate::{Error, Result};

/// Something that is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name for its kind, such as `subscriptions-differ`.
    pub check: String,
    /// The group, topic, server or setting that it is about.
    pub subject: String,
    /// What is wrong, for a person.
    pub problem: String,
    /// What to do about it.
    pub fix: String,
    /// The names of the brokers that reported it. None did if it was seen from outside.
    pub brokers: Vec<String>,
}

/// What [`Admin::diagnose`] saw.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The names of the brokers that examined themselves.
    pub brokers: Vec<String>,
    /// Empty if all is well. Those about servers that do not answer or agree come first.
    pub findings: Vec<Finding>,
}

impl Report {
    fn observe(&mut self, check: &str, subject: &str, problem: String, fix: &str) {
        let (check, subject, fix) = (check.into(), subject.into(), fix.into());
        self.findings.push(Finding { check, subject, problem, fix, brokers: Vec::new() });
    }
}

impl Admin {
    /// Asks every nameserver, and every broker that one of them lists. A server that does not answer is a
    /// finding, so this cannot fail.
    pub async fn diagnose(&self) -> Report {
        let mut report = Report { brokers: Vec::new(), findings: Vec::new() };
        let brokers = self.survey(&mut report).await;
        let calls = brokers.iter().map(|broker| async {
            self.ask_apogee(&broker.address, Command::request(request::DIAGNOSE)).await?.json::<Diagnosis>()
        });
        let mut reported = BTreeMap::<_, BTreeSet<String>>::new();
        for (broker, answer) in brokers.iter().zip(join_all(calls).await) {
            match answer {
                Ok(diagnosis) => {
                    report.brokers.push(broker.name.to_string());
                    for extensions::Finding { check, subject, problem, fix } in diagnosis.findings {
                        reported
                            .entry((check, subject, problem, fix))
                            .or_default()
                            .insert(broker.name.to_string());
                    }
                }
                Err(Error::Unreachable { reason, .. }) => report.observe(
                    "broker-unreachable",
                    &broker.name,
                    reason,
                    "Check that the broker is running, and reachable at the address that it advertises.",
                ),
                Err(error) => report.observe(
                    "broker-not-diagnosed",
                    &broker.name,
                    error.to_string(),
                    "Only an Apogee broker examines itself. If this is one, see its log.",
                ),
            }
        }
        report.findings.extend(reported.into_iter().map(|((check, subject, problem, fix), brokers)| {
            Finding { check, subject, problem, fix, brokers: brokers.into_iter().collect() }
        }));
        report
    }

    /// Compares the nameservers, and returns every master that one of them lists.
    async fn survey(&self, report: &mut Report) -> Vec<Broker> {
        let (mut masters, mut names) = (BTreeMap::new(), BTreeSet::new());
        // The nameservers, by the brokers that they list.
        let mut views = BTreeMap::<Vec<String>, Vec<&str>>::new();
        for (address, reply) in
            self.client.nameservers.ask_each(Command::request(request::CLUSTER_INFO)).await
        {
            let cluster: Result<ClusterInfo> = reply.and_then(|reply| reply.json());
            let sets = match cluster {
                Ok(cluster) => cluster.broker_addr_table,
                Err(error) => {
                    let problem = match error {
                        Error::Unreachable { reason, .. } => reason,
                        error => error.to_string(),
                    };
                    let fix = "Start a nameserver there, or take the address out of the list.";
                    report.observe("nameserver-unreachable", address, problem, fix);
                    continue;
                }
            };
            let listed: Vec<_> = sets.values().filter_map(Broker::master).collect();
            let view = listed.iter().map(|broker| format!("{} at {}", broker.name, broker.address));
            views.entry(view.collect()).or_default().push(address);
            masters.extend(listed.into_iter().map(|it| ((it.name.clone(), it.address.clone()), it)));
            names.extend(sets.into_keys());
        }
        if views.len() > 1 {
            let views = views.iter().map(|(brokers, nameservers)| {
                let brokers = if brokers.is_empty() { "no broker".into() } else { brokers.join(", ") };
                format!("{}: {brokers}", nameservers.join(", "))
            });
            report.observe(
                "nameservers-disagree",
                "nameservers",
                format!("They list different brokers. {}.", views.collect::<Vec<_>>().join(". ")),
                "Give every broker a name of its own, and every nameserver in its `--nameserver`. If a server \
                 has only just started, ask again.",
            );
        }
        if names.is_empty() && !views.is_empty() {
            let fix = "Start one with `apogee broker`, with these nameservers in its `--nameserver`.";
            report.observe("no-broker", "nameservers", "No broker is registered.".into(), fix);
        }
        for name in names.iter().filter(|name| !masters.keys().any(|(master, _)| **master == ***name)) {
            let problem = "Only its slaves are registered, so it takes no sends.".into();
            report.observe("no-master", name, problem, "Start its master.");
        }
        masters.into_values().collect()
    }
}
