//! `apogee transaction`.

use std::future::ready;

use anyhow::Result;
use apogee_client::admin::{self, Admin, HeldMessage, HeldState, Listing};
use clap::builder::PossibleValuesParser;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::held::{self, Kind, ListArgs, Name, Names};
use super::settling::Settling;
use super::{Cluster, values};
use crate::output::Output;

/// How many offset ids an error offers, when an id or a key fits several transactions.
const MAX_CHOICES: usize = 10;

const TRANSACTIONS: Kind<7> = Kind {
    noun: "transaction",
    heading: ["ID", "GROUP", "TOPIC", "STATE", "CHECKS", "STORED", "KEYS"],
    row: |held| {
        [
            held::id(held),
            held.owner().into(),
            held.topic().into(),
            held.state().to_string(),
            held.checks().to_string(),
            values::time(held.stored_at()),
            held::keys(held),
        ]
    },
    json: |held| {
        json!({
            "owner": held.owner(),
            "state": held.state().to_string(),
            "checks": held.checks(),
            "next_check_at": held.due_at().filter(|_| held.state() == HeldState::Pending).map(values::time),
        })
    },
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
    /// List the transactions that are pending, parked or in conflict
    List {
        /// Only those of this producer group
        #[arg(long, value_name = "GROUP")]
        producer_group: Option<String>,
        /// Only those in this state
        #[arg(long, value_parser = PossibleValuesParser::new(["pending", "parked", "late-commit", "late-rollback"]))]
        state: Option<String>,
        #[command(flatten)]
        list: ListArgs,
    },
    /// Publish a transaction's message, also after a late commit; or dismiss a late rollback
    Commit(Choice),
    /// Drop a transaction's message; or dismiss a late commit
    Rollback(Choice),
    /// Have the broker ask the producer group again
    Recheck(Choice),
}

#[derive(clap::Args)]
#[command(mut_group("which", |group| group.required(true).arg("parked")))]
struct Choice {
    #[command(flatten)]
    names: Names,
    /// Every parked transaction of --producer-group
    #[arg(long, requires = "producer_group")]
    parked: bool,
    /// Only those of this producer group
    #[arg(long, value_name = "GROUP")]
    producer_group: Option<String>,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let admin = args.cluster.connect().await?.admin();
    let (choice, action, result) = match args.action {
        Action::List { producer_group, state, list } => {
            let keep = state.map(|state| move |held: &HeldMessage| held.state().to_string() == state);
            return list.run(&TRANSACTIONS, of(&admin, &producer_group), keep, ready(Ok(())), output).await;
        }
        Action::Commit(choice) => (choice, admin::Action::Commit, "committed"),
        Action::Rollback(choice) => (choice, admin::Action::Rollback, "rolled back"),
        Action::Recheck(choice) => (choice, admin::Action::Recheck, "to be checked again"),
    };
    let mut settling = Settling::new(&admin, action, TRANSACTIONS.noun, result, output);
    let worked = settle(&mut settling, &choice, of(&admin, &choice.producer_group), action).await;
    settling.finish(worked)
}

fn of(admin: &Admin, group: &Option<String>) -> Listing {
    group.iter().fold(admin.transactions(), Listing::owner)
}

async fn settle(
    settling: &mut Settling<'_>,
    choice: &Choice,
    listing: Listing,
    action: admin::Action,
) -> Result<()> {
    for name in choice.names.each() {
        if let (Name::Id(id), None) = (name, &choice.producer_group)
            && settling.directly(id).await?
        {
            continue;
        }
        let found = name.narrow(&listing).await?;
        match name {
            Name::All => {
                settling.all(name, found.try_filter(|held| ready(held.state() == HeldState::Parked))).await?
            }
            _ if action == admin::Action::Recheck => settling.all(name, found).await?,
            // Two tries at one order share its key, and an outcome is final, so we do not guess.
            Name::Id(text) | Name::Key(text) => {
                let found: Vec<_> = found.take(MAX_CHOICES).try_collect().await?;
                if found.len() <= 1 {
                    settling.all(name, stream::iter(found).map(Ok)).await?;
                    continue;
                }
                let ids = found.iter().map(|held| held.offset_id()).collect::<Vec<_>>().join(" ");
                let why =
                    format!("it fits several transactions; name each that you mean by its offset id: {ids}");
                settling.report(text, None, Some(why))?;
            }
        }
    }
    Ok(())
}
