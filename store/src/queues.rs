//! Each queue's offsets, and its directory: which segments hold its messages.
//!
//! Invariant: offsets count messages from 0, and have no gaps but those that a salvage left.

use std::ops::RangeInclusive;

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, TopicId};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::format::Place;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    /// The first offset that is retained.
    pub first: QueueOffset,
    /// One past the last offset.
    pub next: QueueOffset,
    /// When the queue's very first message was stored. Like `last`, zero if there has been none.
    pub began: Timestamp,
    pub last: Timestamp,
}

/// Consecutive segments that all hold messages of one queue. A busy queue has one, however long the log is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub segments: RangeInclusive<LogPosition>,
    /// One past the run's last offset.
    pub end: QueueOffset,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queue {
    /// Counts what is sequenced, committed or not.
    pub bounds: Bounds,
    pub runs: Vec<Run>,
    pub last_position: LogPosition,
    /// The segment that the last read was served from, and most likely the next will be.
    #[serde(skip)]
    pub hint: LogPosition,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queues(pub HashMap<QueueKey, Queue>);

impl Queues {
    pub fn bounds(&self, queue: QueueKey) -> Bounds {
        self.0.get(&queue).map(|queue| queue.bounds).unwrap_or_default()
    }

    /// Gives `place` its offsets. A queue first seen past offset 0 had its beginning trimmed.
    pub fn advance(&mut self, place: &Place) -> &mut Queue {
        let queue = self.0.entry(place.queue).or_insert_with(|| Queue {
            bounds: Bounds { first: place.offset, began: place.time, ..Bounds::default() },
            ..Queue::default()
        });
        queue.bounds.next = place.offset + u64::from(place.count);
        queue.bounds.last = place.time;
        queue
    }

    pub fn restate(&mut self, queue: QueueKey, stated: Bounds) {
        let bounds = &mut self.0.entry(queue).or_default().bounds;
        *bounds = Bounds {
            first: bounds.first.max(stated.first),
            next: bounds.next.max(stated.next),
            began: stated.began,
            last: bounds.last.max(stated.last),
        };
    }

    pub fn start_at(&mut self, queue: QueueKey, first: QueueOffset) {
        if let Some(queue) = self.0.get_mut(&queue) {
            queue.bounds.first = queue.bounds.first.max(first);
        }
    }

    pub fn trim(&mut self, before: LogPosition) {
        for queue in self.0.values_mut() {
            queue.runs.retain(|run| *run.segments.end() >= before);
            if queue.runs.is_empty() {
                queue.bounds.first = queue.bounds.next;
            }
        }
    }

    pub fn drop_topic(&mut self, topic: TopicId) {
        self.0.retain(|queue, _| queue.topic != topic);
    }
}

impl Queue {
    /// Notes a message in the open segment, which follows the segment at `previous`.
    pub fn place_in(&mut self, open: LogPosition, previous: Option<LogPosition>, position: LogPosition) {
        self.last_position = position;
        let end = self.bounds.next;
        match self.runs.last_mut() {
            Some(run) if *run.segments.end() == open || Some(*run.segments.end()) == previous => {
                *run = Run { segments: *run.segments.start()..=open, end };
            }
            _ => self.runs.push(Run { segments: open..=open, end }),
        }
    }
}
