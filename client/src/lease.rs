//! The right to say what became of one popped message.

use std::fmt::{self, Display};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apogee_common::remoting::{Command, request, response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::consumer::reason;
use crate::{Client, Error, Result, StoredMessage};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);
const HIDDEN_AFTER_DROP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub set: String,
    pub group: String,
    pub topic: String,
    pub queue: u32,
    pub offset: u64,
    pub ticket: u32,
}

impl Place {
    pub fn parse(text: &str) -> Option<Self> {
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()?;
        let [group, topic, queue, offset, ticket, set] = text.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (queue, offset, ticket) = (queue.parse().ok()?, offset.parse().ok()?, ticket.parse().ok()?);
        Some(Self { set: set.into(), group: group.into(), topic: topic.into(), queue, offset, ticket })
    }
}

/// A message from [`Receiver::receive`](crate::Receiver::receive). It derefs to its [`StoredMessage`].
#[derive(Clone, Debug)]
#[must_use = "unless its lease is acknowledged, the message comes again"]
pub struct LeasedMessage {
    pub(crate) message: StoredMessage,
    pub(crate) lease: Lease,
}

impl LeasedMessage {
    /// What to acknowledge or fail it by. A clone of it can outlive the message.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }
}

impl Deref for LeasedMessage {
    type Target = StoredMessage;

    fn deref(&self) -> &StoredMessage {
        &self.message
    }
}

/// One delivery of a message to a group, from [`LeasedMessage::lease`].
///
/// It holds, across restarts and failovers, until the message is delivered again. After that each call fails with
/// [`Error::Superseded`]. If its last clone is dropped unused, the message comes again after a second, or once its
/// [`invisible`](crate::ReceiverBuilder::invisible) time is up if it has one. Only then can its text be handed to
/// another process, for [`Client::lease`].
#[derive(Clone, Debug)]
#[must_use = "unless it is acknowledged, the message comes again"]
pub struct Lease {
    pub(crate) client: Client,
    pub(crate) place: Place,
    pub(crate) keeper: Option<Arc<Keeper>>,
}

/// Keeps a receiver present for a lease that the broker renews, and ends the renewal if nothing else has.
#[derive(Debug)]
pub(crate) struct Keeper {
    lease: Lease,
    is_used: AtomicBool,
    _presence: Arc<AbortOnDropHandle<()>>,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (*self.is_used.get_mut(), tokio::runtime::Handle::try_current()) {
            let lease = self.lease.clone();
            runtime.spawn(async move { lease.hide(HIDDEN_AFTER_DROP).await });
        }
    }
}

impl Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { set, group, topic, queue, offset, ticket } = &self.place;
        f.write_str(
            &BASE64_URL_SAFE_NO_PAD.encode(format!("{group} {topic} {queue} {offset} {ticket} {set}")),
        )
    }
}

impl Lease {
    pub(crate) fn renewed(self, presence: Arc<AbortOnDropHandle<()>>) -> Self {
        let keeper = Keeper { lease: self.clone(), is_used: false.into(), _presence: presence };
        Self { keeper: Some(keeper.into()), ..self }
    }

    /// Once this returns, the group never gets the message again. Repeating it does no harm.
    pub async fn ack(&self) -> Result<()> {
        self.tell(Command::request(request::ACK)).await
    }

    /// Has it come again after the group's backoff, or after its last attempt become a dead letter with this error.
    pub async fn retry(&self, error: impl Display) -> Result<()> {
        self.tell(failure(error)).await
    }

    /// [`retry`](Self::retry), with a delay of its own.
    pub async fn retry_after(&self, delay: Duration, error: impl Display) -> Result<()> {
        self.tell(failure(error).field("delayMs", delay.as_millis().min(u64::MAX.into()))).await
    }

    /// Makes it a dead letter at once.
    pub async fn dead_letter(&self, error: impl Display) -> Result<()> {
        self.tell(failure(error).field("delayLevel", -1)).await
    }

    /// Keeps it hidden for this long from now, up to 12 hours, and no longer.
    pub async fn hide(&self, time: Duration) -> Result<()> {
        self.tell(Command::request(request::CHANGE_INVISIBLE).field("invisibleTime", time.as_millis())).await
    }

    /// Goes on through a failover, for as long as the client's request timeout.
    async fn tell(&self, request: Command) -> Result<()> {
        let (Client { nameservers, brokers }, Place { set, group, topic, queue, offset, ticket }) =
            (&self.client, &self.place);
        let request = (request.field("consumerGroup", group).field("topic", topic))
            .field("queueId", queue)
            .field("offset", offset)
            .field("extraInfo", format_args!("0 0 0 {ticket}"));
        let deadline = Instant::now() + brokers.timeout;
        if nameservers.directory().master(set).is_none() {
            nameservers.brokers().await?;
        }
        loop {
            let unknown =
                || Error::invalid(format_args!("the lease is from the set {set:.255?}, which is not up"));
            let address = nameservers.directory().master(set).ok_or_else(unknown)?;
            match brokers.ask(&address, request.clone()).await {
                Err(error) if error.is_passing() && Instant::now() < deadline => {
                    nameservers.pause(set, RETRY_PAUSE).await
                }
                Err(Error::Refused { code: response::NO_MESSAGE, .. }) => return Err(Error::Superseded),
                Err(error) => return Err(error),
                Ok(_) => break,
            }
        }
        if let Some(keeper) = &self.keeper {
            keeper.is_used.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

fn failure(error: impl Display) -> Command {
    Command::request(request::NACK).field("error", reason(error).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Programs pass these to each other, whatever their versions.
    #[test]
    fn the_text_of_a_lease_is_pinned() {
        let Place { set, group, topic, queue, offset, ticket } =
            Place::parse("ZyB0IDEgMiAzIGEgc2V0").unwrap();
        assert_eq!((&*group, &*topic, queue, offset, ticket, &*set), ("g", "t", 1, 2, 3, "a set"));
    }
}
