//! What a broker tells a nameserver, as the body of [`request::REPORT`](crate::remoting::request::REPORT).
//!
//! A registration lives as long as its connection. The first report on one is a [`Report::Register`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Queues;

/// A broker reports at least this often.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A broker that cannot reach a nameserver tries again this often.
pub const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// A nameserver forgets a broker that has been silent for this long.
pub const BROKER_EXPIRY: Duration = Duration::from_secs(15);
/// The listener that was given no name.
pub const DEFAULT_LISTENER: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    Register {
        broker: BrokerIdentity,
        topics: Vec<(String, Queues)>,
    },
    /// Topics that changed since the last report; `None` for a deleted one. Empty, it is a heartbeat.
    Update {
        topics: Vec<(String, Option<Queues>)>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerIdentity {
    pub cluster: String,
    pub name: String,
    /// Tells a broker that came back from another one that took its name.
    pub log_id: u64,
    /// `host:port` by listener name. A client is given the one named like the nameserver listener it came
    /// through. A wildcard host, such as 0.0.0.0, is the nameserver's to fill in.
    pub addresses: BTreeMap<String, String>,
}
