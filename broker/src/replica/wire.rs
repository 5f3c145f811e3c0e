//! What the brokers of a set say to each other, on a [`Channel`](apogee_common::cluster::Channel).
//!
//! ```text
//! slave:  Hello ─►           Confirmation ─► ...
//! master:          ◄─ Welcome            ◄─ Feed, with frames as its payload ...
//! ```

use apogee_common::LogPosition;
use apogee_common::cluster::{History, NodeId, Run, Secret};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub node: NodeId,
    pub run: Run,
    pub secret: Secret,
    /// Of the set, as the caller knows it.
    pub version: u64,
    pub ask: Ask,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Ask {
    /// With its log, if it can open one, and the position at which that copy began.
    Follow { epoch: u64, log: Option<(History, LogPosition)> },
    /// Committed frames from here on, to mend its own.
    Fetch(LogPosition),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Welcome {
    Refused(String),
    /// The two logs are the same up to `at`. A slave that has more hangs up, cuts it, and calls again.
    Resume {
        at: LogPosition,
        commit: LogPosition,
    },
    /// The slave has to copy the log anew, from `start`. Its own is the same up to `common`, if that is known.
    Restart {
        start: LogPosition,
        common: Option<LogPosition>,
        commit: LogPosition,
    },
    /// They are the payload.
    Fetched,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Feed {
    /// Where the payload begins, and where the frame after it does. With none it is a heartbeat.
    pub frames: Option<(LogPosition, LogPosition)>,
    pub commit: LogPosition,
    /// Whether the master reaches a nameserver. If not, clients cannot find it.
    pub is_routed: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Confirmation {
    pub written: LogPosition,
    /// Its disk has only its reserve left.
    pub is_full: bool,
}
