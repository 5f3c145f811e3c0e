//! `apogee store`: commands on a broker's files. All but `backup` and `trim` need it stopped.

mod backup;
mod dump;
mod salvage;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use apogee_broker::Catalog;
use apogee_store::disk::OsDisk;
use apogee_store::inspect::survey;
use bytesize::ByteSize;
use indicatif::ProgressBar;

use crate::cluster;
use crate::output::{self, Output};
use crate::server::DEFAULT_DATA_DIR;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check every byte of the commitlog and its indexes; exits 1 if the log is damaged
    Verify(Directory),
    /// Print the commitlog's records
    Dump {
        #[command(flatten)]
        directory: Directory,
        /// Leave out the records before this position
        #[arg(long, value_name = "POSITION", default_value_t = 0)]
        position: u64,
        /// Stop after this many records
        #[arg(long)]
        count: Option<u64>,
    },
    /// Give up the damaged records, so that the broker can go on with the rest at the same offsets
    Salvage(Directory),
    /// Copy a broker's log, while it runs or not, to a new directory
    Backup {
        /// Where the copy goes
        #[arg(value_name = "BACKUP_DIR")]
        to: PathBuf,
        #[command(flatten)]
        directory: Directory,
    },
    /// Make a new data directory from a backup, and say what a broker needs to start on it
    Restore {
        /// What `apogee store backup` made
        #[arg(value_name = "BACKUP_DIR")]
        from: PathBuf,
        #[command(flatten)]
        directory: Directory,
        /// Check that this cluster secret opens the backup's passwords and tokens
        #[arg(long, value_name = "FILE", env = "APOGEE_CLUSTER_SECRET_FILE")]
        cluster_secret_file: Option<PathBuf>,
    },
    /// Have running brokers delete their oldest messages now, after showing what goes. It works on a full disk
    Trim(Box<cluster::TrimArgs>),
}

#[derive(clap::Args)]
pub struct Directory {
    /// The broker's data directory
    #[arg(long, value_name = "DIR", env = "APOGEE_DATA_DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let open = |directory: Directory| OsDisk::existing(&directory.data_dir);
    match command {
        Command::Verify(directory) => verify(&open(directory)?, output),
        Command::Dump { directory, position, count } => dump::run(&open(directory)?, position, count, output),
        Command::Salvage(directory) => salvage::run(open(directory)?, output),
        Command::Backup { to, directory } => backup::back_up(&directory.data_dir, &to, output),
        Command::Restore { from, directory, cluster_secret_file } => {
            backup::restore(&from, &directory.data_dir, cluster_secret_file.as_deref(), output)
        }
        Command::Trim(args) => cluster::trim(*args, output),
    }
}

/// Shows how much of the log has been read, and clears itself when dropped.
struct Reading(ProgressBar);

impl Reading {
    fn new() -> Self {
        Self(output::progress(0, "reading the log {wide_bar} {bytes} of {total_bytes}, {eta} left"))
    }

    fn show(&self, (read, total): (u64, u64)) {
        if read.abs_diff(self.0.position()) > 1 << 20 {
            self.0.set_length(total);
            self.0.set_position(read);
        }
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

fn verify(disk: &OsDisk, output: Output) -> Result<()> {
    let reading = Reading::new();
    let found = survey::<Catalog>(disk, |item| {
        reading.show(item.progress);
        ControlFlow::Continue(())
    })?;
    drop(reading);
    output.print(&found, || {
        let (messages, bytes, segments) = (
            output::count(found.messages, "message"),
            ByteSize(found.bytes),
            output::count(found.segments as u64, "segment"),
        );
        let verdict = if found.damage.is_empty() { "no damage" } else { "damaged" };
        let damage = found.damage.iter().map(ToString::to_string);
        let spoiled = found
            .to_rebuild
            .iter()
            .map(|file| format!("{file} is missing or spoiled; the broker rebuilds it"));
        let summary = format!("{messages}, {bytes} in {segments}: {verdict}");
        damage.chain(spoiled).chain([summary]).collect::<Vec<_>>().join("\n")
    })?;
    ensure_undamaged(found.damage.len())
}

fn ensure_undamaged(places: usize) -> Result<()> {
    ensure!(
        places == 0,
        "the log is damaged in {places} place(s); restore the files from a copy, or run `apogee store salvage` to go \
         on without the damaged parts"
    );
    Ok(())
}
