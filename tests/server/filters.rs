//! SQL92 filters, as a heartbeat, a pull and a client's first check bring them.

use apogee_common::remoting::pull_flag::{HAS_SUBSCRIPTION, MAY_HOLD};
use apogee_common::remoting::{Command, request, response};
use serde_json::{Value, json};

use crate::support::Server;
use crate::wire::{Wire, about, bodies, create_topic, number, pull, pull_with, send};

fn subscription(expression: &str) -> Value {
    json!({ "topic": "orders", "subString": expression, "expressionType": "SQL92" })
}

fn heartbeat(expression: &str) -> Command {
    let consumer = json!({ "groupName": "billing", "subscriptionDataSet": [subscription(expression)] });
    Command::request(request::HEARTBEAT).json(&json!({ "clientID": "alice", "consumerDataSet": [consumer] }))
}

fn check(expression: &str) -> Command {
    Command::request(request::CHECK_FILTER).json(&json!({ "subscriptionData": subscription(expression) }))
}

fn pull_where(expression: &str, offset: u64, flags: i32) -> Command {
    let pull = pull_with(HAS_SUBSCRIPTION | flags, "orders", 0, offset);
    pull.field("expressionType", "SQL92").field("subscription", expression)
}

fn order(tag: &str, total: u32) -> Command {
    send("orders", 0, format!("{tag} {total}"))
        .field("i", format_args!("TAGS\u{1}{tag}\u{2}total\u{1}{total}\u{2}"))
}

fn start(flags: &[&str]) -> (Server, Wire) {
    let server = Server::serve(flags);
    let mut wire = Wire::to(server.broker());
    wire.ok(create_topic("orders", 1));
    (server, wire)
}

#[test]
fn a_filter_works_alike_from_a_heartbeat_and_from_a_pull() {
    let (_server, mut wire) = start(&[]);
    for (tag, total) in [("paid", 5), ("paid", 500), ("placed", 900), ("sent", 100)] {
        wire.ok(order(tag, total));
    }
    let expression = "TAGS IN ('paid', 'sent') AND total >= 100";
    wire.ok(check(expression));
    wire.ok(heartbeat(expression));
    // Go says TAG on a pull, whatever it subscribed with.
    for pull in [pull_where(expression, 0, 0), pull_with(0, "orders", 0, 0).field("expressionType", "TAG")] {
        assert_eq!(bodies(&wire.ok(pull)), [(1, "paid 500".into()), (3, "sent 100".into())]);
    }
}

#[test]
fn one_pull_passes_over_more_unwanted_messages_than_it_asks_for() {
    let (_server, mut wire) = start(&[]);
    let sends: Vec<_> = (0..200).map(|total| wire.start(order("paid", total)).unwrap()).collect();
    sends.into_iter().for_each(|send| assert_eq!(wire.reply(send).unwrap().code(), response::SUCCESS));
    assert_eq!(bodies(&wire.ok(pull_where("total = 190", 0, 0))), [(190, "paid 190".into())]);

    let reply = wire.call(pull_where("total < 0", 0, MAY_HOLD));
    assert_eq!((reply.code(), number(&reply, "nextBeginOffset")), (response::NOTHING_MATCHED, 200));
}

#[test]
fn a_held_pull_stays_held_through_messages_that_it_does_not_want() {
    let (_server, mut wire) = start(&[]);
    let held = wire.start(pull_where("total >= 100", 0, MAY_HOLD)).unwrap();
    (0..=100).for_each(|total| drop(wire.ok(order("paid", total))));
    assert_eq!(bodies(&wire.reply(held).unwrap()), [(100, "paid 100".into())]);
}

#[test]
fn a_held_pull_that_runs_out_says_how_far_it_has_passed() {
    let (_server, mut wire) = start(&[]);
    let pull = about(request::PULL, "orders", 0).field("queueOffset", 0).field("maxMsgNums", 32);
    let pull = pull.field("sysFlag", HAS_SUBSCRIPTION | MAY_HOLD).field("suspendTimeoutMillis", 3000);
    let held = wire.start(pull.field("expressionType", "SQL92").field("subscription", "total < 0")).unwrap();
    wire.ok(order("paid", 1));
    let reply = wire.reply(held).unwrap();
    assert_eq!((reply.code(), number(&reply, "nextBeginOffset")), (response::NOTHING_MATCHED, 1));
}

#[test]
fn a_filter_that_cannot_be_read_in_full_is_refused_wherever_it_comes() {
    let (_server, mut wire) = start(&[]);
    wire.ok(order("paid", 5));
    let (deep, long) = ("(".repeat(30_000), "a = 1 OR ".repeat(4000));
    for (expression, reason) in [
        ("total > 1 ADN b = 2", "column 11: expected AND, OR or the end, found `ADN`"),
        ("TAGS LIKE 'p%'", "column 6"),
        (&deep, "nested more than"),
        (&long, "exceeds the limit of 32768 bytes"),
    ] {
        wire.ok(heartbeat(expression));
        for request in [check(expression), pull_where(expression, 0, 0), pull_with(0, "orders", 0, 0)] {
            wire.refused(request, response::BAD_FILTER, reason);
        }
    }
}

#[test]
fn switched_off_they_are_refused_with_the_setting_and_tags_still_work() {
    let (_server, mut wire) = start(&["--sql-filters", "false"]);
    wire.ok(order("paid", 5));
    wire.ok(heartbeat("total > 1"));
    for request in [check("total > 1"), pull_where("total > 1", 0, 0), pull_with(0, "orders", 0, 0)] {
        wire.refused(request, response::BAD_FILTER, "enablePropertyFilter");
    }
    assert_eq!(bodies(&wire.ok(pull("orders", 0, 0, "paid"))).len(), 1);
}
