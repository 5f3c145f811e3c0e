//! Each queue's offsets, and its directory: which segments hold its messages.
//!
//! Invariant: offsets count messages from 0, and have no gaps but those that a salvage left.

use std::ops::RangeInclusive;

use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, TopicId};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::format::Place;

/// The queues share so many runs, and each has between these numbers. Or else quiet ones would grow with the log.
const SHARED_RUNS: usize = 1 << 20;
const RUNS_PER_QUEUE: (usize, usize) = (8, 64);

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

/// Consecutive segments that hold messages of one queue. A busy queue has one, however long the log is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub segments: RangeInclusive<LogPosition>,
    /// One past the run's last offset.
    pub end: QueueOffset,
    /// It was made of several, so some of its segments hold nothing of the queue.
    pub has_gaps: bool,
    /// The segment that its last read was served from, and most likely the next will be.
    #[serde(skip)]
    pub hint: LogPosition,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Queue {
    /// Counts what is sequenced, committed or not.
    pub bounds: Bounds,
    pub runs: Vec<Run>,
    pub last_position: LogPosition,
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

    /// The same for a message at `position` in the open segment, which follows the segment at `previous`.
    pub fn add(
        &mut self,
        place: &Place,
        open: LogPosition,
        previous: Option<LogPosition>,
        position: LogPosition,
    ) {
        let queues = self.0.len();
        let queue = self.advance(place);
        queue.last_position = position;
        let end = queue.bounds.next;
        match queue.runs.last_mut() {
            Some(run) if *run.segments.end() == open || Some(*run.segments.end()) == previous => {
                (run.segments, run.end) = (*run.segments.start()..=open, end);
            }
            _ => {
                while queue.runs.len()
                    >= (SHARED_RUNS / queues.max(1)).clamp(RUNS_PER_QUEUE.0, RUNS_PER_QUEUE.1)
                {
                    queue.join_nearest_runs();
                }
                queue.runs.push(Run { segments: open..=open, end, has_gaps: false, hint: open });
            }
        }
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
    pub fn run_of(&mut self, offset: QueueOffset) -> Option<&mut Run> {
        let index = self.runs.partition_point(|run| run.end <= offset);
        self.runs.get_mut(index)
    }

    fn join_nearest_runs(&mut self) {
        let span = |second: &usize| {
            self.runs[*second].segments.end().0.saturating_sub(self.runs[second - 1].segments.start().0)
        };
        let second = (1..self.runs.len()).min_by_key(span).expect("it has several runs");
        let (Run { segments, end, .. }, first) = (self.runs.remove(second), &mut self.runs[second - 1]);
        *first = Run { segments: *first.segments.start()..=*segments.end(), end, has_gaps: true, ..*first };
    }
}

#[cfg(test)]
mod tests {
    use apogee_common::QueueId;

    use super::*;

    #[test]
    fn a_quiet_queue_has_few_runs_however_long_the_log_and_fewer_among_many_queues() {
        let place = |queue, offset| Place {
            queue: QueueKey { topic: TopicId(1), queue: QueueId(queue) },
            offset: QueueOffset(offset),
            count: 1,
            time: Timestamp(0),
        };
        let runs_among = |others| {
            let mut queues = Queues::default();
            (1..=others).for_each(|other| _ = queues.advance(&place(other, 0)));
            for offset in 0..1000 {
                let open = LogPosition(10 * offset + 1);
                queues.add(&place(0, offset), open, Some(LogPosition(10 * offset)), open);
            }
            queues.0[&place(0, 0).queue].runs.len()
        };
        assert_eq!([runs_among(0), runs_among(100_000)], [64, 10]);
    }
}
