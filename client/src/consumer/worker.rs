//! Runs a handler on each of a consumer's messages.

use std::any::Any;
use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Consumer, Delivery};
use crate::{Error, Result, StoredMessage};

/// How long handlers that are running get to finish, once the worker stops.
const FINISH_WITHIN: Duration = Duration::from_secs(30);
/// Errors that wait for `next_error`. Later ones are only logged.
const MAX_ERRORS: usize = 16;

/// A consumer that runs a [handler](crate::ConsumerBuilder::handle) in the background, until this is closed or
/// dropped.
#[must_use = "a worker stops when it is dropped"]
pub struct Worker {
    errors: mpsc::Receiver<Error>,
    task: JoinHandle<Result<()>>,
    stop: DropGuard,
}

impl Worker {
    pub(super) fn start<H, F, E>(mut consumer: Consumer, concurrency: usize, handler: H) -> Self
    where
        H: Fn(StoredMessage) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Display + 'static,
    {
        let (report, errors) = mpsc::channel(MAX_ERRORS);
        let (stopping, handler) = (CancellationToken::new(), Arc::new(handler));
        let stop = stopping.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut running = JoinSet::new();
            loop {
                tokio::select! {
                    biased;
                    () = stopping.cancelled() => break,
                    Some(_) = running.join_next() => {}
                    Some(next) = consumer.next(), if running.len() < concurrency => match next {
                        Ok(delivery) => drop(running.spawn(handle(handler.clone(), delivery))),
                        Err(error) => drop(report.try_send(error)),
                    },
                }
            }
            let finishing = async { while running.join_next().await.is_some() {} };
            let _ = tokio::time::timeout(FINISH_WITHIN, finishing).await;
            running.abort_all();
            consumer.close().await
        });
        Self { errors, task, stop }
    }

    /// Waits for the next report of trouble that has lasted, as a [`Consumer`] yields them. The worker keeps
    /// trying whether or not anyone asks. A handler's own errors do not come here. It is cancel-safe.
    pub async fn next_error(&mut self) -> Error {
        self.errors.recv().await.unwrap_or(Error::Closed)
    }

    /// Starts no more handlers, waits for those that are running, and [closes](Consumer::close) the consumer.
    /// One that takes more than 30 seconds is cancelled, which does not count as a failed attempt.
    ///
    /// Dropping a worker does the same in the background, if the runtime lives long enough.
    pub async fn close(self) -> Result<()> {
        drop(self.stop);
        self.task.await.unwrap_or(Err(Error::Closed))
    }
}

async fn handle<H, F, E>(handler: Arc<H>, delivery: Delivery)
where
    H: Fn(StoredMessage) -> F,
    F: Future<Output = Result<(), E>>,
    E: Display,
{
    let message = StoredMessage::clone(&delivery);
    let handling = async { handler(message).await.map_err(|error| format!("{error:#}")) };
    let outcome = AssertUnwindSafe(handling).catch_unwind().await;
    // Trouble with either reaches the consumer's stream too.
    let _ = match outcome.unwrap_or_else(|panic| Err(format!("the handler panicked: {}", text(&*panic)))) {
        Ok(()) => delivery.ack().await,
        Err(error) => delivery.retry(error).await,
    };
}

fn text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("it gave no reason")
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}
