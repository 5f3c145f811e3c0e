//! Options of topics, groups and consumers that a broker acts on.

use apogee_common::remoting::request;

use crate::Shell;
use crate::support::{Server, wait_until};
use crate::wire::{self, Wire};

#[test]
fn an_sql_filter_selects_by_property_and_a_mistake_in_it_is_refused() {
    let server = Server::serve(&[]);
    let shell = Shell(server.nameserver());
    for (body, total) in [("small", 5), ("large", 500)] {
        shell.text(&format!("send orders {body} --key k --property total={total}"));
    }
    assert_eq!(shell.text("consume orders --sql total~>~100 --count 1"), "large\n");
    shell.fails("consume orders --sql total~>~1~ADN~b~=~2", "ADN");
    shell.fails("consume orders --sql total~>~1 --tag paid", "cannot be used with");
}

#[test]
fn an_orderly_consumer_holds_the_lock_of_its_queue() {
    let server = Server::serve(&[]);
    let shell = Shell(server.nameserver());
    shell.text("topic create orders --queues 1");
    shell.text("send orders first");
    let consumer = shell.start("consume orders --group billing --ordered", b"", None);
    wait_until("the line", || consumer.read("stdout") == "first\n");
    let lock = r#"{"consumerGroup":"billing","clientId":"other",
                   "mqSet":[{"brokerName":"broker-a","topic":"orders","queueId":0}]}"#;
    let reply =
        Wire::to(server.broker()).ok(apogee_common::remoting::Command::request(request::LOCK).body(lock));
    assert_eq!(reply.body, r#"{"lockOKMQSet":[]}"#);
}

#[test]
fn a_topic_with_deduplicate_stores_a_repeated_send_once() {
    let server = Server::serve(&[]);
    let (shell, mut wire) = (Shell(server.nameserver()), Wire::to(server.broker()));
    let mut send_twice = |id: &str| {
        for _ in 0..2 {
            wire.ok(wire::send("orders", 0, "paid").field("i", format_args!("UNIQ_KEY\u{1}{id}\u{2}")));
        }
        shell.json("topic show orders")[0]["messages"].clone()
    };
    shell.text("topic create orders --attribute deduplicate=true");
    assert_eq!(send_twice("one"), 1);
    shell.text("topic update orders --attribute deduplicate=false");
    assert_eq!(send_twice("two"), 3);
}

#[test]
fn a_strict_group_refuses_a_member_that_disagrees() {
    let server = Server::serve(&[]);
    let shell = Shell(server.nameserver());
    shell.text("group create billing --attribute strict.subscriptions=true");
    shell.text("send orders first --tag paid");
    let member = shell.start("consume orders --group billing --tag paid", b"", None);
    wait_until("the line", || member.read("stdout") == "first\n");
    let newcomer = shell.start("consume orders --group billing --tag shipped", b"", None);
    wait_until("the refusal", || newcomer.read("stderr").contains("(code 16)"));
    assert_eq!(shell.json("group show billing")[0]["members"].as_array().unwrap().len(), 1);
}

#[test]
fn an_attribute_that_would_not_be_honoured_is_refused() {
    let server = Server::serve(&[]);
    let shell = Shell(server.nameserver());
    shell.text("topic create orders --attribute cleanup.policy=DELETE --attribute team=shop");
    for (attribute, cause) in [
        ("cleanup.policy=COMPACTION", "no compacted topics"),
        ("reserve.time=48", "the broker's `retention`"),
        ("retention.ms=1000", "the broker's `retention`"),
        ("apogee.archive=true", "is reserved"),
    ] {
        shell.fails(&format!("topic update orders --attribute {attribute}"), cause);
    }
}
