//! How a set becomes known to the controller.

use apogee_common::LogPosition;
use apogee_common::cluster::{Phase, Reign, Role, Secret, Set, Soundness, Wish};

use super::election::skip_lost_positions;
use super::upkeep::enrol;
use super::{Decision, Scene};
use crate::registry::Registration;

/// With its founder as the master of the next epoch.
pub(super) fn new_set(scene: &Scene<'_>, founder: &Registration) -> Set {
    let Registration { identity, status, .. } = founder;
    let mut secret = Secret([0; 16]);
    getrandom::fill(&mut secret.0).expect("the system has random numbers");
    let mut set = Set {
        version: 0,
        cluster: identity.cluster.clone(),
        log_id: status.log_id.unwrap_or_else(|| fastrand::u64(..)),
        secret,
        epoch: scene.present.values().map(|broker| broker.status.tip.0).fold(0, u64::max).saturating_add(1),
        master: identity.node,
        is_forced: false,
        resume_past: LogPosition(0),
        floor: LogPosition(0),
        members: Default::default(),
        in_sync: [(identity.node, identity.run)].into(),
        size: 1,
        successor: None,
        policy: identity.policy.clone(),
        phase: Phase::Open,
    };
    enrol(&mut set, founder);
    set
}

/// Only a broker that has never had a peer knows that its log is the set's. An empty one waits for any that has data.
pub(super) fn found(scene: &Scene<'_>) -> Option<Decision> {
    let is_live = |broker: &&&Registration| {
        scene.set.is_none_or(|removed| broker.status.log_id != Some(removed.log_id))
    };
    let has_data = scene.all.iter().filter(is_live).any(|broker| broker.status.log_id.is_some());
    let founder = scene.present.values().find(|Registration { status, .. }| {
        status.log_id.is_some() == has_data
            && !status.is_shared
            && status.soundness.may_lead()
            && status.role == Role::Waiting
    })?;
    let mut set = new_set(scene, founder);
    if founder.status.soundness == Soundness::AtRisk {
        skip_lost_positions(scene, &mut set);
    }
    Some(Decision::now(set, "it founds the set"))
}

/// Takes note of a master that is serving already: a lone one, or one that has outlived its nameservers.
pub(super) fn claim(scene: &Scene<'_>) -> Option<Decision> {
    let claims =
        scene.all.iter().filter(|broker| scene.is_obeyed_by(broker)).filter_map(|broker| {
            match broker.reign()? {
                reign @ Reign { wish: Some((_, Wish::Claim(earlier))), .. } => {
                    Some((broker, reign.epoch, earlier))
                }
                _ => None,
            }
        });
    let (claimant, epoch, earlier) = claims.max_by_key(|(_, epoch, _)| *epoch)?;
    let (node, run) = (claimant.identity.node, claimant.identity.run);
    let is_same_log = |known: &Set| claimant.status.log_id == Some(known.log_id);
    let lone = || Set { epoch, ..new_set(scene, claimant) };
    let set = match scene.set {
        Some(known) if known.is_led_by(node, run) && known.epoch == epoch => return None,
        Some(known) if known.phase == Phase::Removed && is_same_log(known) => return None,
        None | Some(Set { phase: Phase::Removed, .. }) => match earlier {
            Some(set) if set.is_led_by(node, run) && set.members.contains_key(&node) => (**set).clone(),
            Some(_) => return None,
            None => lone(),
        },
        Some(_) if claimant.status.is_shared => return None,
        Some(known) if is_same_log(known) && known.in_sync.keys().eq([&node]) => {
            Set { epoch, in_sync: [(node, run)].into(), ..known.clone() }
        }
        Some(known)
            if known.members.len() == 1
                && (known.master == node || !scene.present.contains_key(&known.master)) =>
        {
            lone()
        }
        Some(_) => return None,
    };
    Some(Decision::now(set, "it is serving"))
}
