//! How the cluster stands, for an operator.

use std::collections::BTreeSet;

use apogee_common::cluster::{NodeId, Phase, Role, Set, Versions};
use apogee_common::remoting::control::{ClusterStatus, NodeStatus, ReplicaStatus, SetStatus};
use tokio::time::Instant;

use crate::Nameserver;
use crate::consensus::rivalry;
use crate::controller::Scene;
use crate::registry::{Registration, Viewpoint};

fn node(id: NodeId, address: String, state: &str, versions: Option<&Versions>) -> NodeStatus {
    NodeStatus {
        id: id.to_string(),
        address,
        state: if versions.is_some() { state } else { "down" }.into(),
        version: versions.map(|versions| versions.binary.clone()),
        max_feature_level: versions.map(|versions| versions.max_level),
    }
}

impl Nameserver {
    /// Why nothing can be decided, if that is so.
    pub(crate) fn trouble(&self) -> Option<String> {
        let seats = self.consensus.seats();
        let voters = || seats.iter().filter(|seat| seat.is_voter);
        let (up, all) = (voters().filter(|seat| seat.versions.is_some()).count(), voters().count());
        if self.consensus.facts().group.is_none() {
            Some("this nameserver is in no group yet; start a majority of its --peers".into())
        } else if up <= all / 2 {
            Some(format!(
                "only {up} of {all} nameservers are up, so no master can be elected; start the others"
            ))
        } else if !voters().any(|seat| seat.is_leader && seat.versions.is_some()) {
            Some("the nameservers are electing their leader".into())
        } else {
            None
        }
    }

    pub(crate) fn status_from(&self, from: Viewpoint<'_>) -> ClusterStatus {
        let nameservers = self.consensus.seats().into_iter().map(|seat| {
            let state = if seat.is_leader {
                "leader"
            } else if seat.is_voter {
                "follower"
            } else {
                "joining"
            };
            node(seat.id, seat.address, state, seat.versions.as_ref())
        });
        let (mut nameservers, rival) = (Vec::from_iter(nameservers), self.consensus.rival());
        let problem = rival.as_ref().map(|peer| rivalry(&peer.address)).or_else(|| self.trouble());
        nameservers
            .extend(rival.map(|peer| node(peer.greeting.id, peer.address, "rival", Some(&peer.versions))));
        nameservers.sort_by(|a, b| a.address.cmp(&b.address));
        let (facts, registry) = (self.consensus.facts(), self.registry.lock());
        let names: BTreeSet<_> = facts.sets.keys().chain(registry.names()).collect();
        let scenes = names
            .into_iter()
            .map(|name| self.controller.lock().scene(name, &registry, &facts, Instant::now()));
        let sets = scenes.filter_map(|scene| describe(&scene, from)).collect();
        ClusterStatus { feature_level: facts.level(), problem, nameservers, sets }
    }
}

fn describe(scene: &Scene<'_>, from: Viewpoint<'_>) -> Option<SetStatus> {
    let set = scene.live_set();
    if set.is_none() && scene.all.iter().all(|broker| scene.objection(broker).is_some()) {
        return None;
    }
    let reigning = scene.all.iter().copied().filter(|broker| broker.reign().is_some());
    // A lone master serves before the controller has heard of it.
    let mut unknown = reigning
        .filter(|broker| set.is_none() || !broker.status.is_shared && scene.objection(broker).is_none());
    let master = scene.master().filter(|master| master.reign().is_some()).or_else(|| unknown.next());
    let reign = master.and_then(Registration::reign);
    let up = scene.all.iter().map(|broker| describe_running(scene, broker, master, from));
    let is_down = |id: &NodeId| scene.all.iter().all(|broker| broker.identity.node != *id);
    let down = set.into_iter().flat_map(|set| {
        set.members.iter().filter(|(id, _)| is_down(id)).map(|(id, member)| ReplicaStatus {
            node: node(*id, member.address.clone(), "down", None),
            zone: member.zone.clone(),
            in_sync: set.in_sync.contains_key(id),
            ..ReplicaStatus::default()
        })
    });
    let mut replicas: Vec<_> = up.chain(down).collect();
    replicas.sort_by(|a, b| a.node.address.cmp(&b.node.address));
    let policy = set.map_or_else(|| &scene.all[0].identity.policy, |set| &set.policy);
    Some(SetStatus {
        name: scene.name.into(),
        cluster: set.map_or_else(|| &scene.all[0].identity.cluster, |set| &set.cluster).clone(),
        epoch: reign.map(|reign| reign.epoch).or(set.map(|set| set.epoch)).unwrap_or(0),
        master: master.map(|master| master.identity.node.to_string()),
        draining: set.is_some_and(|set| set.phase != Phase::Open),
        min_in_sync: set.map_or(1, Set::min_in_sync),
        min_zones: policy.min_zones,
        master_zone: policy.master_zone.clone(),
        problem: match (reign, set) {
            (Some(reign), Some(set)) if reign.is_short => Some(format!(
                "sends are refused until {} replicas, in {} or more zones, are in sync; start those that are down, or \
                 remove them with `apogee cluster remove-replica`",
                set.min_in_sync(),
                policy.min_zones
            )),
            (Some(_), _) => None,
            (None, _) => Some(format!(
                "it has no master; start the replicas that were in sync, or see what `apogee cluster elect {}` would lose",
                scene.name
            )),
        },
        replicas,
    })
}

fn describe_running(
    scene: &Scene<'_>,
    broker: &Registration,
    master: Option<&Registration>,
    from: Viewpoint<'_>,
) -> ReplicaStatus {
    let Registration { identity, status, .. } = broker;
    let (set, objection) = (scene.live_set(), scene.objection(broker));
    let reign = master.and_then(Registration::reign);
    let is_master = master.is_some_and(|master| master.identity.run == identity.run);
    let state = match status.role {
        _ if objection.is_some() => "refused",
        _ if is_master => "master",
        Role::Slave => "slave",
        _ => "waiting",
    };
    let partial = "its log is damaged or incomplete, until it has caught up with a master";
    ReplicaStatus {
        node: node(identity.node, broker.address(from), state, Some(&broker.versions)),
        zone: identity.zone.clone(),
        in_sync: is_master || set.is_some_and(|set| set.in_sync.get(&identity.node) == Some(&identity.run)),
        end: Some(status.tip.1),
        lag_bytes: if is_master {
            Some(0)
        } else {
            reign.and_then(|reign| reign.lags.get(&identity.node).copied())
        },
        problem: objection.or((!status.soundness.may_lead()).then(|| partial.into())),
    }
}
