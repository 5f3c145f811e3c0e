//! `apogee timer`.

use anyhow::Result;
use apogee_client::Client;
use apogee_client::admin::{self, Admin, HeldMessage, Listing};
use apogee_common::names;
use apogee_common::recall::RecallHandle;
use serde_json::json;

use super::held::{self, Kind, ListArgs, Name};
use super::settling::Settling;
use super::{Cluster, values, working};
use crate::output::{self, Output};

const TIMERS: Kind<4> = Kind {
    noun: "timer",
    heading: ["ID", "TOPIC", "DUE", "KEYS"],
    row: |held| {
        let due = values::or_dash(held.due_at().map(values::time).unwrap_or_default());
        [held::id(held), held.owner().into(), due, held::keys(held)]
    },
    json: |held| json!({ "due_at": held.due_at().map(values::time), "owner": held.owner() }),
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the messages that wait for their time, each topic's soonest first
    List {
        /// Only those of this topic. A group's waiting retries are in %RETRY%group
        topic: Option<String>,
        #[command(flatten)]
        list: ListArgs,
    },
    /// Make sure that timers are never delivered
    Cancel {
        /// A recall handle, a unique id or an offset id
        #[arg(value_name = "ID", required_unless_present = "key")]
        ids: Vec<String>,
        /// Every timer of --topic with this key
        #[arg(short, long, requires = "topic", conflicts_with = "ids")]
        key: Option<String>,
        /// The timers' topic. Without it, finding a unique id means reading every timer
        #[arg(long)]
        topic: Option<String>,
    },
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let client = args.cluster.connect().await?;
    let admin = client.admin();
    match args.action {
        Action::List { topic, list } => {
            let check_topic = async {
                let Some(topic) = &topic else { return Ok(()) };
                match topic.strip_prefix(names::RETRY_PREFIX) {
                    // A group may not have its retry topic yet.
                    Some(group) => held::check_group(&admin, group).await,
                    None => Ok(admin.topic(topic).await.map(drop)?),
                }
            };
            list.run(&TIMERS, of(&admin, &topic), None::<fn(&HeldMessage) -> bool>, check_topic, output).await
        }
        Action::Cancel { key: Some(key), topic: Some(topic), .. } => {
            let mut sets: Vec<_> =
                admin.queues(&topic).await?.iter().map(|found| found.queue.set().to_owned()).collect();
            sets.dedup();
            let cancelled =
                working(async { client.producer(&topic).await?.cancel_by_key(&key).await }).await?;
            anyhow::ensure!(cancelled > 0, Name::Key(&key).missing(TIMERS.noun).unwrap_or_default());
            let (count, names) = (output::count(cancelled, TIMERS.noun), sets.join(", "));
            let text = || format!("{count} cancelled, on {names}. A set that is down keeps its timers.");
            output.print(&json!({ "cancelled": cancelled, "sets": sets }), text)
        }
        Action::Cancel { ids, topic, .. } => {
            let mut settling = Settling::new(&admin, admin::Action::Cancel, TIMERS.noun, "cancelled", output);
            let worked = cancel(&mut settling, &client, &ids, &topic).await;
            settling.finish(worked)
        }
    }
}

fn of(admin: &Admin, topic: &Option<String>) -> Listing {
    topic.iter().fold(admin.timers(), Listing::owner)
}

async fn cancel(
    settling: &mut Settling<'_>,
    client: &Client,
    ids: &[String],
    topic: &Option<String>,
) -> Result<()> {
    for id in ids {
        match RecallHandle::parse(id) {
            Some(handle) if topic.as_ref().is_some_and(|topic| *topic != handle.topic) => {
                settling.report(id, None, Some(format_args!("it is a timer of `{}`", handle.topic)))?;
            }
            Some(handle) => {
                let recalled = async { client.producer(handle.topic).await?.recall(id).await }.await;
                settling.report(&handle.unique_id, None, recalled.err())?;
            }
            None if topic.is_none() && settling.directly(id).await? => {}
            None => settling.all(Name::Id(id), of(&client.admin(), topic).id(id).await?).await?,
        }
    }
    Ok(())
}
