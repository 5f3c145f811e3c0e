//! `apogee cluster local`: a whole cluster as child processes, for trying failover.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apogee_client::admin::NodeState::{Follower, Leader, Master, Slave};
use rustix::process::{Pid, Signal, getppid, kill_process};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::spinner;
use crate::output::{Output, table};

/// Of nameservers, and of brokers.
const COUNT: usize = 3;
const SET: &str = "broker-a";
const DEFAULT_PORT: u16 = 9876;
/// A broker also takes the port two below its own.
const PORT_STEP: u16 = 10;
const START_LIMIT: Duration = Duration::from_secs(120);
/// Long enough to see a failover in `cluster status`.
const RESTART_AFTER: Duration = Duration::from_secs(5);
const STOP_LIMIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Tells a child the process that it must not outlive.
const PARENT_VARIABLE: &str = "APOGEE_LOCAL_PARENT";

#[derive(clap::Args)]
pub struct Args {
    /// Holds each node's data and log. Give the same again to go on with them
    #[arg(long, value_name = "DIR", default_value = "apogee-local")]
    data_dir: PathBuf,
    /// The first nameserver's port. Each further node, then each Kafka port, is 10 higher. With 0, all take free ports
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
}

struct Node {
    name: String,
    address: SocketAddr,
    /// A broker's port for Kafka clients.
    kafka: Option<SocketAddr>,
    log: PathBuf,
    command: Command,
    /// Or when it exited.
    process: Result<Child, Instant>,
}

/// Has Linux kill a child of [`run`] with its parent, even if the one is frozen and the other is killed.
pub fn die_with_parent() -> Result<()> {
    let Ok(parent) = std::env::var(PARENT_VARIABLE) else { return Ok(()) };
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(Pid::as_raw(getppid()).to_string() == parent, "`apogee cluster local` has already exited");
    Ok(())
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _lock = lock(&args.data_dir)?;
    let addresses = choose_addresses(args.port)?;
    let nameservers = addresses[..COUNT].iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",");
    let nodes = (0..2 * COUNT).map(|index| Node::new(index, &addresses, &args.data_dir, &nameservers));
    let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
    let dashboard = crate::server::start_beside(&nameservers, args.port == DEFAULT_PORT)?;
    let outcome = tokio::select! {
        outcome = supervise(&mut nodes, &nameservers, &dashboard, output) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    stop(&mut nodes).await;
    outcome
}

fn lock(data_dir: &Path) -> Result<File> {
    let directory = fs::create_dir_all(data_dir).and_then(|()| File::open(data_dir));
    let directory = directory.with_context(|| format!("cannot use {}", data_dir.display()))?;
    directory.try_lock().with_context(|| {
        format!("{} is in use (stop that cluster, or choose another --data-dir)", data_dir.display())
    })?;
    Ok(directory)
}

/// Of the nameservers, the brokers, and their Kafka ports. Each is tried here, or else another cluster on the same ports could be taken for this one.
fn choose_addresses(first: u16) -> Result<Vec<SocketAddr>> {
    let bind = |index: usize| {
        let port = if first == 0 { Some(0) } else { first.checked_add(PORT_STEP * index as u16) };
        let port = port.context("--port leaves no room for the ports above it; choose a lower one")?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| {
            format!(
                "cannot listen on port {port} (stop what is there, or choose another --port, or 0 for any)"
            )
        })
    };
    let listeners = (0..3 * COUNT).map(bind).collect::<Result<Vec<_>>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?)).collect()
}

async fn supervise(nodes: &mut [Node], nameservers: &str, dashboard: &str, output: Output) -> Result<()> {
    nodes.iter_mut().try_for_each(Node::start)?;
    let master = timeout(START_LIMIT, form(nodes, nameservers)).await.with_context(|| {
        let logs = nodes[0].log.with_file_name("*.log");
        format!("the set was not in sync within {START_LIMIT:?}; see {}", logs.display())
    })??;
    let described = Value::from_iter(nodes.iter().map(Node::to_json));
    let ready = json!({ "nameserver": nameservers, "dashboard": dashboard, "nodes": described });
    // The cluster goes on whether or not anyone reads its output.
    let _ = output.print(&ready, || greeting(nodes, &nodes[master], dashboard));
    loop {
        sleep(POLL_INTERVAL).await;
        for node in &mut *nodes {
            let news = if let Some(status) = node.reap()? {
                format!("has exited ({status}), and starts again in {RESTART_AFTER:?}")
            } else if node.process.as_ref().is_err_and(|exited_at| exited_at.elapsed() >= RESTART_AFTER) {
                node.start()?;
                format!("is back, as pid {}", node.pid())
            } else {
                continue;
            };
            let _ = output.print(&node.to_json(), || format!("{} at {} {news}.", node.name, node.address));
        }
    }
}

/// Waits until every node takes part, and returns the master's index.
async fn form(nodes: &mut [Node], nameservers: &str) -> Result<usize> {
    let _spinner = spinner("{spinner} waiting for the set to be in sync, {elapsed}");
    loop {
        for node in &mut *nodes {
            if let Some(status) = node.reap()? {
                let log = fs::read_to_string(&node.log).unwrap_or_default();
                let last = log.lines().last().unwrap_or_default();
                bail!("{} did not start ({status}); {} ends with: {last}", node.name, node.log.display());
            }
        }
        if let Some(master) = master_of_whole_set(nodes, nameservers).await {
            return Ok(master);
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn master_of_whole_set(nodes: &[Node], nameservers: &str) -> Option<usize> {
    let status = apogee_client::connect(nameservers).await.ok()?.admin().cluster_status().await.ok()?;
    let set = status.sets.iter().find(|set| set.name == SET)?;
    let in_sync = set.replicas.iter().filter(|replica| replica.in_sync).map(|replica| &replica.node);
    let members: Vec<_> = status.nameservers.iter().chain(in_sync).collect();
    let state = |node: &Node| {
        let here = members.iter().filter(|member| member.address == node.address.to_string());
        here.map(|member| member.state).find(|state| [Leader, Follower, Master, Slave].contains(state))
    };
    let states = nodes.iter().map(state).collect::<Option<Vec<_>>>()?;
    let is_well = status.problem.is_none() && set.problem.is_none();
    states.iter().position(|state| *state == Master).filter(|_| is_well)
}

fn greeting(nodes: &[Node], master: &Node, dashboard: &str) -> String {
    let rows = nodes.iter().map(|node| {
        let kafka = node.kafka.map(|address| address.to_string()).unwrap_or_default();
        [
            node.name.clone(),
            node.address.to_string(),
            kafka,
            node.pid().to_string(),
            node.log.display().to_string(),
        ]
    });
    let first = nodes[0].address;
    let at = if first.port() == DEFAULT_PORT { String::new() } else { format!(" -n {first}") };
    format!(
        "The cluster is ready: {COUNT} nameservers, and the set {SET} with {} as its master.\n\n{}\n\n\
         Watch it at {dashboard}/cluster, and try in another terminal:\n  \
           apogee send{at} orders hello\n  \
           apogee cluster status{at}\n  \
           kill -9 {}  # the master\n  \
           apogee consume{at} orders\n  \
           apogee cluster handover{at}\n\n\
         A node that exits starts again after {RESTART_AFTER:?}. Ctrl-C stops them all.",
        master.name,
        table(["NODE", "ADDRESS", "KAFKA", "PID", "LOG"], rows),
        master.pid(),
    )
}

async fn stop(nodes: &mut [Node]) {
    let mut children: Vec<_> = nodes.iter_mut().filter_map(|node| node.process.as_mut().ok()).collect();
    // The second request to stop spares a broker its handover, and its wait for clients.
    for signal in [Signal::TERM, Signal::INT, Signal::CONT] {
        children.iter().for_each(|child| _ = kill_process(Pid::from_child(child), signal));
    }
    let deadline = Instant::now() + STOP_LIMIT;
    while !children.is_empty() && Instant::now() < deadline {
        sleep(POLL_INTERVAL).await;
        children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    }
    for child in children {
        let _ = child.kill().and_then(|()| child.wait());
    }
}

impl Node {
    fn new(index: usize, addresses: &[SocketAddr], data_dir: &Path, nameservers: &str) -> Result<Self> {
        let (address, kafka) = (addresses[index], (index >= COUNT).then(|| addresses[index + COUNT]));
        let args: &[_] = match index < COUNT {
            true => &["nameserver", "--peers", nameservers],
            false => &["broker", "--name", SET, "--nameserver", nameservers],
        };
        let name = format!("{}-{}", args[0], index % COUNT + 1);
        let log = data_dir.join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log);
        let file = file.with_context(|| format!("cannot write to {}", log.display()))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(args)
            .arg("--listen")
            .arg(address.to_string())
            .arg("--data-dir")
            .arg(data_dir.join(&name))
            .args(kafka.map(|address| format!("--kafka-listen={address}")));
        // Settings that are meant for one server would be wrong for six.
        for (variable, _) in std::env::vars_os() {
            if variable == "NAMESRV_ADDR" || variable.as_encoded_bytes().starts_with(b"APOGEE_") {
                command.env_remove(variable);
            }
        }
        command.env(PARENT_VARIABLE, std::process::id().to_string());
        // In a group of its own, so that Ctrl-C reaches only us.
        command.process_group(0).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        Ok(Self { name, address, kafka, log, command, process: Err(Instant::now()) })
    }

    /// Only for the main thread, since the kernel ties a child to the thread that started it.
    fn start(&mut self) -> Result<()> {
        self.process = Ok(self.command.spawn().with_context(|| format!("cannot start {}", self.name))?);
        Ok(())
    }

    /// How it exited, the first time that this is seen.
    fn reap(&mut self) -> Result<Option<ExitStatus>> {
        let Ok(child) = &mut self.process else { return Ok(None) };
        Ok(child.try_wait()?.inspect(|_| self.process = Err(Instant::now())))
    }

    fn pid(&self) -> Value {
        json!(self.process.as_ref().ok().map(Child::id))
    }

    fn to_json(&self) -> Value {
        let log = self.log.to_string_lossy();
        json!({ "name": self.name, "address": self.address, "kafka": self.kafka, "pid": self.pid(), "log": log })
    }
}
