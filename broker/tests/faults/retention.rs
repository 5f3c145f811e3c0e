//! What goes and what stays as the log grows and ages, and that lookups follow it across segments.

use apogee_broker::{KeyKind, KeyQuery, PullStatus};
use apogee_common::{LogPosition, QueueId, QueueOffset, Timestamp};
use apogee_store::Options;
use apogee_store::disk::{Disk, SimulatedDisk};

use crate::rig::{
    HOST, RETENTION, Rig, START, Stored, body, decode, derived_files, files, options, queue_name, wait,
};

fn later(seconds: u64) -> Timestamp {
    Timestamp(START.0 + seconds * 1000)
}

fn find(rig: &Rig, key: &str, stored: std::ops::RangeInclusive<Timestamp>) -> Vec<Stored> {
    let (topic, key) = ("orders".into(), key.into());
    let query =
        KeyQuery { topic, key, kind: KeyKind::Either, stored, max_messages: 64, store_host: HOST.into() };
    decode(&wait(rig.broker.find_by_key(query)).unwrap())
}

#[test]
fn a_quiet_broker_lets_everything_expire_and_its_log_alone_still_knows_its_state() {
    let mut rig = Rig::with_orders(30);
    rig.finish(async |broker| broker.commit_offset(queue_name("orders", 1), QueueOffset(7)).await).unwrap();
    rig.now = later(RETENTION.as_secs() - 1);
    rig.tidy();
    assert_eq!(rig.consume("orders", 0).0.len(), 15, "nothing goes before its time");

    rig.now = later(RETENTION.as_secs());
    rig.tidy();
    assert_eq!((files(&rig.disk, ".log").len(), files(&rig.disk, ".index").len()), (1, 0));
    let pulled = rig.pull("orders", 0, QueueOffset(3)).unwrap();
    assert_eq!((pulled.status, pulled.next), (PullStatus::OffsetMoved, QueueOffset(15)));

    let disk = rig.close();
    derived_files(&disk).iter().for_each(|name| disk.remove(name).unwrap());
    let mut rig = Rig::open(&disk, options()).unwrap();
    assert_eq!(rig.observe()["orders"][1].committed, Some(QueueOffset(7)));
    assert_eq!(rig.send("orders", 0, "next").unwrap().offset, QueueOffset(15));
}

#[test]
fn a_size_cap_trims_the_oldest_messages_and_only_those() {
    let mut rig =
        Rig::open(&SimulatedDisk::default(), Options { max_bytes: Some(30_000), ..options() }).unwrap();
    let mut sent = Vec::new();
    for number in 0..200 {
        sent.push(rig.send("orders", 0, &body(number, 500)).unwrap());
        rig.tidy();
    }
    let kept = rig.consume("orders", 0).0;
    assert!(sent.ends_with(&kept));
    assert!((20_000..=30_000).contains(&(rig.broker.commit_point() - kept[0].position)));
    assert!(files(&rig.disk, ".log").len() <= 6);
    assert_eq!(wait(rig.broker.find_by_position(sent[0].position, HOST.into())), Ok(None));
}

#[test]
fn a_deleted_topic_comes_back_empty_and_its_old_messages_are_not_found() {
    let mut rig = Rig::with_orders(4);
    let old = rig.consume("orders", 0).0.remove(0);
    rig.finish(async |broker| broker.commit_offset(queue_name("orders", 0), QueueOffset(2)).await).unwrap();
    rig.finish(async |broker| broker.delete_topic("orders").await).unwrap();
    let new = rig.send("orders", 0, "order-0 again").unwrap();
    assert_eq!((new.offset, rig.observe()["orders"][0].committed), (QueueOffset(0), None));
    assert_eq!(find(&rig, "order-0", START..=START), [new]);
    assert_eq!(wait(rig.broker.find_by_position(old.position, HOST.into())), Ok(None));
}

#[test]
fn messages_are_found_by_key_time_and_position_in_every_segment() {
    let mut rig = Rig::new();
    let mut sent = Vec::new();
    for second in 0..60 {
        rig.now = later(second);
        // Queue 1 is sparse: most segments hold nothing of it.
        sent.push(
            rig.send("orders", u32::from(second % 25 == 0), &body(format!("key-{}", second % 20), 500))
                .unwrap(),
        );
        rig.send("others", 0, &body(format!("key-{}", second % 20), 100)).unwrap();
    }
    let rig = Rig::open(&rig.close(), options()).unwrap();

    assert_eq!(find(&rig, "key-3", START..=later(99)), [3, 23, 43].map(|index| sent[index].clone()));
    assert_eq!(find(&rig, "key-3", later(4)..=later(42)), [sent[23].clone()]);
    assert_eq!(find(&rig, "key", START..=later(99)), []);

    let offset_at =
        |queue, second| wait(rig.broker.offset_at("orders", QueueId(queue), later(second))).unwrap().0;
    assert_eq!([0, 1, 25, 26, 51].map(|second| offset_at(1, second)), [0, 1, 1, 2, 3]);
    assert_eq!([0, 2, 59, 60].map(|second| offset_at(0, second)), [0, 1, 56, 57]);

    let at = |position| {
        wait(rig.broker.find_by_position(position, HOST.into())).unwrap().map(|record| decode(&record))
    };
    for message in sent.iter().rev() {
        assert_eq!(at(message.position), Some(vec![message.clone()]));
        assert_eq!(at(message.position + 1), None, "a position is resolved by the index alone");
        let queue = u32::from(message.stored_at.since(START).as_secs() % 25 == 0);
        assert_eq!(decode(&rig.pull("orders", queue, message.offset).unwrap().records)[0], *message);
    }
    assert_eq!([0, 1 << 33, u64::MAX].map(|position| at(LogPosition(position))), [None, None, None]);
}

#[test]
fn a_queue_that_is_in_too_many_stretches_of_the_log_to_list_is_still_read_from_anywhere() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut sent = Vec::new();
    for number in 0..150 {
        sent.push(rig.send("orders", 0, &body(number, 10)).unwrap());
        for _ in 0..random.usize(1..4) {
            rig.send("others", 0, &body("filler", 6000)).unwrap();
            rig.tidy();
        }
    }
    let rig = Rig::open(&rig.close(), options()).unwrap();
    assert_eq!(rig.consume("orders", 0).0, sent);
    let backwards = sent.iter().rev().cloned();
    for message in backwards.chain((0..150).map(|_| random.choice(&sent).unwrap().clone())) {
        assert_eq!(decode(&rig.pull("orders", 0, message.offset).unwrap().records)[0], message);
    }
}

#[test]
fn store_times_never_run_backwards() {
    let mut rig = Rig::new();
    for second in [10, 5] {
        rig.now = later(second);
        rig.send("orders", 0, "tick").unwrap();
    }
    assert!(rig.consume("orders", 0).0.iter().all(|message| message.stored_at == later(10)));
}
