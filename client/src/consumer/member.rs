//! A consumer's task: it stays in the group, and keeps a reader on each queue that falls to it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::remoting::bodies::MemberList;
use apogee_common::remoting::{Command, request, response};
use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::alarm::Streak;
use super::allocation;
use super::reader::Reader;
use super::subscription::Subscription;
use crate::directory::Directory;
use crate::route::Route;
use crate::{Error, Queue, Result, backoff};

/// A broker's notice starts a round at once. This is for new queues, and for a notice that was lost.
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// While the topic does not exist.
const WAITING_ROUND_INTERVAL: Duration = Duration::from_millis(250);
const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(50);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

pub(super) struct Member {
    subscription: Arc<Subscription>,
    /// The last route of each feed. It is kept while the nameservers have none, as they do after a restart.
    routes: Vec<Route>,
    /// By the index of the feed, and the queue.
    readers: BTreeMap<(usize, Queue), Running>,
    /// Readers that have lost their queue, and may not have let go of it yet.
    leaving: BTreeMap<(usize, Queue), JoinHandle<Result<()>>>,
    /// Readers that are looking for their first offset.
    starting: TaskTracker,
    has_joined: bool,
    /// Whether the nameservers last said that they have no such topic.
    is_waiting: bool,
    last_heartbeat: Instant,
    /// The address of each set of the topic, as of the last round.
    masters: Vec<Arc<str>>,
    /// Those of them that have had a heartbeat.
    greeted: Vec<Arc<str>>,
}

struct Running {
    stop: CancellationToken,
    task: JoinHandle<Result<()>>,
}

impl Member {
    /// Returns once the first queues have their offsets, so that "latest" means the time of this call.
    pub async fn join(subscription: Arc<Subscription>) -> Result<Self> {
        let mut member = Self {
            routes: vec![Route::default(); subscription.feeds.len()],
            subscription,
            readers: BTreeMap::new(),
            leaving: BTreeMap::new(),
            starting: TaskTracker::new(),
            has_joined: false,
            is_waiting: false,
            last_heartbeat: Instant::now(),
            masters: Vec::new(),
            greeted: Vec::new(),
        };
        member.first_round().await?;
        member.has_joined = true;
        member.starting.close();
        member.starting.wait().await;
        Ok(member)
    }

    /// It waits out a failover, for up to the request timeout.
    async fn first_round(&mut self) -> Result<()> {
        let (subscription, mut failures) = (self.subscription.clone(), 0);
        let (nameservers, deadline) =
            (&subscription.options.client.nameservers, Instant::now() + subscription.brokers.timeout);
        loop {
            let outcome = self.round().await;
            let set = self.routes[0].brokers().find(|set| nameservers.directory().is_replicated(&set.name));
            match set.filter(|_| outcome.as_ref().is_err_and(Error::is_passing) && Instant::now() < deadline)
            {
                Some(set) => nameservers.pause(&set.name, backoff::pause(failures)).await,
                None => return outcome,
            }
            failures += 1;
        }
    }

    pub async fn run(mut self) -> Result<()> {
        let stop = self.subscription.stop.clone();
        stop.run_until_cancelled(self.keep_up()).await;
        self.leave().await
    }

    async fn keep_up(&mut self) {
        let mut streak = Streak::default();
        loop {
            let interval = if self.is_waiting { WAITING_ROUND_INTERVAL } else { ROUND_INTERVAL };
            tokio::select! {
                _ = timeout(interval, self.subscription.brokers.rebalance.notified()) => {}
                () = self.moved() => {}
            }
            while let Err(error) = self.round().await {
                let pause = self.subscription.alarm.failed(&mut streak, error).await;
                let _ = tokio::join!(timeout(pause, self.moved()), sleep(pause.min(MIN_ROUND_INTERVAL)));
            }
            streak = Streak::default();
            sleep(MIN_ROUND_INTERVAL).await;
        }
    }

    /// Returns when a set of the topic has a master that the last round did not know, and that has to learn of us.
    async fn moved(&self) {
        let has_moved = |directory: &Directory| {
            let mut sets = self.routes[0].brokers().zip(&self.masters);
            sets.any(|(set, address)| directory.master(&set.name).as_ref() != Some(address))
        };
        self.subscription.options.client.nameservers.wait_until(has_moved).await;
    }

    fn newest_masters(&self) -> Vec<Arc<str>> {
        let nameservers = &self.subscription.options.client.nameservers;
        self.routes[0].brokers().map(|set| nameservers.master(&set.name)).collect()
    }

    async fn round(&mut self) -> Result<()> {
        self.refresh_route(0).await?;
        self.masters = self.newest_masters();
        if self.routes[0].shares.is_empty() {
            return Ok(());
        }
        // At once, since a broker that is busy refusing pulls of queues that are gone is slow to list members.
        let readable = BTreeSet::from_iter(self.routes[0].readable());
        let still_there = self.readers.keys().filter(|(feed, queue)| *feed > 0 || readable.contains(queue));
        self.assign(still_there.cloned().collect());
        let mut members = vec![self.subscription.client_id.clone()];
        if let Some(group) = &self.subscription.options.group.clone() {
            let all = self.members(group).await?;
            if !self.subscription.options.is_broadcast {
                members = all;
            }
        }
        // The retry topic is made by the first heartbeat. A later round finds it if this one does not.
        for feed in 1..self.routes.len() {
            let _ = self.refresh_route(feed).await;
        }
        let mut mine = BTreeSet::new();
        for (feed, route) in self.routes.iter().enumerate() {
            let queues = route.readable();
            let share = allocation::share(&queues, &members, &self.subscription.client_id);
            mine.extend(share.iter().map(|queue| (feed, queue.clone())));
        }
        self.assign(mine);
        Ok(())
    }

    async fn refresh_route(&mut self, feed: usize) -> Result<()> {
        let Subscription { options, feeds, .. } = &*self.subscription;
        let found = options.client.nameservers.route(&feeds[feed].topic).await;
        if feed == 0 {
            self.is_waiting = matches!(found, Ok(None));
        }
        match found {
            Ok(Some(route)) => {
                self.routes[feed] = route;
                feeds[feed].routed.notify_waiters();
            }
            Err(error) if self.routes[feed].shares.is_empty() => return Err(error),
            Ok(None) | Err(_) => {}
        }
        Ok(())
    }

    /// The group's members, by the first broker that answers. Java asks any broker, so each must know us.
    async fn members(&mut self, group: &str) -> Result<Vec<String>> {
        let is_due = self.last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL;
        if is_due {
            self.last_heartbeat = Instant::now();
        }
        // A new master may know us by way of the old one, and would forget us when that stops.
        let visits =
            self.masters.iter().map(|at| self.visit(at, group, is_due || !self.greeted.contains(at)));
        let lists = join_all(visits).await;
        let answered = self.masters.iter().zip(&lists).filter(|(_, list)| list.is_ok());
        self.greeted = answered.map(|(address, _)| address.clone()).collect();
        lists.into_iter().reduce(Result::or).unwrap_or(Err(Error::NoBroker))
    }

    /// A heartbeat goes only when it is due or the broker has forgotten us. One can cause a notice, so sending
    /// one at each notice might never end.
    async fn visit(&self, address: &str, group: &str, heartbeat_is_due: bool) -> Result<Vec<String>> {
        let subscription = &self.subscription;
        let list = async || {
            let request = Command::request(request::GROUP_MEMBERS).field("consumerGroup", group);
            let reply = subscription.brokers.find(address, request, response::SYSTEM_ERROR).await?;
            let list: Option<MemberList> = reply.map(|reply| reply.json()).transpose()?;
            Ok(list.map(|list| list.consumer_id_list).filter(|ids| ids.contains(&subscription.client_id)))
        };
        if !heartbeat_is_due && let Some(members) = list().await? {
            return Ok(members);
        }
        subscription.brokers.ask(address, subscription.heartbeat(group)).await?;
        // A broker that creates no groups takes the heartbeat and ignores it.
        list().await?.ok_or_else(|| Error::NoGroup { group: group.into() })
    }

    fn assign(&mut self, mine: BTreeSet<(usize, Queue)>) {
        self.subscription.queue_count.store(mine.len(), Ordering::Relaxed);
        self.leaving.retain(|_, task| !task.is_finished());
        for (key, Running { stop, task }) in self.readers.extract_if(.., |key, _| !mine.contains(key)) {
            stop.cancel();
            self.leaving.insert(key, task);
        }
        for (feed, queue) in mine {
            self.readers.entry((feed, queue.clone())).or_insert_with(|| {
                let previous = self.leaving.remove(&(feed, queue.clone()));
                let subscription = self.subscription.clone();
                let feed = subscription.feeds[feed].clone();
                let start = if self.has_joined { subscription.late(feed.start) } else { feed.start };
                let (reader, starting) = (Reader::new(subscription, feed, queue), self.starting.token());
                let stop = reader.stop.clone();
                let task = tokio::spawn(async move {
                    // A lock cannot tell two readers of one consumer apart.
                    join_all(previous).await;
                    reader.run(start, starting).await
                });
                Running { stop, task }
            });
        }
    }

    /// Commits before leaving, so that whoever takes over starts where this member stopped.
    async fn leave(mut self) -> Result<()> {
        let commits = join_all(take(&mut self.readers).into_values().map(|reader| reader.task)).await;
        join_all(take(&mut self.leaving).into_values()).await;
        let Subscription { options, client_id, brokers, .. } = &*self.subscription;
        if let Some(group) = &options.group {
            let request =
                Command::request(request::LEAVE).field("clientID", client_id).field("consumerGroup", group);
            // A failure costs nothing: the connection is about to close, which also means leaving.
            let masters = self.newest_masters();
            join_all(masters.iter().map(|address| brokers.ask(address, request.clone()))).await;
        }
        commits.into_iter().try_for_each(|commit| commit.unwrap_or(Err(Error::Closed)))
    }
}
