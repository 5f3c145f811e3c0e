//! `apogee store backup` and `apogee store restore`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use apogee_broker::Restored;
use apogee_store::Backup;
use apogee_store::disk::OsDisk;
use bytesize::ByteSize;
use serde_json::json;

use super::Reading;
use crate::output::{Output, count};
use crate::secrets;

fn time(at: apogee_common::Timestamp) -> String {
    humantime::format_rfc3339_millis(at.into()).to_string()
}

pub fn back_up(data_dir: &Path, to: &Path, output: Output) -> Result<()> {
    let (from, reading) = (OsDisk::shared(data_dir)?, Reading::new());
    let Backup { taken_at, start, end, bytes } =
        apogee_broker::back_up(&from, &OsDisk::empty(to)?, |progress| reading.show(progress))?;
    drop(reading);
    let taken_at = time(taken_at);
    output.print(&json!({ "taken_at": taken_at, "start": start, "end": end, "bytes": bytes }), || {
        format!("Copied {} to {}: all that was acknowledged by {taken_at}.", ByteSize(bytes), to.display())
    })
}

pub fn restore(from: &Path, data_dir: &Path, secret_file: Option<&Path>, output: Output) -> Result<()> {
    let (secret, from) = (secret_file.map(secrets::cluster_secret).transpose()?, OsDisk::shared(from)?);
    // Before the directory is made.
    Backup::load(&from)?;
    let (to, reading) = (Arc::new(OsDisk::empty(data_dir)?), Reading::new());
    let Restored { taken_at, epoch, position, topics, groups, sealed, unopened } =
        apogee_broker::restore(&from, to, secret.as_ref(), |progress| reading.show(progress))?;
    drop(reading);
    let taken_at = time(taken_at);
    let value = json!({
        "taken_at": taken_at, "epoch": epoch, "position": position, "topics": topics, "groups": groups,
        "needs_cluster_secret": sealed > 0,
    });
    output.print(&value, || {
        let keys = match (sealed, &secret) {
            (0, _) => "It has no users, and needs no key.".into(),
            (_, Some(_)) if unopened == 0 => "Give it that cluster secret, which opens its passwords and tokens.".into(),
            _ => format!(
                "It needs the cluster secret that it had, for {sealed} {}: give that as \
                 --cluster-secret-file. A lone `apogee serve` kept it as cluster.secret in its data directory.",
                if sealed == 1 { "password or token" } else { "passwords and tokens" }
            ),
        };
        format!(
            "Restored {} and {}, as of {taken_at}. The log goes on in epoch {epoch}, from \
             position {position}.\nStart a broker on {} under the set's old --name, and any other replicas empty.\n{keys}",
            count(topics as u64, "topic"),
            count(groups as u64, "group"),
            data_dir.display()
        )
    })?;
    ensure!(
        secret.is_none() || unopened == 0,
        "the log is restored, but that cluster secret does not open {unopened} of its {sealed} passwords and tokens"
    );
    Ok(())
}
