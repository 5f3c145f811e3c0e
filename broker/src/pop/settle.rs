//! What a consumer does with a delivery. A handle holds until its message is delivered again, even past its time.

use std::net::SocketAddr;
use std::time::Duration;

use apogee_common::{LogPosition, QueueKey, Timestamp, names};
use apogee_store::{Read, Store};

use super::lanes::next_of;
use super::{Handle, Lease, LeaseChange, MAX_INVISIBLE, check_invisible};
use crate::broker::Turn;
use crate::copy::content;
use crate::held::StoreResult;
use crate::pull::serve;
use crate::retries::{backoff_until, max_retries};
use crate::{Backoff, Broker, Catalog, Change, Delay, Error, SendBack};

/// Where a group's default delays begin for its pops, as in RocketMQ.
const FIRST_LEVEL: u64 = 1;
/// Of a backoff, as a client is told it. The last repeats.
const MAX_STEPS: u32 = 64;

/// Whose deliveries these are.
#[derive(Clone, Copy, Debug)]
pub struct Receipts<'a> {
    pub group: &'a str,
    pub topic: &'a str,
}

#[derive(Clone, Copy, Debug)]
pub struct Nack<'a> {
    pub backoff: Backoff,
    /// It goes with a dead letter.
    pub error: &'a str,
    pub store_host: SocketAddr,
}

impl Receipts<'_> {
    /// A change to begin from, and the lease, unless the group is done with the message.
    fn find(self, turn: &Turn<'_>, handle: Handle) -> Result<(LeaseChange, Option<Lease>), Error> {
        turn.admit_change()?;
        let catalog = turn.state();
        let topic = match handle.is_retry {
            true => catalog.topic(&names::retry_topic(self.group)),
            false => catalog.topic(self.topic),
        };
        let queue = topic.map_err(|_| Error::StaleHandle)?.queue(handle.queue);
        let next = next_of(catalog, self.group, queue).filter(|next| handle.offset < *next);
        let lease = catalog.leases.window(self.group, queue).and_then(|window| window.get(handle.offset));
        match next {
            Some(next) if lease.is_none_or(|lease| lease.ticket == handle.ticket && lease.ticket != 0) => {
                Ok((LeaseChange::new(self.group, queue, next), lease))
            }
            _ => Err(Error::StaleHandle),
        }
    }
}

impl Broker {
    /// A group's most attempts, and its delay after each, for consumers that work out a retry's time themselves.
    pub async fn pop_backoff(&self, group: &str) -> Result<(i32, Vec<Duration>), Error> {
        let (group, now) = (self.group(group).await?, Timestamp(0));
        let delay =
            |retries| backoff_until(&self.config, &group, Backoff::AsTheGroupSays, FIRST_LEVEL, retries, now);
        let mut delays: Vec<_> =
            (0..MAX_STEPS).map(|retries| delay(retries).since(now).min(MAX_INVISIBLE)).collect();
        while delays.last_chunk().is_some_and(|[before, last]| before == last) {
            delays.pop();
        }
        Ok((max_retries(&group, None).saturating_add(1), delays))
    }

    /// Once it returns, none that succeeded is delivered to the group again. Repeating it changes nothing.
    pub async fn ack(&self, of: Receipts<'_>, handles: &[Handle]) -> Result<Vec<Result<(), Error>>, Error> {
        self.decide(|turn| {
            turn.admit_change()?;
            let (mut gathered, mut has_keys) = (None::<LeaseChange>, false);
            let outcomes = handles.iter().map(|handle| {
                let (change, Some(lease)) = of.find(turn, *handle)? else { return Ok(()) };
                has_keys |= lease.key != 0;
                if let Some(other) = gathered.take_if(|other| other.queue != change.queue) {
                    turn.log(Change::Leases(other));
                }
                gathered.get_or_insert(change).end(handle.offset);
                Ok(())
            });
            let outcomes = outcomes.collect();
            gathered.into_iter().for_each(|change| turn.log(Change::Leases(change)));
            if has_keys {
                self.desks.wake(of.group);
            }
            Ok(outcomes)
        })
        .await
    }

    /// Hides a message for this long from now, in place of its time or its renewal. Unless `is_counted`, the
    /// delivery does not count as an attempt.
    pub async fn hide(
        &self,
        of: Receipts<'_>,
        handle: Handle,
        invisible: Duration,
        is_counted: bool,
        now: Timestamp,
    ) -> Result<(), Error> {
        check_invisible(invisible, Duration::ZERO)?;
        self.decide(|turn| {
            let (change, lease) = of.find(turn, handle)?;
            let lease = lease.ok_or(Error::StaleHandle)?;
            let attempts = lease.attempts.saturating_sub((!is_counted).into());
            self.reschedule(turn, change, handle, Lease { until: now + invisible, attempts, ..lease });
            Ok(())
        })
        .await
    }

    fn reschedule(&self, turn: &mut Turn<'_>, mut change: LeaseChange, handle: Handle, lease: Lease) {
        self.desks.wake(&change.group);
        change.grant(handle.offset, lease);
        turn.log(Change::Leases(change));
    }

    /// The attempt has failed. The message comes again after its backoff, or after the last is a dead letter.
    ///
    /// It waits in its queue, unless retention might take it meanwhile and no others wait behind it.
    pub async fn nack(
        &self,
        of: Receipts<'_>,
        handle: Handle,
        nack: Nack<'_>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let queue = self.decide(|turn| Ok(of.find(turn, handle)?.0.queue)).await?;
        let found = self.read_disk(move |store| read_one(store, queue, handle, nack.store_host)).await?;
        self.decide(|turn| {
            let (mut change, Some(lease)) = of.find(turn, handle)? else { return Ok(()) };
            let Failed { position, stored_at, record } = found.ok_or(Error::StaleHandle)?;
            let safe_until = stored_at + turn.keeping().retention / 2;
            let (group, retries) = (self.use_group(turn, of.group)?, lease.attempts.saturating_sub(1).into());
            let until = backoff_until(&self.config, group, nack.backoff, FIRST_LEVEL, retries, now);
            let backoff = if nack.backoff == Backoff::GiveUp
                || i32::from(lease.attempts) > max_retries(group, None)
            {
                Some(Backoff::GiveUp)
            } else {
                (lease.key == 0 && until > safe_until).then_some(Backoff::After(Delay::For(until.since(now))))
            };
            let copying = backoff.map(|backoff| {
                self.copy_out(turn, of.group, (position, &record), lease, Nack { backoff, ..nack }, now)
            });
            match copying {
                Some(Ok(())) => {
                    change.end(handle.offset);
                    turn.log(Change::Leases(change));
                    self.desks.wake(of.group);
                    self.publish_routes_soon();
                }
                // One that there is no room for comes again too.
                _ => self.reschedule(turn, change, handle, Lease { until, ..lease }),
            }
            Ok(())
        })
        .await
    }

    /// Makes a dead letter or a waiting retry of a message, whose lease the caller then ends.
    pub(super) fn copy_out(
        &self,
        turn: &mut Turn<'_>,
        group: &str,
        (position, record): (LogPosition, &[u8]),
        lease: Lease,
        Nack { backoff, error, store_host }: Nack<'_>,
        now: Timestamp,
    ) -> Result<(), Error> {
        if lease.key != 0 {
            // Past the limit it would become a retry, and come back out of order.
            self.check_dead_letter_limit(turn, group, 1)?;
        }
        let attempts = lease.attempts.into();
        let back =
            SendBack { group, position, id: None, backoff, max_retries: None, attempts, error, store_host };
        self.retry(turn, &back, content(record), now)
    }
}

struct Failed {
    position: LogPosition,
    stored_at: Timestamp,
    record: Vec<u8>,
}

fn read_one(
    store: &Store<Catalog>,
    queue: QueueKey,
    Handle { offset, .. }: Handle,
    store_host: SocketAddr,
) -> StoreResult<Option<Failed>> {
    let mut found = None;
    store.read(&Read::one(queue, offset), |message| {
        if message.offset == offset {
            let failed =
                Failed { position: message.position, stored_at: message.stored_at, record: Vec::new() };
            serve(message, store_host, &mut found.insert(failed).record);
        }
    })?;
    Ok(found)
}
