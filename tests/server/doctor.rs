//! What a broker finds wrong with itself. The checks that take minutes are tested in the broker, on a set
//! clock.

use apogee_common::remoting::extensions::{Diagnosis, Finding};
use apogee_common::remoting::{Command, json, request, response};
use serde_json::json;

use crate::support::{Server, wait_for, wait_until};
use crate::wire::{Wire, about, bodies, commit, create_topic, number, pull, pull_with, send, send_tagged};

/// Each subscription is a topic, a kind of filter and an expression.
fn heartbeat_of(group: &str, client: &str, subscriptions: &[[&str; 3]]) -> Command {
    let data = |it: &[&str; 3]| json!({ "topic": it[0], "expressionType": it[1], "subString": it[2] });
    let consumer =
        json!({ "groupName": group, "subscriptionDataSet": Vec::from_iter(subscriptions.iter().map(data)) });
    Command::request(request::HEARTBEAT).json(&json!({ "clientID": client, "consumerDataSet": [consumer] }))
}

fn heartbeat(client: &str, tags: &str) -> Command {
    heartbeat_of("billing", client, &[["orders", "TAG", tags]])
}

fn join(server: &Server, heartbeat: Command) -> Wire {
    let mut wire = Wire::to(server.broker());
    wire.ok(heartbeat);
    wire
}

fn start(flags: &[&str]) -> (Server, Wire) {
    let server = Server::serve(flags);
    let mut wire = Wire::to(server.broker());
    wire.ok(create_topic("orders", 2));
    (server, wire)
}

fn findings(wire: &mut Wire) -> Vec<Finding> {
    let diagnosis: Diagnosis = json::from_slice(&wire.ok(Command::request(request::DIAGNOSE)).body).unwrap();
    // How full this machine's disk is, is not up to the test.
    diagnosis.findings.into_iter().filter(|found| found.check != "disk-filling").collect()
}

#[track_caller]
fn the_finding(wire: &mut Wire, check: &str, subject: &str) -> Finding {
    let [found] = <[_; 1]>::try_from(findings(wire)).unwrap();
    assert_eq!((&*found.check, &*found.subject), (check, subject), "{found:?}");
    found
}

fn with_properties(pairs: &str) -> Command {
    send("orders", 0, "body").field("i", pairs.replace('=', "\u{1}").replace(',', "\u{2}"))
}

fn position(sent: &Command) -> u64 {
    u64::from_str_radix(&sent.header.text("msgId").unwrap()[16..], 16).unwrap()
}

fn half(wire: &mut Wire, id: &str) -> u64 {
    position(&wire.ok(with_properties(&format!("TRAN_MSG=true,PGROUP=shop,UNIQ_KEY={id}"))))
}

fn end(position: u64, outcome: u32) -> Command {
    let request = Command::request(request::END_TRANSACTION).field("producerGroup", "shop");
    request.field("commitLogOffset", position).field("commitOrRollback", outcome)
}

fn settle(position: u64, action: &str) -> Command {
    Command::request(request::SETTLE_HELD).field("offset", position).field("action", action)
}

#[test]
fn a_broker_that_is_starting_rebalancing_and_at_work_is_healthy() {
    let (mut server, mut wire) = start(&[]);
    assert_eq!(findings(&mut wire), []);
    wire.ok(send_tagged("orders", "paid", "waiting"));
    wire.ok(commit("orders", 0, 0));
    wire.ok(with_properties("DELAY=18"));
    half(&mut wire, "a");
    let _members = [("alice", "paid||sent"), ("bob", "sent || paid")]
        .map(|(id, tags)| join(&server, heartbeat(id, tags)));
    assert_eq!(findings(&mut wire), []);
    server.restart();
    assert_eq!(findings(&mut Wire::to(server.broker())), []);
}

#[test]
fn members_that_disagree_are_named_and_logged_once_for_each_change() {
    let (server, mut wire) = start(&[]);
    let logged =
        |count| wait_until("the log", || server.log().matches("subscriptions-differ").count() == count);
    let mut alice = join(&server, heartbeat("alice", "paid"));
    let mut bob = join(&server, heartbeat("bob\n", "paid || sent"));
    let found = the_finding(&mut wire, "subscriptions-differ", "billing");
    assert!(found.problem.ends_with(r"`alice`: orders (paid). `bob\n`: orders (paid || sent)."), "{found:?}");
    logged(1);
    assert!(server.log().contains(&found.problem));

    alice.ok(heartbeat("alice", "paid"));
    bob.ok(heartbeat("bob\n", "paid || sent"));
    let carol = join(&server, heartbeat("carol", "paid"));
    // Groups are reviewed in order of name, so once this one is logged, `billing` has had its turn.
    let others =
        ["orders", "refunds"].map(|topic| join(&server, heartbeat_of("z|z", topic, &[[topic, "TAG", "*"]])));
    wait_until("the other group", || server.log().contains("apogee group update 'z|z' --attribute"));
    logged(2);

    bob.ok(heartbeat_of("billing", "bob\n", &[]));
    logged(3);
    assert!(server.log().contains(r"`alice`, `carol`: orders (paid). `bob\n`: no topic."));
    drop((bob, carol, others));
    wait_until("agreement", || {
        server.log().contains("`billing` no longer disagree") && findings(&mut wire).is_empty()
    });
}

#[test]
fn two_clients_with_one_id_are_told_from_one_that_reconnected() {
    let (server, mut wire) = start(&[]);
    let mut first = join(&server, heartbeat("10.0.0.1@DEFAULT", "*"));
    let mut second = join(&server, heartbeat("10.0.0.1@DEFAULT", "*"));
    second.ok(heartbeat("10.0.0.1@DEFAULT", "*"));
    assert_eq!(findings(&mut wire), []);
    first.call(pull("orders", 0, 0, "*"));
    let problem = the_finding(&mut wire, "client-id-shared", "billing").problem;
    assert!(
        [first, second].iter().all(|it| problem.contains(&it.stream.local_addr().unwrap().to_string())),
        "{problem}"
    );
}

#[test]
fn a_strict_group_refuses_a_newcomer_that_disagrees_and_leaves_its_members_alone() {
    let (server, mut wire) = start(&[]);
    let strict = |value| {
        Command::request(request::UPSERT_GROUP)
            .json(&json!({ "groupName": "billing", "attributes": { "+strict.subscriptions": value } }))
    };
    wire.refused(strict("yes"), response::INVALID_PARAMETER, "true or false");
    wire.ok(strict("true"));
    wire.ok(send_tagged("orders", "paid", "wanted"));
    let mut alice = join(&server, heartbeat("alice", "paid"));
    let members = |wire: &mut Wire| wire.ok(about(request::GROUP_MEMBERS, "orders", 0)).body;

    let mut bob = Wire::to(server.broker());
    let reason = "`bob` asks for orders (sent), but the member `alice` asks for orders (paid)";
    for request in [heartbeat("bob", "sent"), pull_with(0, "orders", 0, 0), pull("orders", 0, 0, "sent")] {
        bob.refused(request, response::NO_PERMISSION, reason);
    }
    assert!(the_finding(&mut wire, "member-refused", "billing").problem.contains(reason));
    assert_eq!(members(&mut wire), r#"{"consumerIdList":["alice"]}"#);
    assert_eq!(bodies(&alice.ok(pull_with(0, "orders", 0, 0))).len(), 1);

    bob.ok(heartbeat("bob", "paid"));
    assert_eq!(bodies(&bob.ok(pull_with(0, "orders", 0, 0))).len(), 1);
    assert_eq!(findings(&mut wire), []);
    alice.ok(heartbeat("alice", "sent"));
    the_finding(&mut wire, "subscriptions-differ", "billing");
}

#[test]
fn a_filter_that_cannot_be_run_is_named_with_its_mistake() {
    let (server, mut wire) = start(&[]);
    let _alice = join(&server, heartbeat_of("billing", "alice", &[["orders", "SQL92", "a > 1 ADN b = 2"]]));
    let problem = the_finding(&mut wire, "filter-refused", "billing").problem;
    assert!(problem.contains("`alice`") && problem.contains("column 7"), "{problem}");
}

#[test]
fn lag_is_reported_before_the_size_cap_takes_it_and_after() {
    let (_server, mut wire) = start(&["--max-log-size", "4MiB"]);
    wire.ok(commit("orders", 0, 0));
    let first = |wire: &mut Wire| number(&wire.ok(about(request::MIN_OFFSET, "orders", 0)), "offset");
    let fill = |wire: &mut Wire, count| {
        (0..count).for_each(|_| drop(wire.ok(send("orders", 0, vec![0; 256 << 10]))))
    };
    fill(&mut wire, 11);
    assert_eq!(findings(&mut wire), []);
    fill(&mut wire, 2);
    assert!(the_finding(&mut wire, "lag-expiring", "billing").fix.contains("`max_log_size`"));
    assert_eq!(first(&mut wire), 0);

    fill(&mut wire, 4);
    let lost = wait_for("a trim", || Some(first(&mut wire)).filter(|first| *first > 0));
    let expected = format!("Retention took {lost} messages from queue 0 of `orders`");
    assert!(
        findings(&mut wire)
            .iter()
            .any(|found| found.check == "lag-lost" && found.problem.starts_with(&expected))
    );
    wire.ok(commit("orders", 0, 17));
    assert_eq!(findings(&mut wire), []);
}

#[test]
fn a_parked_or_conflicting_transaction_is_reported_until_it_is_settled() {
    let flags = [
        "--transaction-check-delay",
        "0s",
        "--transaction-check-interval",
        "10ms",
        "--transaction-max-checks",
        "1",
    ];
    let (_server, mut wire) = start(&flags);
    let parked = half(&mut wire, "a");
    wait_until("it to be parked", || !findings(&mut wire).is_empty());
    assert!(
        the_finding(&mut wire, "transactions-parked", "shop")
            .fix
            .contains("recheck --producer-group shop --parked")
    );
    wire.ok(settle(parked, "rollback"));
    assert_eq!(findings(&mut wire), []);

    for (id, first, late, state, action) in
        [("b", 12, 8, "late-commit", "rollback"), ("c", 8, 12, "late-rollback", "commit")]
    {
        let position = half(&mut wire, id);
        wire.ok(end(position, first));
        assert_ne!(wire.call(end(position, late)).code(), response::SUCCESS);
        assert!(the_finding(&mut wire, "transactions-conflict", "shop").fix.contains(state));
        wire.ok(settle(position, action));
        assert_eq!(findings(&mut wire), []);
    }
}

#[test]
fn a_dead_letter_is_reported_with_its_error() {
    let (_server, mut wire) = start(&[]);
    let failed = position(&wire.ok(send("orders", 0, "poison")));
    let back = Command::request(request::SEND_BACK).field("offset", failed).field("group", "billing");
    wire.ok(back.field("delayLevel", -1).field("error", "no such card"));
    let Finding { problem, fix, .. } = the_finding(&mut wire, "dead-letters-new", "billing");
    assert!(problem.starts_with("It has 1 dead letter.") && problem.contains("`no such card`"), "{problem}");
    assert!(fix.contains("`apogee dlq redrive billing --all`"));
}

#[test]
fn a_limit_is_reported_from_four_fifths() {
    let flags = [
        "--max-timers-per-topic",
        "5",
        "--max-transactions-per-group",
        "5",
        "--transaction-check-delay",
        "1h",
    ];
    let (_server, mut wire) = start(&flags);
    for id in ["a", "b", "c", "d"] {
        assert_eq!(findings(&mut wire), []);
        wire.ok(with_properties("DELAY=18"));
        half(&mut wire, id);
    }
    let found: Vec<_> = findings(&mut wire)
        .into_iter()
        .map(|it| format!("{} {}: {}", it.check, it.subject, it.problem))
        .collect();
    assert!(found[0].starts_with("limit-filling orders: It has 4 of the 5 timers"), "{found:?}");
    assert!(
        found[1].starts_with("limit-filling shop: It has 4 of the 5 unsettled transactions"),
        "{found:?}"
    );
}

#[test]
fn async_flush_is_a_finding() {
    the_finding(&mut start(&["--flush", "async"]).1, "durability-weakened", "flush");
}

#[test]
fn findings_past_the_limit_are_counted() {
    let (server, mut wire) = start(&[]);
    let mut members = ["paid", "sent"].map(|tag| (Wire::to(server.broker()), tag));
    for group in 0..103 {
        for (member, tag) in &mut members {
            member.ok(heartbeat_of(&format!("group-{group}"), tag, &[["orders", "TAG", tag]]));
        }
    }
    let found = findings(&mut wire);
    assert_eq!((found.len(), &*found[0].check), (101, "diagnosis-incomplete"));
    assert!(found[0].problem.contains("3 more"));
}
