//! A Kafka group's offsets, on the set that has the queues. They are the same that RocketMQ's consumers commit.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use apogee_common::{QueueId, QueueKey, QueueOffset, Timestamp, TopicId, names};
use serde::{Deserialize, Serialize};

use crate::broker::Turn;
use crate::offsets::{end_leases, put_offsets};
use crate::trails::{note_filter, note_unseen_start};
use crate::{Broker, Change, Denial, Subscription, Verdict};

pub(crate) const MAX_METADATA_BYTES: usize = 4096;
const MAX_ALL_METADATA_BYTES: usize = 64 << 20;
const PER_RECORD: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub offset: QueueOffset,
    /// -1 if it is not known.
    pub leader_epoch: i32,
    pub metadata: Arc<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Committer {
    /// A tool, or a consumer that assigns itself its partitions.
    Outsider,
    Member,
}

/// What Kafka clients said with their commits. A note counts for as long as its offset is the group's.
#[derive(Default)]
pub(crate) struct Notes {
    groups: BTreeMap<String, BTreeMap<QueueKey, Commit>>,
    bytes: usize,
}

impl Notes {
    fn get(&self, group: &str, queue: QueueKey) -> Option<&Commit> {
        self.groups.get(group)?.get(&queue)
    }

    pub fn put(&mut self, group: String, notes: Vec<(QueueKey, Commit)>) {
        let known = self.groups.entry(group).or_default();
        for (queue, note) in notes {
            self.bytes += note.metadata.len();
            self.bytes -= known.insert(queue, note).map_or(0, |old| old.metadata.len());
        }
    }

    /// In one group, or in all.
    pub fn drop_where(&mut self, group: Option<&str>, goes: impl Fn(&QueueKey) -> bool) {
        let names =
            group.map_or((Unbounded, Unbounded), |it| (Included(it.to_owned()), Included(it.to_owned())));
        let emptied = self.groups.extract_if(names, |_, notes| {
            let gone = notes.extract_if(.., |queue, _| goes(queue));
            self.bytes -= gone.map(|(_, it)| it.metadata.len()).sum::<usize>();
            notes.is_empty()
        });
        emptied.for_each(drop);
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        self.groups.iter().flat_map(|(group, notes)| {
            let all: Vec<_> = notes.iter().map(|(queue, note)| (*queue, note.clone())).collect();
            Vec::from_iter(
                all.chunks(PER_RECORD).map(|some| Change::Notes { group: group.clone(), notes: some.into() }),
            )
        })
    }
}

fn committed(turn: &Turn<'_>, group: &str, queue: QueueKey) -> Option<Commit> {
    let offset = turn.state().committed(group, queue)?.offset;
    let note = turn.state().notes.get(group, queue).filter(|note| note.offset == offset).cloned();
    Some(note.unwrap_or(Commit { offset, leader_epoch: -1, metadata: Arc::default() }))
}

impl Broker {
    fn check_protocol(&self, group: &str) -> Verdict<()> {
        match self.members.lock().of(group).any(|member| !member.is_kafka()) {
            true => Err(Denial::OtherProtocol
                .because(format_args!("the group `{group}` has RocketMQ consumers; stop them first"))),
            false => Ok(()),
        }
    }

    /// A group is about to get its first member, which will read its offsets. So no reset is news to it any more.
    pub(crate) async fn admit_group(&self, group: &str, is_home: bool) -> Verdict<()> {
        self.decide_as(|turn| {
            self.check_protocol(group)?;
            // Another set need not have it, as it may have none of its queues.
            if let Err(error) = self.use_any_group(turn, group)
                && is_home
            {
                return Err(error.into());
            }
            if turn.state().groups.get(group).is_some_and(|config| !config.consume_enabled) {
                return Err(Denial::Unavailable.because(format_args!("the group `{group}` is paused")));
            }
            self.unlogged.log(turn);
            let readings = turn.state().readings.get(group).into_iter().flatten();
            let resets = readings.map(|(topic, reading)| {
                let reset = reading.offsets.iter().filter(|(_, committed)| committed.is_reset);
                (*topic, Vec::from_iter(reset.map(|(queue, committed)| (*queue, committed.offset))))
            });
            for (topic, offsets) in Vec::from_iter(resets) {
                put_offsets(turn, group, topic, offsets, false)?;
            }
            Ok(())
        })
        .await
    }

    /// `None` deletes an offset. Those of a topic that has gone are dropped.
    pub(crate) async fn store_commits(
        &self,
        group: &str,
        committer: Committer,
        commits: BTreeMap<QueueKey, Option<Commit>>,
    ) -> Verdict<()> {
        self.decide_as(|turn| {
            self.check_protocol(group)?;
            turn.prove_mastery()?;
            self.use_any_group(turn, group)?;
            self.unlogged.log(turn);
            let catalog = turn.state();
            let is_reset = |queue: &QueueKey| catalog.committed(group, *queue).is_some_and(|it| it.is_reset);
            if committer != Committer::Outsider && commits.keys().any(is_reset) {
                return Err(Denial::Reset.into());
            }
            let added: usize = commits.values().flatten().map(|commit| commit.metadata.len()).sum();
            if added > 0 && catalog.notes.bytes + added > MAX_ALL_METADATA_BYTES {
                return Err(Denial::LongMetadata.into());
            }
            let mut by_topic = BTreeMap::<TopicId, Vec<_>>::new();
            for (queue, commit) in
                commits.into_iter().filter(|(it, _)| catalog.topic_names.contains_key(&it.topic))
            {
                by_topic.entry(queue.topic).or_default().push((queue, commit));
            }
            by_topic
                .into_iter()
                .try_for_each(|(topic, commits)| self.store_topics(turn, group, committer, topic, commits))
        })
        .await
    }

    fn store_topics(
        &self,
        turn: &mut Turn<'_>,
        group: &str,
        committer: Committer,
        topic: TopicId,
        commits: Vec<(QueueKey, Option<Commit>)>,
    ) -> Verdict<()> {
        turn.admit_change()?;
        let (mut notes, mut deleted) = (Vec::new(), Vec::new());
        for (queue, commit) in commits {
            let before = committed(turn, group, queue);
            let Some(commit) = commit else {
                deleted.extend(before.map(|_| queue.queue));
                end_leases(turn, group, queue, QueueOffset(0));
                continue;
            };
            let from = before.as_ref().map(|before| before.offset);
            if committer == Committer::Member {
                // A fetch names no group, so its commits are all that is seen of its reading.
                let (bounds, now) = (turn.bounds(queue), Timestamp::now());
                let read = commit.offset.min(bounds.next).0.saturating_sub(from.unwrap_or(commit.offset).0);
                self.traffic.note_pull(group, queue, 0, commit.offset, None);
                self.traffic.count_read(group, queue, read, commit.offset, now);
            }
            if from.is_none() {
                note_unseen_start(turn, group, queue, commit.offset);
            }
            notes.extend((before.as_ref() != Some(&commit)).then_some((queue, commit)));
        }
        if !notes.is_empty() {
            note_filter(turn, group, topic, &Subscription::to_all(), |_| false);
            put_offsets(
                turn,
                group,
                topic,
                notes.iter().map(|(queue, it)| (queue.queue, it.offset)).collect(),
                false,
            )?;
            turn.log(Change::Notes { group: group.into(), notes });
        }
        if !deleted.is_empty() {
            turn.log(Change::OffsetsDeleted { group: group.into(), topic, queues: deleted });
        }
        Ok(())
    }

    /// In some topics, or in all that Kafka clients can see.
    pub(crate) async fn commits(
        &self,
        group: &str,
        topics: Option<&[Arc<str>]>,
    ) -> Verdict<Vec<(Arc<str>, Vec<(QueueId, Commit)>)>> {
        self.decide_as(|turn| {
            // A consumer that is told of no offset starts wherever its own setting says.
            turn.prove_mastery()?;
            self.unlogged.log(turn);
            let readings = turn.state().readings.get(group).into_iter().flatten();
            let of_topic = |(&topic, reading): (&TopicId, &crate::catalog::Reading)| {
                let name = turn.state().topic_names.get(&topic).filter(|name| names::suits_kafka(name))?;
                if topics.is_some_and(|sorted| sorted.binary_search_by(|it| (**it).cmp(name)).is_err()) {
                    return None;
                }
                let commit = |&queue| Some((queue, committed(turn, group, QueueKey { topic, queue })?));
                Some((name.as_str().into(), reading.offsets.keys().filter_map(commit).collect()))
            };
            Ok(readings.filter_map(of_topic).collect())
        })
        .await
    }
}
