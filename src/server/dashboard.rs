//! `apogee dashboard`: the console of a cluster, in a process that is none of its nodes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apogee_admin::{Console, Probes};
use apogee_common::net::Door;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::listen::{self, LOOPBACK, Listener};
use super::metrics::Metrics;
use super::node::Signals;
use super::settings::{Listen, Settings};
use crate::output::Output;

/// Anyone may ask whether it is ready, and must not have it dial a nameserver each time.
const VERDICT_LIFE: Duration = Duration::from_secs(1);

struct Dashboard {
    door: Arc<Door>,
    nameservers: String,
    verdict: Mutex<Option<(Instant, Option<String>)>>,
}

impl Probes for Dashboard {
    fn unready(&self) -> BoxFuture<'_, Option<String>> {
        Box::pin(async {
            let mut verdict = self.verdict.lock().await;
            if let Some((_, why)) = verdict.as_ref().filter(|(at, _)| at.elapsed() < VERDICT_LIFE) {
                return why.clone();
            }
            let connected = apogee_client::connect(&self.nameservers).dialer(self.door.dialer()).await;
            verdict.insert((Instant::now(), connected.err().map(|error| error.to_string()))).1.clone()
        })
    }

    fn metrics(&self) -> BoxFuture<'_, String> {
        Box::pin(async { Metrics::new(self.unready().await.is_none(), &self.door.budget).encode() })
    }
}

pub fn url(address: SocketAddr, door: &Door) -> String {
    format!("{}://{}", if door.needs_tls { "https" } else { "http" }, listen::dialable(address))
}

/// What to say after its [`url`], which names only loopback.
pub fn reach(address: SocketAddr) -> &'static str {
    if address.ip().is_unspecified() { " and on every other address" } else { "" }
}

pub async fn run(settings: Settings, output: Output) -> Result<()> {
    let mut signals = Signals::catch()?;
    let listener =
        listen::bind_http(&settings, Some(LOOPBACK))?.context("a dashboard has to listen somewhere")?;
    settings.security.check_exposure([&listener], false)?;
    let (door, needs_login) = (settings.security.door(None)?, settings.security.authenticates());
    tokio::spawn(door.clone().keep());
    let nameservers = listen::nameservers(&settings, &[]).join(",");
    let greeting = format!(
        "The dashboard of {nameservers} is at {}{}",
        url(listener.address, &door),
        reach(listener.address)
    );
    let _ = output.print(&json!({ "http": [listener.address] }), || greeting);
    let stop = CancellationToken::new();
    let stopping = async {
        signals.next().await;
        stop.cancel();
    };
    tokio::join!(
        serve(
            listener,
            door,
            Console { nameservers, public_urls: settings.public_urls, needs_login },
            stop.clone()
        ),
        stopping
    );
    Ok(())
}

/// Serves it for as long as the runtime lives: on the usual port if that is wanted and free, or else on any.
pub fn start_beside(nameservers: &str, wants_usual_port: bool) -> Result<String> {
    let listener = bind_somewhere(wants_usual_port)?;
    let (door, console) = (
        Arc::new(Door::default()),
        Console { nameservers: nameservers.into(), public_urls: Vec::new(), needs_login: false },
    );
    let url = url(listener.address, &door);
    tokio::spawn(serve(listener, door, console, CancellationToken::new()));
    Ok(url)
}

pub fn bind_somewhere(wants_usual_port: bool) -> Result<Listener> {
    let any = Settings { http_listen: Listen::At(SocketAddr::new(LOOPBACK, 0)), ..Settings::default() };
    match listen::bind_http(&Settings::default(), wants_usual_port.then_some(LOOPBACK)) {
        Ok(Some(listener)) => Ok(listener),
        _ => listen::bind_http(&any, None)?.context("it was given an address"),
    }
}

async fn serve(listener: Listener, door: Arc<Door>, console: Console, stop: CancellationToken) {
    let probes = Arc::new(Dashboard {
        door: door.clone(),
        nameservers: console.nameservers.clone(),
        verdict: Mutex::default(),
    });
    apogee_admin::serve(listener.socket, door, probes, Some(console), stop).await;
}
