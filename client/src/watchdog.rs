//! Watches a connection to a replica, and lets go of it once its set has gone on without it.
//!
//! Invariant: calls are given up only if the broker is both silent and no longer listed. One that has handed
//! over still answers them, by way of the new master, and one that is listed is only slow.

use std::sync::{Arc, Weak};
use std::time::Duration;

use apogee_common::names;
use apogee_common::remoting::{Command, Connection, request};
use tokio::time::{Instant, sleep};

use crate::nameservers::Nameservers;

const TICK: Duration = Duration::from_millis(250);
/// A held pull is silent too, so after this long the broker is asked something that it answers at once.
const SILENCE: Duration = Duration::from_secs(1);
/// With no answer to that, or to a dial, the nameservers are asked.
const PATIENCE: Duration = Duration::from_millis(500);
/// An unanswered probe keeps its connection open no longer than this.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const REPLACED: &str = "it does not answer, and its set has gone on without it";

/// `retire` takes the connection out of use, so that it closes when its calls have ended. A broker that is
/// stopping waits for that.
pub(crate) async fn watch(
    connection: Weak<Connection>,
    address: &str,
    nameservers: &Arc<Nameservers>,
    retire: impl Fn(),
) {
    nameservers.wait_until(|directory| directory.is_replica(address)).await;
    let (mut heard, mut quiet_since) = (0, Instant::now());
    loop {
        sleep(TICK).await;
        let Some(connection) = connection.upgrade() else { return };
        nameservers.keep_up();
        if nameservers.directory().has_left(address) {
            retire();
        }
        if connection.has_calls() && connection.frames_received() == heard {
            if quiet_since.elapsed() < SILENCE {
                continue;
            }
            let probe = Command::request(request::MAX_OFFSET).field("topic", names::AUTO_CREATE_TOPIC);
            tokio::select! {
                biased;
                _ = connection.call(probe.field("queueId", 0), PROBE_TIMEOUT) => {}
                () = replaced(address, nameservers) => if connection.frames_received() == heard {
                    connection.close(REPLACED);
                }
            }
        }
        (heard, quiet_since) = (connection.frames_received(), Instant::now());
    }
}

/// To race against what a broker should do at once.
pub(crate) async fn replaced(address: &str, nameservers: &Arc<Nameservers>) {
    sleep(PATIENCE).await;
    nameservers.wait_until(|directory| directory.is_replica(address)).await;
    nameservers.search_until(address, |directory| directory.has_left(address)).await;
}
