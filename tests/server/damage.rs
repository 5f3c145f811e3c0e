//! Damage to real files, and the `store` commands that deal with it.

use std::fs;
use std::os::unix::fs::FileExt;

use apogee_common::remoting::response;

use crate::support::{Server, apogee};
use crate::wire::{Wire, bodies, number, pull, send};

/// The exit code, and all that it printed.
fn store(server: &Server, args: &[&str]) -> (i32, String) {
    let output = apogee().arg("store").args(args).arg("--data-dir").arg(server.data_dir()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn damage_is_reported_never_served_and_salvaged_with_every_later_offset_kept() {
    let mut server = Server::serve(&[]);
    let mut wire = Wire::to(server.broker());
    ["placed", "paid in full", "shipped"].iter().for_each(|body| drop(wire.ok(send("orders", 0, *body))));
    // The broker rewrites the log's last block as it goes on, which would undo the damage.
    wire.ok(send("filler", 0, vec![0; 8192]));
    assert!(store(&server, &["verify"]).1.contains("in use"));
    server.terminate();
    let (code, said) = store(&server, &["verify"]);
    assert!(code == 0 && said.starts_with("4 messages"), "{said}");
    assert_eq!(store(&server, &["dump", "--json"]).1.matches(r#""kind":"message""#).count(), 4);

    server.restart();
    let path = server.data_dir().join("commitlog/00000000000000000000.log");
    let at = fs::read(&path).unwrap().windows(12).position(|bytes| bytes == b"paid in full").unwrap();
    fs::OpenOptions::new().write(true).open(&path).unwrap().write_all_at(b"free", at as u64).unwrap();
    let mut wire = Wire::to(server.broker());
    assert_eq!(bodies(&wire.ok(pull("orders", 0, 0, "*"))), [(0, "placed".into())]);
    wire.refused(
        pull("orders", 0, 1, "*"),
        response::SYSTEM_ERROR,
        "00000000000000000000.log is damaged at position",
    );

    server.terminate();
    assert!(server.try_restart().is_err() && server.log().contains("apogee store salvage"));
    assert_eq!(store(&server, &["verify"]).0, 1);
    let (code, said) = store(&server, &["salvage"]);
    assert!(
        code == 0 && said.lines().any(|line| line.split_whitespace().eq(["orders", "0", "1", "1", "1"])),
        "{said}"
    );
    assert_eq!(store(&server, &["verify"]).0, 0);

    server.restart();
    let mut wire = Wire::to(server.broker());
    assert_eq!(wire.read_queue("orders", 0), [(0, "placed".into()), (2, "shipped".into())]);
    assert_eq!(number(&wire.ok(send("orders", 0, "delivered")), "queueOffset"), 3);
}
