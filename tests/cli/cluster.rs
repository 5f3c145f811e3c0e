//! `apogee cluster`, on nameservers and sets that grow, shrink, fail and are upgraded.

use std::fs;

use apogee_common::remoting::control::{ClusterStatus, SetStatus};
use serde_json::{Value, json};

use crate::doctor::findings;
use crate::support::cluster::{Nodes, SET, master_of};
use crate::support::{Server, wait_until};
use crate::{Shell, has_row};

const NEXT_LEVEL: (&str, &str) = ("APOGEE_PRETEND_LEVEL", "2");

fn master_address(set: &SetStatus) -> String {
    master_of(set).map(|master| master.node.address.clone()).unwrap_or_default()
}

fn wait_for_voters(nodes: &Nodes, count: usize) -> ClusterStatus {
    nodes.wait_for("the nameservers to vote", |status| {
        let all_vote = status.nameservers.iter().all(|node| ["leader", "follower"].contains(&&*node.state));
        (status.problem.is_none() && all_vote && status.nameservers.len() == count).then_some(status)
    })
}

/// Doctor's findings, as the check and the subject of each.
fn wait_for_findings(shell: Shell, expected: &[(&str, &str)]) {
    let expected: Vec<_> = expected.iter().map(|(check, subject)| json!([check, subject, []])).collect();
    wait_until(&format!("doctor to find {expected:?}"), || findings(shell) == expected);
}

/// For an order that is refused until the nameservers have noticed something.
fn once_allowed(shell: Shell, command: &str) {
    wait_until(command, || shell.pipe(b"", command).code == Some(0));
}

#[test]
fn status_shows_a_set_and_a_handover_moves_its_master() {
    let nodes = Nodes::start(1, 3, &[]);
    let shell = Shell(&nodes.peers);
    let before = nodes.wait_in_sync(SET, 3);
    let text = shell.text("cluster status");
    for row in
        ["Feature level 1", "In sync 3 of 3; sends need 2", &format!("Master {}", master_address(&before))]
    {
        assert!(has_row(&text, row), "{text}");
    }
    assert!(before.replicas.iter().all(|replica| text.contains(&replica.node.id)), "{text}");
    let printed = shell.json("cluster status").remove(0);
    assert_eq!(json!(serde_json::from_value::<ClusterStatus>(printed.clone()).unwrap()), printed);
    assert_eq!(shell.text("doctor"), "All is well. Examined broker-a.\n");

    shell.text("send orders first --key k");
    assert_eq!(shell.json("cluster handover")[0]["changed"], true);
    let moved = nodes.wait_in_sync(SET, 3);
    assert!(moved.epoch > before.epoch && moved.master != before.master, "{moved:?}");
    shell.text(&format!("cluster handover {SET} --to {}", master_address(&before)));
    assert_eq!(nodes.wait_in_sync(SET, 3).master, before.master);
    shell.text("send orders second --key k");
    assert_eq!(shell.text("consume orders --count 2"), "first\nsecond\n");
    shell.fails("cluster handover broker-z", "broker-z");
    shell.fails("cluster handover --to 0123456789abcdef", "0123456789abcdef");
    shell.fails("cluster share broker-z", "choose from broker-a");
}

#[test]
fn a_lone_serve_grows_into_a_cluster_with_its_data_and_can_then_be_lost() {
    let server = Server::serve(&[]);
    let first = server.nameserver().to_owned();
    Shell(&first).text("send orders read unread --key k");
    Shell(&first).text("consume orders --group billing --count 1");
    Shell(&first).text("send orders later --delay 1h");
    let mut nodes = Nodes::joining(&[&first.replace("127.0.0.1", "localhost")], 2);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    nodes.brokers.push(server);
    wait_for_voters(&nodes, 3);
    nodes.add_broker(SET, &[]);
    nodes.add_broker(SET, &[]);
    nodes.wait_in_sync(SET, 3);
    nodes.brokers[0].kill();
    nodes.master(SET);
    assert_eq!(shell.text("consume orders --group billing --count 1"), "unread\n");
    assert_eq!(shell.column("timer list orders", "body"), ["later"]);
}

#[test]
fn a_set_is_added_shared_drained_and_removed() {
    let mut nodes = Nodes::start(1, 1, &[]);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    shell.text("topic create orders --queues 2 --attribute deduplicate=true");
    shell.text("topic create archive --queues 3 --writable false");
    shell.text("topic create refunds --queues 5 --attribute message.type=FIFO");
    shell.text("group create billing --max-retries 3 --retry-policy 1s,5s --attribute team=money");
    shell.text("send orders old");
    nodes.add_broker("broker-b", &[]);
    nodes.wait_in_sync("broker-b", 1);
    shell.fails("cluster handover", "name one of broker-a, broker-b");

    // An update leaves out the set that lacks the topic, and a create gives it the same settings.
    assert_eq!(shell.json("topic update refunds --queues 4")[0]["sets"], json!({ "broker-a": 4 }));
    assert_eq!(shell.json("topic create refunds")[0]["sets"], json!({ "broker-a": 4, "broker-b": 4 }));
    let shared = json!({ "set": "broker-b", "topics": ["archive", "orders"], "groups": ["billing"] });
    assert_eq!(shell.json("cluster share broker-b"), [shared]);
    assert!(shell.text("cluster share broker-b").contains("already has every"));
    assert_eq!(shell.json("topic show orders")[0]["messages"], 1);

    shell.text("cluster drain broker-a");
    nodes.wait_for_set(SET, "the drain", |set| set.draining);
    let began = std::time::Instant::now();
    shell.text("topic update orders --attribute owner=shop");
    assert!(began.elapsed().as_secs() < 5, "it waited for a permission that the route cannot show");
    shell.text("group update billing --max-retries 4");
    assert_eq!(shell.column("send orders new new new new", "set"), ["broker-b"; 4]);
    shell.text("cluster drain broker-a --undo");
    wait_until("a send to broker-a", || shell.column("send orders again", "set") == ["broker-a"]);
    shell.text("cluster drain broker-a");

    shell.text("group reset billing orders --to earliest");
    let refusal = shell.pipe(b"", "cluster remove broker-a");
    ["billing", "orders"].iter().for_each(|name| refusal.failed(name));
    let count = &shell.json("topic show orders")[0]["messages"];
    shell.text(&format!("consume orders --group billing --count {count}"));
    shell.text("cluster remove broker-a");
    nodes.wait_for("broker-a to go", |status| status.sets.iter().all(|set| set.name != SET).then_some(()));

    let topic = |name: &str, queues: u32, writable: bool, attributes: Value| {
        let sets = json!({ "broker-b": queues });
        json!({ "name": name, "sets": sets, "readable": true, "writable": writable, "attributes": attributes })
    };
    let topics = json!([
        topic("archive", 3, false, json!({})),
        topic("orders", 2, true, json!({ "deduplicate": "true", "owner": "shop" })),
        topic("refunds", 4, true, json!({ "message.type": "FIFO" })),
    ]);
    assert_eq!(shell.json("topic list"), [topics]);
    let group = shell.json("group show billing").remove(0);
    assert_eq!(
        [&group["max_retries"], &group["retry_policy"], &group["attributes"]],
        [&json!(4), &json!("1s,5s"), &json!({ "team": "money" })]
    );
    shell.text("send orders unread");
    shell.fails("cluster remove broker-b", "broker-b");
    shell.text("cluster remove broker-b --force");
    assert!(shell.text("cluster status").contains("There is no set"));
}

#[test]
fn a_slave_is_replaced_with_an_empty_disk_and_another_is_removed() {
    let mut nodes = Nodes::start(1, 3, &[]);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    shell.text("send orders kept");
    let master = nodes.master(SET);
    let [emptied, removed] = [1, 2].map(|step| (master + step) % 3);
    let [emptied_at, removed_at] = [emptied, removed].map(|index| nodes.brokers[index].broker().to_owned());

    shell.fails(&format!("cluster remove-replica {SET} {removed_at}"), &removed_at);
    nodes.brokers[removed].kill();
    wait_for_findings(shell, &[("replica-down", &removed_at)]);
    shell.text(&format!("cluster remove-replica {SET} {removed_at}"));
    nodes.wait_for_set(SET, "two replicas", |set| set.replicas.len() == 2);

    let old_ids: Vec<_> = nodes.wait_in_sync(SET, 2).replicas.into_iter().map(|it| it.node.id).collect();
    nodes.brokers[emptied].kill();
    fs::remove_dir_all(nodes.brokers[emptied].data_dir()).unwrap();
    nodes.brokers[emptied].restart();
    let set = nodes.wait_for_set(SET, "the new replica", |set| {
        set.replicas.iter().any(|replica| replica.in_sync && !old_ids.contains(&replica.node.id))
    });
    for old in set.replicas.iter().filter(|replica| replica.node.state == "down") {
        shell.text(&format!("cluster remove-replica {SET} {}", old.node.id));
    }
    wait_for_findings(shell, &[]);
    nodes.brokers[master].kill();
    nodes.wait_for_set(SET, "the new replica to take over", |set| master_address(set) == emptied_at);
    assert_eq!(shell.text("consume orders --count 1"), "kept\n");
}

#[test]
fn a_nameserver_is_replaced_with_an_empty_disk_and_another_is_removed() {
    let mut nodes = Nodes::start(3, 2, &[]);
    let addresses: Vec<_> = nodes.nameservers.iter().map(|it| it.nameserver().to_owned()).collect();
    let (shell, through_last) = (Shell(&addresses[0]), Shell(&addresses[2]));
    let before = wait_for_voters(&nodes, 3);
    nodes.nameservers[0].kill();
    wait_for_findings(through_last, &[("nameserver-down", &addresses[0])]);
    fs::remove_dir_all(nodes.nameservers[0].data_dir()).unwrap();
    nodes.nameservers[0].restart();
    let old = before.nameservers.iter().find(|node| node.address == addresses[0]).unwrap();
    nodes.wait_for("the old one to go", |now| now.nameservers.iter().all(|it| it.id != old.id).then_some(()));
    wait_for_voters(&nodes, 3);

    // From here on, nothing is decided without the new one.
    nodes.nameservers[1].kill();
    once_allowed(shell, &format!("cluster remove-nameserver {}", addresses[1]));
    wait_for_voters(&nodes, 2);
    nodes.wait_in_sync(SET, 2);
    let master = nodes.master(SET);
    nodes.brokers[master].kill();
    nodes.master(SET);
    shell.text("send orders hello");

    nodes.nameservers[2].kill();
    wait_until("doctor to miss the majority", || findings(shell).iter().any(|it| it[0] == "no-majority"));
    assert!(shell.text("cluster status").contains("Problem"));
    shell.text("send orders still");
}

#[test]
fn a_forced_election_first_says_what_may_be_lost() {
    let mut nodes = Nodes::start(1, 2, &[]);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    shell.text("send orders kept --key k");
    let master = nodes.master(SET);
    let stale = nodes.brokers[1 - master].broker().to_owned();
    nodes.brokers[1 - master].kill();
    shell.text("send orders lost --key k");
    nodes.brokers[master].kill();
    nodes.brokers[1 - master].restart();
    wait_until("doctor to say why there is no master", || {
        let found = findings(shell);
        [json!(["set-unavailable", SET, []]), json!(["replica-out-of-sync", stale, []])]
            .iter()
            .all(|finding| found.contains(finding))
    });

    let preview = shell.pipe(b"", &format!("cluster elect {SET}"));
    preview.failed("repeat this with --force");
    assert!(String::from_utf8_lossy(&preview.stdout).contains("lost"), "{:?}", preview.stdout);
    nodes.wait_for_set(SET, "no master", |set| set.master.is_none());
    shell.text(&format!("cluster elect {SET} --to {stale} --force"));
    shell.text("send orders new --key k");
    assert_eq!(shell.text("consume orders --count 2"), "kept\nnew\n");
    nodes.brokers[master].restart();
    nodes.wait_in_sync(SET, 2);
    shell.text("cluster handover");
    assert_eq!(shell.text("consume orders --count 2"), "kept\nnew\n");
}

#[test]
fn a_set_prefers_a_zone_for_its_master_and_needs_a_second_one_for_sends() {
    let mut nodes = Nodes::of_nameservers(1);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    for zone in ["west", "east", "east"] {
        nodes.add_broker(SET, &["--zone", zone, "--master-zone", "east", "--min-zones", "2"]);
    }
    nodes.wait_for_set(SET, "a master in the east", |set| {
        set.replicas.iter().filter(|replica| replica.in_sync).count() == 3
            && master_of(set).is_some_and(|master| master.zone.as_deref() == Some("east"))
    });
    let text = shell.text("cluster status");
    assert!(has_row(&text, "In sync 3 of 3; sends need 2, in 2 zones") && text.contains("west"), "{text}");
    shell.text("send orders hello");

    nodes.brokers[0].kill();
    nodes.wait_for_set(SET, "its problem", |set| set.problem.as_ref().is_some_and(|it| it.contains("zone")));
    let mut waiting = shell.start("send orders waits", b"", None);
    wait_until("doctor to see it", || findings(shell).contains(&json!(["set-unavailable", SET, []])));
    assert!(waiting.child.try_wait().unwrap().is_none(), "{}", waiting.read("stderr"));
    nodes.brokers[0].restart();
    waiting.finish().text();
}

#[test]
fn an_older_binary_can_return_until_the_level_is_finalized() {
    let mut nodes = Nodes::start(1, 2, &[]);
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    let restart = |server: &mut Server, env: &[_]| {
        server.env = env.into();
        server.restart();
    };
    let wait_for_levels = |nodes: &Nodes, upgraded: usize| {
        nodes.wait_for("the nodes to be back", |status| {
            let replicas = status.sets.iter().flat_map(|set| &set.replicas).filter(|it| it.in_sync);
            let all = status.nameservers.iter().chain(replicas.map(|replica| &replica.node));
            let levels: Vec<_> = all.filter_map(|node| node.max_feature_level).collect();
            let count = levels.iter().filter(|level| **level == 2).count();
            (status.problem.is_none() && (levels.len(), count) == (3, upgraded))
                .then_some(status.feature_level)
        })
    };
    restart(&mut nodes.nameservers[0], &[NEXT_LEVEL]);
    restart(&mut nodes.brokers[0], &[NEXT_LEVEL]);
    wait_for_levels(&nodes, 2);
    shell.fails("cluster finalize", nodes.brokers[1].broker());
    restart(&mut nodes.brokers[1], &[NEXT_LEVEL]);
    assert_eq!(wait_for_levels(&nodes, 3), 1);
    for (env, upgraded) in [(&[][..], 2), (&[NEXT_LEVEL], 3)] {
        restart(&mut nodes.brokers[1], env);
        assert_eq!(wait_for_levels(&nodes, upgraded), 1);
    }

    assert_eq!(shell.json("cluster finalize")[0]["changed"], true);
    assert_eq!(wait_for_levels(&nodes, 3), 2);
    assert_eq!(shell.json("cluster finalize")[0]["changed"], false);
    nodes.brokers[1].env.clear();
    let address = nodes.brokers[1].broker().to_owned();
    if nodes.brokers[1].try_restart().is_ok() {
        wait_for_findings(shell, &[("replica-refused", &address)]);
    }
    wait_until("its log to say why", || nodes.brokers[1].log().contains("level 2"));
    shell.text("send orders hello");
}

#[test]
fn sharing_is_refused_while_another_set_has_no_master() {
    let mut nodes = Nodes::start(1, 1, &[]);
    nodes.add_broker("broker-b", &[]);
    nodes.wait_in_sync("broker-b", 1);
    nodes.brokers[0].kill();
    nodes.wait_for_set(SET, "it to have no master", |set| set.master.is_none());
    Shell(&nodes.peers).fails("cluster share broker-b", "`broker-a` has no master");
}

#[test]
fn a_peer_that_has_made_a_group_of_its_own_is_reported() {
    let [mut one, other] = [(); 2].map(|()| Server::start_nameserver(&[]));
    let peers = format!("{},{}", one.nameserver(), other.nameserver());
    let address = one.nameserver().to_owned();
    let shell = Shell(&address);
    wait_until("it to be a group", || shell.json("cluster status")[0]["problem"].is_null());
    one.args.extend(["--peers".into(), peers]);
    one.restart();
    let expected = format!("{} is in another group", other.nameserver());
    wait_until("the problem", || shell.text("cluster status").contains(&expected));
    assert!(findings(shell).contains(&json!(["nameservers-split", "nameservers", []])));
}
