//! `apogee dlq`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use apogee_client::admin::{self, Admin, HeldMessage, Listing};
use apogee_common::properties;
use apogee_common::record::Record;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::held::{self, Held, Kind, ListArgs, Names, check_group};
use super::message::Printed;
use super::settling::Settling;
use super::{Cluster, spinner, values};
use crate::output::{self, Output};

/// A table has this much of an error, and `show` all of it.
const MAX_ERROR_CHARS: usize = 60;

const LETTERS: Kind<7> = Kind {
    noun: "dead letter",
    heading: ["ID", "GROUP", "TOPIC", "ATTEMPTS", "DIED", "KEYS", "ERROR"],
    row: |held| {
        let error = held.last_error().unwrap_or("-");
        let cut = error.char_indices().nth(MAX_ERROR_CHARS).map(|(at, _)| format!("{}...", &error[..at]));
        [
            held::id(held),
            held.owner().into(),
            held.topic().into(),
            held.failed_attempts().to_string(),
            values::time(held.stored_at()),
            held::keys(held),
            cut.unwrap_or(error.into()),
        ]
    },
    json: |held| {
        json!({
            "owner": held.owner(),
            "failed_attempts": held.failed_attempts(),
            "error": held.last_error(),
            "expires_at": held.due_at().map(values::time),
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
    /// List the dead letters, each group's oldest first
    List {
        /// Only those of this consumer group
        group: Option<String>,
        #[command(flatten)]
        list: ListArgs,
    },
    /// Show dead letters in full, with the body and the error
    #[command(mut_group("which", |group| group.required(true)))]
    // Clap's own usage would put the ids before the group.
    #[command(override_usage = "apogee dlq show [OPTIONS] <GROUP> <ID...|--key <KEY>>")]
    Show(Letters),
    /// Give dead letters back to their group alone, with all their attempts anew
    #[command(override_usage = "apogee dlq redrive [OPTIONS] <GROUP> <ID...|--key <KEY>|--all>")]
    Redrive(Choice),
    /// Print a group's dead letters as lines of JSON that leave nothing out. They stay where they are
    Export(Letters),
    /// Drop dead letters for good
    #[command(override_usage = "apogee dlq discard [OPTIONS] <GROUP> <ID...|--key <KEY>|--all>")]
    Discard(Choice),
}

#[derive(clap::Args)]
struct Letters {
    /// The consumer group
    group: String,
    #[command(flatten)]
    names: Names,
}

#[derive(clap::Args)]
#[command(mut_group("which", |group| group.required(true).arg("all")))]
struct Choice {
    #[command(flatten)]
    letters: Letters,
    /// All that the group has now
    #[arg(long)]
    all: bool,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let admin = args.cluster.connect().await?.admin();
    let (Choice { letters, .. }, action, result) = match args.action {
        Action::List { group, list } => {
            let listing = group.iter().fold(admin.dead_letters(), Listing::owner);
            let check =
                async { if let Some(group) = &group { check_group(&admin, group).await } else { Ok(()) } };
            return list.run(&LETTERS, listing, None::<fn(&HeldMessage) -> bool>, check, output).await;
        }
        Action::Show(letters) if output.json => {
            let line =
                |held: &HeldMessage| Ok(serde_json::to_string(&Held::new(held, (LETTERS.json)(held)))?);
            return print(&admin, &letters, "", line).await.map(drop);
        }
        Action::Show(letters) => {
            return print(&admin, &letters, "\n", |held| Ok(details(held))).await.map(drop);
        }
        Action::Export(letters) => {
            let count = print(&admin, &letters, "", exported).await?;
            eprintln!("{} exported.", output::count(count, LETTERS.noun));
            return Ok(());
        }
        Action::Redrive(choice) => (choice, admin::Action::Redrive, "redriven"),
        Action::Discard(choice) => (choice, admin::Action::Discard, "discarded"),
    };
    let mut settling = Settling::new(&admin, action, LETTERS.noun, result, output);
    let worked = async {
        for name in letters.names.each() {
            let found = name.narrow(&admin.dead_letters().owner(&letters.group)).await?;
            if found.total() == Some(0) {
                check_group(&admin, &letters.group).await?;
            }
            settling.expect(found.total());
            settling.all(name, found).await?;
        }
        Ok(())
    };
    let worked = worked.await;
    settling.finish(worked)
}

/// Prints each with `gap` between them, and returns how many there were.
async fn print(
    admin: &Admin,
    Letters { group, names }: &Letters,
    gap: &str,
    text: impl Fn(&HeldMessage) -> Result<String>,
) -> Result<u64> {
    let progress = spinner("{spinner} {human_pos} written, {per_sec}");
    let (mut count, mut missing) = (0, Vec::new());
    for name in names.each() {
        let (mut found, before) = (name.narrow(&admin.dead_letters().owner(group)).await?, count);
        while let Some(held) = found.try_next().await.with_context(|| format!("stopped after {count}"))? {
            output::line_under(
                &progress,
                format_args!("{}{}", if count > 0 { gap } else { "" }, text(&held)?),
            )?;
            count += 1;
            progress.inc(1);
        }
        missing.extend(name.missing(LETTERS.noun).filter(|_| count == before));
    }
    if count == 0 {
        check_group(admin, group).await?;
    }
    ensure!(missing.is_empty(), missing.join("\n"));
    Ok(count)
}

fn details(held: &HeldMessage) -> String {
    Printed::new(held).text([
        ("Group", held.owner().into()),
        ("Topic", held.topic().into()),
        ("Attempts", held.failed_attempts().to_string()),
        ("Error", held.last_error().unwrap_or_default().into()),
        ("Expires", held.due_at().map(values::time).unwrap_or_default()),
    ])
}

/// What `list` has, and the rest of the record.
fn exported(held: &HeldMessage) -> Result<String> {
    ensure!(
        !held.is_body_withheld(),
        "the bodies are withheld, since an export needs a user who may subscribe to the group `{}`",
        held.owner()
    );
    let content = Record::decode(&mut admin::internal::record(held))?.content;
    let text = |bytes| String::from_utf8_lossy(bytes);
    let mut system: BTreeMap<_, _> =
        properties::iter(content.properties).map(|(name, value)| (text(name), text(value))).collect();
    for (name, _) in held.properties() {
        system.remove(name);
    }
    let mut more = (LETTERS.json)(held);
    let (flag, record) = admin::internal::remainder(held);
    more["flag"] = json!(flag);
    more["sent_from"] = json!(content.born_host);
    more["system_properties"] = json!(system);
    if let Some(record) = record {
        more["record_base64"] = Value::String(BASE64_STANDARD.encode(record));
    }
    Ok(serde_json::to_string(&Held::new(held, more))?)
}
