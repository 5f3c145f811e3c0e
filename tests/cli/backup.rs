//! `store backup` and `store restore`.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use apogee_common::message_id::parse_offset_id;

use crate::support::cluster::{Nodes, SET};
use crate::support::{Server, wait_until};
use crate::wire::{Wire, send};
use crate::{Shell, text};

fn back_up(broker: &Server, home: &tempfile::TempDir) -> String {
    let backup = home.path().join("backup").display().to_string();
    Shell("").text(&format!("store backup {backup} --data-dir {}", broker.data_dir().display()));
    backup
}

/// The command that gives a stopped broker the backup in place of its data.
fn restoring(backup: &str, broker: &mut Server) -> String {
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    format!("store restore {backup} --data-dir {}", broker.data_dir().display())
}

#[test]
fn a_set_that_is_lost_with_its_nameservers_is_started_again_from_a_backup_taken_under_load() {
    let (nodes, home) = (Nodes::start(1, 2, &["--segment-size", "64KiB"]), tempfile::tempdir().unwrap());
    let (master, shell) = (&nodes.brokers[nodes.master(SET)], Shell(&nodes.peers));
    shell.text("send reminders later --delay 1h");
    let (address, acknowledged, is_done) = (master.broker(), AtomicU64::new(0), AtomicBool::new(false));
    let (backup, before) = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut wire = Wire::to(address);
            for number in (0..100_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                wire.ok(send("orders", 0, format!("{number:01000}")));
                acknowledged.store(number + 1, Ordering::Relaxed);
            }
        });
        wait_until("several segments", || acknowledged.load(Ordering::Relaxed) > 200);
        let (before, backup) = (acknowledged.load(Ordering::Relaxed), back_up(master, &home));
        is_done.store(true, Ordering::Relaxed);
        (backup, before)
    });
    let position =
        |shell: Shell<'_>| parse_offset_id(text(&shell.json("send other one")[0], "offset_id")).unwrap().1;
    let (lost_position, old_epoch) = (position(shell), nodes.wait_in_sync(SET, 2).epoch);
    drop(nodes);

    let mut nodes = Nodes::of_nameservers(1);
    let mut first = Server::stopped(&["broker", "--name", SET, "--nameserver", &nodes.peers], &[]);
    let said = Shell("").text(&format!("store restore {backup} --data-dir {}", first.data_dir().display()));
    assert!(said.contains("needs no key"), "{said}");
    first.restart();
    nodes.brokers.push(first);
    nodes.wait_in_sync(SET, 1);
    nodes.add_broker(SET, &[]);
    assert!(nodes.wait_in_sync(SET, 2).epoch > old_epoch);
    nodes.brokers[0].kill();

    let (master, shell) = (&nodes.brokers[nodes.master(SET)], Shell(&nodes.peers));
    let orders = Wire::to(master.broker()).read_queue("orders", 0);
    assert!(orders.len() as u64 >= before);
    assert!((0..).zip(&orders).all(|(number, order)| *order == (number, format!("{number:01000}"))));
    assert_eq!(shell.json("timer list reminders").len(), 1);
    assert!(position(shell) > lost_position);
}

#[test]
fn a_restored_broker_is_elected_by_force_where_the_nameservers_still_know_its_set() {
    let (mut nodes, home) = (Nodes::start(1, 2, &[]), tempfile::tempdir().unwrap());
    let peers = nodes.peers.clone();
    let shell = Shell(&peers);
    shell.text("send orders kept --key k");
    let backup = back_up(&nodes.brokers[1 - nodes.master(SET)], &home);
    shell.text("send orders lost --key k");
    nodes.brokers[1].kill();
    shell.text(&restoring(&backup, &mut nodes.brokers[0]));
    nodes.brokers[0].restart();
    wait_until("the election", || shell.pipe(b"", &format!("cluster elect {SET} --force")).code == Some(0));
    shell.text("send orders new --key k");

    nodes.brokers[1].restart();
    nodes.wait_in_sync(SET, 2);
    shell.text("cluster handover");
    assert_eq!(shell.text("consume orders --count 2"), "kept\nnew\n");
}

#[test]
fn a_restore_says_that_it_needs_the_cluster_secret_and_checks_one_that_it_is_given() {
    let (mut server, home) =
        (Server::serve(&["--admin", "root", "--admin-password", "roots-own"]), tempfile::tempdir().unwrap());
    let nameserver = server.nameserver().to_owned();
    let shell = Shell(&nameserver);
    let is_known = || shell.pipe(b"", "user whoami --user root --password roots-own").code == Some(0);
    wait_until("the first admin", is_known);
    let (backup, [secret, other]) = (
        back_up(&server, &home),
        ["secret", "other"].map(|name| home.path().join(name).display().to_string()),
    );
    fs::copy(server.data_dir().join("cluster.secret"), &secret).unwrap();
    fs::write(&other, "the-secret-of-another-cluster").unwrap();

    let said = shell.text(&restoring(&backup, &mut server));
    assert!(said.contains("needs the cluster secret that it had, for 1 password or token"), "{said}");
    server.args = vec!["serve".into()];
    assert!(server.try_restart().is_err() && server.log().contains("this log has users"));
    let checking =
        |server: &mut Server, file| format!("{} --cluster-secret-file {file}", restoring(&backup, server));
    shell.fails(&checking(&mut server, &other), "does not open 1 of its 1");
    shell.text(&checking(&mut server, &secret));
    server.args = ["serve", "--cluster-secret-file", &secret].map(Into::into).into();
    server.restart();
    wait_until("the restored admin", is_known);
}

#[test]
fn nothing_is_overwritten_and_no_broker_starts_on_a_backup() {
    let (mut server, home, shell) = (Server::serve(&[]), tempfile::tempdir().unwrap(), Shell(""));
    Shell(server.nameserver()).text("send orders kept");
    let (backup, data) = (back_up(&server, &home), server.data_dir().display().to_string());
    shell.fails(&format!("store backup {backup} --data-dir {data}"), "is not empty");
    shell.fails(&format!("store restore {backup} --data-dir {data}"), "is not empty");
    shell.fails(&format!("store restore {data} --data-dir {backup}-2"), "holds no backup");
    assert!(shell.text(&format!("store verify --data-dir {backup}")).contains("1 message,"));

    server.kill();
    fs::remove_dir_all(&data).unwrap();
    fs::rename(&backup, &data).unwrap();
    assert!(server.try_restart().is_err() && server.log().contains("apogee store restore"));
}
