//! How much of the disk the log takes, for those who watch over it.

use apogee_common::Timestamp;

use crate::{Error, Options, State, Store, WriteError, retention};

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The size of each retained segment, and the time of its newest message. The oldest comes first.
    pub segments: Vec<(u64, Timestamp)>,
    /// The size past which the oldest of them go.
    pub cap: Option<u64>,
    pub free_bytes: u64,
    /// Why messages are refused, if they are.
    pub refusal: Option<WriteError>,
    /// Why sealing or retention fails, if it does.
    pub upkeep_failure: Option<String>,
}

impl<S: State> Store<S> {
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// It may wait for the disk.
    pub fn usage(&self) -> Result<Usage, Error> {
        let free_bytes = self.disk.free_bytes()?;
        let sequencer = self.sequencer();
        let log = &sequencer.core.ledger.log;
        let closed = log.closed.iter().map(|segment| (segment.bytes, segment.last_time));
        Ok(Usage {
            segments: closed.chain([(sequencer.end() - log.open_base, log.last_time)]).collect(),
            cap: retention::cap(&self.options, log),
            free_bytes,
            upkeep_failure: sequencer.core.upkeep_failure.clone(),
            refusal: sequencer.admit_messages().err(),
        })
    }
}
