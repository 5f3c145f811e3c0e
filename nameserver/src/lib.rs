//! Internal to Apogee, with no stable API: which brokers are alive, and which topics they have.
//!
//! A nameserver stores nothing. Each broker keeps a connection to it, and tells it everything again when
//! that is made anew, so a restarted nameserver is whole as soon as the brokers notice.

mod registry;
mod server;

pub use server::Nameserver;
