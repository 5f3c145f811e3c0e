//! Starts a node's parts, says where they listen, and stops them in order.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use apogee_admin::Console;
use apogee_broker::{AccessConfig, Recovered, Replica, Setup};
use apogee_common::cluster::KAFKA_LISTENER;
use apogee_common::net::Door;
use apogee_gateway::{Gateway, grpc};
use apogee_nameserver::{Config, Directory, Nameserver};
use apogee_store::Flush;
use apogee_store::disk::OsDisk;
use futures_util::FutureExt;
use serde::Serialize;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listen::{self, BrokerListener, Listener};
use super::probes::Node;
use super::settings::{Listen, Settings};
use super::{DEFAULT_DATA_DIR, Role, dashboard};

/// Within the data directory, so that a broker can share that.
const NAMESERVER_FOLDER: &str = "nameserver";
/// A broker says that it is ready once it has its role, or after this long, since nodes start in any order.
const SETTLE_LIMIT: Duration = Duration::from_secs(2);
/// Classic clients ask for their routes every 30 seconds.
const RELAY_LIMIT: Duration = Duration::from_secs(35);
const CONTROLLER_RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize)]
pub struct Ready {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nameserver: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    broker: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    grpc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kafka: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub http: Vec<String>,
    #[serde(skip)]
    pub greeting: String,
}

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

pub async fn run(role: Role, mut settings: Settings, on_ready: impl FnOnce(&Ready)) -> Result<()> {
    let mut signals = Signals::catch()?;
    let data_dir = settings.data_dir.as_deref().unwrap_or(Path::new(DEFAULT_DATA_DIR));
    let has_broker = role != Role::Nameserver;
    settings.security.recall(data_dir);
    let access = settings.security.access()?;
    let disk = has_broker.then(|| OsDisk::create(data_dir)).transpose()?;
    // Bound before recovery, so that clients wait in the backlog and are not turned away.
    let nameserver_listeners = listen::bind_nameserver(role, &settings)?;
    let mut broker_listeners = if has_broker { listen::bind_broker(&settings)? } else { Vec::new() };
    let sides =
        broker_listeners.first().map(|first| listen::bind_sides(role, &settings, first)).transpose()?;
    broker_listeners.extend(sides.into_iter().flatten());
    let http_listener = bind_http(role, &settings, &nameserver_listeners)?;
    let nameservers = listen::nameservers(&settings, &nameserver_listeners);
    let is_alone = role == Role::Both && settings.peers.is_empty() && nameservers.len() == 1;
    // What only probes are served on tells little, and changes nothing.
    let console_listener = http_listener.iter().filter(|_| role == Role::Both);
    let mains = nameserver_listeners.iter().chain(broker_listeners.iter().map(|listener| &listener.main));
    settings.security.check_exposure(mains.chain(console_listener), is_alone)?;
    let door = settings.security.door(is_alone.then_some(data_dir))?;
    let ready = describe(
        &settings,
        &door,
        data_dir,
        &nameserver_listeners,
        &broker_listeners,
        http_listener.as_ref(),
    );

    // Each part runs until `stop`, and one that ends by itself ends them all.
    let (stop, mut parts) = (CancellationToken::new(), JoinSet::new());
    parts.spawn(stop.clone().run_until_cancelled_owned(door.clone().keep()).map(|_| Ok(())));
    let nameserver =
        start_nameserver(role, &settings, &door, data_dir, nameserver_listeners, &mut parts, &stop)?;
    let (node, users) =
        (Arc::new(Node::new(role, &settings, door.clone(), nameserver.clone())), TaskTracker::new());
    if let Some(listener) = http_listener {
        let all = [&nameservers[..], &settings.peers].concat().join(",");
        let console = (role == Role::Both).then(|| Console {
            nameservers: all,
            public_urls: settings.public_urls.clone(),
            needs_login: access.authenticates,
        });
        parts.spawn(
            apogee_admin::serve(listener.socket, door.clone(), node.clone(), console, stop.clone()).map(Ok),
        );
    }
    if let Some(disk) = disk {
        let (opened, recovered) =
            open_replica(role, &settings, (access, &door), disk, &broker_listeners, nameservers.clone())
                .await?;
        settings.security.check_users(opened.gate().has_users())?;
        let gateway = Gateway::new(opened.clone(), door, &nameservers, users.clone());
        parts.spawn(run_broker(opened.clone(), recovered, broker_listeners, gateway.clone(), stop.clone()));
        stop.run_until_cancelled(node.replica.get_or_init(|| opened).settled(SETTLE_LIMIT)).await;
        if settings.security.authenticates() {
            let _ = timeout(SETTLE_LIMIT, gateway.prepare()).await;
        }
    } else {
        sleep(Nameserver::WARM_UP).await;
    }
    nameserver.iter().for_each(|nameserver| nameserver.open_to_clients());
    if !stop.is_cancelled() {
        on_ready(&ready);
    }

    stop.run_until_cancelled(async {
        signals.next().await;
        tracing::info!("stopping");
        tokio::select! { () = make_way(node.replica.get(), &users) => {}, () = signals.next() => {} }
    })
    .await;
    stop.cancel();
    parts.join_all().await.into_iter().collect()
}

fn bind_http(role: Role, settings: &Settings, nameserver: &[Listener]) -> Result<Option<Listener>> {
    let usual_ip = nameserver.first().filter(|_| role == Role::Both).map(|listener| listener.address.ip());
    match (listen::bind_http(settings, usual_ip), settings.http_listen) {
        // Many programs take that port, and applications must not wait for the dashboard.
        (Err(error), Listen::Usual) => {
            tracing::warn!("there is no dashboard: {error:#}");
            Ok(None)
        }
        (bound, _) => bound,
    }
}

fn start_nameserver(
    role: Role,
    settings: &Settings,
    door: &Arc<Door>,
    data_dir: &Path,
    listeners: Vec<Listener>,
    parts: &mut JoinSet<Result<()>>,
    stop: &CancellationToken,
) -> Result<Option<Arc<Nameserver>>> {
    let Some(first) = listeners.first() else { return Ok(None) };
    let stable = Box::new(Directory::create(&data_dir.join(NAMESERVER_FOLDER))?);
    let nameserver = Nameserver::new(Config {
        stable,
        address: first.address.to_string(),
        peers: settings.peers.clone(),
        dialer: door.dialer(),
    })?;
    for Listener { name, socket, .. } in listeners {
        let serving = nameserver.clone().serve(door.clone(), socket, name, stop.clone());
        parts.spawn(serving.map(Ok));
    }
    let (controller, stop) = (nameserver.clone(), stop.clone());
    parts.spawn(async move {
        let _ends_all = stop.clone().drop_guard();
        let mut last_failure = None;
        while let Some(error) = stop.run_until_cancelled(controller.run()).await {
            if role == Role::Nameserver {
                return Err(error.into());
            }
            // Its broker can do without, and a full disk must not stop that.
            if last_failure.replace(error.to_string()) != last_failure {
                tracing::error!("this nameserver takes no part in failover for now: {error}");
            }
            stop.run_until_cancelled(sleep(CONTROLLER_RETRY)).await;
        }
        Ok(())
    });
    Ok(Some(nameserver))
}

async fn open_replica(
    role: Role,
    settings: &Settings,
    (access, door): (AccessConfig, &Door),
    disk: OsDisk,
    listeners: &[BrokerListener],
    nameservers: Vec<String>,
) -> Result<(Arc<Replica>, Recovered)> {
    if settings.store.flush == Flush::Async {
        tracing::warn!("flush is async: a power cut can lose messages that were acknowledged");
    }
    let setup = Setup {
        disk: Arc::new(disk),
        store: settings.store.clone(),
        workers: apogee_broker::threads(),
        broker: settings.broker.clone(),
        replication: settings.replication.clone(),
        access,
        dialer: door.dialer(),
        addresses: listeners
            .iter()
            .map(|listener| (listener.main.name.clone(), listener.advertised.clone()))
            .collect(),
        nameservers,
        is_lone: role == Role::Both && settings.peers.is_empty(),
    };
    Ok(Replica::open(setup).await?)
}

async fn run_broker(
    replica: Arc<Replica>,
    recovered: Recovered,
    listeners: Vec<BrokerListener>,
    gateway: Arc<Gateway>,
    stop: CancellationToken,
) -> Result<()> {
    let (_ends_all, mut listening) = (stop.clone().drop_guard(), JoinSet::new());
    for BrokerListener { main, vip, store_host, .. } in listeners {
        if main.name == KAFKA_LISTENER {
            listening.spawn(gateway.clone().serve_kafka(main.socket, stop.clone()));
            continue;
        }
        for socket in [main.socket].into_iter().chain(vip) {
            listening.spawn(gateway.clone().serve(socket, store_host, stop.clone()));
        }
    }
    listening.spawn(stop.clone().run_until_cancelled_owned(async move { gateway.run().await }).map(drop));
    let quiet = async { drop(listening.join_all().await) };
    replica
        .run(recovered, stop, quiet)
        .await
        .context("the broker has stopped; all that it acknowledged is on disk")
}

/// Hands over if it is the master, and then stays for the clients that do not know yet.
async fn make_way(replica: Option<&Arc<Replica>>, users: &TaskTracker) {
    let Some(replica) = replica else { return };
    users.close();
    if replica.leave().await && !users.is_empty() {
        tracing::info!(
            "passing requests on to the master for up to {RELAY_LIMIT:?}; a second signal ends that"
        );
        let _ = timeout(RELAY_LIMIT, users.wait()).await;
    }
}

fn describe(
    settings: &Settings,
    door: &Door,
    data_dir: &Path,
    nameserver: &[Listener],
    broker: &[BrokerListener],
    http: Option<&Listener>,
) -> Ready {
    let mut lines = vec![format!("Apogee {} is ready.", env!("CARGO_PKG_VERSION"))];
    lines.extend(nameserver.iter().map(|listener| format!("  nameserver  {}", listener.address)));
    for BrokerListener { main, vip, advertised, .. } in broker {
        let vip = vip
            .as_ref()
            .and_then(|vip| vip.local_addr().ok())
            .map(|vip| format!(" (VIP port {})", vip.port()));
        let advertised =
            (*advertised != main.address.to_string()).then(|| format!(", advertised as {advertised}"));
        let (name, cluster) = (&settings.broker.name, &settings.broker.cluster);
        let details = [vip, advertised].map(Option::unwrap_or_default).concat();
        lines.push(match listen::side(&main.name) {
            Some(protocol) => format!("  {protocol:<12}{}{details}", main.address),
            None => format!("  broker      {}{details}, {name} of {cluster}", main.address),
        });
    }
    lines.extend(http.map(|http| {
        let (url, reach) = (dashboard::url(http.address, door), dashboard::reach(http.address));
        match nameserver.is_empty() || broker.is_empty() {
            true => format!("  metrics     {url}/metrics{reach}"),
            false => format!("  dashboard   {url}{reach}"),
        }
    }));
    let first_nameserver = match settings.peers.is_empty() {
        true => listen::nameservers(settings, nameserver).swap_remove(0),
        false => settings.peers.join(","),
    };
    let at =
        if first_nameserver == "127.0.0.1:9876" { String::new() } else { format!(" -n {first_nameserver}") };
    if broker.is_empty() {
        lines.push(format!("Next, start a broker:\n  apogee broker{at}"));
    } else {
        lines.push(format!("  data        {}", data_dir.display()));
        let login =
            settings.security.authenticates().then_some("\n  export APOGEE_USER=... APOGEE_PASSWORD=...");
        let login = login.unwrap_or_default();
        let at = if door.needs_tls { format!("{at} {}", settings.security.trust_flag()) } else { at };
        lines.push(format!(
            "Next, in another terminal:{login}\n  apogee send{at} orders hello\n  apogee consume{at} orders"
        ));
    }
    let addresses = |name: Option<&str>| {
        let mains = broker.iter().map(|listener| &listener.main);
        mains
            .filter(|main| listen::side(&main.name).map(|_| &*main.name) == name)
            .map(|main| main.address.to_string())
            .collect()
    };
    Ready {
        nameserver: nameserver.iter().map(|listener| listener.address.to_string()).collect(),
        broker: addresses(None),
        grpc: addresses(Some(grpc::LISTENER)),
        kafka: addresses(Some(KAFKA_LISTENER)),
        http: http.iter().map(|listener| listener.address.to_string()).collect(),
        greeting: lines.join("\n"),
    }
}
