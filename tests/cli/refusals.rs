//! Commands against a stand-in that refuses what an Apogee broker under test would not.

use std::io::{Read, Write};
use std::net::TcpListener;

use apogee_common::remoting::{Command, Header, request, response};
use serde_json::{Value, json};

use crate::doctor::findings;
use crate::{Shell, has_row, wire};

/// A nameserver that lists itself as a broker, and as one knows none of Apogee's requests. It lives as long
/// as the test's process.
fn foreign_cluster() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let cluster = json!({ "brokerAddrTable": {
        "old": { "brokerName": "old", "brokerAddrs": { "0": address } },
        "orphan": { "brokerName": "orphan", "brokerAddrs": { "1": address } },
    } });
    let serve = |mut stream: std::net::TcpStream, cluster: Value| -> std::io::Result<()> {
        loop {
            let mut frame = vec![0; 4];
            stream.read_exact(&mut frame)?;
            frame.resize(4 + u32::from_be_bytes(frame[..].try_into().unwrap()) as usize, 0);
            stream.read_exact(&mut frame[4..])?;
            let mut header = Header::default();
            header.decode(&frame).unwrap();
            let reply = match header.envelope.code {
                request::CLUSTER_INFO => Command::response(response::SUCCESS).json(&cluster),
                request::MAX_OFFSET => Command::response(response::SUCCESS).field("offset", 0),
                request::ALL_GROUPS => Command::response(response::SUCCESS)
                    .json(&json!({ "subscriptionGroupTable": { "billing": {}, "huge": {} } })),
                request::GROUP_CONNECTIONS => Command::response(response::GROUP_OFFLINE),
                request::GROUP_STATS if header.get("consumerGroup") == Some("huge") => {
                    Command::response(response::INVALID_PARAMETER).remark("too many queues")
                }
                request::GROUP_STATS => {
                    Command::response(response::SUCCESS).json(&json!({ "offsetTable": {} }))
                }
                code => Command::unsupported(code),
            };
            stream.write_all(&wire::frame(&reply.answering(header.envelope)))?;
        }
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let cluster = cluster.clone();
            std::thread::spawn(move || serve(stream, cluster));
        }
    });
    address
}

#[test]
fn a_broker_that_is_not_apogee_is_named_as_the_reason() {
    let address = foreign_cluster();
    let shell = Shell(&address);
    for command in ["transaction list", "transaction commit ID", "timer list", "dlq redrive billing --all"] {
        shell.fails(command, "this needs an Apogee server");
    }
    assert_eq!(
        findings(shell),
        [json!(["no-master", "orphan", []]), json!(["broker-not-diagnosed", "old", []])]
    );
}

#[test]
fn a_group_whose_lag_is_refused_does_not_hide_the_others() {
    let address = foreign_cluster();
    let listed = Shell(&address).pipe(b"", "group list");
    listed.failed(&format!("the lag of `huge` is unknown: {address} refused: too many queues"));
    let table = String::from_utf8_lossy(&listed.stdout);
    assert!(has_row(&table, "billing 0 0") && has_row(&table, "huge 0 ?"), "{table}");
    Shell(&address).fails("group show huge", "too many queues");
}
