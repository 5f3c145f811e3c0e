//! Internal to Apogee, with no stable API: what a broker decides, whichever protocol asks.
//!
//! Each call orders its changes through the store's sequencer, and returns only once all that its answer
//! relies on is committed. Sends are the exception that makes them fast: they return the position to wait for.

mod broker;
mod catalog;
mod checks;
mod config;
mod copy;
mod dead_letters;
mod delay;
mod doctor;
mod error;
mod filter;
mod groups;
mod held;
mod leftovers;
mod locks;
mod members;
mod offsets;
mod operator;
mod producers;
mod pull;
mod query;
mod repeats;
mod replica;
mod replies;
mod retries;
mod salvage;
mod schedule;
mod send;
mod session;
mod sql;
mod stage;
mod timers;
mod topics;
mod transactions;
mod twins;

pub use apogee_store::Bounds;
pub use broker::Broker;
pub use catalog::{Catalog, Change};
pub use config::{Config, Replication};
pub use delay::Delay;
pub use error::Error;
pub use filter::Filter;
pub use groups::QueueProgress;
pub use members::{Member, Subscription};
pub use offsets::{QueueName, ResetTo, YoungQueue};
pub use operator::{Cursor, Listing, Page};
pub use producers::ProducerGroup;
pub use pull::{Pull, PullStatus, Pulled, Selection};
pub use query::{KeyKind, KeyQuery};
pub use repeats::Receipt;
pub use replica::{Recovered, Replica, Setup, Standing, StartWorkers, Term, Workers, threads};
pub use replies::Reply;
pub use retries::{Backoff, SendBack};
pub use salvage::{Gap, Salvaged, salvage};
pub use send::Sequenced;
pub use session::{MAX_COLD_READS, Notice, Session};
pub use stage::{Outgoing, Sends, Sent};
pub use timers::Fired;
pub use topics::AttributePatch;
pub use transactions::{Claim, Resolution};
