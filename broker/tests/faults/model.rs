//! A seeded mix of work, and a plain record of each state that it led to.

use apogee_broker::AttributePatch;
use apogee_common::catalog::Queues;
use apogee_common::{LogPosition, QueueOffset, Timestamp};
use apogee_store::Options;
use apogee_store::disk::SimulatedDisk;
use fastrand::Rng;
use futures_util::FutureExt;

use crate::rig::{QUEUES, Queue, RETENTION, Rig, START, Topics, body, queue_name};

const TOPICS: [&str; 3] = ["orders", "payments", "audit"];
const STEPS: usize = 110;

pub struct History {
    /// Each state, with where the log ended once it was sequenced.
    states: Vec<(LogPosition, Topics)>,
    /// The last state that a client was told of, by an acknowledgement or by a read.
    pub promised: usize,
    /// The furthest position that a client was told of.
    pub promised_position: LogPosition,
    pub now: Timestamp,
}

impl History {
    /// Works until the steps run out or the disk fails.
    pub fn make(seed: u64, disk: &SimulatedDisk, options: &Options) -> Self {
        fastrand::seed(seed);
        let mut random = Rng::with_seed(seed);
        let states = vec![(LogPosition(0), Topics::new())];
        let mut history = Self { states, promised: 0, promised_position: LogPosition(0), now: START };
        let Ok(mut rig) = Rig::open(disk, options.clone()) else { return history };
        for step in 0..STEPS {
            rig.now = history.now;
            let worked = history.step(&mut rig, &mut random, step);
            history.note_promises(&rig);
            if !worked || disk.lost_power() {
                break;
            }
            if step % 40 == 39 {
                // A restart, clean or by `kill -9`, after which the workload goes on.
                let closed = rig.writer.flush().is_ok() && (random.bool() || rig.writer.close().is_ok());
                match Rig::open(disk, options.clone()) {
                    Ok(reopened) if closed => rig = reopened,
                    _ => break,
                }
            }
        }
        history
    }

    fn step(&mut self, rig: &mut Rig, random: &mut Rng, step: usize) -> bool {
        let mut topics = self.states.last().unwrap().1.clone();
        let (topic, queue) = (TOPICS[random.usize(..TOPICS.len())], random.u32(..QUEUES));
        let new_topic = || vec![Queue::default(); QUEUES as usize];
        // A call makes its change when it is first polled. Waiting for the commit is `note_promises`.
        match random.u8(..20) {
            0..7 => {
                let bodies: Vec<_> = (0..random.usize(1..4))
                    .map(|n| body(format!("m{step}-{n}"), random.usize(..1500)))
                    .collect();
                let Ok(stored) = rig.sequence(topic, queue, &bodies) else { return false };
                let queue = &mut topics.entry(topic.into()).or_insert_with(new_topic)[queue as usize];
                assert_eq!(stored[0].offset, queue.next);
                queue.next = queue.next + stored.len() as u64;
                queue.messages.extend(stored);
            }
            7 if random.bool() => {
                rig.broker
                    .upsert_topic(topic, Queues::new(QUEUES), false, AttributePatch::default())
                    .now_or_never();
                topics.entry(topic.into()).or_insert_with(new_topic);
            }
            7 => {
                rig.broker.delete_topic(topic).now_or_never();
                topics.remove(topic);
            }
            8..10 if topics.contains_key(topic) => {
                let offset = QueueOffset(random.u64(..50));
                rig.broker.commit_offset(queue_name(topic, queue), offset).now_or_never();
                topics.get_mut(topic).unwrap()[queue as usize].committed = Some(offset);
            }
            10 => self.now = Timestamp(self.now.0 + random.u64(..RETENTION.as_millis() as u64)),
            11 => return rig.writer.rest().is_ok(),
            12..15 => return rig.maintenance.step(self.now).is_ok(),
            15 => self.check_read(rig, topic, queue),
            _ => return rig.writer.flush().is_ok(),
        }
        if topics != self.states.last().unwrap().1 {
            self.states.push((rig.store.sequencer().end(), topics));
        }
        true
    }

    /// A reader sees nothing past the commit point, so what it read is promised already.
    fn check_read(&self, rig: &Rig, topic: &str, queue: u32) {
        let Some(sequenced) = self.states.last().unwrap().1.get(topic).map(|queues| &queues[queue as usize])
        else {
            return;
        };
        let committed =
            sequenced.messages.iter().filter(|message| message.position < rig.broker.commit_point());
        if let Some(last) =
            committed.clone().next_back().filter(|last| self.now.since(last.stored_at) < RETENTION)
        {
            let pulled = rig.pull(topic, queue, last.offset).unwrap();
            assert_eq!(crate::rig::decode(&pulled.records), std::slice::from_ref(last));
            assert_eq!(pulled.bounds.next, last.offset + 1);
        }
    }

    fn note_promises(&mut self, rig: &Rig) {
        self.promised_position = rig.broker.commit_point();
        self.promised = self.states.iter().rposition(|(end, _)| *end <= self.promised_position).unwrap();
    }

    /// Whether `found` is one of the states from `earliest` on, less some messages that had expired.
    pub fn explains(&self, found: &Topics, earliest: usize) -> bool {
        let same_queue = |(model, found): (&Queue, &Queue)| {
            let (trimmed, kept) =
                model.messages.split_at(model.messages.len().saturating_sub(found.messages.len()));
            (model.next, model.committed, kept) == (found.next, found.committed, &found.messages)
                && trimmed.iter().all(|message| self.now.since(message.stored_at) >= RETENTION)
        };
        self.states[earliest..].iter().any(|(_, model)| {
            model.keys().eq(found.keys())
                && model.values().flatten().zip(found.values().flatten()).all(same_queue)
        })
    }
}
