//! What one connection takes of the process's memory budget. It has one request under way at a time.

use std::sync::Arc;

use apogee_common::net::Share;
use parking_lot::Mutex;

pub const MAX_HEADER_BYTES: usize = 64 << 10;
/// A page ends once its messages take this much.
pub const MAX_PAGE_BYTES: usize = 16 << 20;
/// A request of this much is taken whatever the budget says, so that probes are always answered.
const SMALL_BYTES: usize = 4 << 10;
/// A body or a page is there both as values and as JSON.
const COPIES: usize = 2;

/// What the connection waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Wait {
    #[default]
    Head,
    Body,
    Answer,
}

#[derive(Default)]
struct Use {
    wait: Wait,
    /// Since the last answer.
    read: usize,
    /// The read buffer stays as large as it has been.
    buffer: usize,
    page: usize,
}

#[derive(Clone)]
pub struct Meter(Arc<(Share, Mutex<Use>)>);

impl Meter {
    pub fn new(share: Share) -> Self {
        Self(Arc::new((share, Mutex::default())))
    }

    fn share(&self) -> &Share {
        &self.0.0
    }

    fn change<T>(&self, change: impl FnOnce(&mut Use) -> T) -> T {
        let (share, it) = (self.share(), &mut *self.0.1.lock());
        let result = change(it);
        share.hold(it.buffer.max(COPIES * it.read) + COPIES * it.page);
        share.note_half_sent(match it.wait {
            // Only closing an idle connection frees its buffer.
            Wait::Head => it.read > 0 || share.is_tight() && it.buffer > SMALL_BYTES,
            Wait::Body => true,
            Wait::Answer => false,
        });
        result
    }

    pub fn note_read(&self, bytes: usize) {
        self.change(|it| it.read += bytes);
    }

    pub fn wait_for(&self, wait: Wait) {
        self.change(|it| {
            if wait == Wait::Head {
                it.buffer = it.buffer.max(std::mem::take(&mut it.read).min(MAX_HEADER_BYTES));
            }
            it.wait = wait;
        });
    }

    /// Call it whenever the connection has done all that it can. If it returns false, the budget has no room for the
    /// headers that are coming in.
    pub fn settle(&self) -> bool {
        let is_in_head = self.change(|it| {
            if it.wait == Wait::Head && !self.share().is_unread() {
                it.page = 0;
            }
            it.wait == Wait::Head
        });
        !is_in_head || self.has_room_for_request()
    }

    /// For as much of it as has been read.
    pub fn has_room_for_request(&self) -> bool {
        self.0.1.lock().read <= SMALL_BYTES || self.share().may_grow(0)
    }

    /// The most that a page should take just now.
    pub fn page_bytes(&self) -> usize {
        self.share().reply_bytes(MAX_PAGE_BYTES)
    }

    /// Whether the page that has been built may be sent. If not, it counts no more.
    pub fn may_deliver_page(&self) -> bool {
        let page = self.change(|it| std::mem::take(&mut it.page));
        let may = self.share().may_deliver(COPIES * page);
        self.change(|it| it.page = if may { page } else { 0 });
        may
    }

    /// Until it has been sent.
    pub fn count_page(&self, bytes: usize) {
        self.change(|it| it.page = it.page.max(bytes));
    }

    /// Counts a page of this size, and says whether it may grow.
    pub fn has_room_after(&self, page_bytes: usize) -> bool {
        self.count_page(page_bytes);
        page_bytes < self.page_bytes()
    }
}
