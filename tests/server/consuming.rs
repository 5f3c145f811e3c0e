//! Pulls, filters, groups and offsets, with the habits of real clients.

use apogee_common::remoting::pull_flag::{COMMITS_OFFSET, HAS_SUBSCRIPTION, MAY_HOLD};
use apogee_common::remoting::{Command, request, response};

use crate::support::{Server, wait_until};
use crate::wire::{
    Wire, about, bodies, commit, create_topic, number, one_way, pull, pull_with, send, send_tagged,
};

fn heartbeat(client: &str, language: &str, expression: &str) -> Command {
    // As C++ writes it: enums as ordinals, the version as text, and no list of producers.
    let subscription = serde_json::json!({ "topic": "orders", "subString": expression, "subVersion": "5", "expressionType": language });
    let consumer = serde_json::json!({ "groupName": "billing", "messageModel": 1, "consumeType": 1, "subscriptionDataSet": [subscription] });
    Command::request(request::HEARTBEAT)
        .json(&serde_json::json!({ "clientID": client, "consumerDataSet": [consumer] }))
}

fn outcome(reply: &Command) -> (i32, u64) {
    (reply.code(), number(reply, "nextBeginOffset"))
}

fn committed(wire: &mut Wire) -> u64 {
    number(&wire.ok(about(request::READ_OFFSET, "orders", 0)), "offset")
}

fn with_orders(count: usize) -> (Server, Wire) {
    let server = Server::serve(&[]);
    let mut wire = Wire::to(server.broker());
    wire.ok(create_topic("orders", 1));
    (0..count).for_each(|number| drop(wire.ok(send("orders", 0, number.to_string()))));
    (server, wire)
}

#[test]
fn a_held_pull_is_answered_by_the_first_message_that_its_filter_wants() {
    let (_server, mut wire) = with_orders(0);
    let held = wire
        .start(pull_with(HAS_SUBSCRIPTION | MAY_HOLD, "orders", 0, 0).field("subscription", "paid || sent"))
        .unwrap();
    wire.ok(send_tagged("orders", "placed", "first"));
    wire.ok(send_tagged("orders", "paid", "second"));
    let reply = wire.reply(held).unwrap();
    assert_eq!((outcome(&reply), bodies(&reply)), ((response::SUCCESS, 2), vec![(1, "second".into())]));
}

#[test]
fn tags_with_one_hash_are_told_apart_and_a_filtered_range_moves_the_offset_on() {
    let (_server, mut wire) = with_orders(0);
    assert_eq!(apogee_store::text_hash(b"plumless"), apogee_store::text_hash(b"buckeroo"));
    wire.ok(send_tagged("orders", "plumless", "unwanted"));
    assert_eq!(outcome(&wire.call(pull("orders", 0, 0, "buckeroo"))), (response::NOTHING_MATCHED, 1));
}

#[test]
fn an_offset_past_the_end_leads_to_the_end_and_never_to_the_start() {
    let (_server, mut wire) = with_orders(3);
    assert_eq!(outcome(&wire.call(pull("orders", 0, 3, "*"))), (response::NOTHING_NEW, 3));
    assert_eq!(outcome(&wire.call(pull("orders", 0, i64::MAX as u64, "*"))), (response::OFFSET_MOVED, 3));
}

#[test]
fn members_hear_of_each_other_and_a_closed_connection_leaves() {
    let (server, mut alice) = with_orders(0);
    let members = |wire: &mut Wire| wire.ok(about(request::GROUP_MEMBERS, "orders", 0)).body;
    alice.ok(heartbeat("alice", "", "*"));
    assert_eq!(Wire::to(server.nameserver()).route("%RETRY%billing"), [server.broker()]);
    alice.notice();

    let mut bob = Wire::to(server.broker());
    bob.ok(heartbeat("bob", "", "*"));
    let notice = alice.notice();
    assert_eq!((notice.code(), notice.header.get("consumerGroup")), (request::REBALANCE, Some("billing")));
    assert_eq!(members(&mut alice), r#"{"consumerIdList":["alice","bob"]}"#);
    drop(bob);
    alice.notice();
    assert_eq!(members(&mut alice), r#"{"consumerIdList":["alice"]}"#);
}

#[test]
fn a_pull_with_no_filter_uses_the_heartbeats_and_is_refused_one_that_we_cannot_run() {
    let (_server, mut wire) = with_orders(1);
    wire.ok(send_tagged("orders", "paid", "wanted"));
    wire.refused(pull_with(0, "orders", 0, 0), response::NO_SUBSCRIPTION, "heartbeat");
    wire.ok(heartbeat("alice", "TAG", "paid"));
    assert_eq!(bodies(&wire.ok(pull_with(0, "orders", 0, 0))), [(1, "wanted".into())]);
    wire.refused(
        pull_with(0, "orders", 0, 0).field("subVersion", 6),
        response::STALE_SUBSCRIPTION,
        "heartbeat",
    );
    wire.ok(heartbeat("alice", "SQL92", "a >"));
    wire.refused(pull_with(0, "orders", 0, 0).field("expressionType", "TAG"), response::BAD_FILTER, "SQL92");
}

#[test]
fn an_offset_that_rides_on_a_pull_or_comes_one_way_is_logged_unasked() {
    let (mut server, mut wire) = with_orders(3);
    let requests = [
        one_way(commit("orders", 0, 2)),
        one_way(pull_with(HAS_SUBSCRIPTION | COMMITS_OFFSET, "orders", 0, 3).field("commitOffset", 1)),
    ];
    for (request, expected) in requests.into_iter().zip([2, 1]) {
        // A lookup says how far the log is committed, and logs nothing itself.
        let lookup = || Command::request(request::QUERY_BY_KEY).field("topic", "orders").field("key", "none");
        wire.call(pull("orders", 0, 0, "*"));
        server.terminate();
        server.restart();
        wire = Wire::to(server.broker());
        let mut log_end = || number(&wire.call(lookup()), "indexLastUpdatePhyoffset");
        let (before, empty_frame) = (log_end(), 56);
        Wire::to(server.broker()).start(request).unwrap();
        wait_until("the offset to be logged", || log_end() > before + empty_frame);
        server.restart();
        wire = Wire::to(server.broker());
        assert_eq!(committed(&mut wire), expected);
    }
}

#[test]
fn a_reset_beats_a_live_consumers_commits_even_across_a_restart() {
    let (mut server, mut wire) = with_orders(5);
    wire.ok(commit("orders", 0, 5));
    let held = wire.start(pull_with(HAS_SUBSCRIPTION | MAY_HOLD, "orders", 0, 5)).unwrap();
    let reset = Command::request(request::RESET_OFFSETS).field("topic", "orders").field("group", "billing");
    let reset = wire.ok(reset.field("queueId", 0).field("offset", 1));
    assert_eq!(reset.body, r#"{"offsetTable":{{"brokerName":"broker-a","queueId":0,"topic":"orders"}:1}}"#);
    assert_eq!(outcome(&wire.reply(held).unwrap()), (response::OFFSET_MOVED, 1));
    server.restart();

    let mut wire = Wire::to(server.broker());
    wire.ok(commit("orders", 0, 5));
    assert_eq!(committed(&mut wire), 1);
    assert_eq!(bodies(&wire.ok(pull("orders", 0, 1, "*"))).len(), 4);
    wire.ok(commit("orders", 0, 4));
    assert_eq!(committed(&mut wire), 4);
}

#[test]
fn after_a_trim_the_client_decides_where_to_start_but_for_a_queue_added_later() {
    let server = Server::serve(&["--retention", "1s"]);
    let mut wire = Wire::to(server.broker());
    let send_and_see_it_expire = |wire: &mut Wire, queue| {
        wire.ok(create_topic("orders", queue + 1));
        wire.ok(send("orders", queue as i32, "old"));
        wait_until("a trim", || number(&wire.ok(about(request::MIN_OFFSET, "orders", queue)), "offset") == 1);
    };
    assert_eq!(committed(&mut wire), 0);
    send_and_see_it_expire(&mut wire, 0);
    assert_eq!(wire.call(about(request::READ_OFFSET, "orders", 0)).code(), response::NOT_FOUND);
    wire.ok(commit("orders", 0, 1));
    send_and_see_it_expire(&mut wire, 1);
    assert_eq!(number(&wire.ok(about(request::READ_OFFSET, "orders", 1)), "offset"), 1);
}

#[test]
fn a_group_that_may_not_be_created_or_may_not_consume_is_told_so() {
    let server = Server::serve(&["--auto-create-groups", "false"]);
    let mut wire = Wire::to(server.broker());
    wire.ok(send("orders", 0, "a"));
    wire.refused(pull("orders", 0, 0, "*"), response::NO_GROUP, "billing");
    wire.refused(heartbeat("alice", "", "*"), response::NO_GROUP, "billing");
    wire.ok(Command::request(request::UPSERT_GROUP).body(r#"{"groupName":"billing","consumeEnable":false}"#));
    wire.refused(pull("orders", 0, 0, "*"), response::NO_PERMISSION, "billing");
}

#[test]
fn a_group_with_more_queues_than_one_answer_holds_is_told_of_those_in_use() {
    let server = Server::serve(&[]);
    let mut wire = Wire::to(server.broker());
    for topic in ["orders", "payments"] {
        wire.ok(create_topic(topic, 40_000));
        wire.ok(commit(topic, 7, 0));
    }
    let stats = wire.ok(Command::request(request::GROUP_STATS).field("consumerGroup", "billing"));
    assert_eq!(str::from_utf8(&stats.body).unwrap().matches("queueId").count(), 2);
}

#[test]
fn held_pulls_are_charged_for_their_filters() {
    let server = Server::serve(&[]);
    let mut wire = Wire::to(server.broker());
    wire.ok(create_topic("orders", 1));
    let held =
        pull_with(HAS_SUBSCRIPTION | MAY_HOLD, "orders", 0, 0).field("subscription", "t||".repeat(10_000));
    (0..70).for_each(|_| _ = wire.start(held.clone()).unwrap());
    wire.refused(held, response::BUSY, "too many");
}
