//! Starts a node's parts, says where they listen, and stops them in order.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use apogee_broker::{Broker, Catalog};
use apogee_gateway::classic;
use apogee_nameserver::Nameserver;
use apogee_store::disk::OsDisk;
use apogee_store::{Background, Flush, Store};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::listen::{self, BrokerListener, Listener};
use super::settings::Settings;
use super::{DEFAULT_DATA_DIR, Role};
use crate::output::Output;

#[derive(Serialize)]
struct Ready {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nameserver: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    broker: Vec<String>,
}

pub async fn run(role: Role, settings: Settings, output: Output) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let data_dir = settings.data_dir.as_deref().unwrap_or(Path::new(DEFAULT_DATA_DIR));
    let has_broker = role != Role::Nameserver;
    let disk = has_broker.then(|| OsDisk::create(data_dir)).transpose()?;
    // Bound before recovery, so that clients wait in the backlog and are not turned away.
    let nameserver_listeners = listen::bind_nameserver(role, &settings)?;
    let broker_listeners = if has_broker { listen::bind_broker(&settings)? } else { Vec::new() };
    let (ready, greeting) = describe(&settings, data_dir, &nameserver_listeners, &broker_listeners);
    let nameservers = listen::nameservers(&settings, &nameserver_listeners);

    let stop = CancellationToken::new();
    let (nameserver, mut listening) = (Arc::new(Nameserver::default()), JoinSet::new());
    for Listener { name, socket, .. } in nameserver_listeners {
        listening.spawn(nameserver.clone().serve(socket, name, stop.clone()));
    }
    let mut broker = None;
    if let Some(disk) = disk {
        let started = broker.insert(RunningBroker::start(disk, &settings, &stop)?);
        started.serve(broker_listeners, nameservers, &mut listening, &stop).await;
    } else {
        tokio::time::sleep(Nameserver::WARM_UP).await;
    }
    nameserver.open_to_clients();
    // A server goes on whether or not anyone reads its output.
    let _ = output.print(&ready, || greeting);

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = stop.cancelled() => {}
    }
    tracing::info!("stopping");
    // Out of the routes first, so that clients that lose their connection look elsewhere.
    broker.iter_mut().for_each(|broker| broker.tasks.abort_all());
    stop.cancel();
    listening.join_all().await;
    broker.map_or(Ok(()), RunningBroker::stop)
}

struct RunningBroker {
    broker: Arc<Broker>,
    store: Background<Catalog>,
    tasks: JoinSet<()>,
}

impl RunningBroker {
    /// If the store's writer ever fails, it cancels `stop`.
    fn start(disk: OsDisk, settings: &Settings, stop: &CancellationToken) -> Result<Self> {
        if settings.store.flush == Flush::Async {
            tracing::warn!("flush is async: a power cut can lose messages that were acknowledged");
        }
        let opened = Store::open(Arc::new(disk), settings.store.clone())?;
        let broker = Broker::new(settings.broker.clone(), opened.store.clone());
        Ok(Self {
            broker,
            store: Background::start(opened, stop.clone().drop_guard())?,
            tasks: JoinSet::new(),
        })
    }

    /// Returns once the nameservers that are up route to it.
    async fn serve(
        &mut self,
        listeners: Vec<BrokerListener>,
        nameservers: Vec<String>,
        listening: &mut JoinSet<()>,
        stop: &CancellationToken,
    ) {
        let broker = self.broker.clone();
        for nameserver in nameservers {
            let addresses =
                listeners.iter().map(|listener| (listener.main.name.clone(), listener.advertised.clone()));
            self.tasks.spawn(broker.link(nameserver, addresses.collect()));
        }
        for BrokerListener { main, vip, store_host, .. } in listeners {
            for socket in [main.socket].into_iter().chain(vip) {
                listening.spawn(classic::serve(broker.clone(), socket, store_host, stop.clone()));
            }
        }
        self.tasks.spawn(async move { broker.run_timers().await });
        // Each link logs why it failed, and keeps trying.
        let _ = self.broker.publish_routes().await;
    }

    fn stop(self) -> Result<()> {
        self.broker.log_noted_offsets();
        self.store.stop().context("the commitlog was not closed; all that was acknowledged is on disk")
    }
}

fn describe(
    settings: &Settings,
    data_dir: &Path,
    nameserver: &[Listener],
    broker: &[BrokerListener],
) -> (Ready, String) {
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
        lines.push(format!("  broker      {}{details}, {name} of {cluster}", main.address));
    }
    let first_nameserver = listen::nameservers(settings, nameserver).swap_remove(0);
    let at =
        if first_nameserver == "127.0.0.1:9876" { String::new() } else { format!(" -n {first_nameserver}") };
    if broker.is_empty() {
        lines.push(format!("Next, start a broker:\n  apogee broker{at}"));
    } else {
        lines.push(format!("  data        {}", data_dir.display()));
        lines.push(format!(
            "Next, in another terminal:\n  apogee send{at} orders hello\n  apogee consume{at} orders"
        ));
    }
    let listeners = || nameserver.iter().chain(broker.iter().map(|listener| &listener.main));
    if listeners().any(|listener| !listener.address.ip().is_loopback()) {
        tracing::warn!(
            "listening beyond loopback with no access control: anyone who can connect can do anything"
        );
    }
    let ready = Ready {
        nameserver: nameserver.iter().map(|listener| listener.address.to_string()).collect(),
        broker: broker.iter().map(|listener| listener.main.address.to_string()).collect(),
    };
    (ready, lines.join("\n"))
}
