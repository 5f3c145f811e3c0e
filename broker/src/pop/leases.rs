//! What each group has taken from a queue, and has yet to acknowledge.
//!
//! Invariant: a message before a window's `next` is done with, unless it has a lease. The group's committed offset
//! is the first lease, or else `next`, and a window with no lease is not kept. Of the leases with one key, all but
//! the first are [`Lease::BLOCKED`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use apogee_common::{QueueKey, QueueOffset, Timestamp, TopicId};
use serde::{Deserialize, Serialize};

const CHUNK: u64 = u64::BITS as u64;
const RUNS_PER_RECORD: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// When it may be delivered.
    pub until: Timestamp,
    /// Names its last delivery. Zero before the first.
    pub ticket: u32,
    /// A hash of what it is ordered by. Zero if it is not.
    pub key: u32,
    pub attempts: u16,
}

impl Lease {
    pub const BLOCKED: Timestamp = Timestamp(u64::MAX);
}

/// Applying one twice changes nothing, so a snapshot is made of them too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseChange {
    pub group: String,
    pub queue: QueueKey,
    /// The first offset that the group has not looked at.
    pub next: QueueOffset,
    pub ended: Vec<Range<QueueOffset>>,
    /// Each run's first offset, and its length.
    pub granted: Vec<(QueueOffset, u32, Lease)>,
}

impl LeaseChange {
    pub fn new(group: &str, queue: QueueKey, next: QueueOffset) -> Self {
        Self { group: group.into(), queue, next, ended: Vec::new(), granted: Vec::new() }
    }

    pub fn ending(group: &str, queue: QueueKey, next: QueueOffset, ended: Range<QueueOffset>) -> Self {
        Self { ended: vec![ended], ..Self::new(group, queue, next) }
    }

    /// A few bytes could otherwise grant billions.
    pub fn is_plausible(&self) -> bool {
        // Part of the log's format, so it can only rise.
        const MAX_GRANTED: usize = 4_000_000;
        self.granted.iter().all(|(first, count, _)| first.0.checked_add((*count).into()).is_some())
            && self.granted.iter().map(|(_, count, _)| *count as usize).sum::<usize>() <= MAX_GRANTED
    }

    pub fn grant(&mut self, offset: QueueOffset, lease: Lease) {
        match self.granted.last_mut() {
            Some((first, count, same)) if *same == lease && *first + u64::from(*count) == offset => {
                *count += 1
            }
            _ => self.granted.push((offset, 1, lease)),
        }
    }

    pub fn end(&mut self, offset: QueueOffset) {
        match self.ended.last_mut() {
            Some(run) if run.end == offset => run.end = offset + 1,
            _ => self.ended.push(offset..offset + 1),
        }
    }
}

/// The leases of 64 offsets in a row. Kept so, a million take 25 MB.
#[derive(Default)]
struct Chunk {
    /// A bit for each offset.
    present: u64,
    leases: Vec<Lease>,
    /// Its entry in the window's `due`.
    earliest: Option<Timestamp>,
}

impl Chunk {
    /// Where an offset's lease is, or would be.
    fn place(&self, offset: QueueOffset) -> Result<usize, usize> {
        let bit = 1 << (offset.0 % CHUNK);
        let index = (self.present & (bit - 1)).count_ones() as usize;
        if self.present & bit != 0 { Ok(index) } else { Err(index) }
    }

    fn iter(&self, number: u64) -> impl Iterator<Item = (QueueOffset, Lease)> {
        let mut rest = self.present;
        self.leases.iter().map(move |lease| {
            let slot = rest.trailing_zeros();
            rest &= rest - 1;
            (QueueOffset(number * CHUNK + u64::from(slot)), *lease)
        })
    }
}

/// One group's leases in one queue.
#[derive(Default)]
pub(crate) struct Window {
    pub next: QueueOffset,
    pub count: usize,
    /// Those of them that have not been delivered, since an earlier one had their key.
    pub undelivered: usize,
    chunks: BTreeMap<u64, Chunk>,
    due: BTreeSet<(Timestamp, u64)>,
    keys: BTreeSet<(u32, QueueOffset)>,
}

impl Window {
    pub fn get(&self, offset: QueueOffset) -> Option<Lease> {
        let chunk = self.chunks.get(&(offset.0 / CHUNK))?;
        chunk.place(offset).ok().map(|index| chunk.leases[index])
    }

    pub fn from(&self, start: QueueOffset) -> impl Iterator<Item = (QueueOffset, Lease)> {
        let all = self.chunks.range(start.0 / CHUNK..).flat_map(|(number, chunk)| chunk.iter(*number));
        all.skip_while(move |(offset, _)| *offset < start)
    }

    pub fn first(&self) -> QueueOffset {
        self.from(QueueOffset(0)).next().map_or(self.next, |(offset, _)| offset)
    }

    /// How many from [`Self::first`] on are done with, leaving out those before the first that is `retained`.
    pub fn done(&self, retained: QueueOffset) -> u64 {
        let (number, slot) = (retained.0 / CHUNK, retained.0 % CHUNK);
        let trimmed = self.chunks.range(..=number).map(|(at, chunk)| {
            (chunk.present & if *at < number { u64::MAX } else { (1 << slot) - 1 }).count_ones() as usize
        });
        let leases = self.count - trimmed.sum::<usize>();
        self.next.0.saturating_sub(self.first().max(retained).0).saturating_sub(leases as u64)
    }

    pub fn in_flight(&self) -> u64 {
        (self.count - self.undelivered) as u64
    }

    pub fn earliest(&self) -> Timestamp {
        self.due.first().map_or(Lease::BLOCKED, |(until, _)| *until)
    }

    /// About the longest overdue first.
    pub fn due_by(&self, now: Timestamp) -> impl Iterator<Item = (QueueOffset, Lease)> {
        let chunks =
            self.due.range(..=(now, u64::MAX)).flat_map(|(_, number)| self.chunks[number].iter(*number));
        chunks.filter(move |(_, lease)| lease.until <= now)
    }

    pub fn first_with(&self, key: u32) -> Option<QueueOffset> {
        self.keys.range((key, QueueOffset(0))..).next().filter(|(found, _)| *found == key).map(|(_, at)| *at)
    }

    /// Returns the lease that was there.
    fn set(&mut self, offset: QueueOffset, lease: Option<Lease>) -> Option<Lease> {
        let (number, bit) = (offset.0 / CHUNK, 1 << (offset.0 % CHUNK));
        let chunk = self.chunks.entry(number).or_default();
        let before = match (chunk.place(offset), lease) {
            (Ok(index), Some(lease)) => Some(std::mem::replace(&mut chunk.leases[index], lease)),
            (Ok(index), None) => Some(chunk.leases.remove(index)),
            (Err(index), lease) => {
                lease.into_iter().for_each(|lease| chunk.leases.insert(index, lease));
                None
            }
        };
        chunk.present = if lease.is_some() { chunk.present | bit } else { chunk.present & !bit };
        if chunk.leases.len() * 8 <= chunk.leases.capacity() {
            chunk.leases.shrink_to_fit();
        }
        let earliest = chunk.leases.iter().map(|lease| lease.until).min();
        if earliest != chunk.earliest {
            std::mem::replace(&mut chunk.earliest, earliest).map(|until| self.due.remove(&(until, number)));
            self.due.extend(earliest.map(|until| (until, number)));
        }
        if earliest.is_none() {
            self.chunks.remove(&number);
        }
        if let Some(Lease { key, ticket, .. }) = before {
            (self.count, self.undelivered) = (self.count - 1, self.undelivered - usize::from(ticket == 0));
            self.keys.remove(&(key, offset));
        }
        if let Some(Lease { key, ticket, .. }) = lease {
            (self.count, self.undelivered) = (self.count + 1, self.undelivered + usize::from(ticket == 0));
            self.keys.extend((key != 0).then_some((key, offset)));
        }
        before
    }

    fn end(&mut self, offsets: Range<QueueOffset>) {
        while let Some(offset) =
            { self.from(offsets.start).next() }.map(|(at, _)| at).filter(|at| *at < offsets.end)
        {
            let heir = self.set(offset, None).and_then(|ended| self.first_with(ended.key));
            if let Some((heir, lease)) = heir.and_then(|heir| Some((heir, self.get(heir)?)))
                && lease.until == Lease::BLOCKED
            {
                self.set(heir, Some(Lease { until: Timestamp(0), ..lease }));
            }
        }
    }
}

#[derive(Default)]
struct Group {
    windows: BTreeMap<QueueKey, Window>,
    count: usize,
}

#[derive(Default)]
pub(crate) struct Leases {
    groups: BTreeMap<String, Group>,
    pub count: usize,
}

impl Leases {
    pub fn window(&self, group: &str, queue: QueueKey) -> Option<&Window> {
        self.groups.get(group)?.windows.get(&queue)
    }

    pub fn windows(&self, group: &str) -> impl Iterator<Item = (&QueueKey, &Window)> {
        self.groups.get(group).into_iter().flat_map(|found| &found.windows)
    }

    pub fn in_flight(&self, group: &str) -> u64 {
        self.windows(group).map(|(_, window)| window.in_flight()).sum()
    }

    pub fn count_of(&self, group: &str) -> usize {
        self.groups.get(group).map_or(0, |found| found.count)
    }

    /// Returns the group's offset in the queue.
    pub fn apply(&mut self, change: &LeaseChange) -> QueueOffset {
        if !self.groups.contains_key(&change.group) {
            self.groups.insert(change.group.clone(), Group::default());
        }
        let group = self.groups.get_mut(&change.group).expect("it is there");
        let window = group.windows.entry(change.queue).or_default();
        let before = window.count;
        window.next = change.next;
        for &(first, count, lease) in &change.granted {
            (0..count).for_each(|index| _ = window.set(first + u64::from(index), Some(lease)));
        }
        change.ended.iter().for_each(|offsets| window.end(offsets.clone()));
        let (after, first) = (window.count, window.first());
        (group.count, self.count) = (group.count + after - before, self.count + after - before);
        if after == 0 {
            group.windows.remove(&change.queue);
        }
        if group.count == 0 {
            self.groups.remove(&change.group);
        }
        first
    }

    pub fn drop_group(&mut self, group: &str) {
        self.count -= self.groups.remove(group).map_or(0, |group| group.count);
    }

    pub fn drop_topic(&mut self, topic: TopicId) {
        self.groups.retain(|_, group| {
            let windows = group.windows.extract_if(.., |queue, _| queue.topic == topic);
            let dropped: usize = windows.map(|(_, window)| window.count).sum();
            (group.count, self.count) = (group.count - dropped, self.count - dropped);
            group.count > 0
        });
    }

    pub fn snapshot(&self) -> Vec<LeaseChange> {
        let mut changes = Vec::new();
        for (name, group) in &self.groups {
            for (queue, window) in &group.windows {
                let fresh = || LeaseChange::new(name, *queue, window.next);
                let mut change = fresh();
                for (offset, lease) in window.from(QueueOffset(0)) {
                    if change.granted.len() == RUNS_PER_RECORD {
                        changes.push(std::mem::replace(&mut change, fresh()));
                    }
                    change.grant(offset, lease);
                }
                changes.push(change);
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(leases: &Leases) -> BTreeMap<QueueOffset, Lease> {
        leases
            .window("g", QueueKey::default())
            .iter()
            .flat_map(|window| window.from(QueueOffset(0)))
            .collect()
    }

    #[test]
    fn a_window_agrees_with_a_plain_map_and_with_its_own_snapshot() {
        for seed in 0..30 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut leases, mut model, mut next) = (Leases::default(), BTreeMap::new(), QueueOffset(0));
            for _ in 0..200 {
                let mut change = LeaseChange::new("g", QueueKey::default(), next);
                if random.bool() {
                    for _ in 0..random.u8(..20) {
                        let (offset, key) = (change.next + random.u64(..3), random.u32(..4));
                        let is_blocked = key != 0 && model.values().any(|lease: &Lease| lease.key == key);
                        let until = if is_blocked { Lease::BLOCKED } else { Timestamp(random.u64(1..4)) };
                        let lease = Lease { until, ticket: u32::from(!is_blocked), key, attempts: 1 };
                        model.insert(offset, lease);
                        change.grant(offset, lease);
                        change.next = offset + 1;
                    }
                } else {
                    let start = QueueOffset(random.u64(..=next.0));
                    change.ended.push(start..start + random.u64(..90));
                    model.retain(|offset, _| !change.ended[0].contains(offset));
                    for key in 1..4 {
                        let first = model.values_mut().find(|lease| lease.key == key);
                        first
                            .into_iter()
                            .filter(|it| it.until == Lease::BLOCKED)
                            .for_each(|it| it.until.0 = 0);
                    }
                }
                next = change.next;

                assert_eq!(leases.apply(&change), model.keys().next().copied().unwrap_or(next));
                assert_eq!((all(&leases), leases.count), (model.clone(), model.len()));
                let due = leases.windows("g").flat_map(|(_, window)| window.due_by(Timestamp(2)));
                let expected = model.clone().into_iter().filter(|(_, lease)| lease.until.0 <= 2);
                assert_eq!(BTreeMap::from_iter(due), BTreeMap::from_iter(expected));
            }
            let (snapshot, mut rebuilt) = (leases.snapshot(), Leases::default());
            for leases in [&mut leases, &mut rebuilt] {
                snapshot.iter().for_each(|change| _ = leases.apply(change));
                assert_eq!(all(leases), model);
            }
        }
    }

    #[test]
    fn one_message_that_is_never_acknowledged_costs_one_lease() {
        let mut leases = Leases::default();
        for offset in (0..10_000).map(QueueOffset) {
            let mut change = LeaseChange::new("g", QueueKey::default(), offset + 1);
            change.grant(offset, Lease::default());
            change.ended.push(QueueOffset(1)..offset + 1);
            assert_eq!(leases.apply(&change), QueueOffset(0));
        }
        let window = leases.window("g", QueueKey::default()).unwrap();
        assert_eq!((window.chunks.len(), window.due.len(), window.done(QueueOffset(0))), (1, 1, 9_999));
        assert_eq!([1, 100, 20_000].map(|retained| window.done(QueueOffset(retained))), [9_999, 9_900, 0]);
    }
}
