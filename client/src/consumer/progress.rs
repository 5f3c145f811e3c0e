//! How far a consumer has come in one queue.
//!
//! Invariant: the offset to commit never passes a message that was handed out and not acknowledged.

use std::collections::BTreeSet;

use tokio_util::sync::CancellationToken;

/// An offset in one unbroken run through the queue. A reset or the loss of the queue voids the run's marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark {
    run: u64,
    pub offset: u64,
}

#[derive(Default)]
pub(super) struct Progress {
    run: u64,
    run_ended: CancellationToken,
    /// The offset to pull next, once it is known.
    next: Option<u64>,
    unacked: BTreeSet<u64>,
    /// What the broker is known to hold.
    committed: Option<u64>,
}

impl Progress {
    pub fn restart(&mut self, next: Option<u64>) {
        self.run_ended.cancel();
        *self = Self { run: self.run + 1, next, ..Self::default() };
    }

    /// Ends the run, and returns its last commit.
    pub fn finish(&mut self) -> Option<Mark> {
        let last = self.to_commit();
        self.restart(None);
        last
    }

    pub fn next(&self) -> Option<u64> {
        self.next
    }

    pub fn mark(&self, offset: u64) -> Mark {
        Mark { run: self.run, offset }
    }

    pub fn is_current(&self, mark: Mark) -> bool {
        mark.run == self.run
    }

    /// What is cancelled when the run of `mark` ends, unless it has.
    pub fn end_of_run(&self, mark: Mark) -> Option<CancellationToken> {
        self.is_current(mark).then(|| self.run_ended.clone())
    }

    pub fn hand_out(&mut self, offset: u64) -> Mark {
        self.unacked.insert(offset);
        self.pass_to(offset.saturating_add(1));
        self.mark(offset)
    }

    /// Moves past messages that the filter does not take.
    pub fn pass_to(&mut self, next: u64) {
        self.next = self.next.max(Some(next));
    }

    pub fn ack(&mut self, mark: Mark) {
        if self.is_current(mark) {
            self.unacked.remove(&mark.offset);
        }
    }

    /// The oldest unacknowledged message, if the broker has been told that the group is there.
    pub fn held_up_by(&self) -> Option<Mark> {
        self.committed
            .filter(|committed| self.unacked.first() == Some(committed))
            .map(|offset| self.mark(offset))
    }

    /// `None` if the broker has it already.
    pub fn to_commit(&self) -> Option<Mark> {
        let offset = self.unacked.first().copied().or(self.next)?;
        (self.committed != Some(offset)).then(|| self.mark(offset))
    }

    pub fn confirm(&mut self, mark: Mark) {
        self.committed = self.is_current(mark).then_some(mark.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(progress: &Progress) -> Option<u64> {
        progress.to_commit().map(|mark| mark.offset)
    }

    #[test]
    fn the_commit_waits_for_the_oldest_unacknowledged_message() {
        let mut progress = Progress::default();
        assert_eq!(due(&progress), None);
        progress.restart(Some(5));
        let [five, seven, eight] = [5, 7, 8].map(|offset| progress.hand_out(offset));
        progress.pass_to(12);
        let commits = [eight, five, seven].map(|mark| {
            progress.ack(mark);
            due(&progress)
        });
        assert_eq!(commits, [Some(5), Some(7), Some(12)]);
        progress.confirm(progress.mark(12));
        assert_eq!(due(&progress), None);
    }

    #[test]
    fn an_ack_or_a_commit_from_before_a_reset_settles_nothing_after_it() {
        let mut progress = Progress::default();
        let before = progress.hand_out(3);
        progress.restart(Some(3));
        progress.hand_out(3);
        progress.ack(before);
        progress.confirm(before);
        assert_eq!(due(&progress), Some(3));
    }
}
