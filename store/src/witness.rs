//! A note, outside the log, of how much of it was once durable.
//!
//! Frames vouch for those before them, but a log whose end was cut off or zeroed has lost the ones that
//! would. The witness tells that from a torn tail. It may lag or be missing, so it needs no sync.

use std::io;

use apogee_common::{LogPosition, codec};
use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::format::{seal, unseal};
use crate::layout;

const VERSION: u64 = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Witness {
    pub log_id: u64,
    pub synced_to: LogPosition,
}

impl Witness {
    pub fn load(disk: &dyn Disk) -> io::Result<Option<Self>> {
        Ok(disk.read(layout::WITNESS)?.and_then(|bytes| codec::decode(unseal(VERSION, &bytes)?).ok()))
    }

    pub fn save(self, disk: &dyn Disk) -> io::Result<()> {
        disk.write(layout::WITNESS, &seal(VERSION, codec::encode(&self))).map(drop)
    }
}
