//! A broker set of real processes: who counts as a replica, repair, catching up, and the relay.

use std::fs;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;

use apogee_common::cluster::Channel;
use apogee_common::remoting::{Command, pull_flag, request, response};
use rustix::process::Signal;

use crate::support::cluster::{Nodes, SET};
use crate::support::{Server, apogee, wait_until};
use crate::wire::{Wire, bodies, commit, number, pull_with, send};

fn position_in(file: &[u8], text: &str) -> Option<usize> {
    file.windows(text.len()).position(|bytes| bytes == text.as_bytes())
}

fn find(server: &Server, text: &str) -> Option<(fs::File, u64)> {
    let path = server.data_dir().join("commitlog/00000000000000000000.log");
    let at = position_in(&fs::read(&path).ok()?, text)?;
    Some((fs::OpenOptions::new().write(true).open(path).unwrap(), at as u64))
}

fn elect_by_force(nodes: &Nodes) -> bool {
    apogee().args(["cluster", "elect", SET, "--force", "-n", &nodes.peers]).output().unwrap().status.success()
}

fn endings_of_cuts_with(server: &Server, text: &str) -> Vec<String> {
    let cuts = fs::read_dir(server.data_dir().join("cut")).unwrap().map(|entry| entry.unwrap().path());
    cuts.filter(|path| position_in(&fs::read(path).unwrap(), text).is_some())
        .map(|path| path.extension().unwrap().display().to_string())
        .collect()
}

fn damage(server: &Server, text: &str) {
    let (file, at) = find(server, text).unwrap();
    file.write_all_at(b"????", at).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn the_scrub_repairs_each_replica_from_another_and_one_that_cannot_open_copies_the_rest_again() {
    let mut nodes = Nodes::start(1, 3, &["--scrub-interval", "1s"]);
    let master = nodes.master(SET);
    let (slave, texts) = ((master + 1) % 3, ["order placed", "order paid"]);
    let mut wire = Wire::to(nodes.brokers[master].broker());
    for text in texts {
        wire.ok(send("orders", 0, text));
        wire.ok(send("filler", 0, vec![0; 8192]));
    }
    damage(&nodes.brokers[master], texts[0]);
    damage(&nodes.brokers[slave], texts[1]);
    for broker in [master, slave].map(|index| &nodes.brokers[index]) {
        wait_until("the repair", || broker.log().contains("repaired from another replica"));
    }
    assert!(nodes.brokers.iter().all(|broker| texts.iter().all(|text| find(broker, text).is_some())));

    nodes.brokers[slave].terminate();
    damage(&nodes.brokers[slave], texts[0]);
    let salvage =
        apogee().args(["store", "salvage", "--data-dir"]).arg(nodes.brokers[slave].data_dir()).output();
    assert!(String::from_utf8(salvage.unwrap().stderr).unwrap().contains("one replica of a set"));
    nodes.brokers[slave].restart();
    nodes.wait_in_sync(SET, 3);
    assert!(texts.iter().all(|text| find(&nodes.brokers[slave], text).is_some()));
}

#[tokio::test]
async fn a_caller_without_the_sets_secret_is_no_replica_and_gets_no_frames() {
    let mut nodes = Nodes::start(1, 2, &["--min-in-sync", "2"]);
    let master = nodes.master(SET);
    let set = nodes.wait_in_sync(SET, 2);
    let slave = set.replicas.iter().find(|replica| replica.node.state == "slave").unwrap();
    nodes.brokers[1 - master].kill();

    // The slave's own id and the right epoch, to follow and then to fetch.
    let id = u64::from_str_radix(&slave.node.id, 16).unwrap();
    let address = nodes.brokers[master].broker();
    let mut channel = Channel::open(&Default::default(), address, request::REPLICATE).await.unwrap();
    let (welcome, _) =
        channel.ask::<(u8, String)>(&(id, 1u64, [0u8; 16], 0u64, (0u8, set.epoch, 0u8))).await.unwrap();
    assert!(welcome.1.contains("no member"), "{welcome:?}");
    let _ = channel.output.send(&u64::MAX).await;
    let mut channel = Channel::open(&Default::default(), address, request::REPLICATE).await.unwrap();
    let (welcome, frames) =
        channel.ask::<(u8, String)>(&(id, 1u64, [0u8; 16], 0u64, (1u8, 0u64))).await.unwrap();
    assert!(welcome.1.contains("no member") && frames.is_empty(), "{welcome:?}");

    Wire::to(address).refused(send("orders", 0, "one copy"), response::UNAVAILABLE, "too few replicas");
    assert_eq!(Wire::to(&nodes.peers).route("TBW102"), [address]);
}

#[test]
fn a_frozen_slave_leaves_the_in_sync_set_and_returns_by_itself() {
    let nodes = Nodes::start(1, 3, &[]);
    let master = nodes.master(SET);
    let (mut wire, slave) = (Wire::to(nodes.brokers[master].broker()), &nodes.brokers[(master + 1) % 3]);
    slave.signal(Signal::STOP);
    wire.ok(send("orders", 0, "without it"));
    nodes.wait_in_sync(SET, 2);
    slave.signal(Signal::CONT);
    assert_eq!(nodes.wait_in_sync(SET, 3).epoch, 1);
    assert!(find(slave, "without it").is_some());
}

#[test]
fn a_new_slave_catches_up_no_faster_than_it_may_while_sends_go_on() {
    let mut nodes = Nodes::start(1, 1, &["--catch-up-rate", "64KiB"]);
    let mut wire = Wire::to(nodes.brokers[0].broker());
    (0..40).for_each(|_| drop(wire.ok(send("orders", 0, vec![0; 1 << 20]))));
    nodes.add_broker(SET, &[]);
    let lag = |bytes: u64| {
        nodes.wait_for_set(SET, "it to be behind", move |set| {
            set.replicas.iter().any(|replica| !replica.in_sync && replica.lag_bytes > Some(bytes))
        })
    };
    lag(30 << 20);
    (40..240)
        .for_each(|offset| assert_eq!(number(&wire.ok(send("orders", 0, "more")), "queueOffset"), offset));
    lag(30 << 20);
}

#[test]
fn a_set_outlives_the_disks_of_all_its_nameservers_and_can_fail_over_again() {
    let mut nodes = Nodes::start(1, 3, &[]);
    let master = nodes.master(SET);
    nodes.nameservers[0].kill();
    fs::remove_dir_all(nodes.nameservers[0].data_dir()).unwrap();
    Wire::to(nodes.brokers[master].broker()).ok(send("orders", 0, "with no nameserver"));
    nodes.nameservers[0].restart();
    assert_eq!(nodes.wait_in_sync(SET, 3).epoch, 1);
    nodes.brokers[master].kill();
    let mut wire = Wire::to(nodes.brokers[nodes.master(SET)].broker());
    assert_eq!(wire.read_queue("orders", 0), [(0, "with no nameserver".into())]);
}

#[test]
fn a_connection_keeps_its_membership_its_held_pull_and_its_order_through_handovers() {
    let nodes = Nodes::start(1, 2, &[]);
    let [mut consumer, mut producer] = [0, 1].map(|index| Wire::to(nodes.brokers[index].broker()));
    producer.ok(send("orders", 0, "first"));
    let heartbeat = r#"{"clientID":"alice","consumerDataSet":[{"groupName":"billing",
        "subscriptionDataSet":[{"topic":"orders","subString":"*"}]}]}"#;
    consumer.ok(commit("orders", 0, 1));
    consumer.ok(Command::request(request::HEARTBEAT).body(heartbeat));
    for round in 0..4 {
        let first = 1 + round;
        let held = consumer.start(pull_with(pull_flag::MAY_HOLD, "orders", 0, first)).unwrap();
        let mut handover = apogee()
            .args(["cluster", "handover", "-n", &nodes.peers])
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        while handover.try_wait().unwrap().is_none() {
            let together: Vec<_> =
                (0..20).map(|_| producer.start(send("orders", 1, "meanwhile")).unwrap()).collect();
            let replies = together.into_iter().map(|opaque| producer.reply(opaque).unwrap());
            let offsets: Vec<_> = replies.map(|reply| number(&reply, "queueOffset")).collect();
            assert!(offsets.array_windows().all(|[one, next]| one + 1 == *next), "{offsets:?}");
        }
        assert!(handover.wait().unwrap().success());
        producer.ok(send("orders", 0, "next"));
        assert_eq!(bodies(&consumer.reply(held).unwrap())[0], (first, "next".into()));
        let members = consumer.ok(Command::request(request::GROUP_MEMBERS).field("consumerGroup", "billing"));
        assert_eq!(&members.body[..], br#"{"consumerIdList":["alice"]}"#);
    }
}

#[test]
fn a_relay_that_was_sent_away_is_not_served_later_ahead_of_what_it_repeats() {
    let nodes = Nodes::start(1, 2, &[]);
    let slave = nodes.brokers[1 - nodes.master(SET)].broker();
    let mut relay = Wire::relaying_to(slave);
    assert_eq!(relay.call(send("orders", 0, "first")).code(), response::GO_AWAY);
    assert!(apogee().args(["cluster", "handover", "-n", &nodes.peers]).output().unwrap().status.success());
    assert_eq!(number(&Wire::to(slave).ok(send("orders", 0, "first")), "queueOffset"), 0);
    assert_eq!(relay.call(send("orders", 0, "second")).code(), response::GO_AWAY);
}

#[test]
fn a_request_that_waits_for_a_master_is_dropped_once_its_client_hangs_up() {
    let mut nodes = Nodes::start(1, 2, &[]);
    let master = nodes.master(SET);
    nodes.nameservers[0].kill();
    nodes.brokers[master].kill();
    let mut wire = Wire::to(nodes.brokers[1 - master].broker());
    let waiting = wire.start(send("orders", 0, "given up")).unwrap();
    wire.stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(wire.reply(waiting).unwrap().header.remark, "the connection is closing");
}

#[test]
fn a_replica_that_returns_after_a_forced_election_keeps_what_the_set_gave_up() {
    let mut nodes = Nodes::start(1, 1, &[]);
    Wire::to(nodes.brokers[0].broker()).ok(send("orders", 0, "only here"));
    nodes.brokers[0].terminate();
    nodes.add_broker(SET, &[]);
    assert!(elect_by_force(&nodes));
    nodes.brokers[0].restart();
    nodes.wait_in_sync(SET, 2);
    assert_eq!(endings_of_cuts_with(&nodes.brokers[0], "only here"), ["lost"]);
    assert!(find(&nodes.brokers[0], "only here").is_none());
}

#[test]
fn after_a_forced_election_a_replica_also_keeps_a_last_write_that_its_log_never_called_committed() {
    let mut nodes = Nodes::start(1, 2, &[]);
    let (master, slave) = (nodes.master(SET), 1 - nodes.master(SET));
    let mut wire = Wire::to(nodes.brokers[master].broker());
    wire.ok(send("orders", 0, "on both"));
    nodes.brokers[slave].kill();
    nodes.wait_in_sync(SET, 1);
    wire.ok(send("orders", 0, "only here"));
    nodes.brokers[master].kill();
    nodes.brokers[slave].restart();
    wait_until("the election", || elect_by_force(&nodes));
    nodes.brokers[master].restart();
    nodes.wait_in_sync(SET, 2);
    assert!(endings_of_cuts_with(&nodes.brokers[master], "only here").contains(&"lost".into()));
}

#[test]
fn bytes_that_are_damaged_on_every_replica_are_salvaged_on_one_which_the_other_then_copies() {
    let mut nodes = Nodes::start(1, 2, &[]);
    let mut wire = Wire::to(nodes.brokers[nodes.master(SET)].broker());
    ["before", "spoiled", "after", "last"]
        .into_iter()
        .for_each(|body| drop(wire.ok(send("orders", 0, body))));
    nodes.brokers.iter().for_each(|broker| broker.signal(Signal::STOP));
    nodes.brokers.iter_mut().for_each(Server::kill);
    nodes.brokers.truncate(1);
    let data = nodes.brokers[0].data_dir();
    damage(&nodes.brokers[0], "spoiled");
    fs::remove_file(data.join("replica")).unwrap();
    assert!(apogee().args(["store", "salvage", "--data-dir"]).arg(data).output().unwrap().status.success());
    nodes.brokers[0].restart();
    wait_until("it to be elected", || elect_by_force(&nodes));
    nodes.add_broker(SET, &[]);
    nodes.wait_in_sync(SET, 2);
    nodes.brokers[0].kill();
    let kept = Wire::to(nodes.brokers[nodes.master(SET)].broker()).read_queue("orders", 0);
    assert_eq!(kept, [(0, "before".into()), (2, "after".into()), (3, "last".into())]);
}
