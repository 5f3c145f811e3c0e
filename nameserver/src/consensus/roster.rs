//! Who belongs to the group of nameservers: its founding, and who joins, moves or is replaced afterwards.

use std::collections::{BTreeMap, BTreeSet};

use apogee_common::cluster::NodeId;
use openraft::{BasicNode, ChangeMembers, Membership};

use super::peers::Greeting;

const MAX_NAMESERVERS: usize = 9;

/// The members with which `own` founds a group, if it is the one to do so now. `found` has each of `--peers`.
///
/// An address that does not answer gets a made-up member, which its nameserver later replaces. So the group's
/// majority is one of all the addresses, and of two groups that are founded at once only one ever commits.
pub(super) fn founding(
    own: NodeId,
    found: &[(String, Option<Greeting>)],
) -> Option<BTreeMap<NodeId, BasicNode>> {
    let greetings = || found.iter().filter_map(|(_, greeting)| greeting.as_ref());
    let free: BTreeSet<_> = greetings().filter(|peer| peer.group.is_none()).map(|peer| peer.id).collect();
    if greetings().any(|peer| peer.is_established)
        || free.len() <= found.len() / 2
        || free.first() != Some(&own)
    {
        return None;
    }
    let member = |(address, greeting): &(String, Option<Greeting>)| {
        let id = greeting.as_ref().map(|peer| peer.id).filter(|id| free.contains(id));
        (id.unwrap_or_else(NodeId::random), BasicNode::new(address))
    };
    Some(found.iter().map(member).collect())
}

/// The leader's next step towards the nameservers that there are. `present` has the address of each that
/// answers and is of this group or of none, and `caught_up` those that have its log.
pub(super) fn next_change(
    members: &Membership<NodeId, BasicNode>,
    present: &BTreeMap<NodeId, String>,
    caught_up: &BTreeSet<NodeId>,
    expelled: &BTreeSet<NodeId>,
) -> Option<ChangeMembers<NodeId, BasicNode>> {
    let is_welcome = |id: &NodeId| present.contains_key(id) && !expelled.contains(id);
    let address = |id: &NodeId| members.get_node(id).map(|node| &node.addr);
    let has_room = members.nodes().count() <= MAX_NAMESERVERS;
    let mut moved = present
        .iter()
        .filter(|(id, at)| is_welcome(id) && address(id).map_or(has_room, |known| known != *at));
    if let Some((id, at)) = moved.next() {
        return Some(ChangeMembers::SetNodes([(*id, BasicNode::new(at))].into()));
    }
    let gone: BTreeSet<_> = members.learner_ids().filter(|id| !is_welcome(id)).collect();
    if !gone.is_empty() {
        return Some(ChangeMembers::RemoveNodes(gone));
    }
    let voters: BTreeSet<_> = members.voter_ids().collect();
    let mut wanted = &voters | &members.learner_ids().filter(|id| caught_up.contains(id)).collect();
    let taken: BTreeSet<_> = wanted.iter().filter(|id| is_welcome(id)).filter_map(address).collect();
    wanted.retain(|id| {
        is_welcome(id) || !expelled.contains(id) && address(id).is_none_or(|at| !taken.contains(at))
    });
    let is_halfway = members.get_joint_config().len() > 1;
    (!wanted.is_empty() && (wanted != voters || is_halfway))
        .then_some(ChangeMembers::ReplaceAllVoters(wanted))
}

#[cfg(test)]
mod tests {
    use apogee_common::cluster::GroupId;

    use super::*;

    fn found(peers: [Option<(u64, bool)>; 3]) -> Vec<(String, Option<Greeting>)> {
        let greeting = |(id, is_established): (u64, bool)| Greeting {
            id: NodeId(id),
            group: is_established.then_some(GroupId(7)),
            is_established,
            address: None,
        };
        ["a", "b", "c"].into_iter().map(String::from).zip(peers.map(|peer| peer.map(greeting))).collect()
    }

    #[test]
    fn the_lowest_of_a_free_majority_founds_a_group_that_has_a_seat_for_every_address() {
        let two = found([Some((2, false)), None, Some((1, false))]);
        assert_eq!(founding(NodeId(1), &two).unwrap().len(), 3);
        assert_eq!(founding(NodeId(2), &two), None);
        assert_eq!(founding(NodeId(1), &found([None, None, Some((1, false))])), None);
        assert_eq!(founding(NodeId(1), &found([Some((2, false)), Some((3, true)), Some((1, false))])), None);
    }

    #[test]
    fn a_new_node_replaces_the_absent_one_at_its_address_once_it_has_caught_up() {
        let nodes = |ids: &[(u64, &str)]| {
            BTreeMap::from_iter(ids.iter().map(|(id, at)| (NodeId(*id), at.to_string())))
        };
        let members = |ids| {
            let nodes = nodes(ids).into_iter().map(|(id, at)| (id, BasicNode::new(at)));
            Membership::new(vec![[1, 2, 3].map(NodeId).into()], BTreeMap::from_iter(nodes))
        };
        let (present, none) = (nodes(&[(1, "a"), (4, "c")]), BTreeSet::new());
        let learner = ChangeMembers::SetNodes([(NodeId(4), BasicNode::new("c"))].into());
        assert_eq!(
            next_change(&members(&[(1, "a"), (2, "b"), (3, "c")]), &present, &none, &none),
            Some(learner)
        );
        let learning = members(&[(1, "a"), (2, "b"), (3, "c"), (4, "c")]);
        assert_eq!(next_change(&learning, &present, &none, &none), None);
        let voters = ChangeMembers::ReplaceAllVoters([1, 2, 4].map(NodeId).into());
        assert_eq!(next_change(&learning, &present, &[NodeId(4)].into(), &none), Some(voters));
    }
}
