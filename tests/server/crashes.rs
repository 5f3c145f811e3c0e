//! `kill -9` and SIGTERM under load.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use apogee_common::remoting::pull_flag::{HAS_SUBSCRIPTION, MAY_HOLD};
use apogee_common::remoting::{Command, request, response};

use crate::support::{Server, wait_until};
use crate::wire::{Wire, about, bodies, commit, create_topic, number, one_way, pull_with, send};

const QUEUES: u32 = 4;
const IN_FLIGHT: usize = 16;

/// By queue and offset: the body and the offset id.
type Messages = BTreeMap<(u32, u64), (String, String)>;

/// Sends until the connection ends. `sent` counts the acknowledgements.
fn produce(mut wire: Wire, name: &str, sent: &AtomicUsize, acknowledged: &mut Messages) -> io::Result<()> {
    let mut waiting = BTreeMap::new();
    for count in 0.. {
        let body = format!("{name}-{count} {}", "x".repeat(count * 37 % 2000));
        let started = wire.start(send("orders", (count as u32 % QUEUES) as i32, &*body));
        waiting.extend(started.as_ref().ok().map(|opaque| (*opaque, body)));
        // Once writing fails, what is left to read is the replies that were already on their way.
        while waiting.len() >= IN_FLIGHT || started.is_err() {
            let reply = wire.next_frame()?;
            assert_eq!(reply.code(), response::SUCCESS, "{}", reply.header.remark);
            let place = (number(&reply, "queueId") as u32, number(&reply, "queueOffset"));
            let message = (
                waiting.remove(&reply.header.envelope.opaque).unwrap(),
                reply.header.text("msgId").unwrap().into(),
            );
            assert_eq!(acknowledged.insert(place, message), None, "{place:?} was given out twice");
            sent.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}

/// Creates topics, and commits an offset in each, until the connection ends.
fn administer(mut wire: Wire, round: usize, topics: &mut Vec<(String, Option<u64>)>) -> io::Result<()> {
    for count in 1.. {
        let topic = format!("topic-{round}-{count}");
        if wire.try_call(create_topic(&topic, 2))?.code() == response::SUCCESS {
            topics.push((topic.clone(), None));
            assert_eq!(wire.try_call(commit(&topic, 1, count))?.code(), response::SUCCESS);
            topics.last_mut().unwrap().1 = Some(count);
        }
    }
    Ok(())
}

fn stored(wire: &mut Wire) -> BTreeMap<(u32, u64), String> {
    let mut stored = BTreeMap::new();
    for queue in 0..QUEUES {
        let messages = wire.read_queue("orders", queue);
        assert!(
            messages.iter().map(|(offset, _)| *offset).eq(0..messages.len() as u64),
            "queue {queue} has a gap"
        );
        stored.extend(messages.into_iter().map(|(offset, body)| ((queue, offset), body)));
    }
    stored
}

fn survives_kills(flags: &[&str], rounds: usize) {
    let mut server = Server::serve(&[&["--segment-size", "256KiB"], flags].concat());
    Wire::to(server.broker()).ok(create_topic("orders", QUEUES));
    let (mut random, mut acknowledged, mut topics) =
        (fastrand::Rng::with_seed(9), [Messages::new(), Messages::new()], Vec::new());
    for round in 0..rounds {
        let (sent, enough) = (AtomicUsize::new(0), random.usize(200..1500));
        std::thread::scope(|threads| {
            for (index, acknowledged) in acknowledged.iter_mut().enumerate() {
                let (wire, sent) = (Wire::to(server.broker()), &sent);
                threads.spawn(move || produce(wire, &format!("{round}-{index}"), sent, acknowledged));
            }
            let (wire, topics) = (Wire::to(server.broker()), &mut topics);
            threads.spawn(move || administer(wire, round, topics));
            wait_until("enough sends", || sent.load(Ordering::Relaxed) >= enough);
            server.kill();
        });
        server.restart();

        let (mut wire, mut nameserver) = (Wire::to(server.broker()), Wire::to(server.nameserver()));
        let stored = stored(&mut wire);
        for (place, (body, _)) in acknowledged.iter().flatten() {
            assert_eq!(stored.get(place), Some(body), "round {round}: {place:?}");
        }
        for ((_, offset), (body, id)) in acknowledged.iter().flatten().step_by(101) {
            let position = u64::from_str_radix(&id[16..], 16).unwrap();
            let found = wire.ok(Command::request(request::QUERY_BY_POSITION).field("offset", position));
            assert_eq!(bodies(&found), [(*offset, body.clone())]);
        }
        for (topic, committed) in &topics {
            assert_eq!(nameserver.route(topic), [server.broker()], "round {round}: {topic}");
            let offset = number(&wire.ok(about(request::READ_OFFSET, topic, 1)), "offset");
            assert!(committed.is_none_or(|committed| committed == offset), "round {round}: {topic}");
        }
    }
    assert!(topics.iter().any(|(_, committed)| committed.is_some()));
}

#[test]
fn every_acknowledged_message_topic_and_offset_survives_repeated_kills() {
    survives_kills(&[], 10);
}

#[test]
fn they_survive_kills_with_async_flush_too() {
    survives_kills(&["--flush", "async"], 3);
}

#[test]
fn sigterm_answers_every_send_that_it_stored_and_exits_0() {
    let mut server = Server::serve(&[]);
    Wire::to(server.broker()).ok(create_topic("orders", QUEUES));
    let (sent, mut acknowledged) = (AtomicUsize::new(0), Messages::new());
    std::thread::scope(|threads| {
        let wire = Wire::to(server.broker());
        threads.spawn(|| produce(wire, "order", &sent, &mut acknowledged));
        wait_until("enough sends", || sent.load(Ordering::Relaxed) >= 500);
        let mut consumer = Wire::to(server.broker());
        consumer.start(one_way(commit("orders", 0, 7))).unwrap();
        consumer.ok(create_topic("quiet", 1));
        let held = consumer.start(pull_with(HAS_SUBSCRIPTION | MAY_HOLD, "quiet", 0, 0)).unwrap();
        consumer.call(Command::request(9999));
        assert_eq!(server.terminate().code(), Some(0));
        assert_eq!(consumer.reply(held).unwrap().code(), response::UNAVAILABLE);
    });
    server.restart();
    let mut wire = Wire::to(server.broker());
    assert!(
        stored(&mut wire).into_iter().eq(acknowledged.into_iter().map(|(place, (body, _))| (place, body)))
    );
    assert_eq!(number(&wire.ok(about(request::READ_OFFSET, "orders", 0)), "offset"), 7);
}
