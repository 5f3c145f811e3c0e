//! RocketMQ's classic protocol, as its Java, Go and C++ clients speak it.

mod admin;
mod connection;
mod consume;
mod dispatch;
mod inbox;
mod outbox;
mod push;
mod query;
mod refusal;
mod send;
mod settle;

use std::net::SocketAddr;
use std::sync::Arc;

use apogee_broker::Broker;
use apogee_common::remoting::accept_until;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// Serves clients until `stop`, then answers the sends that it has taken, and returns.
///
/// `advertised` goes into message ids, and clients dial it. If its IP is a wildcard, each connection's own
/// local IP stands in.
pub async fn serve(
    broker: Arc<Broker>,
    listener: TcpListener,
    advertised: SocketAddr,
    stop: CancellationToken,
) {
    accept_until(listener, stop.clone(), |stream, peer| {
        let mut store_host = advertised;
        if let Some(local) = stream.local_addr().ok().filter(|_| advertised.ip().is_unspecified()) {
            store_host.set_ip(local.ip());
        }
        connection::serve(broker.clone(), stream, peer, store_host, stop.child_token())
    })
    .await;
}
