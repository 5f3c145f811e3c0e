//! Topics and groups as the rows of a list, a page at a time, however many there are.

use std::collections::BTreeSet;

use apogee_common::catalog::Permission;
use apogee_common::remoting::insight::{GroupRow, TopicRow};
use apogee_common::{QueueId, Timestamp, names};
use apogee_store::Purpose;

use crate::dead_letters::count_dead_letters;
use crate::held::count_held;
use crate::lag::{Lag, Survey};
use crate::{Broker, May, Need, Pass};

/// Of one group's queues, those with the most lag, in which the oldest message is looked for.
const MAX_QUEUES_DATED: usize = 256;
/// Of all groups together. Past it, each has one.
const MAX_DATED: usize = 4096;

/// Whether to find when each group's oldest waiting message was stored, which reads an index for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dating {
    Wanted,
    Skipped,
}

/// The first `limit` names after `after` that contain some text, in any letter case.
#[derive(Clone, Copy, Debug)]
pub struct Selector<'a> {
    pub after: &'a str,
    pub contains: &'a str,
    /// This one alone.
    pub name: Option<&'a str>,
    pub limit: usize,
    /// Whether the brokers' own topics count.
    pub has_system: bool,
    /// Only those that it may know of.
    pub pass: Option<&'a Pass>,
}

impl Selector<'_> {
    pub const ALL: Self =
        Self { after: "", contains: "", name: None, limit: usize::MAX, has_system: true, pass: None };

    fn choose<'n>(
        &self,
        need: fn(May, &str) -> Need<'_>,
        names: impl Iterator<Item = &'n String>,
    ) -> Vec<String> {
        let wanted = self.contains.as_bytes();
        let has_text = |name: &str| {
            wanted.is_empty()
                || name.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
        };
        let mut names: Vec<_> = names
            .filter(|name| {
                name.as_str() > self.after
                    && self.name.is_none_or(|only| only == *name)
                    && has_text(name)
                    && self.pass.is_none_or(|pass| pass.allows(need(May::KNOW, name)))
            })
            .collect();
        if names.len() > self.limit {
            names.select_nth_unstable(self.limit);
            names.truncate(self.limit);
        }
        names.sort_unstable();
        names.into_iter().cloned().collect()
    }
}

impl Broker {
    pub async fn topic_rows(&self, selector: &Selector<'_>, now: Timestamp) -> Vec<TopicRow> {
        let is_listed = |name: &&String| {
            selector.has_system || !names::is_system_topic(name, &self.config.cluster, &self.config.name)
        };
        let names =
            selector.choose(May::topic, self.store.sequencer().state().topics.keys().filter(is_listed));
        let mut rows = Vec::new();
        for name in names {
            rows.extend(self.topic_row(name, now));
            tokio::task::consume_budget().await;
        }
        rows
    }

    fn topic_row(&self, name: String, now: Timestamp) -> Option<TopicRow> {
        let turn = self.store.sequencer();
        let topic = turn.state().topics.get(&name)?;
        let (queues, sent) = (topic.config.queues, self.traffic.sent(Some(topic.id), now));
        let (mut messages, mut last_stored_at) = (0, None);
        for bounds in (0..queues.count()).map(|queue| turn.bounds(topic.queue(QueueId(queue)))) {
            messages += bounds.next - bounds.first;
            last_stored_at = last_stored_at.max(Some(bounds.last).filter(|time| time.0 > 0));
        }
        Some(TopicRow {
            queues: queues.count(),
            readable: queues.is_readable(),
            writable: queues.permission.allows(Permission::WRITE),
            // Those that are settled leave gaps.
            messages: if name.starts_with(names::DEAD_LETTER_PREFIX) {
                count_held(&turn, Purpose::DeadLetter, &name)
            } else {
                messages
            },
            last_stored_at,
            timers: count_held(&turn, Purpose::Timer, &name),
            sent: sent.total,
            sent_per_second: sent.minute.per_second,
            name,
        })
    }

    pub async fn group_rows(&self, selector: &Selector<'_>, now: Timestamp) -> Vec<GroupRow> {
        self.survey_groups(selector, Dating::Wanted, now).await.0
    }

    /// Also says whether it looked at every queue.
    pub(crate) async fn survey_groups(
        &self,
        selector: &Selector<'_>,
        dating: Dating,
        now: Timestamp,
    ) -> (Vec<GroupRow>, bool) {
        self.log_noted_offsets();
        let names = selector.choose(May::group, self.store.sequencer().state().groups.keys());
        let (mut survey, mut rows, mut to_date) = (Survey::new(self), Vec::new(), Vec::new());
        let mut undated = MAX_DATED;
        for name in names {
            let (mut row, topics) = self.group_row(name, now);
            let mut lags = Vec::new();
            for topic in &topics {
                lags.extend(survey.lags(&row.name, topic).await);
            }
            row.lag = row.lag.filter(|_| !survey.is_spent()).map(|_| lags.iter().map(Lag::waiting).sum());
            lags.sort_by_key(|lag| u64::MAX - lag.waiting());
            lags.truncate(if row.lag.is_some() && dating == Dating::Wanted {
                undated.clamp(1, MAX_QUEUES_DATED)
            } else {
                0
            });
            undated = undated.saturating_sub(lags.len());
            to_date.push(lags);
            rows.push(row);
            tokio::task::consume_budget().await;
        }
        // Lag is most wanted when something is wrong, so an unreadable index only costs it its age.
        let reading = self.read_disk(move |store| {
            let oldest = |lags: Vec<Lag>| {
                lags.iter().filter_map(|lag| store.time_at(lag.queue, lag.oldest()).ok()?).min()
            };
            Ok(Vec::from_iter(to_date.into_iter().map(oldest)))
        });
        for (row, since) in rows.iter_mut().zip(reading.await.unwrap_or_default()) {
            row.waiting_since = since;
        }
        (rows, !survey.is_spent())
    }

    /// With a lag of 0 if it has one to be added up, and the topics for that.
    fn group_row(&self, name: String, now: Timestamp) -> (GroupRow, BTreeSet<String>) {
        let delivered = self.group_rates(&name, None, now);
        let turn = self.store.sequencer();
        let is_broadcast = self.members.lock().is_broadcast(&name);
        let row = GroupRow {
            enabled: turn.state().groups.get(&name).is_some_and(|group| group.consume_enabled),
            members: self.member_ids(&name).into_iter().collect(),
            lag: (!is_broadcast).then_some(0),
            waiting_since: None,
            in_flight: turn.state().leases.in_flight(&name),
            retries: count_held(&turn, Purpose::Timer, &names::retry_topic(&name)),
            dead_letters: count_dead_letters(&turn, &name),
            delivered: delivered.iter().map(|rates| rates.total).sum(),
            delivered_per_second: delivered.iter().fold(0.0, |sum, rates| sum + rates.minute.per_second),
            name,
        };
        let topics = self.topics_of(&turn, &row.name);
        (row, topics)
    }
}
