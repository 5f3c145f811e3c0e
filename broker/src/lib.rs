//! Internal to Apogee, with no stable API: what a broker decides, whichever protocol asks.
//!
//! Each call orders its changes through the store's sequencer, and returns only once all that its answer
//! relies on is committed. Sends are the exception that makes them fast: they return the position to wait for.

mod broker;
mod catalog;
mod config;
mod error;
mod filter;
mod groups;
mod link;
mod members;
mod offsets;
mod pull;
mod query;
mod salvage;
mod send;
mod session;
mod sql;
mod topics;

pub use apogee_store::Bounds;
pub use broker::Broker;
pub use catalog::{Catalog, Change};
pub use config::Config;
pub use error::Error;
pub use filter::Filter;
pub use groups::QueueProgress;
pub use members::{Member, Subscription};
pub use offsets::{QueueName, ResetTo, YoungQueue};
pub use pull::{Pull, PullStatus, Pulled, Selection};
pub use query::{KeyKind, KeyQuery};
pub use salvage::{Gap, Salvaged, salvage};
pub use send::{Outgoing, Sends, Sent, Sequenced};
pub use session::{Notice, Session};
pub use topics::AttributePatch;
