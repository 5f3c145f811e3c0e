//! Internal to Apogee, with no stable API: what a broker decides, whichever protocol asks.
//!
//! Each call orders its changes through the store's sequencer, and returns only once all that its answer
//! relies on is committed. Sends are the exception that makes them fast: they return the position to wait for.

mod access;
mod backup;
mod broker;
mod catalog;
mod checks;
mod cluster;
mod config;
mod coordinator;
mod copy;
mod dead_letters;
mod delay;
mod denial;
mod doctor;
mod error;
mod figures;
mod filter;
mod groups;
mod held;
mod lag;
mod leftovers;
mod limits;
mod locks;
mod members;
mod offsets;
mod operator;
mod partitions;
mod pop;
mod producers;
mod pull;
mod query;
mod questions;
mod repeats;
mod replica;
mod replies;
mod retries;
mod rows;
mod salvage;
mod schedule;
mod send;
mod session;
mod sql;
mod stage;
mod timeline;
mod timers;
mod topics;
mod traffic;
mod trails;
mod transactions;
mod trim;
mod twins;
pub mod units;

pub use access::{AccessConfig, Amendment, Gate, May, Need, Pass, Scram, ScramHash};
pub use apogee_store::Bounds;
pub use backup::{Restored, back_up, restore};
pub use broker::Broker;
pub use catalog::{Catalog, Change};
pub use cluster::{Cluster, Described, NewTopic};
pub use config::{Config, Replication};
pub use coordinator::{
    Beat, Beaten, Caller, Classic, Credentials, Group, Incremental, Join, Joined, Partitions, Phase, Sync,
    Synced,
};
pub use delay::Delay;
pub use denial::{Denial, Denied, Verdict};
pub use error::Error;
pub use filter::Filter;
pub use groups::QueueProgress;
pub use limits::Limit;
pub use members::{Member, Subscription};
pub use offsets::{QueueName, ResetTo, YoungQueue};
pub use operator::{Cursor, Listing, Page};
pub use partitions::{
    Appended, ByTopic, Commit, Fetch, Fetched, Fetching, Mapped, PartitionMap, Producing, Run, Seek, Sought,
    Terms, TopicRef, TopicUuid, Wanted, leader_epoch,
};
pub use pop::{Handle, Nack, Pop, Popped, Receipts};
pub use producers::{Producer, ProducerGroup};
pub use pull::{Pull, PullStatus, Pulled, Selection};
pub use query::{KeyKind, KeyQuery};
pub use questions::Question;
pub use repeats::Receipt;
pub use replica::{Health, Recovered, Replica, Setup, Standing, StartWorkers, Term, Workers, threads};
pub use replies::Reply;
pub use retries::{Backoff, SendBack};
pub use rows::{Dating, Selector};
pub use salvage::{Gap, Salvaged, salvage};
pub use send::Sequenced;
pub use session::{MAX_COLD_READS, Notice, Session};
pub use stage::{Outgoing, Sends, Sent};
pub use timers::Fired;
pub use topics::{AttributePatch, NO_COMPACTION, NO_LITE};
pub use traffic::{Rate, Rates};
pub use transactions::{Claim, Resolution};
