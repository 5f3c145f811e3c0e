//! Copies unsettled messages out of segments that are to be trimmed, so that they outlive retention.

use apogee_common::{LogPosition, Timestamp};

use crate::format::{Outcome, Rank};
use crate::{Error, State, Store};

const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: u32 = 2 << 20;
/// Above what senders may fill, so that they cannot keep a trim waiting.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

impl<S: State> Store<S> {
    /// The space that has to be freed before so many bytes of held messages are carried. On a full disk,
    /// copies that do not all fit would use up the reserve and free nothing.
    pub fn lack_for_carrying(&self, bytes: u64) -> Result<u64, Error> {
        if bytes == 0 || self.reserve.check().is_ok() {
            return Ok(0);
        }
        Ok((bytes + bytes / 4 + self.options.reserve_bytes / 4).saturating_sub(self.disk.free_bytes()?))
    }

    /// Carries one batch out of the segment at `base`. Returns false if there is no room just now.
    pub(crate) fn carry(&self, base: LogPosition, now: Timestamp) -> Result<bool, Error> {
        let (runs, backlog) = {
            let sequencer = self.sequencer();
            let shelves = sequencer.core.ledger.log.shelves.0.iter();
            let runs =
                shelves.filter_map(|(shelf, contents)| Some((*shelf, contents.runs.get(&base)?.bytes)));
            (Vec::from_iter(runs), sequencer.backlog())
        };
        if runs.is_empty() {
            return Ok(true);
        }
        if backlog > MAX_BACKLOG_BYTES
            || self.lack_for_carrying(runs.iter().map(|(_, bytes)| bytes).sum())? > 0
        {
            return Ok(false);
        }
        let (mut rows, mut taken, all) = (Vec::new(), 0, Rank::default()..Rank::at(u64::MAX));
        for (shelf, _) in runs {
            for row in self.unsettled_rows(shelf, base, &all, MAX_MESSAGES - rows.len())? {
                if taken < MAX_BYTES {
                    taken += row.span.size;
                    rows.push((row, base));
                }
            }
            if taken >= MAX_BYTES || rows.len() == MAX_MESSAGES {
                break;
            }
        }
        let messages = self.fetch_rows(&rows, true)?;

        let _carrying = self.carrying.write();
        let mut sequencer = self.sequencer();
        if sequencer.admit_change().is_err() {
            return Ok(false);
        }
        for held in &messages {
            if sequencer.is_unsettled(held.ticket) {
                sequencer.hold_again(held, Outcome::Carried, held.hold, held.payload.as_payload(), now);
            }
        }
        Ok(true)
    }
}
