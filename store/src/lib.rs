//! Internal to Apogee, with no stable API: the commitlog, its indexes, checkpoints and recovery.
//!
//! The commitlog is the only truth. A [`Sequencer`] orders records and applies them in memory, the
//! [`Writer`] makes them durable in groups, and nobody reads past the commit point. Everything else on
//! disk can be deleted. There are no sockets here and no async runtime, and the time is an argument.

mod aligned;
mod background;
mod backup;
mod born;
mod carry;
mod checkpoint;
mod cut;
pub mod disk;
mod error;
mod fetch;
#[cfg(feature = "simulation")]
mod forge;
mod format;
mod frames;
mod held;
mod index;
pub mod inspect;
mod layout;
mod ledger;
mod lock;
mod lookup;
mod maintenance;
mod options;
mod payload;
mod queues;
mod read;
mod recovery;
mod replication;
mod reserve;
mod retention;
mod scan;
mod segments;
mod sequencer;
mod shelves;
mod spare;
mod store;
mod tail;
mod unpack;
mod usage;
mod waiters;
mod witness;
mod writer;

pub use background::Background;
pub use backup::{Backup, back_up, restore};
pub use cut::{cut, erase, log_id};
pub use error::{Damage, Error, WriteError};
pub use format::{
    BatchPayload, Fate, Hold, Outcome, Purpose, Rank, Shelf, Ticket, seal, text_hash, unseal,
    unseal_unless_newer,
};
pub use frames::Frames;
pub use held::{Held, ShelfRead, Shelved};
pub use index::Digest;
pub use ledger::State;
pub use lookup::Search;
pub use maintenance::Maintenance;
pub use options::{Flush, Keeping, Options};
pub use payload::{Payload, PayloadBuf, Summary};
pub use queues::Bounds;
pub use read::{Message, Reach, Read, Stored, StoredBatch};
pub use recovery::{Opened, Origin};
pub use replication::ALONE;
pub use sequencer::{Placed, Sequencer};
pub use shelves::Stock;
pub use store::Store;
pub use usage::{Doomed, Usage};
pub use waiters::Signal;
pub use writer::Writer;
