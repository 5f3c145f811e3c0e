//! The records by which the store logs its own state. Variants are only ever added, at the end.

use apogee_common::{LogPosition, QueueKey, QueueOffset, TopicId};
use serde::{Deserialize, Serialize};

use crate::Bounds;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Logged at every start as master and when the level rises, and restated in a snapshot.
    Epoch { epoch: u64, feature_level: u32 },
    /// Part of a snapshot. A queue's offsets only ever rise to these.
    Queues(Vec<(QueueKey, Bounds)>),
    /// The first offsets that queues will have after the trim that follows.
    QueueStarts(Vec<(QueueKey, QueueOffset)>),
    /// The segments before this one are no longer part of the log.
    Trim { before: LogPosition },
    /// Its timers and dead letters go too.
    DropQueues(TopicId),
}
