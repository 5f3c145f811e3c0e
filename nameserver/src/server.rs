//! Serves the registry over the classic protocol, to clients and to brokers alike.

use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use apogee_common::cluster::{BROKER_EXPIRY, RECONNECT_INTERVAL};
use apogee_common::codec;
use apogee_common::remoting::bodies::TopicList;
use apogee_common::remoting::{Codec, Command, IDLE_LIMIT, accept_until, json, request, response};
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::codec::Framed;
use tokio_util::sync::CancellationToken;

use crate::registry::{ConnectionId, Registry, Viewpoint};

/// Clients from RocketMQ 4.9.4 on read quoted broker ids. Go before 2.1.2 reads any quoted id as the master's.
const READS_STANDARD_JSON: i32 = 401;

#[derive(Default)]
pub struct Nameserver {
    registry: Mutex<Registry>,
    last_connection: AtomicU64,
    is_open: CancellationToken,
}

impl Nameserver {
    /// Long enough for every running broker to find a nameserver that has just started.
    pub const WARM_UP: Duration = RECONNECT_INTERVAL.saturating_mul(2);

    /// Until this is called, brokers can register and clients' requests are held. A client that is told too
    /// early that its topic has no route does not ask again for 30 seconds.
    pub fn open_to_clients(&self) {
        self.is_open.cancel();
    }

    /// Clients that come through this listener get each broker's address of the same `name`.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, name: String, stop: CancellationToken) {
        accept_until(listener, stop.clone(), |stream, peer| {
            let (nameserver, name, stop) = (self.clone(), name.clone(), stop.clone());
            async move {
                let id = nameserver.last_connection.fetch_add(1, Ordering::Relaxed);
                let ended = stop.run_until_cancelled(nameserver.converse(id, stream, peer, &name)).await;
                let mut registry = nameserver.registry.lock();
                match (ended, registry.broker_on(id)) {
                    (Some(Ok(())), Some(broker)) => tracing::info!("the broker `{broker}` has left"),
                    (Some(Err(error)), Some(broker)) => {
                        tracing::warn!("the broker `{broker}` is gone: {error}")
                    }
                    (Some(Err(error)), None) if error.kind() == io::ErrorKind::InvalidData => {
                        tracing::warn!("closed the connection from {peer}: {error}");
                    }
                    _ => {}
                }
                registry.forget(id);
            }
        })
        .await;
    }

    async fn converse(
        &self,
        id: ConnectionId,
        stream: TcpStream,
        peer: SocketAddr,
        listener: &str,
    ) -> io::Result<()> {
        let from = Viewpoint { listener, local_ip: stream.local_addr()?.ip() };
        let mut frames = Framed::new(stream, Codec);
        loop {
            let patience =
                if self.registry.lock().broker_on(id).is_some() { BROKER_EXPIRY } else { IDLE_LIMIT };
            let Some(command) = timeout(patience, frames.next()).await?.transpose()? else { return Ok(()) };
            let envelope = command.header.envelope;
            if envelope.is_response() {
                continue;
            }
            if envelope.code != request::REPORT {
                self.is_open.cancelled().await;
            }
            let reply = (self.answer(id, peer.ip(), from, &command))
                .unwrap_or_else(|error| Command::response(response::SYSTEM_ERROR).remark(error));
            if !envelope.is_one_way() {
                timeout(patience, frames.send(reply.answering(envelope))).await??;
            }
        }
    }

    fn answer(
        &self,
        id: ConnectionId,
        peer: IpAddr,
        from: Viewpoint<'_>,
        command: &Command,
    ) -> Result<Command, Box<dyn Error>> {
        let (header, success) = (&command.header, Command::response(response::SUCCESS));
        Ok(match command.code() {
            request::ROUTE => {
                let topic = header.text("topic")?;
                let is_standard = header.envelope.version >= READS_STANDARD_JSON
                    || header.is_true("acceptStandardJsonOnly");
                match self.registry.lock().route(topic, from) {
                    Some(route) if is_standard => success.body(json::to_standard_vec(&route)),
                    Some(route) => success.body(json::to_vec(&route)),
                    None => Command::response(response::NO_TOPIC)
                        .remark(format_args!("no broker has the topic `{topic:.255}`")),
                }
            }
            request::CLUSTER_INFO => success.body(json::to_vec(&self.registry.lock().cluster_info(from))),
            request::TOPIC_LIST => success.json(&TopicList { topic_list: self.registry.lock().topics() }),
            // A route goes when its brokers delete the topic, which tools ask of them first.
            request::DELETE_ROUTE => {
                match self.registry.lock().holder(header.text("topic")?, header.get("clusterName")) {
                    Some(broker) => {
                        return Err(
                            format!("the broker `{broker}` still has the topic; delete it there").into()
                        );
                    }
                    None => success,
                }
            }
            // Tools delete a topic's order setting along with it. We keep none, so it is gone.
            request::DELETE_SETTING => success,
            request::REPORT => {
                let report = codec::decode(&command.body)?;
                let mut registry = self.registry.lock();
                let is_new = registry.broker_on(id).is_none();
                registry.report(id, peer, report)?;
                if let Some(broker) = registry.broker_on(id).filter(|_| is_new) {
                    tracing::info!("the broker `{broker}` has registered");
                }
                success
            }
            code => Command::unsupported(code),
        })
    }
}
