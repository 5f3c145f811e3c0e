//! A message in the caller's hands, which is either acknowledged or comes back.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, Sleep, sleep_until};

use super::progress::{Mark, Progress};
use crate::budget::Charge;
use crate::{Error, Result, StoredMessage};

const REDELIVERY_DELAY: Duration = Duration::from_secs(1);

/// What a queue's reader shares with its deliveries.
#[derive(Default)]
pub(super) struct Ledger {
    pub progress: Mutex<Progress>,
    /// Wakes whoever commits.
    pub changed: Notify,
}

impl Ledger {
    pub fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
        self.changed.notify_one();
    }
}

pub(super) struct Unacked {
    pub message: StoredMessage,
    pub ledger: Arc<Ledger>,
    pub mark: Mark,
    pub _charge: Charge,
}

impl Unacked {
    /// False once its queue has been reset or has gone to another member.
    pub fn is_current(&self) -> bool {
        self.ledger.progress.lock().is_current(self.mark)
    }
}

/// A message to process. It reads as a [`StoredMessage`], and can move to another task.
///
/// If it is dropped without [`ack`](Self::ack), it is delivered again later.
#[must_use = "a delivery that is not acknowledged comes back"]
pub struct Delivery {
    /// Taken only as the delivery ends.
    unacked: Option<Unacked>,
    returns: mpsc::UnboundedSender<(Instant, Unacked)>,
}

impl Delivery {
    /// Says that the message has been dealt with. Deliveries may be acknowledged in any order.
    ///
    /// The group's offset follows in the background, and at [`close`](crate::Consumer::close). A crash or
    /// a rebalance before then brings the message again. It fails once the consumer is closed.
    pub async fn ack(mut self) -> Result<()> {
        let unacked = self.unacked.take().filter(|_| !self.returns.is_closed()).ok_or(Error::Closed)?;
        unacked.ledger.update(|progress| progress.ack(unacked.mark));
        Ok(())
    }

    /// 1 the first time, and one more each time it has come back. Drops are counted by this consumer alone.
    pub fn attempt(&self) -> u32 {
        self.retries.saturating_add(1)
    }
}

impl Deref for Delivery {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.unacked.as_ref().expect("a delivery has its message until it ends").message
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(mut unacked) = self.unacked.take() {
            unacked.message.retries = unacked.message.retries.saturating_add(1);
            // If the consumer is gone, its commit stopped short of this message.
            let _ = self.returns.send((Instant::now() + REDELIVERY_DELAY, unacked));
        }
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&**self).finish()
    }
}

/// Dropped deliveries, until they are due again. They keep their charge, which is what bounds the channel.
pub(super) struct Returns {
    sender: mpsc::UnboundedSender<(Instant, Unacked)>,
    dropped: mpsc::UnboundedReceiver<(Instant, Unacked)>,
    first: Option<(Pin<Box<Sleep>>, Unacked)>,
}

impl Returns {
    pub fn new() -> Self {
        let (sender, dropped) = mpsc::unbounded_channel();
        Self { sender, dropped, first: None }
    }

    pub fn lend(&self, unacked: Unacked) -> Delivery {
        Delivery { unacked: Some(unacked), returns: self.sender.clone() }
    }

    pub fn poll_due(&mut self, context: &mut Context<'_>) -> Poll<Unacked> {
        if self.first.is_none() {
            let (due, unacked) = ready!(self.dropped.poll_recv(context)).expect("we hold a sender");
            self.first = Some((Box::pin(sleep_until(due)), unacked));
        }
        let due = self.first.take_if(|(delay, _)| delay.as_mut().poll(context).is_ready());
        due.map_or(Poll::Pending, |(_, unacked)| Poll::Ready(unacked))
    }
}
