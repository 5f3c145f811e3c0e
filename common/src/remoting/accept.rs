//! The accept loop that the nameserver and the broker share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Per listening socket. One more is closed at once.
const MAX_CONNECTIONS: usize = 20_000;
/// Accepting fails while the process is out of file descriptors; this keeps that from spinning.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);

/// Runs `serve` for each connection until `stop`, then waits for those that are still running.
pub async fn accept_until<F>(
    listener: TcpListener,
    stop: CancellationToken,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match (accepted, places.clone().try_acquire_owned()) {
            (Ok((stream, peer)), Ok(place)) => {
                // This fails only on a socket that is already dead, which its first read reports.
                let _ = stream.set_nodelay(true);
                let serving = serve(stream, peer);
                connections.spawn(async move {
                    serving.await;
                    drop(place);
                });
            }
            (Ok((_, peer)), Err(_)) => {
                tracing::warn!("refused {peer}: {MAX_CONNECTIONS} connections are open")
            }
            (Err(error), _) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}
