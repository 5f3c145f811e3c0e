//! Clients that stall or crowd in cost a bounded amount, and the others are served meanwhile.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;

use apogee_common::net::Share;
use apogee_common::remoting::{Command, pull_flag, request, response};

use crate::support::cluster::{Nodes, SET};
use crate::support::{Server, wait_until};
use crate::wire::{Wire, about, bodies, frame, number, pull, pull_with, send};

const MIB: usize = 1 << 20;
const BUDGET_BYTES: usize = 32 * MIB;
const MAX_CONNECTIONS: usize = 100;
const LARGE_BYTES: usize = 128 << 10;
/// A message that is more than the kernel's buffers take.
const HUGE_BYTES: usize = 4 * MIB - 1024;
const CROWD: usize = 40;
/// Their replies are far more than the kernel's buffers take.
const UNREAD_REQUESTS: usize = 200;
/// So many held pulls take between half and three quarters of the budget.
const PULLS_FOR_HALF: usize = 5500;
const HTTP_MESSAGES: &str = "/api/v1/topics/large/messages HTTP/1.1\r\nHost: localhost\r\n";
const KAFKA_PRODUCE: u8 = 0;
const KAFKA_FETCH: u8 = 1;
const KAFKA_METADATA: u8 = 3;

/// A server, and a well-behaved client of it.
struct Scene {
    server: Server,
    bystander: Wire,
    kafka: String,
}

impl Scene {
    fn new() -> Self {
        Self::admitting(MAX_CONNECTIONS)
    }

    fn admitting(connections: usize) -> Self {
        let limits = [BUDGET_BYTES, connections].map(|limit| limit.to_string());
        let server = Server::serve(&["--memory-budget", &limits[0], "--max-connections", &limits[1]]);
        let mut bystander = Wire::to(server.broker());
        bystander.ok(send("large", 0, vec![0; LARGE_BYTES]));
        let kafka = server.ready()["kafka"][0].as_str().unwrap().to_owned();
        // A topic has partitions once a Kafka client has asked about it.
        wait_until("a fetch to bring the large message", || {
            kafka_reply_bytes(&kafka, &kafka_frame(KAFKA_METADATA, b"\0\0\0\x01\0\x05large\0"));
            kafka_reply_bytes(&kafka, &kafka_fetch(0)) > LARGE_BYTES
        });
        Self { server, bystander, kafka }
    }

    fn metric(&self, name: &str) -> usize {
        let (mut stream, mut page) = (Wire::to(&self.server.http()).stream, String::new());
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {page}")).parse::<f64>().unwrap() as usize
    }

    /// Checks that a small send and a pull are served and that the budget holds, and returns how much of it is used.
    fn check(&mut self) -> usize {
        let offset = number(&self.bystander.ok(send("orders", 0, "fine")), "queueOffset");
        assert_eq!(bodies(&self.bystander.ok(pull("orders", 0, offset, "*"))), [(offset, "fine".into())]);
        let used = self.metric("apogee_memory_budget_used_bytes");
        assert!(used <= BUDGET_BYTES, "{used} bytes");
        used
    }

    fn wait_for_an_empty_budget(&mut self) {
        wait_until("the budget to be given back", || self.check() < MIB);
    }

    /// A client that takes memory and has not stalled, so that it is never dropped.
    fn hold_pulls(&self, count: usize) -> Wire {
        let waiting = pull_with(pull_flag::HAS_SUBSCRIPTION | pull_flag::MAY_HOLD, "large", 0, 1);
        let mut wire = Wire::to(self.server.broker());
        wire.stream.write_all(&frame(&waiting.field("subscription", "*")).repeat(count)).unwrap();
        // Its answer shows that all before it were handled.
        wire.call(about(request::MAX_OFFSET, "large", 0));
        wire
    }

    /// Waits until each has the beginning of a reply that it never reads, and checks that few of those hold the message.
    fn check_crowd(&mut self, crowd: Vec<TcpStream>) {
        for stream in &crowd {
            stream.peek(&mut [0]).unwrap();
        }
        // Threads may each find the same room, for a reply that takes twice its message.
        let slack = (thread::available_parallelism().unwrap().get() - 1) * 2 * HUGE_BYTES;
        let used = self.metric("apogee_memory_budget_used_bytes");
        assert!(used <= BUDGET_BYTES + slack, "{used} bytes");
        drop(crowd);
        self.wait_for_an_empty_budget();
    }

    /// On each port, a client that never reads and one that sends half of a request of `frame_bytes`.
    fn stall(&self, frame_bytes: usize) -> [TcpStream; 7] {
        let (classic, kafka, http) = (self.server.broker(), &*self.kafka, &*self.server.http());
        let half = |frame: Vec<u8>| frame[..frame.len() / 2].to_vec();
        [
            (classic, frame(&pull("large", 0, 0, "*")).repeat(UNREAD_REQUESTS)),
            (kafka, kafka_fetch(0).repeat(UNREAD_REQUESTS)),
            (classic, half(frame(&send("large", 1, vec![0; frame_bytes])))),
            (kafka, half(kafka_frame(KAFKA_PRODUCE, &vec![0; frame_bytes]))),
            (http, format!("GET {HTTP_MESSAGES}\r\n").repeat(UNREAD_REQUESTS).into()),
            (http, half(http_send(frame_bytes))),
            (http, format!("GET {HTTP_MESSAGES}Cookie: {}", "c".repeat(32 << 10)).into()),
        ]
        .map(|(address, bytes)| {
            let mut stream = Wire::to(address).stream;
            // The server may hang up before it has read all.
            let _ = stream.write_all(&bytes);
            stream
        })
    }
}

fn http_send(body_bytes: usize) -> Vec<u8> {
    let json = format!(r#"{{"body": "{}"}}"#, "b".repeat(body_bytes));
    format!("POST {HTTP_MESSAGES}Content-Length: {}\r\n\r\n{json}", json.len()).into()
}

/// Version 4, with no client id.
fn kafka_frame(key: u8, body: &[u8]) -> Vec<u8> {
    let header = [0, key, 0, 4, 0, 0, 0, 1, 0xFF, 0xFF];
    [&((header.len() + body.len()) as u32).to_be_bytes()[..], &header, body].concat()
}

/// Of partition 0 of `large`.
fn kafka_fetch(offset: i64) -> Vec<u8> {
    let [consumer, zero, one, max_bytes] = [-1, 0, 1, MIB as i32].map(i32::to_be_bytes);
    let limits = [&consumer[..], &zero, &one, &max_bytes, &[0]].concat();
    let partition = [&zero[..], &offset.to_be_bytes(), &max_bytes].concat();
    kafka_frame(KAFKA_FETCH, &[&limits[..], &one, b"\0\x05large", &one, &partition].concat())
}

fn kafka_reply_bytes(address: &str, request: &[u8]) -> usize {
    let (mut stream, mut length) = (Wire::to(address).stream, [0; 4]);
    stream.write_all(request).unwrap();
    stream.read_exact(&mut length).unwrap();
    u32::from_be_bytes(length) as usize
}

fn is_closed(mut stream: &TcpStream) -> bool {
    io::copy(&mut stream, &mut io::sink()).map_or_else(|it| it.kind() == ErrorKind::ConnectionReset, |_| true)
}

#[test]
fn clients_that_never_read_or_send_half_a_frame_are_dropped_when_memory_is_tight() {
    let mut scene = Scene::new();
    let mut patient = scene.hold_pulls(PULLS_FOR_HALF);
    wait_until("memory to be tight", || scene.check() >= BUDGET_BYTES / 2);
    let stalled = scene.stall(MIB);
    wait_until("the stalled clients to be dropped", || {
        // A peer that stalls is dropped in the end anyway, but only after a minute.
        assert!(scene.check() >= BUDGET_BYTES / 2, "the held pulls ended first");
        scene.metric("apogee_dropped_connections_total") >= stalled.len()
    });
    assert_eq!(stalled.each_ref().map(is_closed), [true; 7]);

    patient.ok(about(request::MAX_OFFSET, "large", 0));
    drop(patient);
    scene.wait_for_an_empty_budget();
}

#[test]
fn stalled_clients_that_would_take_twice_the_budget_stay_within_it() {
    let mut scene = Scene::new();
    let (mut stalled, mut most, frame_bytes) = (Vec::new(), 0, 4 * MIB);
    // A round sends three half frames.
    for _ in 0..(2 * BUDGET_BYTES).div_ceil(3 * frame_bytes / 2) {
        stalled.push(scene.stall(frame_bytes));
        most = most.max(scene.check());
    }
    assert!(most >= BUDGET_BYTES / 4, "they took only {most} bytes");
    drop(stalled);
    scene.wait_for_an_empty_budget();
}

#[test]
fn with_all_of_the_budget_spent_a_pull_gets_2_and_a_small_send_is_stored() {
    let mut scene = Scene::admitting(10 * MAX_CONNECTIONS);
    let mut holders = vec![scene.hold_pulls(2 * PULLS_FOR_HALF)];
    let (mut sent, mut refusals) = (0, 0);
    // Only those who have little get into the last quarter, so it takes many to fill it.
    wait_until("ten pulls to be refused", || {
        holders.extend((0..10).map(|_| scene.hold_pulls(10)));
        let reply = scene.bystander.call(pull("large", 0, 1, "*"));
        if reply.code() != response::NOTHING_NEW {
            assert_eq!((reply.code(), &*reply.header.remark), (response::BUSY, Share::SPENT));
            refusals += 1;
        }
        assert_eq!(number(&scene.bystander.ok(send("large", 1, "fine")), "queueOffset"), sent);
        sent += 1;
        refusals == 10
    });
    let stalled = scene.stall(4 * MIB);
    assert_eq!(number(&scene.bystander.ok(send("large", 1, "fine")), "queueOffset"), sent);
    // A connection always gets its first buffer.
    let used = scene.metric("apogee_memory_budget_used_bytes");
    assert!(used.abs_diff(BUDGET_BYTES) < MIB / 4, "{used} bytes");

    drop((holders, stalled));
    wait_until("the budget to be given back", || scene.metric("apogee_memory_budget_used_bytes") < MIB);
    assert_eq!(scene.bystander.read_queue("large", 1).len() as u64, sent + 1);
}

fn crowd(address: &str, request: &[u8]) -> Vec<TcpStream> {
    let streams = Vec::from_iter((0..CROWD).map(|_| Wire::to(address).stream));
    streams.iter().for_each(|mut stream| stream.write_all(request).unwrap());
    streams
}

/// Has each of a crowd wait for the first message of queue 1, and then sends a huge one.
fn wake_a_crowd(scene: &mut Scene, poll: impl Fn(usize) -> Command) {
    let held = Vec::from_iter((0..CROWD).map(|number| {
        let mut wire = Wire::to(scene.server.broker());
        wire.start(poll(number)).unwrap();
        wire.ok(about(request::MAX_OFFSET, "large", 1));
        wire.stream
    }));
    scene.bystander.ok(send("large", 1, vec![b'h'; HUGE_BYTES]));
    scene.check_crowd(held);
}

#[test]
fn one_huge_message_for_a_crowd_of_held_pulls_stays_within_the_budget() {
    let (mut scene, flags) = (Scene::new(), pull_flag::HAS_SUBSCRIPTION | pull_flag::MAY_HOLD);
    wake_a_crowd(&mut scene, |_| pull_with(flags, "large", 1, 0).field("subscription", "*"));
    assert!(scene.bystander.ok(pull("large", 1, 0, "*")).body.len() > HUGE_BYTES);
}

#[test]
fn one_huge_message_for_a_crowd_of_held_pops_stays_within_the_budget_and_is_not_hidden_from_the_refused() {
    let pop = |group: usize, wait_ms: u32| {
        let pop = Command::request(request::POP).field("consumerGroup", format!("group-{group}"));
        let pop = pop.field("topic", "large").field("queueId", 1).field("initMode", 0).field("maxMsgNums", 1);
        pop.field("invisibleTime", 600_000).field("pollTime", wait_ms)
    };
    let mut scene = Scene::new();
    wake_a_crowd(&mut scene, |group| pop(group, 20_000));
    let again =
        (0..CROWD).filter(|group| scene.bystander.call(pop(*group, 0)).body.len() > HUGE_BYTES).count();
    assert!((CROWD / 2..CROWD).contains(&again), "{again} groups still had it");
}

#[test]
fn one_huge_message_for_a_crowd_of_fetches_or_pages_stays_within_the_budget() {
    let mut scene = Scene::new();
    scene.bystander.ok(send("large", 0, vec![b'h'; HUGE_BYTES]));
    scene.check_crowd(crowd(&scene.kafka, &kafka_fetch(1)));
    assert!(kafka_reply_bytes(&scene.kafka, &kafka_fetch(1)) > HUGE_BYTES);

    let page = format!("GET {}\r\n", HTTP_MESSAGES.replacen(' ', "?queue=0&offset=1 ", 1));
    scene.check_crowd(crowd(&scene.server.http(), page.as_bytes()));
}

#[test]
fn a_slave_does_not_keep_more_of_the_masters_replies_than_its_budget() {
    let nodes = Nodes::start(1, 2, &["--memory-budget", &BUDGET_BYTES.to_string()]);
    let slave = nodes.brokers[1 - nodes.master(SET)].broker();
    Wire::to(slave).ok(send("large", 0, vec![0; HUGE_BYTES]));
    // One that commits is passed on.
    let flags = pull_flag::HAS_SUBSCRIPTION | pull_flag::COMMITS_OFFSET;
    let (pull, mut crowd) = (pull_with(flags, "large", 0, 0).field("commitOffset", 0), Vec::new());
    wait_until("a short reply", || {
        let (mut wire, mut length) = (Wire::to(slave), [0; 4]);
        wire.start(pull.clone().field("subscription", "*")).unwrap();
        assert_eq!(wire.stream.peek(&mut length).unwrap(), 4);
        crowd.push(wire);
        (u32::from_be_bytes(length) as usize) < HUGE_BYTES
    });
    let refusal = crowd.last_mut().unwrap().next_frame().unwrap();
    assert_eq!((refusal.code(), &*refusal.header.remark), (response::BUSY, Share::SPENT));
}

#[test]
fn a_large_send_that_finds_the_budget_spent_gets_14_and_its_connection_goes_on() {
    let mut scene = Scene::new();
    let mut greedy = scene.hold_pulls(PULLS_FOR_HALF);
    let mut others = vec![scene.hold_pulls(100)];
    while scene.check() < BUDGET_BYTES / 4 * 3 - MIB {
        others.push(scene.hold_pulls(100));
    }
    let large = send("large", 1, vec![0; 3 * MIB]);
    scene.bystander.refused(large.clone(), response::UNAVAILABLE, Share::SPENT);
    let (mut web, mut status) = (Wire::to(&scene.server.http()).stream, [0; 12]);
    // The server answers before it has read all.
    let _ = web.write_all(&http_send(3 * MIB));
    web.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 503");
    scene.check();
    assert_eq!(number(&greedy.ok(about(request::MAX_OFFSET, "large", 1)), "offset"), 0);

    drop((greedy, others));
    scene.wait_for_an_empty_budget();
    assert_eq!(number(&scene.bystander.ok(large), "queueOffset"), 0);
}

/// Other systems have only one loopback address.
#[cfg(target_os = "linux")]
#[test]
fn a_flood_of_connections_shuts_out_only_its_own_address() {
    use std::net::SocketAddr;

    use rustix::net::{AddressFamily, SocketType, bind, connect, socket};

    let mut scene = Scene::new();
    let broker: SocketAddr = scene.server.broker().parse().unwrap();
    let flood = Vec::from_iter((0..2 * MAX_CONNECTIONS).map(|_| {
        let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        bind(&socket, &SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
        connect(&socket, &broker).unwrap();
        TcpStream::from(socket)
    }));
    let last = flood.last().unwrap();
    last.set_read_timeout(Some(crate::support::PATIENCE)).unwrap();
    assert!(is_closed(last));

    let mut newcomers = Vec::from_iter((0..10).map(|_| Wire::to(scene.server.broker())));
    newcomers.iter_mut().for_each(|wire| drop(wire.ok(send("orders", 1, "new"))));
    scene.check();
    assert!(scene.metric("apogee_connections") <= MAX_CONNECTIONS);
}
