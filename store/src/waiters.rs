//! Who waits for the commit point, for room, or for a message. Only those who can go on are woken.

use std::sync::Arc;

use apogee_common::{LogPosition, QueueKey};
use foldhash::HashMap;
use futures_channel::oneshot::{self, Receiver, Sender};

/// Ready when what was waited for has come, or with an error when it never will. Dropping it ends the wait.
pub type Signal = Receiver<()>;

/// The hashes of the tags that a waiter wants, or `None` for any message.
type Tags = Option<Arc<[u32]>>;

#[derive(Default)]
pub(crate) struct Waiters {
    /// Each is woken once the commit point reaches its position.
    commit: Vec<(LogPosition, Sender<()>)>,
    pub room: Vec<Sender<()>>,
    message: HashMap<QueueKey, Vec<(Tags, Sender<()>)>>,
}

impl Waiters {
    pub fn for_commit(&mut self, position: LogPosition) -> Signal {
        let (sender, signal) = oneshot::channel();
        self.commit.push((position, sender));
        signal
    }

    pub fn for_room(&mut self) -> Signal {
        let (sender, signal) = oneshot::channel();
        self.room.push(sender);
        signal
    }

    pub fn for_message(&mut self, queue: QueueKey, tags: Tags) -> Signal {
        let (sender, signal) = oneshot::channel();
        self.message.entry(queue).or_default().push((tags, sender));
        signal
    }

    /// Those who want a message that was just sequenced now wait for it to commit.
    pub fn message_sequenced(&mut self, queue: QueueKey, tag: u32, end: LogPosition) {
        if let Some(waiting) = self.message.get_mut(&queue) {
            let wanting =
                waiting.extract_if(.., |(tags, _)| tags.as_ref().is_none_or(|tags| tags.contains(&tag)));
            self.commit.extend(wanting.map(|(_, sender)| (end, sender)));
        }
    }

    pub fn interrupt(&mut self, affected: impl Fn(QueueKey) -> bool) {
        self.message.retain(|queue, _| !affected(*queue));
    }

    /// Moves those whom `commit` satisfies to `ready`, for the caller to wake outside its lock.
    pub fn reached(&mut self, commit: LogPosition, ready: &mut Vec<Sender<()>>) {
        ready.extend(
            self.commit.extract_if(.., |(position, _)| *position <= commit).map(|(_, sender)| sender),
        );
        ready.append(&mut self.room);
    }

    /// Forgets those who have stopped waiting.
    pub fn sweep(&mut self) {
        self.commit.retain(|(_, sender)| !sender.is_canceled());
        self.room.retain(|sender| !sender.is_canceled());
        self.message.retain(|_, waiting| {
            waiting.retain(|(_, sender)| !sender.is_canceled());
            !waiting.is_empty()
        });
    }
}
