//! All that a handler can reach: the cluster, as the request's caller.

use std::sync::{Arc, OnceLock};

use apogee_client::Client;
use apogee_client::admin::Admin;
use apogee_client::admin::internal::access;
use apogee_common::access::Caller;
use apogee_common::net::Share;
use axum::Extension;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::view::View;
use crate::history::History;
use crate::login::{Guest, Lobby, Peer};
use crate::meter::Meter;
use crate::problem::{Problem, Result};

pub const MAX_REQUESTS: usize = 256;
/// A request takes one only when it first asks the cluster, so none is held by a stranger or by a body that is slow to come.
static PLACES: Semaphore = Semaphore::const_new(MAX_REQUESTS);

/// Only [`admit`] makes one, so a handler that is routed around that fails.
#[derive(Clone, FromRequestParts)]
#[from_request(via(Extension))]
pub struct App {
    guest: Guest,
    history: Arc<Mutex<History>>,
    place: Arc<OnceLock<SemaphorePermit<'static>>>,
    pub meter: Meter,
}

pub async fn admit(
    State((lobby, history)): State<(Arc<Lobby>, Arc<Mutex<History>>)>,
    Extension(peer): Extension<Peer>,
    Extension(meter): Extension<Meter>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let guest = lobby.admit(peer, request.headers()).await?;
    let is_read = request.method() == Method::GET;
    let app = App { guest: guest.clone(), history, place: Arc::default(), meter: meter.clone() };
    request.extensions_mut().insert(app);
    let response = next.run(request).await;
    if is_read && !meter.may_deliver_page() {
        return Err(Problem::unavailable(Share::SPENT));
    }
    if response.status() == StatusCode::FORBIDDEN {
        guest.check_still_known().await?;
    }
    Ok(response)
}

impl App {
    pub fn caller(&self) -> &Caller {
        &self.guest.caller
    }

    pub async fn client(&self) -> Result<&Client> {
        if self.place.get().is_none() {
            let busy =
                |_| Problem::unavailable(format_args!("{MAX_REQUESTS} requests are under way; try again"));
            let _ = self.place.set(PLACES.try_acquire().map_err(busy)?);
        }
        self.guest.line.client().await
    }

    pub async fn admin(&self) -> Result<Admin> {
        Ok(self.client().await?.admin())
    }

    pub async fn view(&self) -> Result<View> {
        View::survey(self.client().await?).await
    }

    /// For what comes from this process or from a nameserver, which know no rules.
    pub async fn check_views_cluster(&self) -> Result<()> {
        if !self.caller().views_cluster {
            // This needs the same, so a broker words the refusal, and audits it.
            access::overview(&self.admin().await?).await?;
        }
        Ok(())
    }

    pub async fn history(&self) -> Result<&Mutex<History>> {
        self.check_views_cluster().await.map(|()| &*self.history)
    }
}
