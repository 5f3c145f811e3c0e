//! A real broker and nameserver in the fuzzer's own process, on a disk in memory and on free ports of loopback.
//!
//! Inputs share it, so that one can meet what another has left. It is replaced now and then, to bound its memory.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use apogee_broker::{Replica, Setup};
use apogee_common::cluster::{DEFAULT_LISTENER, KAFKA_LISTENER};
use apogee_common::remoting::{Codec, response};
use apogee_gateway::Gateway;
use apogee_nameserver::{Nameserver, Stable};
use apogee_store::Options;
use apogee_store::disk::SimulatedDisk;
use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::codec::Decoder;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::classic;

const INPUTS_PER_NODE: usize = 500;
/// A request may rightly be held, and is then left behind.
const PATIENCE: Duration = Duration::from_millis(10);
const CHECK_LIMIT: Duration = Duration::from_secs(10);
/// A plain message, a timer and a half message.
const CONTENTS: [&str; 3] = [
    "10\nproperties=TAGS\x01paid\x02KEYS\x01order-1\x02UNIQ_KEY\x01A1\x02amount\x0142.5\x02region\x01eu\n\npaid",
    "10\nproperties=TIMER_DELAY_SEC\x01900\x02KEYS\x01order-1\x02UNIQ_KEY\x01A2\n\nremind",
    "10\nsysFlag=4\nproperties=TRAN_MSG\x01true\x02PGROUP\x01checkout\x02UNIQ_KEY\x01A3\n\nplaced",
];
/// Metadata, version 0, for all topics. That gives them their partitions.
const KAFKA_GREETING: &[u8] = b"\0\0\0\x0e\0\x03\0\0\0\0\0\0\0\0\0\0\0\0";

#[derive(Clone, Copy)]
pub enum Port {
    Classic,
    Kafka,
}

struct Forgetful;

impl Stable for Forgetful {
    fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn save(&self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn path(&self) -> String {
        "memory".into()
    }
}

struct Node {
    runtime: Runtime,
    addresses: [SocketAddr; 2],
    stop: CancellationToken,
    running: JoinHandle<()>,
    inputs: usize,
}

async fn listen() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (listener.local_addr().unwrap(), listener)
}

async fn serve(stop: CancellationToken) -> ([SocketAddr; 2], JoinHandle<()>) {
    // Rust's own `main` ignores this signal, and the fuzzer's does not. The handler stays.
    drop(signal(SignalKind::pipe()).unwrap());
    let (names, broker, kafka) = (listen().await, listen().await, listen().await);
    let (address, stable) = (names.0.to_string(), Box::new(Forgetful));
    let nameservers = vec![address.clone()];
    let nameserver = Nameserver::new(apogee_nameserver::Config {
        stable,
        address,
        peers: Vec::new(),
        dialer: Default::default(),
    })
    .unwrap();
    nameserver.open_to_clients();
    tokio::spawn(nameserver.serve(Arc::default(), names.1, DEFAULT_LISTENER.into(), stop.clone()));
    let addresses = [(DEFAULT_LISTENER, broker.0), (KAFKA_LISTENER, kafka.0)];
    let setup = Setup {
        disk: Arc::new(SimulatedDisk::default()),
        store: Options { segment_bytes: 64 << 10, reserve_bytes: 64 << 10, ..Options::default() },
        workers: apogee_broker::threads(),
        broker: Default::default(),
        replication: Default::default(),
        access: Default::default(),
        dialer: Default::default(),
        addresses: addresses.iter().map(|(name, address)| (name.to_string(), address.to_string())).collect(),
        nameservers: nameservers.clone(),
        is_lone: true,
    };
    let (replica, recovered) = Replica::open(setup).await.unwrap();
    let gateway = Gateway::new(replica.clone(), Arc::default(), &nameservers, TaskTracker::new());
    tokio::spawn(gateway.clone().serve(broker.1, broker.0, stop.clone()));
    tokio::spawn(gateway.clone().serve_kafka(kafka.1, stop.clone()));
    tokio::spawn(async move { gateway.run().await });
    let own = replica.clone();
    let running = tokio::spawn(async move { own.run(recovered, stop, async {}).await.unwrap() });
    replica.settled(CHECK_LIMIT).await;
    ([broker.0, kafka.0], running)
}

impl Node {
    fn start() -> Self {
        let (runtime, stop) =
            (Builder::new_current_thread().enable_all().build().unwrap(), CancellationToken::new());
        let (addresses, running) = runtime.block_on(serve(stop.clone()));
        let node = Self { runtime, addresses, stop, running, inputs: 0 };
        CONTENTS.into_iter().for_each(|request| node.check(request));
        assert!(!node.exchange(Port::Kafka, KAFKA_GREETING, CHECK_LIMIT).is_empty());
        node
    }

    fn check(&self, request: &str) {
        let frames = classic::frames(classic::parse(request.as_bytes()));
        let mut replies = BytesMut::from(&self.exchange(Port::Classic, &frames, CHECK_LIMIT)[..]);
        let reply = Codec.decode(&mut replies).unwrap().expect("the broker answers");
        assert_eq!(reply.code(), response::SUCCESS, "{}", reply.header.remark);
    }

    /// It must still take a message, and stop when it is told to.
    fn finish(self) {
        self.check("10\ntopic=bystander-of-no-input\n\nstill here");
        self.stop.cancel();
        self.runtime.block_on(self.running).unwrap();
    }

    fn exchange(&self, port: Port, bytes: &[u8], limit: Duration) -> Vec<u8> {
        let mut replies = Vec::new();
        self.runtime.block_on(async {
            let mut stream = TcpStream::connect(self.addresses[port as usize]).await.unwrap();
            let talking = async {
                stream.write_all(bytes).await?;
                stream.shutdown().await?;
                stream.read_to_end(&mut replies).await
            };
            let _ = timeout(limit, talking).await;
        });
        replies
    }
}

/// Sends these bytes on a new connection, and returns what comes back at once.
pub fn exchange(port: Port, bytes: &[u8]) -> Vec<u8> {
    thread_local!(static NODE: RefCell<Option<Node>> = const { RefCell::new(None) });
    NODE.with_borrow_mut(|node| {
        node.take_if(|node| node.inputs == INPUTS_PER_NODE).into_iter().for_each(Node::finish);
        let node = node.get_or_insert_with(Node::start);
        node.inputs += 1;
        node.exchange(port, bytes, PATIENCE)
    })
}
