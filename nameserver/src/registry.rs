//! The registered brokers, and the routes that follow from them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use apogee_common::catalog::Queues;
use apogee_common::cluster::{BrokerIdentity, DEFAULT_LISTENER, Report};
use apogee_common::names::{
    AUTO_CREATE_TOPIC, NameError, RETRY_PREFIX, TRACE_TOPIC, check_group, check_node, reply_topic,
};
use apogee_common::remoting::bodies::{BrokerData, ClusterInfo, MASTER, QueueData, Route};

const MAX_BROKERS: usize = 10_000;
const MAX_TOPICS_PER_BROKER: usize = 1_000_000;

pub(crate) type ConnectionId = u64;

/// How a client reached this nameserver, which decides the addresses that it is given.
#[derive(Clone, Copy)]
pub(crate) struct Viewpoint<'a> {
    pub listener: &'a str,
    /// The address of ours that it dialled.
    pub local_ip: IpAddr,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("another broker, at {address}, is already registered as `{name}`; give each its own --name")]
    NameTaken { name: String, address: String },
    #[error("a broker has to register before it reports changes")]
    NotRegistered,
    #[error("a broker needs at least one address")]
    NoAddress,
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("a nameserver takes {MAX_BROKERS} brokers, of {MAX_TOPICS_PER_BROKER} topics each")]
    TooMany,
}

struct Registration {
    broker: BrokerIdentity,
    /// Where its connection came from.
    peer_ip: IpAddr,
    topics: HashMap<String, Queues>,
}

impl Registration {
    fn address(&self, from: Viewpoint<'_>) -> String {
        let addresses = &self.broker.addresses;
        let address =
            addresses.get(from.listener).or(addresses.get(DEFAULT_LISTENER)).or(addresses.values().next());
        let address = address.expect("a broker with no address is refused");
        match address.parse::<SocketAddr>() {
            // A broker on this very machine is wherever the client found us.
            Ok(any) if any.ip().is_unspecified() => {
                let is_here = self.peer_ip.is_loopback() || self.peer_ip.is_unspecified();
                SocketAddr::new(if is_here { from.local_ip } else { self.peer_ip }.to_canonical(), any.port())
                    .to_string()
            }
            _ => address.clone(),
        }
    }

    /// Without those that a broker routes whether or not they exist.
    fn own_topics(&self) -> impl Iterator<Item = &String> {
        let replies = reply_topic(&self.broker.cluster);
        self.topics
            .keys()
            .filter(move |name| ![AUTO_CREATE_TOPIC, TRACE_TOPIC, &replies].contains(&name.as_str()))
    }

    fn data(&self, from: Viewpoint<'_>) -> BrokerData {
        let BrokerIdentity { name, cluster, .. } = self.broker.clone();
        BrokerData {
            broker_addrs: BTreeMap::from([(MASTER, self.address(from))]),
            broker_name: name,
            cluster,
        }
    }
}

/// By connection, newest last. A broker that reconnects is there twice until its old connection ends.
#[derive(Default)]
pub(crate) struct Registry(BTreeMap<ConnectionId, Registration>);

impl Registry {
    pub fn report(
        &mut self,
        connection: ConnectionId,
        peer_ip: IpAddr,
        report: Report,
    ) -> Result<(), Refusal> {
        match report {
            Report::Register { broker, topics } => {
                let is_rival = |other: &&Registration| {
                    other.broker.name == broker.name && other.broker.log_id != broker.log_id
                };
                if let Some(rival) = self.0.values().find(is_rival) {
                    let address =
                        rival.address(Viewpoint { listener: DEFAULT_LISTENER, local_ip: rival.peer_ip });
                    return Err(Refusal::NameTaken { name: broker.name, address });
                }
                check_node("broker", &broker.name).and(check_node("cluster", &broker.cluster))?;
                if broker.addresses.is_empty() {
                    return Err(Refusal::NoAddress);
                }
                if self.0.len() >= MAX_BROKERS {
                    return Err(Refusal::TooMany);
                }
                let peer_ip = peer_ip.to_canonical();
                self.0.insert(
                    connection,
                    Registration { broker, peer_ip, topics: topics.into_iter().collect() },
                );
            }
            Report::Update { topics } => {
                let known = &mut self.0.get_mut(&connection).ok_or(Refusal::NotRegistered)?.topics;
                if known.len() > MAX_TOPICS_PER_BROKER {
                    return Err(Refusal::TooMany);
                }
                for (name, queues) in topics {
                    match queues {
                        Some(queues) => known.insert(name, queues),
                        None => known.remove(&name),
                    };
                }
            }
        }
        Ok(())
    }

    pub fn broker_on(&self, connection: ConnectionId) -> Option<&str> {
        self.0.get(&connection).map(|registration| registration.broker.name.as_str())
    }

    pub fn forget(&mut self, connection: ConnectionId) {
        self.0.remove(&connection);
    }

    /// Each broker once, in the order of their names.
    fn brokers(&self) -> impl Iterator<Item = &Registration> {
        self.0.values().map(|found| (&found.broker.name, found)).collect::<BTreeMap<_, _>>().into_values()
    }

    /// A cluster's name and a broker's have routes too, since tools find brokers that way. So has a retry
    /// topic that no broker has made yet: a new consumer asks before its first heartbeat, and then not for 30 s.
    pub fn route(&self, topic: &str, from: Viewpoint<'_>) -> Option<Route> {
        let mut holders: Vec<_> =
            self.brokers().filter_map(|found| Some((found, *found.topics.get(topic)?))).collect();
        if holders.is_empty() {
            let is_retry = topic.strip_prefix(RETRY_PREFIX).is_some_and(|group| check_group(group).is_ok());
            let named = self
                .brokers()
                .filter(|found| is_retry || found.broker.cluster == topic || found.broker.name == topic);
            holders.extend(named.map(|found| (found, Queues::new(1))));
        }
        (!holders.is_empty()).then(|| Route {
            broker_datas: holders.iter().map(|(found, _)| found.data(from)).collect(),
            queue_datas: holders
                .iter()
                .map(|(found, queues)| QueueData::new(found.broker.name.clone(), *queues))
                .collect(),
            ..Route::default()
        })
    }

    pub fn cluster_info(&self, from: Viewpoint<'_>) -> ClusterInfo {
        let mut info = ClusterInfo::default();
        for found in self.brokers() {
            info.cluster_addr_table
                .entry(found.broker.cluster.clone())
                .or_default()
                .push(found.broker.name.clone());
            info.broker_addr_table.insert(found.broker.name.clone(), found.data(from));
        }
        info
    }

    pub fn topics(&self) -> Vec<String> {
        let names: BTreeSet<_> = self.brokers().flat_map(Registration::own_topics).collect();
        names.into_iter().cloned().collect()
    }

    /// A broker that has `topic`, in `cluster` if one is given.
    pub fn holder(&self, topic: &str, cluster: Option<&str>) -> Option<&str> {
        let mut brokers =
            self.brokers().filter(|found| cluster.is_none_or(|cluster| found.broker.cluster == cluster));
        brokers
            .find(|found| found.own_topics().any(|name| name == topic))
            .map(|found| found.broker.name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
    const CLIENT: Viewpoint<'_> =
        Viewpoint { listener: DEFAULT_LISTENER, local_ip: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)) };

    fn register(name: &str, log_id: u64, addresses: &[(&str, &str)]) -> Report {
        let addresses =
            addresses.iter().map(|(listener, address)| (listener.to_string(), address.to_string())).collect();
        let broker = BrokerIdentity { cluster: "shop".into(), name: name.into(), log_id, addresses };
        Report::Register { broker, topics: vec![("orders".into(), Queues::new(4))] }
    }

    fn addresses(registry: &Registry, topic: &str, from: Viewpoint<'_>) -> Vec<String> {
        let brokers = registry.route(topic, from).unwrap_or_default().broker_datas;
        brokers.iter().map(|broker| broker.broker_addrs[&MASTER].clone()).collect()
    }

    #[test]
    fn a_route_lists_the_brokers_that_have_the_topic_now() {
        let mut registry = Registry::default();
        registry.report(1, HERE, register("b", 2, &[("default", "b:1")])).unwrap();
        registry.report(2, HERE, register("a", 1, &[("default", "a:1")])).unwrap();
        assert_eq!(addresses(&registry, "orders", CLIENT), ["a:1", "b:1"]);
        registry.report(2, HERE, Report::Update { topics: vec![("orders".into(), None)] }).unwrap();
        assert_eq!(addresses(&registry, "orders", CLIENT), ["b:1"]);
        assert_eq!(addresses(&registry, "shop", CLIENT), ["a:1", "b:1"]);
        assert_eq!(addresses(&registry, "%RETRY%new", CLIENT), ["a:1", "b:1"]);
        registry.forget(1);
        assert_eq!(registry.route("orders", CLIENT), None);
    }

    #[test]
    fn a_broker_may_return_on_a_new_address_but_no_other_may_take_its_name() {
        let mut registry = Registry::default();
        registry.report(1, HERE, register("a", 1, &[("default", "old:1")])).unwrap();
        let refusal = registry.report(2, HERE, register("a", 9, &[("default", "rival:1")]));
        assert_eq!(refusal, Err(Refusal::NameTaken { name: "a".into(), address: "old:1".into() }));
        registry.report(3, HERE, register("a", 1, &[("default", "new:1")])).unwrap();
        assert_eq!(addresses(&registry, "orders", CLIENT), ["new:1"]);
    }

    #[test]
    fn each_client_gets_an_address_that_it_can_reach() {
        let mut registry = Registry::default();
        registry
            .report(1, HERE, register("a", 1, &[("default", "0.0.0.0:1"), ("outside", "a.example:2")]))
            .unwrap();
        registry.report(2, [192, 0, 2, 7].into(), register("b", 2, &[("default", "0.0.0.0:3")])).unwrap();
        assert_eq!(addresses(&registry, "orders", CLIENT), ["192.0.2.1:1", "192.0.2.7:3"]);
        let outside = Viewpoint { listener: "outside", ..CLIENT };
        assert_eq!(addresses(&registry, "orders", outside), ["a.example:2", "192.0.2.7:3"]);
    }
}
