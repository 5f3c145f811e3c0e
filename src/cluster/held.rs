//! What `transaction`, `timer` and `dlq` share in naming, listing and printing held messages.

use anyhow::{Result, bail};
use apogee_client::Error;
use apogee_client::admin::{Admin, HeldMessage, Listing};
use futures_util::TryStreamExt;
use serde::Serialize;

use super::message::Printed;
use super::{spinner, values, working};
use crate::output::{self, Output, Rows};

const DEFAULT_ROWS: u64 = 100;

/// The messages that a command is about.
#[derive(clap::Args)]
#[group(id = "which", multiple = false)]
pub struct Names {
    /// A unique id or an offset id
    #[arg(value_name = "ID")]
    pub ids: Vec<String>,
    /// Those with this key
    #[arg(short, long)]
    pub key: Option<String>,
}

/// One id, one key, or everything.
#[derive(Clone, Copy)]
pub enum Name<'a> {
    Id(&'a str),
    Key(&'a str),
    All,
}

impl Names {
    pub fn each(&self) -> Vec<Name<'_>> {
        match &self.key {
            Some(key) => vec![Name::Key(key)],
            None if self.ids.is_empty() => vec![Name::All],
            None => self.ids.iter().map(|id| Name::Id(id)).collect(),
        }
    }
}

impl Name<'_> {
    pub fn narrow(self, listing: &Listing) -> Listing {
        match self {
            Self::Id(id) => listing.clone().id(id),
            Self::Key(key) => listing.clone().key(key),
            Self::All => listing.clone(),
        }
    }

    /// What to say if this finds no `noun`. `None` if that is no failure.
    pub fn missing(self, noun: &str) -> Option<String> {
        let (what, text) = match self {
            Self::Id(id) => ("id", id),
            Self::Key(key) => ("key", key),
            Self::All => return None,
        };
        Some(format!("found no {noun} with the {what} {text:?}; check it, or it may be settled already"))
    }
}

/// The options of every `list`.
#[derive(clap::Args)]
pub struct ListArgs {
    /// Only those with this unique id or offset id
    #[arg(long, conflicts_with = "key")]
    id: Option<String>,
    /// Only those with this key
    #[arg(short, long)]
    key: Option<String>,
    /// Stop after this many [default: 100 in a table, and all with --json]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

/// How one kind of held message is printed.
pub struct Kind<const N: usize> {
    pub noun: &'static str,
    pub heading: [&'static str; N],
    pub row: fn(&HeldMessage) -> [String; N],
    /// What `--json` has beside the message.
    pub json: fn(&HeldMessage) -> serde_json::Value,
}

impl ListArgs {
    /// Prints those that `keep` accepts. If there are none, `check_owner` may say that its name is wrong.
    pub async fn run<const N: usize>(
        &self,
        kind: &Kind<N>,
        listing: Listing,
        keep: Option<impl Fn(&HeldMessage) -> bool>,
        check_owner: impl Future<Output = Result<()>>,
        output: Output,
    ) -> Result<()> {
        let name = self.id.as_deref().map(Name::Id).or(self.key.as_deref().map(Name::Key));
        let mut found = working(name.unwrap_or(Name::All).narrow(&listing)).await?;
        let limit = self.count.unwrap_or(if output.json { u64::MAX } else { DEFAULT_ROWS });
        let progress = spinner("{spinner} {human_pos} found, {elapsed}");
        let (mut rows, mut shown, mut has_more) = (Rows::new(kind.heading, &progress), 0, false);
        while let Some(held) = found.try_next().await? {
            if keep.as_ref().is_some_and(|keep| !keep(&held)) {
                continue;
            }
            has_more = shown == limit;
            if has_more {
                break;
            }
            if output.json {
                output::line_under(&progress, serde_json::to_string(&Held::new(&held, (kind.json)(&held)))?)?;
            } else {
                rows.push((kind.row)(&held))?;
            }
            shown += 1;
            progress.inc(1);
        }
        rows.flush()?;
        progress.finish_and_clear();
        if has_more {
            let total = found.total().filter(|_| keep.is_none()).map(|total| format!(" of {total}"));
            eprintln!("These are the first {shown}{}; see more with --count.", total.unwrap_or_default());
        } else if shown == 0 {
            check_owner.await?;
            if !output.json {
                output::line(format_args!("No {}s.", kind.noun))?;
            }
        }
        Ok(())
    }
}

/// A held message in JSON: the message as every command prints it, and what its kind adds.
#[derive(Serialize)]
pub struct Held<'a, T> {
    #[serde(flatten)]
    message: Printed<'a>,
    #[serde(flatten)]
    more: T,
}

impl<'a, T> Held<'a, T> {
    pub fn new(held: &'a HeldMessage, more: T) -> Self {
        Self { message: Printed::new(held), more }
    }
}

/// The id to print: one that the commands accept.
pub fn id(held: &HeldMessage) -> String {
    if held.id().is_empty() { held.offset_id() } else { held.id().into() }
}

pub fn keys(held: &HeldMessage) -> String {
    values::or_dash(held.keys().collect::<Vec<_>>().join(" "))
}

/// A misspelt group must not pass for one that has nothing held.
pub async fn check_group(admin: &Admin, group: &str) -> Result<()> {
    match admin.group(group).await {
        Err(Error::NoGroup { .. }) => bail!("the group `{group}` does not exist; see `apogee group list`"),
        // Only its progress can be refused, and that is asked of a group that exists.
        Ok(_) | Err(Error::Refused { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
