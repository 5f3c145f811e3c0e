//! The nameserver, with brokers that come and go.

use apogee_common::remoting::{Command, request};
use rustix::process::Signal;

use crate::support::{Server, wait_until};
use crate::wire::{Wire, create_topic, send};

#[test]
fn a_topic_is_routable_everywhere_by_the_time_its_creation_is_answered() {
    let nameservers = [Server::start_nameserver(&[]), Server::start_nameserver(&[])];
    let broker = Server::start_broker(
        "a",
        &format!("{};{}", nameservers[0].nameserver(), nameservers[1].nameserver()),
        &[],
    );
    let (mut wire, mut routes) =
        (Wire::to(broker.broker()), nameservers.each_ref().map(|server| Wire::to(server.nameserver())));
    for number in 0..20 {
        let topic = format!("topic-{number}");
        wire.ok(if number % 2 == 0 { create_topic(&topic, 1) } else { send(&topic, 0, "first use") });
        routes.iter_mut().for_each(|nameserver| assert_eq!(nameserver.route(&topic), [broker.broker()]));
        wire.ok(Command::request(request::DELETE_TOPIC).field("topic", &topic));
        routes.iter_mut().for_each(|nameserver| assert!(nameserver.route(&topic).is_empty()));
    }
}

#[test]
fn routes_follow_a_restarted_nameserver_and_brokers_that_die_or_freeze() {
    let mut nameserver = Server::start_nameserver(&[]);
    let [mut a, b] = ["a", "b"].map(|name| Server::start_broker(name, nameserver.nameserver(), &[]));
    [&a, &b].iter().for_each(|broker| drop(Wire::to(broker.broker()).ok(create_topic("orders", 1))));
    nameserver.kill();
    Wire::to(a.broker()).ok(send("orders", 0, "with no nameserver"));
    nameserver.restart();

    let mut wire = Wire::to(nameserver.nameserver());
    wait_until("both brokers", || wire.route("orders") == [a.broker(), b.broker()]);
    a.kill();
    wait_until("the dead broker to go", || wire.route("orders") == [b.broker()]);
    b.signal(Signal::STOP);
    wait_until("the frozen broker to expire", || wire.route("orders").is_empty());
    b.signal(Signal::CONT);
    wait_until("it to return", || wire.route("orders") == [b.broker()]);
}

#[test]
fn a_broker_with_another_log_cannot_take_a_name_that_is_in_use_and_is_left_untouched() {
    let (first, elsewhere) = (Server::serve(&[]), Server::start_nameserver(&[]));
    let mut other = Server::start_broker("broker-a", elsewhere.nameserver(), &[]);
    Wire::to(other.broker()).ok(send("orders", 0, "only here"));
    other.terminate();
    let segment = other.data_dir().join("commitlog/00000000000000000000.log");
    let before = std::fs::read(&segment).unwrap();
    let mut second = Server::start_broker("broker-a", first.nameserver(), &[]);
    second.kill();
    std::fs::remove_dir_all(second.data_dir()).unwrap();
    std::fs::rename(other.data_dir(), second.data_dir()).unwrap();
    second.restart();
    wait_until("the refusal", || second.log().contains("holds another log than that of the set `broker-a`"));
    assert_eq!(Wire::to(first.nameserver()).route("orders"), [""; 0]);
    second.terminate();
    assert!(std::fs::read(second.data_dir().join("commitlog/00000000000000000000.log")).unwrap() == before);
}

#[test]
fn old_clients_get_bare_broker_ids_and_new_ones_valid_json() {
    let server = Server::serve(&[]);
    for (version, id) in [(317, "0"), (401, "\"0\"")] {
        let mut request = Command::request(request::ROUTE).field("topic", "TBW102");
        request.header.envelope.version = version;
        let body = Wire::to(server.nameserver()).ok(request).body;
        let expected = format!(r#""brokerAddrs":{{{id}:"{}"}}"#, server.broker());
        assert!(str::from_utf8(&body).unwrap().contains(&expected), "{body:?}");
    }
}

#[test]
fn each_listener_gives_out_its_own_advertised_address() {
    let flags = [
        "--listen",
        "outside=127.0.0.1:0",
        "--nameserver-listen",
        "outside=127.0.0.1:0",
        "--advertise",
        "outside=192.0.2.7:31000",
    ];
    let server = Server::serve(&flags);
    let [outside_nameserver, outside_broker] =
        ["nameserver", "broker"].map(|role| server.ready()[role][1].as_str().unwrap().to_owned());
    let id = Wire::to(&outside_broker).ok(send("orders", 0, "a")).header.text("msgId").unwrap().to_owned();
    assert_eq!(&id[..16], "C000020700007918");
    assert_eq!(Wire::to(&outside_nameserver).route("orders"), ["192.0.2.7:31000"]);
    assert_eq!(Wire::to(server.nameserver()).route("orders"), [server.broker()]);
}
