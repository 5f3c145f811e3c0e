//! What is wrong on this broker, and how to fix it. `docs/doctor.md` lists the checks.
//!
//! Each check is a function of facts and the time. Gathering the facts changes nothing, and takes the store's
//! lock only for short turns.

mod counts;
mod disk;
mod held;
mod members;
mod retention;
mod stalls;
#[cfg(test)]
mod tests;
mod wording;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use apogee_common::Timestamp;
use apogee_common::remoting::extensions::Finding;
pub(crate) use members::refusal;
pub(crate) use stalls::Watch;
use wording::{count, finding, listed, queues, shell_word, span};

use crate::members::Roll;
use crate::{Broker, Error};

const MAX_FINDINGS_PER_CHECK: usize = 100;
const REVIEW_MEMBERS_EVERY: Duration = Duration::from_secs(1);
const WATCH_QUEUES_EVERY: Duration = Duration::from_secs(10);

fn is_filling(used: u64, limit: u64) -> bool {
    used >= limit - limit / 5
}

#[derive(Default)]
struct Report {
    /// By check, with how many it had in all.
    findings: BTreeMap<String, (Vec<Finding>, usize)>,
}

impl Report {
    fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for found in findings {
            let (kept, total) = self.findings.entry(found.check.clone()).or_default();
            *total += 1;
            if kept.len() < MAX_FINDINGS_PER_CHECK {
                kept.push(found);
            }
        }
    }

    fn incomplete(&mut self, check: &str, why: impl Into<String>) {
        let fix = "Fix what else is reported, delete groups that are no longer used, and ask again.";
        self.extend([finding("diagnosis-incomplete", check, why, fix)]);
    }

    fn unless_failed<T>(&mut self, check: &str, outcome: Result<T, Error>) -> Option<T> {
        let fix = "Check the disk. Then stop the broker, and run `apogee store verify`.";
        let failed =
            |error| finding("store-unreadable", check, format!("The check could not run: {error}."), fix);
        outcome.map_err(|error| self.extend([failed(error)])).ok()
    }

    fn into_findings(mut self) -> Vec<Finding> {
        let left_out = self.findings.iter().map(|(check, (kept, total))| (check.clone(), total - kept.len()));
        for (check, left_out) in left_out.filter(|(_, left_out)| *left_out > 0).collect::<Vec<_>>() {
            self.incomplete(
                &check,
                format!("It has {left_out} more than the {MAX_FINDINGS_PER_CHECK} that are shown."),
            );
        }
        self.findings.into_values().flat_map(|(kept, _)| kept).collect()
    }
}

impl Broker {
    /// It waits for no write, so it answers when the disk takes none. A check that fails is itself a finding.
    pub async fn diagnose(&self) -> Vec<Finding> {
        // Held to the end, so that diagnoses take turns.
        let mut watch = self.watch.lock().await;
        self.diagnose_at(&mut watch, Timestamp::now(), Instant::now()).await
    }

    async fn diagnose_at(&self, watch: &mut Watch, time: Timestamp, now: Instant) -> Vec<Finding> {
        let mut report = Report::default();
        self.log_noted_offsets();
        for (group, roll) in self.rolls() {
            report.extend(members::check(&group, &roll, &self.config));
            tokio::task::consume_budget().await;
        }
        if !watch.look(self, now).await {
            report.incomplete(
                "queue-unread",
                "This broker's members subscribe to more queues than it watches.",
            );
        }
        report.extend(watch.check(&self.config.name, now));

        report.extend(counts::check(self.store.sequencer().state()));
        report.extend(disk::durability(self.store.options()));
        report.extend(self.unmended.lock().as_ref().map(disk::damage));
        let usage = self.read_disk(|store| store.usage()).await;
        if let Some(usage) = report.unless_failed("disk-filling", usage) {
            report.extend(disk::space(&usage));
            let outcome = retention::check(self, &usage, time, &mut report).await;
            report.unless_failed("lag-expiring", outcome);
        }
        held::check(self, time, now.duration_since(watch.began), &mut report).await;
        report.into_findings()
    }

    /// Logs disagreements and watches for stalls, for as long as it is polled.
    pub(crate) async fn keep_watch(&self) {
        let stalls = async {
            loop {
                tokio::time::sleep(WATCH_QUEUES_EVERY).await;
                self.watch.lock().await.look(self, Instant::now()).await;
            }
        };
        tokio::join!(stalls, self.log_disagreements());
    }

    /// Once for each set of stances, however many members come and go within it.
    async fn log_disagreements(&self) {
        let mut logged = BTreeMap::new();
        loop {
            tokio::time::sleep(REVIEW_MEMBERS_EVERY).await;
            let changed = self.members.lock().take_changed();
            for group in changed {
                let roll = self.members.lock().roll(&group);
                let stances: Vec<_> = members::camps(&roll).into_keys().collect();
                match members::disagreement(&group, &roll) {
                    Some(_) if logged.get(&group) == Some(&stances) => {}
                    Some(Finding { check, problem, fix, .. }) => {
                        tracing::warn!("{check}: the group `{group}`: {problem} {fix}");
                        logged.insert(group, stances);
                    }
                    None if logged.remove(&group).is_some() => {
                        tracing::info!("the members of the group `{group}` no longer disagree")
                    }
                    None => {}
                }
                tokio::task::consume_budget().await;
            }
        }
    }

    /// Every group that has members, each read as it is reached.
    fn rolls(&self) -> impl Iterator<Item = (String, Roll)> {
        let mut group = String::new();
        std::iter::from_fn(move || {
            let members = self.members.lock();
            group = members.group_after(&group)?;
            Some((group.clone(), members.roll(&group)))
        })
    }
}
