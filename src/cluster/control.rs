//! `apogee cluster`.

use anyhow::{Result, bail, ensure};
use apogee_client::admin::{Admin, Election, Handover, Outcome};
use serde_json::json;

use super::{Cluster, local, spinner, status, working};
use crate::output::{self, Output, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the nameservers, and each set's master, epoch, in-sync replicas and lag
    Status,
    /// Give a new set every topic and group of its cluster that it lacks. No message is copied
    Share {
        /// The set, which is its brokers' --name
        set: String,
    },
    #[command(flatten)]
    Order(Order),
    /// Run three nameservers and a set of three brokers on this machine, until Ctrl-C
    Local(local::Args),
}

#[derive(clap::Subcommand)]
enum Order {
    /// Move a set's master to a slave that is in sync, failing no send
    Handover {
        /// The set, which is its brokers' --name. Leave it out if there is only one
        set: Option<String>,
        /// The new master's id or address. Otherwise the nameservers choose
        #[arg(long, value_name = "NODE")]
        to: Option<String>,
    },
    /// Elect a replica that is not in sync. Without --force, only say what that may lose
    Elect {
        /// The set, which is its brokers' --name
        set: String,
        /// The new master's id or address. Otherwise it is the replica with the newest log
        #[arg(long, value_name = "NODE")]
        to: Option<String>,
        /// Give up the acknowledged messages that it lacks
        #[arg(long)]
        force: bool,
    },
    /// Route a set for reading only, so that consumers can empty it
    Drain {
        /// The set, which is its brokers' --name
        set: String,
        /// Route it for sends again
        #[arg(long)]
        undo: bool,
    },
    /// Take a set out of the cluster, unless it holds anything unread or pending
    Remove {
        /// The set, which is its brokers' --name
        set: String,
        /// Remove it whatever it holds
        #[arg(long)]
        force: bool,
    },
    /// Take a broker that has stopped out of its set
    RemoveReplica {
        /// The set, which is its brokers' --name
        set: String,
        /// The broker's id or address
        node: String,
    },
    /// Take a nameserver out of those that vote
    RemoveNameserver {
        /// Its id or address
        node: String,
    },
    /// Raise the feature level after an upgrade. Older binaries cannot return after it
    Finalize,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let admin = async || anyhow::Ok(args.cluster.connect().await?.admin());
    match args.action {
        Action::Local(args) => local::run(args, output).await,
        Action::Status => status::print(admin().await?.cluster_status().await?, output),
        Action::Share { set } => share(&admin().await?, &set, output).await,
        Action::Order(order) => {
            let is_preview = matches!(order, Order::Elect { force: false, .. });
            let Outcome { changed, summary, .. } = give(&admin().await?, order).await?;
            let text = || summary.lines().map(printable).collect::<Vec<_>>().join("\n");
            output.print(&json!({ "changed": changed, "summary": summary }), text)?;
            ensure!(changed || !is_preview, "nothing was changed; to accept that, repeat this with --force");
            Ok(())
        }
    }
}

async fn give(admin: &Admin, order: Order) -> Result<Outcome> {
    let _spinner = spinner("{spinner} waiting for the nameservers, {elapsed}");
    Ok(match order {
        Order::Handover { set, to } => {
            let set = match set {
                Some(set) => set,
                None => only_set(admin).await?,
            };
            to.into_iter().fold(admin.hand_over(set), Handover::to).await
        }
        Order::Elect { set, to, force } => {
            let election = to.into_iter().fold(admin.elect(set), Election::to);
            if force { election.force().await } else { election.await }
        }
        Order::Drain { set, undo: false } => admin.drain(&set).await,
        Order::Drain { set, undo: true } => admin.undo_drain(&set).await,
        Order::Remove { set, force: false } => admin.remove_set(set).await,
        Order::Remove { set, force: true } => admin.remove_set(set).force().await,
        Order::RemoveReplica { set, node } => admin.remove_replica(&set, &node).await,
        Order::RemoveNameserver { node } => admin.remove_nameserver(&node).await,
        Order::Finalize => admin.finalize().await,
    }?)
}

async fn only_set(admin: &Admin) -> Result<String> {
    let names: Vec<_> = admin.cluster_status().await?.sets.into_iter().map(|set| set.name).collect();
    match &names[..] {
        [] => bail!("the cluster has no set; start one with `apogee broker`"),
        [only] => Ok(only.clone()),
        _ => bail!("the cluster has several sets; name one of {}", printable(&names.join(", "))),
    }
}

async fn share(admin: &Admin, set: &str, output: Output) -> Result<()> {
    let shared = working(admin.share(set)).await?;
    output.print(&json!({ "set": set, "topics": shared.topics, "groups": shared.groups }), || {
        match (shared.topics.len() as u64, shared.groups.len() as u64) {
            (0, 0) => format!("{set} already has every topic and group of its cluster."),
            (topics, groups) => {
                format!(
                    "Gave {set} {} and {}.",
                    output::count(topics, "topic"),
                    output::count(groups, "group")
                )
            }
        }
    })
}
