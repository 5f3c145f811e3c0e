//! Carries out what an operator orders, and waits to see it done.

use std::sync::Arc;
use std::time::Duration;

use apogee_common::cluster::{NodeId, Phase, Set, Soundness};
use apogee_common::remoting::control::{Order, Outcome};
use tokio::time::{Instant, sleep, timeout};

use crate::Nameserver;
use crate::consensus::Command;
use crate::controller::{self, Scene};
use crate::registry::{Registration, Viewpoint};

const ORDER_LIMIT: Duration = Duration::from_secs(12);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const REPEAT_AFTER: Duration = Duration::from_millis(500);

type Result<T> = std::result::Result<T, String>;

fn done(summary: String) -> Result<Outcome> {
    Ok(Outcome { changed: true, summary })
}

fn unchanged(summary: String) -> Result<Outcome> {
    Ok(Outcome { changed: false, summary })
}

fn known<'a>(scene: &Scene<'a>) -> Result<&'a Set> {
    let set = scene.live_set();
    set.ok_or_else(|| format!("there is no broker set `{:.255}`; see `apogee cluster status`", scene.name))
}

fn is_named(name: &str, id: NodeId, address: &str) -> bool {
    name.eq_ignore_ascii_case(&id.to_string()) || name == address
}

fn find<'a>(scene: &Scene<'a>, name: &str, from: Viewpoint<'_>) -> Result<&'a Registration> {
    let found =
        scene.present.values().find(|broker| is_named(name, broker.identity.node, &broker.address(from)));
    found.copied().ok_or_else(|| {
        format!("`{name:.255}` is no running replica of `{}`; see `apogee cluster status`", scene.name)
    })
}

impl Nameserver {
    pub(crate) async fn obey_from(&self, order: Order, from: Viewpoint<'_>) -> Result<Outcome> {
        let obeying = async {
            match order {
                Order::Handover { set, to } => self.hand_over(&set, to.as_deref(), from).await,
                Order::Elect { set, to, force } => self.elect(&set, to.as_deref(), force, from).await,
                Order::Drain { set, is_draining } => self.drain(&set, is_draining).await,
                Order::RemoveSet { set, force } => self.remove_set(&set, force).await,
                Order::RemoveReplica { set, replica } => self.remove_replica(&set, &replica, from).await,
                Order::RemoveNameserver { nameserver } => self.remove_nameserver(&nameserver).await,
                Order::Finalize => self.finalize().await,
            }
        };
        timeout(ORDER_LIMIT, obeying).await.unwrap_or_else(|_| {
            let cause = self.trouble().map(|trouble| format!(": {trouble}")).unwrap_or_default();
            Err(format!("it was not done within {ORDER_LIMIT:?}, and may yet be{cause}"))
        })
    }

    async fn wait_for<T>(&self, name: &str, check: impl Fn(&Scene<'_>) -> Option<T>) -> T {
        loop {
            if let Some(found) = self.with_scene(name, &check) {
                return found;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Proposes `command` until it is outdated or `is_done`.
    async fn insist(&self, command: &Command, is_done: impl Fn() -> bool) {
        let mut next_try = Instant::now();
        while !is_done() && !self.consensus.facts().is_outdated(command) {
            if Instant::now() >= next_try {
                next_try = Instant::now() + REPEAT_AFTER;
                self.consensus.propose(command.clone()).await;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Makes what `change` returns the set's next version, and returns that. If another change comes first, it
    /// is asked again, unless the set `is_past` it.
    async fn amend(
        &self,
        name: &str,
        change: impl Fn(&Scene<'_>) -> Result<Set>,
        is_past: impl Fn(&Set, &Set) -> bool,
    ) -> Result<Arc<Set>> {
        loop {
            let command = self.with_scene(name, |scene| change(scene).map(|set| scene.put(set)))?;
            let Command::Put { set, .. } = &command else { unreachable!("a scene makes no other") };
            self.insist(&command, || false).await;
            if self.consensus.facts().sets.get(name).is_some_and(|now| now == set || is_past(set, now)) {
                return Ok(set.clone());
            }
        }
    }

    /// Returns the address and epoch of the master, once one of `epoch` or later is serving.
    async fn master_from(&self, name: &str, epoch: u64, from: Viewpoint<'_>) -> (String, u64) {
        self.wait_for(name, |scene| {
            let master = scene.master()?;
            Some((master.address(from), master.reign().filter(|reign| reign.epoch >= epoch)?.epoch))
        })
        .await
    }

    async fn hand_over(&self, name: &str, to: Option<&str>, from: Viewpoint<'_>) -> Result<Outcome> {
        let is_master = |scene: &Scene<'_>| {
            Some(find(scene, to?, from).ok()?.identity.node == scene.master()?.identity.node)
        };
        if self.with_scene(name, is_master) == Some(true) {
            return unchanged(format!("That replica is the master of `{name}` already."));
        }
        let choose = |scene: &Scene<'_>| {
            let set = known(scene)?;
            let master = scene.master().ok_or(format!("`{name}` has no master to hand over"))?;
            let (slaves, named) =
                (controller::successors(scene, set), to.map(|to| find(scene, to, from)).transpose()?);
            let chosen = slaves
                .iter()
                .rfind(|slave| named.is_none_or(|named| named.identity.node == slave.identity.node));
            let chosen = chosen
                .ok_or(format!("`{name}` has no such slave that is in sync; see `apogee cluster status`"))?;
            match &set.policy.master_zone {
                zone @ Some(preferred) if master.identity.zone == *zone && chosen.identity.zone != *zone => {
                    Err(format!(
                        "`{name}` prefers the zone `{preferred}`, so the master would only move back; stop it instead"
                    ))
                }
                _ => Ok(Set { successor: Some(chosen.identity.node), ..set.clone() }),
            }
        };
        let asked = self
            .amend(name, choose, |asked, now| now.epoch > asked.epoch || now.successor == asked.successor)
            .await?;
        let ended =
            |scene: &Scene<'_>| scene.set.filter(|set| set.successor != asked.successor).map(|set| set.epoch);
        if self.wait_for(name, ended).await == asked.epoch {
            return Err(format!(
                "the master of `{name}` stays, since its successor was not ready; try again"
            ));
        }
        let (address, epoch) = self.master_from(name, asked.epoch + 1, from).await;
        done(format!("{address} is the master of `{name}`, in epoch {epoch}."))
    }

    async fn elect(&self, name: &str, to: Option<&str>, force: bool, from: Viewpoint<'_>) -> Result<Outcome> {
        let choose = |scene: &Scene<'_>| {
            if scene.master().is_some() {
                return Err(format!("`{name}` has a master; move it with `apogee cluster handover`"));
            }
            let newest = scene
                .present
                .values()
                .copied()
                .max_by_key(|broker| (broker.status.soundness.may_lead(), broker.status.tip));
            let winner = to.map(|to| find(scene, to, from)).transpose()?.or(newest);
            let winner = winner.ok_or(format!("no replica of `{name:.255}` is running; start one"))?;
            if winner.status.soundness == Soundness::Damaged {
                return Err(format!(
                    "the log of {} is damaged; stop it, and see `apogee store salvage`",
                    winner.address(from)
                ));
            }
            Ok((controller::force(scene, winner), what_may_be_lost(scene, winner, from)))
        };
        let (_, warning) = self.with_scene(name, choose)?;
        if !force {
            return unchanged(warning);
        }
        let is_past =
            |asked: &Set, now: &Set| now.epoch >= asked.epoch && now.resume_past == asked.resume_past;
        let elected = self.amend(name, |scene| Ok(choose(scene)?.0), is_past).await?;
        tracing::warn!("an operator has forced an election: {warning}");
        let (address, epoch) = self.master_from(name, elected.epoch, from).await;
        done(format!("{warning}\n{address} is the master of `{name}`, in epoch {epoch}."))
    }

    async fn drain(&self, name: &str, is_draining: bool) -> Result<Outcome> {
        let phase = if is_draining { Phase::Draining(Vec::new()) } else { Phase::Open };
        self.amend(
            name,
            |scene| Ok(Set { phase: phase.clone(), ..known(scene)?.clone() }),
            |_, now| now.phase == phase,
        )
        .await?;
        done(match is_draining {
            true => format!(
                "`{name}` is routed for reading only. Producers leave it at their next route refresh."
            ),
            false => format!("`{name}` is routed for sends again."),
        })
    }

    async fn remove_set(&self, name: &str, force: bool) -> Result<Outcome> {
        let close = |scene: &Scene<'_>| match known(scene)? {
            set if force => Ok(Set { phase: Phase::Removed, ..set.clone() }),
            set if set.phase == Phase::Open => {
                Err(format!("`{name}` still takes sends; first run `apogee cluster drain {name}`"))
            }
            set if scene.master().and_then(Registration::reign).is_some_and(|reign| !reign.is_short) => {
                Ok(Set { phase: Phase::Closing, ..set.clone() })
            }
            _ => Err(format!(
                "`{name}` is not serving, so what it holds is unknown; start it, or give it up with --force"
            )),
        };
        let is_past = |asked: &Set, now: &Set| match &now.phase {
            Phase::Draining(leftovers) => !force && !leftovers.is_empty() && now.version > asked.version,
            phase => *phase == Phase::Removed || *phase == asked.phase,
        };
        self.amend(name, close, is_past).await?;
        let settled = |scene: &Scene<'_>| {
            scene.set.map(|set| set.phase.clone()).filter(|phase| *phase != Phase::Closing)
        };
        match self.wait_for(name, settled).await {
            Phase::Draining(leftovers) if !leftovers.is_empty() => Err(format!(
                "`{name}` still holds {}; let those be consumed or settled, or give them up with --force",
                leftovers.join("; ")
            )),
            Phase::Removed => done(format!(
                "`{name}` is removed. Its brokers can be stopped, and their `commitlog` folders deleted."
            )),
            _ => Err(format!("another order for `{name}` came between; try again")),
        }
    }

    async fn remove_replica(&self, name: &str, replica: &str, from: Viewpoint<'_>) -> Result<Outcome> {
        let choose = |scene: &Scene<'_>| {
            let mut members = known(scene)?.members.iter().filter(|(id, _)| !scene.present.contains_key(id));
            match (
                members.find(|(id, member)| is_named(replica, **id, &member.address)),
                find(scene, replica, from),
            ) {
                (Some((id, _)), _) => Ok(*id),
                (None, Ok(_)) => Err(format!("`{replica}` is running; stop it first")),
                (None, Err(_)) => {
                    Err(format!("`{replica:.255}` is no replica of `{name}`; see `apogee cluster status`"))
                }
            }
        };
        let node = self.with_scene(name, choose)?;
        let remove = |scene: &Scene<'_>| {
            let mut set = known(scene)?.clone();
            if set.master == node {
                return Err(format!(
                    "`{replica}` was the last master of `{name}`; first see `apogee cluster elect {name}`"
                ));
            }
            set.remove(node);
            Ok(set)
        };
        let set = self.amend(name, remove, |_, now| !now.members.contains_key(&node)).await?;
        done(format!(
            "`{name}` now has {} replicas, of which {} must be in sync.",
            set.members.len(),
            set.min_in_sync()
        ))
    }

    async fn remove_nameserver(&self, name: &str) -> Result<Outcome> {
        let seats = self.consensus.seats();
        let named = seats
            .iter()
            .filter(|seat| is_named(name, seat.id, &seat.address))
            .min_by_key(|seat| seat.versions.is_some());
        let id = named
            .ok_or(format!("`{name:.255}` is no nameserver of this group; see `apogee cluster status`"))?
            .id;
        let rest: Vec<_> = seats.iter().filter(|seat| seat.id != id && seat.is_voter).collect();
        if rest.iter().filter(|seat| seat.versions.is_some()).count() <= rest.len() / 2 {
            return Err(format!("without `{name}`, too few nameservers would be up to decide anything"));
        }
        self.insist(&Command::Expel(id), || self.consensus.facts().expelled.contains(&id)).await;
        while id != self.consensus.id() && self.consensus.seats().iter().any(|seat| seat.id == id) {
            sleep(POLL_INTERVAL).await;
        }
        done(format!(
            "`{name}` is removed. Stop it, and take it out of --peers and of each list of nameservers."
        ))
    }

    async fn finalize(&self) -> Result<Outcome> {
        let status = self.status();
        let brokers = status.sets.iter().flat_map(|set| &set.replicas).map(|replica| &replica.node);
        let nodes: Vec<_> =
            status.nameservers.iter().chain(brokers).filter(|node| node.state != "refused").collect();
        let level = status.feature_level;
        let Some(highest) =
            nodes.iter().filter_map(|node| node.max_feature_level).max().filter(|highest| *highest > level)
        else {
            return unchanged(format!(
                "The cluster is at feature level {level}, and no node supports a higher one."
            ));
        };
        let common = nodes.iter().map(|node| node.max_feature_level.unwrap_or(0)).fold(highest, u32::min);
        if common <= level {
            let behind = nodes.iter().filter(|node| node.max_feature_level <= Some(level)).map(|node| {
                match node.max_feature_level {
                    Some(max) => format!("{} supports only level {max}", node.address),
                    None => format!("{} is down", node.address),
                }
            });
            return Err(format!(
                "not every node supports level {}: {}",
                level + 1,
                Vec::from_iter(behind).join(", ")
            ));
        }
        self.insist(&Command::RaiseLevel(common), || self.consensus.facts().level() >= common).await;
        done(format!(
            "The cluster is at feature level {common}. A binary that lacks it can no longer take part."
        ))
    }
}

fn what_may_be_lost(scene: &Scene<'_>, winner: &Registration, from: Viewpoint<'_>) -> String {
    let (name, (epoch, end)) = (scene.name, winner.status.tip);
    let mut lines = vec![format!(
        "Electing {} loses all that `{name}` acknowledged after position {end} (epoch {epoch}), where its log ends: \
         messages, offsets, outcomes and topics. Their offsets will be given to other messages.",
        winner.address(from)
    )];
    lines.push(if scene.floor > end {
        format!("The set is known to have committed up to position {}.", scene.floor)
    } else {
        "Nothing is known to be past that, but a master can commit more than the nameservers hear of.".into()
    });
    if winner.status.soundness == Soundness::Partial {
        lines.push("Its log is an unfinished copy, so it may lack older topics and messages too.".into());
    }
    let in_sync = scene
        .set
        .into_iter()
        .flat_map(|set| set.members.iter().filter(|(id, _)| set.in_sync.contains_key(id)));
    let down: Vec<_> = in_sync
        .filter(|(id, _)| !scene.present.contains_key(id))
        .map(|(_, member)| &*member.address)
        // A restored replica can have taken the address of the one that it replaces.
        .filter(|address| scene.present.values().all(|broker| broker.address(from) != *address))
        .collect();
    if !down.is_empty() {
        lines.push(format!(
            "Nothing is lost if you start {} instead, and its data is whole.",
            down.join(" or ")
        ));
    }
    lines.join("\n")
}
