//! `apogee store dump`: one line for each record of the log.

use std::ops::ControlFlow;

use anyhow::Result;
use apogee_broker::{Catalog, Change};
use apogee_common::properties;
use apogee_common::record::Record;
use apogee_store::disk::OsDisk;
use apogee_store::inspect::{Content, Item, survey};
use serde_json::{Value, json};

use crate::output::{Output, printable};

pub fn run(disk: &OsDisk, from: u64, count: Option<u64>, output: Output) -> Result<()> {
    let (mut left, mut printed) = (count.unwrap_or(u64::MAX), Ok(()));
    let found = survey::<Catalog>(disk, |item| {
        if item.position.0 >= from && left > 0 {
            left -= 1;
            printed = print(&item, output);
        }
        if left > 0 && printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed?;
    found.damage.iter().for_each(|damage| eprintln!("{damage}"));
    super::ensure_undamaged(found.damage.len())
}

fn print(item: &Item<'_, Change>, output: Output) -> Result<()> {
    let (kind, details) = match &item.content {
        Content::Message { queue, offset, stored_at, payload } => {
            let content = Record::decode(&mut &**payload)?.content;
            let property = |name| properties::get(content.properties, name).map(String::from_utf8_lossy);
            let details = json!({
                "topic": content.topic,
                "queue": queue.queue,
                "offset": offset,
                "stored_at": humantime::format_rfc3339_millis((*stored_at).into()).to_string(),
                "id": property(properties::UNIQUE_ID),
                "tag": property(properties::TAG),
                "keys": property(properties::KEYS),
                "body_bytes": content.body.len(),
            });
            ("message", details)
        }
        Content::State(change) => ("state", serde_json::to_value(change)?),
        Content::Control(control) => ("store", control.as_str().into()),
        Content::Lost => ("lost", Value::Null),
    };
    let line = json!({ "position": item.position, "size": item.size, "kind": kind, "details": details });
    output.print(&line, || {
        let details = details.as_str().map_or_else(|| details.to_string(), Into::into);
        format!("{:>14} {:>8} {kind:<8} {}", item.position, item.size, printable(&details))
    })
}
