//! Queue locks, by which the members of an orderly group keep out of each other's way.
//!
//! Grants and releases are logged, so a restart hands no queue to a second consumer. Renewals are not: a
//! broker that has just started gives each lock a whole lease, and the wall clock has no say.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apogee_common::{QueueId, QueueKey, TopicId};

use crate::broker::Turn;
use crate::session::MAX_CLIENT_ID_BYTES;
use crate::{Broker, Change, Error};

/// Clients renew every 20 seconds, and trust a lock for 30.
const LEASE: Duration = Duration::from_secs(60);
const MAX_LOCKS: usize = 1_000_000;

pub(crate) struct Lock {
    pub client_id: Arc<str>,
    /// `None` until this process first looks at it.
    renewed_at: Cell<Option<Instant>>,
}

impl Lock {
    fn has_lapsed(&self, now: Instant) -> bool {
        let renewed_at = self.renewed_at.get().unwrap_or(now);
        self.renewed_at.set(Some(renewed_at));
        now.duration_since(renewed_at) >= LEASE
    }
}

#[derive(Default)]
pub(crate) struct Locks {
    groups: BTreeMap<String, BTreeMap<QueueKey, Lock>>,
    count: usize,
}

impl Locks {
    pub fn of(&self, group: &str) -> impl Iterator<Item = (&QueueKey, &Lock)> {
        self.groups.get(group).into_iter().flatten()
    }

    pub fn get(&self, group: &str, queue: QueueKey) -> Option<&Lock> {
        self.groups.get(group)?.get(&queue)
    }

    pub fn set(&mut self, group: String, holder: Option<Arc<str>>, queues: Vec<QueueKey>) {
        let mut locks = self.groups.remove(&group).unwrap_or_default();
        self.count -= locks.len();
        for queue in queues {
            match &holder {
                // A snapshot restates a lock, and must not renew it.
                Some(holder) if locks.get(&queue).is_some_and(|lock| lock.client_id == *holder) => None,
                Some(holder) => {
                    locks.insert(queue, Lock { client_id: holder.clone(), renewed_at: Cell::new(None) })
                }
                None => locks.remove(&queue),
            };
        }
        self.count += locks.len();
        self.groups.extend((!locks.is_empty()).then_some((group, locks)));
    }

    pub fn drop_topic(&mut self, topic: TopicId) {
        self.groups.retain(|_, locks| {
            self.count -= locks.extract_if(.., |queue, _| queue.topic == topic).count();
            !locks.is_empty()
        });
    }

    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        self.groups.iter().flat_map(|(group, locks)| {
            let mut by_holder = BTreeMap::<_, Vec<_>>::new();
            locks
                .iter()
                .for_each(|(queue, lock)| by_holder.entry(lock.client_id.clone()).or_default().push(*queue));
            by_holder.into_iter().map(|(holder, queues)| Change::Locks {
                group: group.clone(),
                holder: Some(holder),
                queues,
            })
        })
    }
}

fn log_locks(
    turn: &mut Turn<'_>,
    group: &str,
    holder: Option<&str>,
    queues: Vec<QueueKey>,
) -> Result<(), Error> {
    if !queues.is_empty() {
        turn.admit_change()?;
        turn.log(Change::Locks { group: group.into(), holder: holder.map(Into::into), queues });
    }
    Ok(())
}

impl Broker {
    /// Grants or renews the locks that no other client has. Says for each queue whether this one now has it.
    pub async fn lock_queues(
        &self,
        group: &str,
        client_id: &str,
        queues: &[(&str, QueueId)],
        now: Instant,
    ) -> Result<Vec<bool>, Error> {
        if client_id.len() > MAX_CLIENT_ID_BYTES {
            return Err(Error::Limit { what: "the bytes of the client id", limit: MAX_CLIENT_ID_BYTES });
        }
        self.decide(|turn| {
            // A renewal logs nothing, and a deposed master must not keep alive a lock that its successor lets lapse.
            turn.prove_mastery()?;
            self.use_group(turn, group)?;
            let (catalog, mut new) = (turn.state(), Vec::new());
            let granted: Vec<_> = (queues.iter())
                .map(|(topic, queue)| {
                    let queue = catalog.queue(topic, *queue).ok()?;
                    match catalog.locks.get(group, queue) {
                        Some(lock) if *lock.client_id == *client_id => {}
                        Some(lock) if !lock.has_lapsed(now) => return None,
                        _ => new.push(queue),
                    }
                    Some(queue)
                })
                .collect();
            if catalog.locks.count + new.len() > MAX_LOCKS && !new.is_empty() {
                return Err(Error::Limit { what: "this broker's queue locks", limit: MAX_LOCKS });
            }
            log_locks(turn, group, Some(client_id), new)?;
            let locks = granted.iter().flatten().filter_map(|queue| turn.state().locks.get(group, *queue));
            locks.for_each(|lock| lock.renewed_at.set(Some(now)));
            Ok(granted.iter().map(Option::is_some).collect())
        })
        .await
    }

    /// Another client's locks are left alone.
    pub async fn unlock_queues(
        &self,
        group: &str,
        client_id: &str,
        queues: &[(&str, QueueId)],
    ) -> Result<(), Error> {
        self.decide(|turn| {
            // The next holder must find the offsets that this one sent before it let go.
            self.unlogged.log(turn);
            let catalog = turn.state();
            let known =
                queues.iter().filter_map(|(topic, queue)| Some(catalog.topics.get(*topic)?.queue(*queue)));
            let is_its = |queue: &QueueKey| {
                catalog.locks.get(group, *queue).is_some_and(|lock| *lock.client_id == *client_id)
            };
            let its = known.filter(is_its).collect();
            log_locks(turn, group, None, its)
        })
        .await
    }

    pub(crate) fn release_lapsed_locks(&self, now: Instant) {
        let mut turn = self.store.sequencer();
        let lapsed = |(group, locks): (&String, &BTreeMap<QueueKey, Lock>)| {
            let queues: Vec<_> =
                locks.iter().filter(|(_, lock)| lock.has_lapsed(now)).map(|(queue, _)| *queue).collect();
            (!queues.is_empty()).then(|| (group.clone(), queues))
        };
        for (group, queues) in turn.state().locks.groups.iter().filter_map(lapsed).collect::<Vec<_>>() {
            // A lapsed lock keeps nobody out, so this can wait for the next time.
            let _ = log_locks(&mut turn, &group, None, queues);
        }
    }
}
