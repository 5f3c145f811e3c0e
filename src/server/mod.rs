//! The commands that run a server: their flags, their settings, and how the parts are wired together.

mod file;
mod flags;
mod listen;
mod node;
mod properties;
mod settings;

use anyhow::Result;
pub use flags::DEFAULT_DATA_DIR;
use flags::{BrokerFlags, NameserverFlags, ServeFlags};
use settings::Settings;

use crate::output::Output;

/// Threads for reads that wait on the disk.
const MAX_BLOCKING_THREADS: usize = 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a nameserver and a broker in one process
    Serve(Box<ServeFlags>),
    /// Run a nameserver, which tells clients where the brokers are, and elects their masters
    Nameserver(NameserverFlags),
    /// Run a broker, which stores and delivers messages
    Broker(Box<BrokerFlags>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Both,
    Nameserver,
    Broker,
}

pub fn run(command: Command, output: Output) -> Result<()> {
    start_logging();
    let (role, file, flags) = match &command {
        Command::Serve(flags) => (Role::Both, &flags.broker.node.config, flags.given()),
        Command::Nameserver(flags) => (Role::Nameserver, &flags.node.config, flags.given()),
        Command::Broker(flags) => (Role::Broker, &flags.node.config, flags.given()),
    };
    let mut settings = Settings::default();
    if let Some(path) = file {
        file::load(path, &mut settings)?.iter().for_each(|notice| tracing::warn!("{notice}"));
    }
    for (key, value) in flags {
        let flag = key.replace('_', "-");
        settings.set(key, &value).map_err(|error| anyhow::anyhow!("--{flag}: {error}"))?;
    }
    anyhow::ensure!(
        settings.replication.policy.min_zones == 1 || settings.replication.zone.is_some(),
        "`min_zones` needs each broker of the set to say its --zone"
    );
    raise_descriptor_limit();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_name("worker")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(node::run(role, settings, output));
    // All that matters is on disk by now, and a long lookup must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn start_logging() {
    use tracing_subscriber::prelude::*;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // openraft logs each call to a peer that is down. What an operator needs of it, we log once.
    let ours = tracing_subscriber::filter::Targets::new().with_target("apogee", tracing::Level::INFO);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// The usual soft limit of 1,024 is far below the connections that a broker takes.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
