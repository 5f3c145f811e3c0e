//! `apogee dlq`, and deleting a group that has dead letters.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use apogee_common::message_id::parse_offset_id;
use apogee_common::record::{Record, system_flag};
use apogee_common::remoting::{Command, request};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::support::{Server, wait_until};
use crate::wire::{self, Wire};
use crate::{Shell, has_row, second_broker, text};

const ERROR: &str = "card \u{1b}[2J declined";

/// Fails one delivery as a consumer would. Level -1 makes a dead letter of it.
fn send_back(server: &Server, group: &str, offset_id: &str, level: i32) {
    let (_, position) = parse_offset_id(offset_id).unwrap();
    let request = Command::request(request::SEND_BACK).field("offset", position).field("group", group);
    Wire::to(server.broker()).ok(request.field("delayLevel", level).field("error", ERROR));
}

/// Sends a message, and makes it a dead letter of `billing`.
fn kill(server: &Server, words: &str) -> Value {
    let sent = Shell(server.nameserver()).json(&format!("send orders {words}")).remove(0);
    send_back(server, "billing", text(&sent, "offset_id"), -1);
    sent
}

fn start() -> Server {
    let server = Server::serve(&[]);
    Shell(server.nameserver()).text("group create billing --retry-policy 1ms,1h");
    server
}

#[test]
fn a_dead_letter_is_found_by_whatever_a_log_has_and_cannot_steer_the_terminal() {
    let server = start();
    let shell = Shell(server.nameserver());
    kill(&server, "other");
    let sent = &shell.json("send orders paid --key order-42 --tag card --property region=eu")[0];
    send_back(&server, "billing", text(sent, "offset_id"), 0);
    let retry = &shell.json("consume %RETRY%billing --count 1")[0];
    send_back(&server, "billing", text(retry, "offset_id"), -1);

    let letter = &shell.json("dlq list billing")[1];
    let expected = json!({
        "id": sent["id"], "owner": "billing", "topic": "orders", "failed_attempts": 2, "error": ERROR,
        "tag": "card", "keys": ["order-42"], "properties": { "region": "eu" }, "body": "paid",
    });
    assert!(expected.as_object().unwrap().iter().all(|(name, value)| letter[name] == *value), "{letter}");
    let (id, died) = (text(sent, "id"), text(letter, "stored_at"));
    let row = format!("{id} billing orders 2 {died} order-42 card \\u{{1b}}[2J declined");
    assert!(has_row(&shell.text("dlq list"), &row));

    for name in
        [id, "--key order-42"].into_iter().chain([sent, retry, letter].map(|it| text(it, "offset_id")))
    {
        assert_eq!(
            shell.json(&format!("dlq show billing {name}")),
            std::slice::from_ref(letter),
            "by {name}"
        );
    }
    let shown = shell.text(&format!("dlq show billing {id}"));
    assert!(has_row(&shown, "Error card \\u{1b}[2J declined") && has_row(&shown, "Body paid"), "{shown}");
    shell.fails("dlq show billing order-42", "found no dead letter with the id");
    for command in ["list biling", "export biling", "redrive biling --all"] {
        shell.fails(&format!("dlq {command}"), "the group `biling` does not exist");
    }
}

#[test]
fn a_redrive_reaches_its_group_alone_and_reports_each_result() {
    let server = start();
    let shell = Shell(server.nameserver());
    shell.text("group create shipping");
    shell.text("topic create orders");
    let [first, _] = ["first", "second"].map(|body| kill(&server, body));
    send_back(&server, "shipping", text(&first, "offset_id"), -1);

    let report = shell.pipe(b"", &format!("dlq redrive billing unknown {} --json", text(&first, "id")));
    report.failed("1 failed; 1 dead letter redriven");
    let results = serde_json::Deserializer::from_slice(&report.stdout).into_iter::<Value>().flatten();
    let results: Vec<_> = results.map(|result| json!([result["id"], result["ok"]])).collect();
    assert_eq!(results, [json!(["unknown", false]), json!([first["id"], true])]);

    assert_eq!(shell.text("consume %RETRY%billing --count 1"), "first\n");
    assert_eq!(shell.json("topic show orders")[0]["messages"], 2);
    assert_eq!(shell.column("dlq list billing", "body"), ["second"]);
    assert_eq!(shell.column("dlq list shipping", "body"), ["first"]);
}

#[test]
fn discarding_takes_only_what_is_named() {
    let server = start();
    let shell = Shell(server.nameserver());
    for words in ["a --key k", "b --key k", "c", "d"] {
        kill(&server, words);
    }
    shell.fails("dlq discard billing", "required");
    shell.fails("dlq discard billing --all --key k", "cannot be used with");
    shell.fails("dlq discard billing --key=", "is empty");
    shell.fails("dlq discard  --all", "is empty");
    assert!(shell.text("dlq discard billing --key k").ends_with("\n2 dead letters discarded.\n"));
    assert_eq!(shell.column("dlq list billing", "body"), ["c", "d"]);
    assert_eq!(shell.json("dlq discard billing --all").len(), 2);
    assert_eq!(shell.text("dlq list billing"), "No dead letters.\n");
    assert_eq!(shell.text("dlq discard billing --all"), "0 dead letters discarded.\n");
}

#[test]
fn redriving_all_takes_each_once_from_both_brokers_while_they_keep_failing() {
    const COUNT: usize = 3000;
    let server = Server::serve(&[]);
    let _second = second_broker(&server);
    let (shell, runtime) = (Shell(server.nameserver()), Runtime::new().unwrap());
    shell.pipe(&b"poison\n".repeat(COUNT), "send orders").text();
    let attempts = Arc::new(AtomicUsize::new(0));
    let _worker = runtime.block_on(async {
        let (client, attempts) =
            (apogee_client::connect(server.nameserver()).await.unwrap(), attempts.clone());
        let fail = move |_| std::future::ready(Err(attempts.fetch_add(1, Ordering::Relaxed)));
        client.consumer("orders").group("billing").max_attempts(1).handle(64, fail).await.unwrap()
    });
    let all_dead = |rounds| {
        wait_until("all to fail", || attempts.load(Ordering::Relaxed) >= rounds * COUNT);
        wait_until("all to be dead", || {
            shell.pipe(b"", "dlq list billing --count 1").stderr.contains(&format!("of {COUNT};"))
        });
    };
    all_dead(1);
    let ids = shell.column("dlq redrive billing --all", "id");
    assert_eq!((ids.len(), BTreeSet::from_iter(&ids).len()), (COUNT, COUNT));
    all_dead(2);

    let (reader, closed_pipe) = std::io::pipe().unwrap();
    drop(reader);
    let cut_short = shell.start("dlq discard billing --all", b"", Some(Stdio::from(closed_pipe))).finish();
    cut_short.failed("run it again for the rest");
}

#[test]
fn an_export_loses_nothing_even_of_what_cannot_be_read() {
    let server = start();
    let shell = Shell(server.nameserver());
    shell.text("topic create orders");
    for send in [
        wire::send("orders", 0, *b"\xFF\x00\n").field("h", 7).field("i", "a\u{1}b\u{2}WAIT\u{1}true\u{2}"),
        wire::send("orders", 0, "not zlib").field("f", system_flag::COMPRESSED),
    ] {
        send_back(&server, "billing", Wire::to(server.broker()).ok(send).header.get("msgId").unwrap(), -1);
    }
    let export = shell.pipe(b"", "dlq export billing");
    assert_eq!(export.stderr, "2 dead letters exported.\n");
    let lines: Vec<Value> = export.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [binary, broken] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!([&binary["body_base64"], &binary["flag"]], [&json!("/wAK"), &json!(7)]);
    assert_eq!(binary["properties"], json!({ "a": "b" }));
    assert_eq!(binary["system_properties"]["RETRY_TOPIC"], "orders");

    assert!(text(broken, "body_error").contains("decompressed"));
    let record = BASE64_STANDARD.decode(text(broken, "record_base64")).unwrap();
    let content = Record::decode(&mut &record[..]).unwrap().content;
    assert_eq!((content.body, content.system_flag & system_flag::COMPRESSED), (&b"not zlib"[..], 1));
    assert_eq!(shell.json("dlq list billing").len(), 2);
}

#[test]
fn a_group_is_not_deleted_with_dead_letters_unless_they_are_given_up() {
    let server = start();
    let shell = Shell(server.nameserver());
    assert_eq!(shell.text("timer list %RETRY%billing"), "No timers.\n");
    kill(&server, "dead");
    let waiting = &shell.json("send orders waiting")[0];
    send_back(&server, "billing", text(waiting, "offset_id"), 18);
    shell.fails("group delete billing", "has dead letters (1)");
    assert_eq!(shell.column("dlq list billing", "body"), ["dead"]);
    assert_eq!(shell.column("timer list %RETRY%billing", "body"), ["waiting"]);

    shell.text("group delete billing --discard-dead-letters");
    assert!(shell.json("dlq list").is_empty() && shell.json("timer list").is_empty());
    assert!(!shell.text("topic list --all").contains("billing"));

    shell.text("group create billing");
    kill(&server, "discarded");
    shell.text("dlq discard billing --all");
    shell.text("group delete billing");
}
