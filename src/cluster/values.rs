//! How times, queues and pairs are written on the command line and in its output.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use apogee_client::admin::Admin;
use apogee_client::{Queue, Start};

use crate::output::printable;

pub fn parse_time(text: &str) -> Result<SystemTime, String> {
    // A bare 0 is a duration to the parser, but an offset to whoever types it.
    let ago = apogee_common::parse_duration(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
    let ago = ago.map(|ago| SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH));
    (ago.or_else(|| humantime::parse_rfc3339_weak(text).ok()))
        .ok_or_else(|| "write a time in UTC, as in 2026-01-31T09:30:00Z, or how long ago, as in 15m".into())
}

/// For a time to come, where `15m` must not be taken for 15 minutes ago.
pub fn parse_utc(text: &str) -> Result<SystemTime, &'static str> {
    humantime::parse_rfc3339_weak(text).map_err(|_| "write a time in UTC, as in 2026-01-31T09:30:00Z")
}

pub fn parse_start(text: &str) -> Result<Start, String> {
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        _ => {
            parse_time(text).map(Start::Time).map_err(|how| format!("write `earliest` or `latest`, or {how}"))
        }
    }
}

pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

/// `broker-a/3`, or just `3` where the topic has one set.
#[derive(Clone)]
pub struct QueueName {
    set: Option<String>,
    id: u32,
}

impl QueueName {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (set, id) = text.rsplit_once('/').map_or((None, text), |(set, id)| (Some(set.into()), id));
        Ok(Self { set, id: id.parse().map_err(|_| "write a queue as 3, or with its set as broker-a/3")? })
    }

    pub async fn resolve(self, admin: &Admin, topic: &str) -> Result<Queue> {
        let sets = match self.set {
            Some(set) => vec![set],
            None => admin.topic(topic).await?.queues.into_keys().collect(),
        };
        let queues: Vec<_> = sets.iter().map(|set| Queue::new(set, self.id)).collect();
        let [queue] = &queues[..] else {
            let choices: Vec<_> = queues.iter().map(Queue::to_string).collect();
            bail!("`{topic}` is on several sets; write the queue as {}", choices.join(" or "));
        };
        Ok(queue.clone())
    }
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

pub fn pairs(pairs: &BTreeMap<impl AsRef<str>, impl AsRef<str>>) -> String {
    let pairs = pairs.iter().map(|(name, value)| format!("{}={}", name.as_ref(), value.as_ref()));
    pairs.collect::<Vec<_>>().join(", ")
}

/// A name and a value on each line, leaving out the values that are empty.
pub fn details<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let rows = rows.iter().filter(|(_, value)| !value.is_empty());
    rows.map(|(name, value)| format!("{name:width$}  {}", printable(value))).collect::<Vec<_>>().join("\n")
}

/// A table's cell is never empty, so that its columns can be counted.
pub fn or_dash(cell: String) -> String {
    if cell.is_empty() { "-".into() } else { cell }
}
