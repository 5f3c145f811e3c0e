//! One budget for all that a process keeps on behalf of its connections: requests, held polls and replies.
//!
//! Nobody waits for it, as those who hold it may be waiting too. Instead, as it fills:
//!
//! ```text
//! half            replies are kept short, idle buffers are freed, and a stalled peer is dropped within seconds.
//!                 A stranger that has more than a little gets no more, and busy connections take turns
//! three quarters  a connection that has more than a little gets no more
//! all             none gets more
//! ```

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

/// A little.
const ALLOWANCE_BYTES: usize = 64 << 10;
/// A peer has stalled if it keeps its connection waiting for this many reviews, and moves less than the allowance.
const PATIENCE: u32 = 120;
const TIGHT_PATIENCE: u32 = 4;
/// One that holds less costs no more than any connection does.
const NEGLIGIBLE_BYTES: usize = 8 << 10;

struct Pool {
    limit: usize,
    used: AtomicUsize,
    turns: Semaphore,
}

pub struct Budget {
    pool: Arc<Pool>,
    max_connections: usize,
    tenants: Mutex<Tenants>,
    dropped: AtomicU64,
}

#[derive(Default)]
struct Tenants {
    /// Each address's, in the order of their coming.
    by_address: HashMap<IpAddr, BTreeMap<u64, Share>>,
    count: usize,
    last: u64,
}

/// One connection's part. The default has no limit.
#[derive(Clone, Default)]
pub struct Share(Arc<Tenant>);

#[derive(Default)]
struct Tenant {
    pool: Option<Arc<Pool>>,
    held: AtomicUsize,
    claimed: AtomicUsize,
    is_stranger: AtomicBool,
    is_unread: AtomicBool,
    is_half_sent: AtomicBool,
    moved: AtomicUsize,
    strikes: AtomicU32,
    dropped: CancellationToken,
    /// Of the connection's task.
    waker: OnceLock<Waker>,
}

/// Bytes that count until it is dropped.
pub struct Claim(Share, usize);

/// A connection counts until this is dropped.
pub(super) struct Seat {
    budget: Arc<Budget>,
    key: (IpAddr, u64),
    pub share: Share,
}

/// One host has all of a /64.
pub fn host_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        other => other,
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(Self::DEFAULT_BYTES, Self::DEFAULT_CONNECTIONS)
    }
}

impl Budget {
    pub const DEFAULT_BYTES: usize = 512 << 20;
    pub const DEFAULT_CONNECTIONS: usize = 20_000;
    pub(super) const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

    pub fn new(bytes: usize, max_connections: usize) -> Self {
        let turns = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2));
        let pool = Arc::new(Pool { limit: bytes, used: 0.into(), turns });
        Self { pool, max_connections, tenants: Mutex::default(), dropped: 0.into() }
    }

    pub fn limit(&self) -> usize {
        self.pool.limit
    }

    pub fn used(&self) -> usize {
        self.pool.used.load(Relaxed)
    }

    pub fn connections(&self) -> usize {
        self.tenants.lock().count
    }

    /// The connections that were turned away, or closed for stalling or to make room.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// At the limit, the address that has the most connections gives up its newest. So a flood shuts out only itself.
    pub(super) fn seat(self: &Arc<Self>, address: IpAddr) -> Option<Seat> {
        let (tenants, address) = (&mut *self.tenants.lock(), host_of(address));
        if tenants.count >= self.max_connections {
            self.dropped.fetch_add(1, Relaxed);
            let own = tenants.by_address.get(&address).map_or(0, BTreeMap::len);
            let most = tenants.by_address.values_mut().max_by_key(|its| its.len());
            most.filter(|its| its.len() > own + 1)?.pop_last()?.1.0.dropped.cancel();
            tenants.count -= 1;
        }
        let mut tenant = Tenant::default();
        tenant.pool = Some(self.pool.clone());
        let share = Share(Arc::new(tenant));
        (tenants.count, tenants.last) = (tenants.count + 1, tenants.last + 1);
        tenants.by_address.entry(address).or_default().insert(tenants.last, share.clone());
        Some(Seat { budget: self.clone(), key: (address, tenants.last), share })
    }

    /// The peers that have stalled, which the caller is to drop.
    pub(super) fn review(&self) -> Vec<(IpAddr, Share)> {
        let tenants = self.tenants.lock();
        let all = tenants.by_address.iter().flat_map(|(address, its)| its.values().map(|it| (*address, it)));
        let stalled = Vec::from_iter(all.filter(|(_, it)| it.has_stalled()).map(|(at, it)| (at, it.clone())));
        self.dropped.fetch_add(stalled.len() as u64, Relaxed);
        stalled
    }
}

impl Tenants {
    fn remove(&mut self, (address, number): (IpAddr, u64)) -> Option<Share> {
        let its = self.by_address.get_mut(&address)?;
        let share = its.remove(&number);
        if its.is_empty() {
            self.by_address.remove(&address);
        }
        share
    }
}

impl Seat {
    /// A connection that a node passes on counts for its client, and so never against that node's own.
    pub fn move_to(&mut self, address: IpAddr) {
        let tenants = &mut *self.budget.tenants.lock();
        if let Some(share) = tenants.remove(self.key) {
            self.key.0 = host_of(address);
            tenants.by_address.entry(self.key.0).or_default().insert(self.key.1, share);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let tenants = &mut *self.budget.tenants.lock();
        tenants.count -= usize::from(tenants.remove(self.key).is_some());
    }
}

impl Share {
    /// What a reply is cut to while memory [is tight](Self::is_tight), unless its first message is larger.
    pub const SHORT_REPLY_BYTES: usize = 16 << 10;
    /// Why a request is refused that [`Self::may_grow`] has no room for.
    pub const SPENT: &str = "the server's memory budget is spent just now; try again";

    pub fn is_tight(&self) -> bool {
        self.0.pool.as_ref().is_some_and(|pool| pool.used.load(Relaxed) >= pool.limit / 2)
    }

    /// For a connection that has many requests waiting, while memory is tight. All such have half of the cores between
    /// them, so that the others do not queue behind them. Nothing may be awaited while it is held.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        // The delay is not the peer's.
        self.note_half_sent(false);
        let turn = self.0.pool.as_ref()?.turns.acquire().await.ok();
        // Or else one turn would follow another, and the runtime would seldom look for new requests.
        tokio::task::yield_now().await;
        turn
    }

    /// The most that a reply should carry just now.
    pub fn reply_bytes(&self, wanted: usize) -> usize {
        if self.is_tight() { wanted.min(Self::SHORT_REPLY_BYTES) } else { wanted }
    }

    /// The same, for a request that counts only messages.
    pub fn reply_messages(&self, wanted: usize) -> usize {
        if self.is_tight() { wanted.min(4) } else { wanted }
    }

    pub fn may_grow(&self, bytes: usize) -> bool {
        self.0.pool.as_ref().is_none_or(|pool| {
            let quarters = match self.bytes() + bytes <= ALLOWANCE_BYTES {
                true => 4,
                false if self.0.is_stranger.load(Relaxed) => 2,
                false => 3,
            };
            pool.used.load(Relaxed) + bytes <= pool.limit / 4 * quarters
        })
    }

    /// For messages that have been read. They were asked for when there may have been room, and even one can be large.
    pub fn may_deliver(&self, bytes: usize) -> bool {
        bytes <= NEGLIGIBLE_BYTES || !self.is_tight() || self.may_grow(bytes)
    }

    /// The most that should ever be built at once.
    pub fn largest(&self) -> usize {
        self.0.pool.as_ref().map_or(usize::MAX, |pool| pool.limit / 4)
    }

    /// Says whether it has yet to log in.
    pub fn note_stranger(&self, is_so: bool) {
        self.0.is_stranger.store(is_so, Relaxed);
    }

    pub(super) fn wake_by(&self, waker: &Waker) {
        self.0.waker.get_or_init(|| waker.clone());
    }

    pub fn bytes(&self) -> usize {
        self.0.held.load(Relaxed) + self.0.claimed.load(Relaxed)
    }

    /// Says what the connection's buffers take now, beside its claims.
    pub fn hold(&self, bytes: usize) {
        if self.0.held.load(Relaxed) != bytes {
            self.0.add(bytes.wrapping_sub(self.0.held.swap(bytes, Relaxed)));
        }
    }

    /// Whether or not there is room.
    pub fn claim(&self, bytes: usize) -> Claim {
        self.0.claimed.fetch_add(bytes, Relaxed);
        self.0.add(bytes);
        Claim(self.clone(), bytes)
    }

    /// Says whether the connection waits for the rest of a request.
    pub fn note_half_sent(&self, is_so: bool) {
        self.0.is_half_sent.store(is_so, Relaxed);
        self.forgive();
    }

    /// Whether the peer has left some of what was written to it unread.
    pub fn is_unread(&self) -> bool {
        self.0.is_unread.load(Relaxed)
    }

    pub(super) fn note_unread(&self, is_so: bool) {
        self.0.is_unread.store(is_so, Relaxed);
        self.forgive();
    }

    pub(super) fn note_moved(&self, bytes: usize) -> usize {
        self.0.moved.fetch_add(bytes, Relaxed);
        bytes
    }

    pub(super) fn dropped(&self) -> &CancellationToken {
        &self.0.dropped
    }

    fn is_waiting(&self) -> bool {
        self.is_unread() || self.0.is_half_sent.load(Relaxed)
    }

    fn forgive(&self) {
        if !self.is_waiting() {
            self.0.strikes.store(0, Relaxed);
        }
    }

    fn has_stalled(&self) -> bool {
        let Tenant { moved, strikes, waker, .. } = &*self.0;
        let is_dear = self.is_tight() && self.bytes() > NEGLIGIBLE_BYTES;
        // So that an idle one frees its buffers.
        waker.get().filter(|_| is_dear && strikes.load(Relaxed) == 0).inspect(|waker| waker.wake_by_ref());
        if !self.is_waiting() || moved.load(Relaxed) >= ALLOWANCE_BYTES {
            moved.store(0, Relaxed);
            strikes.store(0, Relaxed);
            return false;
        }
        strikes.fetch_add(1, Relaxed) >= if is_dear { TIGHT_PATIENCE } else { PATIENCE }
    }
}

impl Tenant {
    /// It wraps around, to take away.
    fn add(&self, bytes: usize) {
        self.pool.as_ref().inspect(|pool| _ = pool.used.fetch_add(bytes, Relaxed));
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.add(self.held.load(Relaxed).wrapping_neg());
    }
}

impl Claim {
    pub fn bytes(&self) -> usize {
        self.1
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.claimed.fetch_sub(self.1, Relaxed);
        self.0.0.add(self.1.wrapping_neg());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn seat(budget: &Arc<Budget>, host: u8) -> Option<Seat> {
        budget.seat([10, 0, 0, host].into())
    }

    #[test]
    fn the_last_quarter_is_for_those_who_have_little_and_all_is_given_back() {
        let budget = Arc::new(Budget::new(4 * MIB, 10));
        let [greedy, modest] = [1, 2].map(|host| seat(&budget, host).unwrap());
        greedy.share.hold(2 * MIB);
        let claim = greedy.share.claim(MIB);
        assert_eq!(
            [greedy.share.may_grow(1), modest.share.may_grow(1024), modest.share.may_grow(MIB)],
            [false, true, false]
        );
        drop((greedy, claim));
        assert_eq!((budget.used(), budget.connections()), (0, 1));
    }

    #[test]
    fn a_flood_of_connections_shuts_out_only_its_own_address() {
        let budget = Arc::new(Budget::new(MIB, 4));
        let flood = Vec::from_iter((0..9).filter_map(|_| seat(&budget, 1)));
        assert!(seat(&budget, 2).is_some());
        let dropped = Vec::from_iter(flood.iter().map(|it| it.share.dropped().is_cancelled()));
        assert_eq!(dropped, [false, false, false, true]);
    }

    #[test]
    fn a_peer_that_stalls_is_dropped_and_sooner_if_its_memory_is_needed() {
        let reviews_until_dropped = |held, moved| {
            let budget = Arc::new(Budget::new(4 * MIB, 10));
            let seat = seat(&budget, 1).unwrap();
            seat.share.hold(held);
            seat.share.note_half_sent(true);
            (0..1000).find(|_| seat.share.note_moved(moved) == moved && !budget.review().is_empty())
        };
        assert_eq!(reviews_until_dropped(MIB, 1), Some(PATIENCE));
        assert_eq!(reviews_until_dropped(2 * MIB, 1), Some(TIGHT_PATIENCE));
        assert_eq!(reviews_until_dropped(2 * MIB, ALLOWANCE_BYTES / 2), None);
    }
}
