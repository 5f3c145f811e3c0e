//! `apogee send --transaction` and `apogee transaction`.

use apogee_client::Verdict;
use apogee_common::message_id::parse_offset_id;
use apogee_common::record::system_flag::{COMMITTED, ROLLED_BACK};
use apogee_common::remoting::{Command, request, response};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::support::{Server, wait_until};
use crate::wire::Wire;
use crate::{Shell, has_row, text};

/// Nothing is checked while a test runs.
const NO_CHECKS: [&str; 2] = ["--transaction-check-delay", "1h"];

fn half(shell: Shell, body: &str, flags: &str) -> Value {
    shell
        .json(&format!("send orders {body} --producer-group shop --key {body} --transaction {flags}"))
        .remove(0)
}

fn delivered(shell: Shell) -> Vec<String> {
    let count = &shell.json("topic show orders")[0]["messages"];
    let mut bodies = shell.column(&format!("consume orders --count {count}"), "body");
    bodies.sort();
    bodies
}

/// What a producer that is too late sends.
fn end_late(server: &Server, half: &Value, outcome: i32) {
    let (_, position) = parse_offset_id(text(half, "offset_id")).unwrap();
    let end = (Command::request(request::END_TRANSACTION).field("producerGroup", "shop"))
        .field("commitLogOffset", position)
        .field("tranStateTableOffset", 0)
        .field("msgId", text(half, "id"))
        .field("commitOrRollback", outcome);
    Wire::to(server.broker()).refused(end, response::SETTLED_OTHERWISE, "");
}

#[test]
fn a_half_message_is_delivered_only_if_it_is_committed() {
    let server = Server::serve(&NO_CHECKS);
    let shell = Shell(server.nameserver());
    half(shell, "a", "commit");
    half(shell, "b", "rollback");
    let [c, d, _] = ["c", "d", "e"].map(|body| half(shell, body, "pending"));
    shell.text("send orders f --transaction pending");
    assert_eq!(delivered(shell), ["a"]);

    assert_eq!(shell.column("transaction list --producer-group shop", "body"), ["c", "d", "e"]);
    assert_eq!(shell.column("transaction list --key d", "body"), ["d"]);
    let other = &shell.json("transaction list --producer-group apogee-cli")[0];
    let row = format!("{} apogee-cli orders pending 0 {} -", text(other, "id"), text(other, "stored_at"));
    assert!(has_row(&shell.text("transaction list --state pending"), &row));
    assert_eq!(shell.text("transaction list --state parked"), "No transactions.\n");

    assert_eq!(
        shell.text("transaction rollback --parked --producer-group shop"),
        "0 transactions rolled back.\n"
    );
    shell.fails(&format!("transaction commit {} --producer-group other", text(&c, "offset_id")), "1 failed");
    let report = shell.text(&format!("transaction commit {}", text(&c, "id")));
    assert!(has_row(&report, &format!("{} committed", text(&c, "id"))), "{report}");
    shell.text(&format!("transaction rollback {} --producer-group shop", text(&d, "offset_id")));
    shell.text("transaction commit --key e");
    assert_eq!(delivered(shell), ["a", "c", "e"]);
    assert_eq!(shell.column("transaction list", "body"), ["f"]);
    shell.fails("transaction commit", "required");
    shell.fails("transaction commit --parked", "--producer-group");
}

#[test]
fn an_outcome_may_be_repeated_but_not_reversed() {
    let server = Server::serve(&NO_CHECKS);
    let shell = Shell(server.nameserver());
    let sent = half(shell, "a", "pending");
    for _ in 0..2 {
        shell.text(&format!("transaction commit {}", text(&sent, "offset_id")));
    }
    let reversed = shell.pipe(b"", &format!("transaction rollback {}", text(&sent, "offset_id")));
    reversed.failed("1 failed; 0 transactions rolled back");
    assert!(String::from_utf8_lossy(&reversed.stdout).contains("(code 605)"));
    assert_eq!(delivered(shell), ["a"]);
}

#[test]
fn a_key_that_fits_two_transactions_settles_neither() {
    let server = Server::serve(&NO_CHECKS);
    let shell = Shell(server.nameserver());
    let tries = [(); 2].map(|()| half(shell, "a", "pending"));
    let refused = shell.pipe(b"", "transaction commit --key a");
    refused.failed("1 failed");
    let report = String::from_utf8_lossy(&refused.stdout);
    assert!(tries.iter().all(|half| report.contains(text(half, "offset_id"))), "{report}");
    assert_eq!(shell.column("transaction list", "state"), ["pending", "pending"]);
}

#[test]
fn a_late_commit_is_published_or_dismissed_and_a_late_rollback_only_dismissed() {
    let server = Server::serve(&NO_CHECKS);
    let shell = Shell(server.nameserver());
    for (body, first, late) in [
        ("wanted", "rollback", COMMITTED),
        ("unwanted", "rollback", COMMITTED),
        ("gone", "commit", ROLLED_BACK),
    ] {
        end_late(&server, &half(shell, body, first), late);
    }
    assert_eq!(shell.column("transaction list --state late-commit", "body"), ["wanted", "unwanted"]);
    assert_eq!(shell.column("transaction list --state late-rollback", "body"), ["gone"]);

    shell.fails("transaction rollback --key gone", "1 failed");
    for command in ["commit --key wanted", "rollback --key unwanted", "commit --key gone"] {
        shell.text(&format!("transaction {command}"));
    }
    assert_eq!(delivered(shell), ["gone", "wanted"]);
    assert_eq!(shell.text("transaction list"), "No transactions.\n");
}

#[test]
fn parked_transactions_are_checked_again_on_request() {
    let flags = "--transaction-check-delay 50ms --transaction-check-interval 50ms --transaction-max-checks 2";
    let server = Server::serve(&flags.split(' ').collect::<Vec<_>>());
    let (shell, runtime) = (Shell(server.nameserver()), Runtime::new().unwrap());
    let (verdict, answer) = tokio::sync::watch::channel(Verdict::Unknown);
    let _producer = runtime.block_on(async {
        let client = apogee_client::connect(server.nameserver()).await.unwrap();
        shell.text("topic create orders");
        client
            .producer("orders")
            .checker("shop", move |_| std::future::ready(*answer.borrow()))
            .await
            .unwrap()
    });
    shell.text("send orders a b c --producer-group shop --transaction pending");
    wait_until("all to be parked", || shell.json("transaction list --state parked").len() == 3);
    let parked = &shell.json("transaction list")[0];
    assert_eq!((&parked["checks"], &parked["next_check_at"]), (&2.into(), &Value::Null));
    assert!(shell.text(&format!("transaction rollback {}", text(parked, "id"))).contains("rolled back"));

    verdict.send_replace(Verdict::Commit);
    assert_eq!(shell.json("transaction recheck --parked --producer-group shop").len(), 2);
    wait_until("the checks to commit them", || delivered(shell) == ["b", "c"]);
}
