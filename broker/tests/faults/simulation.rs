//! Transactions, timers, retries, locks and repeats, all at once: calls interleave at every wait, the clock
//! steps both ways, retention trims, and the power goes in the middle of anything. [`Promises`] is the judge.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use apogee_broker::{AttributePatch, Backoff, Error, PullStatus, Resolution};
use apogee_common::catalog::GroupConfig;
use apogee_common::remoting::extensions::{Action, HeldKind};
use apogee_common::{LogPosition, QueueId, QueueOffset, Timestamp, names};
use apogee_store::disk::{Disk, SimulatedDisk};
use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::calls::{Caller, GROUPS, PRODUCERS, Seen, seconds, side_of};
use crate::promises::{Life, MAX_RETRIES, Promises, RETRY_DELAY, config};
use crate::rig::{GROUP, QUEUES, RETENTION, Rig, derived_files, options, seeds};

const STEPS: usize = 700;
const TOPICS: [&str; 2] = ["orders", "reminders"];
const CLIENTS: [&str; 2] = ["alice", "bob"];

/// What a finished call has to tell.
type News = Box<dyn FnOnce(&mut World)>;

struct World {
    random: Rng,
    rig: Rig,
    /// Each with the time that it was given.
    calls: Vec<(Timestamp, LocalBoxFuture<'static, News>)>,
    promises: Promises,
    read_to: BTreeMap<(String, u32), QueueOffset>,
    /// Who was last granted the lock, and has not asked to give it up.
    lock_holder: Option<&'static str>,
    /// The first message that may be sent again, since no jump of the clock has ended its window.
    repeatable: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let mut rig = Rig::open_with(&SimulatedDisk::default(), options(), config()).unwrap();
        for name in GROUPS {
            let group = GroupConfig { max_retries: MAX_RETRIES, ..GroupConfig::default() };
            rig.finish(async |broker| broker.upsert_group(name, group, AttributePatch::default()).await)
                .unwrap();
        }
        let (calls, promises, read_to, lock_holder, repeatable) = Default::default();
        Self { random: Rng::with_seed(seed), rig, calls, promises, read_to, lock_holder, repeatable }
    }

    /// Begins a call. It goes on whenever it is polled, and then `tell` gets its result.
    fn call<T: 'static>(
        &mut self,
        call: impl Future<Output = T> + 'static,
        tell: impl FnOnce(&mut Self, T) + 'static,
    ) {
        let call = call.map(|result| Box::new(|world: &mut Self| tell(world, result)) as News);
        self.calls.push((self.rig.now, call.boxed_local()));
        self.poll(self.calls.len() - 1);
    }

    fn poll(&mut self, index: usize) {
        let (now, call) = &mut self.calls[index];
        self.promises.acting_at = self.promises.acting_at.max(*now);
        if let Some(news) = call.now_or_never() {
            drop(self.calls.swap_remove(index));
            self.promises.start = self.rig.store.sequencer().start();
            news(self);
        }
    }

    fn step(&mut self) {
        let caller = self.rig.caller();
        let (broker, now) = (caller.broker.clone(), caller.now);
        match self.random.u8(..100) {
            0..13 => self.send(),
            13..15 => self.send_again(),
            15..22 => {
                if let Some((id, position)) = self.pick(|life| life.is_half) {
                    self.end(id, position);
                }
            }
            22..26 => self.check(),
            26..29 => self.recall(),
            29 => self.cancel_by_key(),
            30..36 => {
                for (shelf, _) in broker.timers_due_by(now) {
                    let broker = broker.clone();
                    self.call(async move { broker.fire(shelf, now).await }, |_, fired| _ = fired.unwrap());
                }
            }
            36..45 => self.fail(),
            45 => self.settle_dead_letter(),
            46 => self.call(async move { broker.expire_dead_letters(now).await }, |_, done| done.unwrap()),
            47..49 => self.lock(),
            49..56 => self.step_clock(),
            56..80 if !self.calls.is_empty() => {
                let index = self.random.usize(..self.calls.len());
                self.poll(index);
            }
            56..88 => self.flush(),
            88..98 => drop(self.rig.maintenance.step(now)),
            98 => self.rig.disk.cut_power_after(self.rig.disk.changes() + self.random.u64(..6)),
            _ => self.restart(),
        }
        if self.rig.disk.lost_power() {
            self.restart();
        }
    }

    fn step_clock(&mut self) {
        let now = self.rig.now;
        self.rig.now = match self.random.u8(..20) {
            0 | 1 => now + RETENTION,
            2 if self.random.u8(..4) == 0 => now + seconds(21 * 86_400),
            3 => Timestamp(now.0 - self.random.u64(..30_000)),
            _ => now + Duration::from_millis(self.random.u64(..4000)),
        };
        self.promises.clock_shows(self.rig.now);
        let is_old = |life: &Life| life.latest >= life.sent_at + seconds(120);
        self.repeatable = self.promises.lives.iter().rposition(is_old).map_or(0, |last| last + 1);
    }

    /// A message whose send was acknowledged, more often a recent one.
    fn pick(&mut self, is_wanted: impl Fn(&Life) -> bool) -> Option<(usize, LogPosition)> {
        let lives = self.promises.lives.iter().enumerate().rev().filter(|(_, life)| is_wanted(life));
        let acknowledged = lives.filter_map(|(id, life)| Some((id, life.receipt?.position)));
        let most = if self.random.bool() { 3 } else { 30 };
        self.random.choice(acknowledged.take(most).collect::<Vec<_>>())
    }

    fn send(&mut self) {
        let (id, now, random) = (self.promises.lives.len(), self.rig.now, &mut self.random);
        let (topic, is_half) = (TOPICS[random.usize(..2)], random.u8(..5) < 2);
        // Due times are coarse, so that many are equal.
        let ahead = if random.u8(..5) == 0 { 500_000 } else { 10_000 };
        let (time, ms) = (Timestamp((now.0 + random.u64(..ahead)) / 5000 * 5000), random.u64(1..ahead));
        // A relative delay is a millisecond longer, to make up for the rounding of the clock.
        let (due, delay) = match random.u8(..10) {
            0..3 => (Some(time), format!("TIMER_DELIVER_MS={time}")),
            3 => (Some(Timestamp(now.0 + ms + 1)), format!("TIMER_DELAY_MS={ms}")),
            4 => (Some(Timestamp((now + RETRY_DELAY).0 + 1)), "DELAY=1".into()),
            _ => (None, String::new()),
        };
        let properties =
            format!("KEYS=key{},{delay},TRAN_MSG={is_half},PGROUP={}", id % 3, PRODUCERS[side_of(id)]);
        let life = Life {
            topic,
            properties: properties.clone(),
            sent_at: now,
            latest: now,
            due,
            is_half,
            ..Life::default()
        };
        self.promises.lives.push(life);
        let may_be_full = self.promises.may_be_full_for(id);
        self.call(self.rig.caller().send(topic, id, properties), move |world, sent| {
            world.promises.sent(id, sent, may_be_full)
        });
    }

    fn send_again(&mut self) {
        if let Some((id, _)) = self.pick(|_| true).filter(|(id, _)| *id >= self.repeatable) {
            let life = &self.promises.lives[id];
            let sending = self.rig.caller().send(life.topic, id, format!("{},ELSEWHERE=1", life.properties));
            self.call(sending, move |world, sent| world.promises.sent(id, sent, false));
            self.promises.count("sent again");
        }
    }

    fn end(&mut self, id: usize, position: LogPosition) {
        let (caller, life) = (self.rig.caller(), &mut self.promises.lives[id]);
        let (resolution, action) = match self.random.u8(..12) {
            0 => {
                life.free_checks += config().transaction_max_checks;
                let recheck =
                    async move { caller.broker.settle_held(position, Action::Recheck, caller.now).await };
                return self.call(recheck, |_, _| {});
            }
            1..7 => (Resolution::Commit, Action::Commit),
            _ => (Resolution::Rollback, Action::Rollback),
        };
        let by_operator = self.random.u8(..5) == 0;
        life.asked_commit |= resolution == Resolution::Commit;
        life.asked_rollback |= resolution == Resolution::Rollback;
        life.operator_acted |= by_operator;
        life.first_asked.get_or_insert(Some(resolution));
        let ending = async move {
            match by_operator {
                true => caller.broker.settle_held(position, action, caller.now).await,
                false => caller.end(id, position, resolution).await,
            }
        };
        self.call(ending, move |world, ended| world.promises.ended(id, resolution, by_operator, ended));
    }

    /// It answers some of them.
    fn check(&mut self) {
        let side = self.random.usize(..2);
        self.call(self.rig.caller().take_checks(PRODUCERS[side]), move |world, halves| {
            let halves = halves.unwrap();
            halves.iter().for_each(|half| world.promises.checked(half, side));
            for half in halves {
                if world.random.u8(..4) == 0 {
                    world.end(half.id(), half.position);
                }
            }
        });
    }

    fn recall(&mut self) {
        if let Some((id, position)) = self.pick(|life| life.due.is_some() && !life.is_half) {
            self.promises.lives[id].asked_recall = true;
            let recalling = self.rig.caller().recall(self.promises.lives[id].topic, id, position);
            self.call(recalling, move |world, recalled| world.promises.recalled(id, recalled));
        }
    }

    /// Once it has returned, no timer with the key that was sent before it began is delivered.
    fn cancel_by_key(&mut self) {
        let (Caller { broker, now }, topic, key) =
            (self.rig.caller(), TOPICS[self.random.usize(..2)], self.random.usize(..3));
        let is_target =
            move |id: usize, life: &Life| life.topic == topic && id % 3 == key && life.due.is_some();
        let lives = self.promises.lives.iter().enumerate();
        let covered: Vec<_> =
            lives.filter(|(id, life)| is_target(*id, life) && !life.is_half).map(|(id, _)| id).collect();
        let cancelling = async move { broker.cancel_by_key(topic, &format!("key{key}"), now).await };
        // It may also catch what is sent while it runs, so it runs alone.
        let lives = self.promises.lives.iter_mut().enumerate();
        lives.filter(|(id, life)| is_target(*id, life)).for_each(|(_, life)| life.asked_recall = true);
        self.call(cancelling, move |world, cancelled| match cancelled {
            Err(Error::NoTopic(_)) => {}
            cancelled => {
                if cancelled.unwrap() > 0 {
                    world.promises.count("cancelled by key");
                }
                for id in covered {
                    let life = &mut world.promises.lives[id];
                    life.is_recalled |= !life.is_delivered;
                }
            }
        });
        self.finish_calls();
    }

    fn fail(&mut self) {
        let deliveries = self.promises.deliveries.iter_mut().rev();
        let live =
            deliveries.filter(|(_, delivery)| !delivery.message.topic.starts_with(names::DEAD_LETTER_PREFIX));
        let Some((&position, delivery)) = self.random.choice(live.take(4).collect::<Vec<_>>()) else {
            return;
        };
        let (now, gives_up) = (self.rig.now, self.random.u8(..8) == 0);
        delivery.failed_at = Some(delivery.failed_at.map_or(now, |earlier| earlier.min(now)));
        delivery.may_give_up |= gives_up;
        let sending = self.rig.caller().send_back(
            GROUPS[side_of(delivery.message.id())],
            position,
            if gives_up { Backoff::GiveUp } else { Backoff::AsTheGroupSays },
        );
        self.call(sending, move |world, sent| world.promises.sent_back(position, sent));
    }

    fn settle_dead_letter(&mut self) {
        let deliveries = self.promises.deliveries.iter_mut().rev();
        let dead =
            deliveries.filter(|(_, delivery)| delivery.message.topic.starts_with(names::DEAD_LETTER_PREFIX));
        let Some((&position, dead)) = self.random.choice(dead.take(4).collect::<Vec<_>>()) else { return };
        // Two at once, as two operators might.
        let actions =
            [(); 2].map(|()| if self.random.u8(..3) == 0 { Action::Discard } else { Action::Redrive });
        dead.asked.extend(actions);
        for action in actions {
            let Caller { broker, now } = self.rig.caller();
            let settling = async move { broker.settle_held(position, action, now).await };
            self.call(settling, move |world, settled| {
                world.promises.settled_dead_letter(position, action, settled)
            });
        }
    }

    /// No lease runs out here, so a lock moves only when its holder lets go.
    fn lock(&mut self) {
        const QUEUE: [(&str, QueueId); 1] = [(TOPICS[0], QueueId(0))];
        let (broker, client) = (self.rig.broker.clone(), CLIENTS[self.random.usize(..2)]);
        if self.random.u8(..4) == 0 {
            self.lock_holder.take_if(|holder| *holder == client);
            self.call(async move { broker.unlock_queues(GROUP, client, &QUEUE).await }, |_, done| {
                done.unwrap()
            });
        } else {
            let locking = async move { broker.lock_queues(GROUP, client, &QUEUE, Instant::now()).await };
            self.call(locking, move |world, granted| match granted.unwrap()[0] {
                true => assert_eq!(*world.lock_holder.get_or_insert(client), client, "two hold one lock"),
                false => assert_ne!(world.lock_holder, Some(client), "a lock was lost"),
            });
        }
        self.finish_calls();
    }

    fn flush(&mut self) {
        let before = self.rig.broker.commit_point();
        if self.rig.writer.flush().is_ok() && self.rig.broker.commit_point() > before {
            self.consume();
        }
    }

    fn finish_calls(&mut self) {
        while !self.calls.is_empty() && !self.rig.disk.lost_power() {
            let index = self.random.usize(..self.calls.len());
            self.poll(index);
            self.flush();
            let _ = self.rig.maintenance.step(self.rig.now);
        }
    }

    /// Reads all that is new in every queue.
    fn consume(&mut self) {
        for (topic, _) in self.rig.drive(self.rig.broker.clone().topics()).unwrap() {
            for queue in 0..if names::belongs_to_group(&topic) { 1 } else { QUEUES } {
                loop {
                    let offset = self.read_to.entry((topic.clone(), queue)).or_default();
                    let pulled = self.rig.pull(&topic, queue, *offset).unwrap();
                    assert!(pulled.next >= *offset, "{topic} has lost what was read from it");
                    *offset = pulled.next;
                    for message in Seen::all(&pulled.records) {
                        assert_eq!((&message.topic, message.queue.0), (&topic, queue));
                        self.promises.delivered(message, self.rig.now);
                    }
                    if pulled.status == PullStatus::NothingNew {
                        break;
                    }
                }
            }
        }
        self.promises.acting_at = Timestamp(0);
    }

    /// After a power cut or a kill, and sometimes with nothing left but the log.
    fn restart(&mut self) {
        self.calls.clear();
        let is_kill = !self.rig.disk.lost_power() && self.random.bool();
        let disk = if is_kill {
            self.rig.disk.after_kill()
        } else {
            self.rig.disk.after_power_cut(&mut self.random)
        };
        if self.random.u8(..4) == 0 {
            derived_files(&disk).iter().for_each(|name| disk.remove(name).unwrap());
        }
        self.rig = Rig { now: self.rig.now, ..Rig::open_with(&disk, options(), config()).unwrap() };
        self.promises.crashed();
        self.promises.count("restarted");
        self.audit();
    }

    fn audit(&mut self) {
        self.rig.writer.flush().unwrap();
        self.consume();
        let [transactions, timers, dead_letters] =
            [HeldKind::Transaction, HeldKind::Timer, HeldKind::DeadLetter]
                .map(|kind| self.rig.drive(self.rig.caller().list(kind)).unwrap());
        self.promises.start = self.rig.store.sequencer().start();
        self.promises.audit(&transactions, &timers, &dead_letters);
    }

    /// In the end every timer fires, and no dead letter outlasts its time.
    fn run_out(&mut self) {
        self.restart();
        self.rig.now = self.rig.now + seconds(30 * 86_400);
        self.promises.clock_shows(self.rig.now);
        self.rig.tidy();
        self.call(self.rig.caller().fire_all(), |_, fired| fired.unwrap());
        self.finish_calls();
        self.audit();
        self.rig.drive(self.rig.broker.clone().expire_dead_letters(self.rig.now)).unwrap();
        for kind in [HeldKind::Timer, HeldKind::DeadLetter] {
            let left = self.rig.drive(self.rig.caller().list(kind)).unwrap();
            assert!(left.is_empty(), "{left:?}");
        }
    }
}

#[test]
fn every_promise_holds_through_races_power_cuts_clock_steps_and_retention() {
    let mut tally = BTreeMap::<_, u32>::new();
    for seed in seeds(60) {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..STEPS).for_each(|_| world.step());
        world.run_out();
        world.promises.tally.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
    }
    println!("{tally:#?}");
    assert_eq!(tally.len(), 19, "the simulation no longer reaches everything that it counts");
}
