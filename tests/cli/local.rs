//! `apogee cluster local`.

use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{Server, signal, wait_for, wait_until};
use crate::{Running, Shell, text};

/// The command, and its first line.
fn start(data_dir: &Path) -> (Running, Value) {
    let command = format!("cluster local --port 0 --json --data-dir {}", data_dir.display());
    let mut running = Shell("").start(&command, b"", None);
    let ready = wait_for("the cluster to be ready", || {
        assert!(running.child.try_wait().unwrap().is_none(), "{}", running.read("stderr"));
        lines(&running).into_iter().next()
    });
    (running, ready)
}

fn lines(running: &Running) -> Vec<Value> {
    running.read("stdout").lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn nodes(ready: &Value) -> &[Value] {
    ready["nodes"].as_array().unwrap()
}

fn signal_node(node: &Value, signal: Signal) {
    kill_process(Pid::from_raw(node["pid"].as_i64().unwrap() as i32).unwrap(), signal).unwrap();
}

/// One that has died has no command line, even before it is reaped.
fn is_running(node: &Value) -> bool {
    std::fs::read(format!("/proc/{}/cmdline", node["pid"])).is_ok_and(|line| !line.is_empty())
}

#[test]
fn a_local_cluster_restarts_a_node_keeps_its_data_and_leaves_no_process() {
    let home = tempfile::tempdir().unwrap();
    let (running, ready) = start(home.path());
    let shell = Shell(text(&ready, "nameserver"));
    assert_eq!(nodes(&ready).iter().filter(|node| Path::new(text(node, "log")).exists()).count(), 6);
    assert_eq!(shell.text("doctor"), "All is well. Examined broker-a.\n");
    shell.fails(&format!("cluster local --port 0 --data-dir {}", home.path().display()), "is in use");
    shell.text("send orders before --key k");

    let status = shell.json("cluster status").remove(0);
    let master = status["sets"][0]["replicas"].as_array().unwrap().iter().find(|it| it["state"] == "master");
    let master = nodes(&ready).iter().find(|node| node["address"] == master.unwrap()["address"]).unwrap();
    signal_node(master, Signal::KILL);
    shell.text("send orders after --key k");
    let [_, exited, back] = wait_for("the node to be back", || <[Value; 3]>::try_from(lines(&running)).ok());
    assert_eq!(
        [&exited["name"], &exited["pid"], &back["name"]],
        [&master["name"], &Value::Null, &master["name"]]
    );
    assert!(is_running(&back));
    signal(&running.child, Signal::INT);
    running.finish().text();
    assert!(!nodes(&ready).iter().chain([&back]).any(is_running));

    let (running, ready) = start(home.path());
    assert_eq!(Shell(text(&ready, "nameserver")).text("consume orders --count 2"), "before\nafter\n");
    signal_node(&nodes(&ready)[5], Signal::STOP);
    signal(&running.child, Signal::KILL);
    wait_until("the nodes to die with their parent", || !nodes(&ready).iter().any(is_running));
}

#[test]
fn a_port_that_is_taken_is_named_with_the_fix() {
    let (server, home) = (Server::serve(&[]), tempfile::tempdir().unwrap());
    let (_, port) = server.nameserver().rsplit_once(':').unwrap();
    let command = format!("cluster local --port {port} --data-dir {}", home.path().display());
    Shell("").fails(&command, &format!("cannot listen on port {port} (stop what is there"));
}
