//! All that a broker does because time passes. Only this file looks at the clock for it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use apogee_common::Timestamp;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::Broker;
use crate::timers::HORIZON;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Topics whose timers are read at once. The others wait their turn, for one batch each.
const MAX_FIRING: usize = 8;
/// After a batch that got nowhere, though the shelf says that something is due.
const STUCK_PAUSE: Duration = Duration::from_millis(2);

async fn every(interval: Duration, work: impl Fn()) {
    loop {
        sleep(interval).await;
        work();
    }
}

impl Broker {
    /// Runs for as long as it is polled.
    pub async fn run_timers(&self) {
        let expire = every(EXPIRY_INTERVAL, || {
            self.members.lock().expire(Instant::now());
            self.producers.lock().expire(Instant::now());
            self.release_lapsed_locks(Instant::now());
            self.forget_old_sends(Timestamp::now());
        });
        let expire_dead_letters = async {
            loop {
                sleep((self.config.dead_letter_retention / 4).clamp(CHECK_INTERVAL, 2 * EXPIRY_INTERVAL))
                    .await;
                // What cannot be read or written has been logged, and is tried again.
                let _ = self.expire_dead_letters(Timestamp::now()).await;
            }
        };
        let check = every(CHECK_INTERVAL, || self.offer_checks(Timestamp::now()));
        tokio::join!(
            expire,
            expire_dead_letters,
            check,
            self.fire_as_due(),
            self.log_offsets_as_they_come(),
            self.keep_watch()
        );
    }

    /// The wall clock is read afresh each time, so a step of it is followed within [`HORIZON`].
    async fn fire_as_due(&self) {
        let places = Semaphore::new(MAX_FIRING);
        let (mut batches, mut firing) = (FuturesUnordered::new(), BTreeSet::new());
        let fire = |shelf| {
            let places = &places;
            async move {
                let place = places.acquire().await;
                let now = Timestamp::now();
                let fired = self.fire(shelf, now).await;
                drop(place);
                match fired {
                    Err(_) => sleep(HORIZON).await,
                    Ok(0)
                        if self
                            .store
                            .sequencer()
                            .stock(shelf)
                            .is_some_and(|stock| stock.earliest <= now.0) =>
                    {
                        sleep(STUCK_PAUSE).await
                    }
                    Ok(_) => {}
                }
                shelf
            }
        };
        loop {
            let now = Timestamp::now();
            let mut next = now + HORIZON;
            for (shelf, due) in self.timers_due_by(next) {
                if due > now {
                    next = next.min(due);
                } else if firing.insert(shelf) {
                    batches.push(fire(shelf));
                }
            }
            tokio::select! {
                () = sleep(next.since(now)) => {}
                () = self.timer_is_near.notified() => {}
                Some(shelf) = batches.next() => drop(firing.remove(&shelf)),
            }
        }
    }
}
