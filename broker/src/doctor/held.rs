//! Transactions, timers and dead letters that need an operator, and the limits on them.

use std::collections::BTreeMap;
use std::time::Duration;

use apogee_common::remoting::extensions::Finding;
use apogee_common::{QueueKey, Timestamp, names, properties};
use apogee_store::{Held, Purpose, Rank, Shelf, Stock, Store};

use super::{Report, count, finding, shell_word, span};
use crate::copy::{content, property};
use crate::filter::shown;
use crate::held::{StoreResult, first_in};
use crate::{Broker, Catalog, Limit, transactions};

const TIMER_PATIENCE: Duration = Duration::from_secs(5);
/// A producer that has restarted says so within 30 seconds.
const CHECK_PATIENCE: Duration = Duration::from_secs(120);
const DEAD_LETTERS_ARE_NEW_FOR: Duration = Duration::from_hours(24);
/// Of each purpose, in one diagnosis.
const MAX_SHELVES_READ: usize = 1000;

/// A shelf, by the first message on it that is a cause for concern.
struct Sample {
    purpose: Purpose,
    /// Of the whole shelf.
    count: u64,
    owner: String,
    /// When it became due; or for a dead letter, died.
    since: Timestamp,
    error: String,
}

/// `uptime` keeps what fell due while the broker was down from counting as late at once.
pub(super) async fn check(broker: &Broker, now: Timestamp, uptime: Duration, report: &mut Report) {
    // With one of the owner's shelves, to read its name from.
    let mut counts = BTreeMap::<Shelf, (Shelf, u64)>::new();
    for purpose in [Purpose::Timer, Purpose::DeadLetter].into_iter().chain(transactions::PURPOSES) {
        let mut stocks: Vec<_> = broker.store.sequencer().stocks(purpose).collect();
        for (shelf, stock) in &stocks {
            let shared = if transactions::PURPOSES.contains(&purpose) { Purpose::Pending } else { purpose };
            counts.entry(shelf.with(shared)).or_insert((*shelf, 0)).1 += stock.count;
        }
        let due_by = match purpose {
            Purpose::Timer => now - TIMER_PATIENCE,
            Purpose::Pending => now - CHECK_PATIENCE,
            // Until then its last check may yet be answered.
            Purpose::Parked => now,
            _ => Timestamp(u64::MAX - 1),
        };
        stocks.retain(|(_, stock)| stock.earliest <= due_by.0);
        if stocks.len() > MAX_SHELVES_READ {
            report.incomplete(name_of(purpose), format!("Only {MAX_SHELVES_READ} owners were looked at."));
        }
        for (shelf, stock) in stocks.into_iter().take(MAX_SHELVES_READ) {
            let sample = broker
                .read_disk(move |store| Sample::read(store, (shelf, stock), purpose, due_by, now))
                .await;
            let sample = report.unless_failed(name_of(purpose), sample).flatten();
            report.extend(sample.and_then(|sample| sample.check(now, uptime)));
        }
    }
    let filling = counts.into_values().filter_map(|(shelf, count)| {
        Some((
            shelf,
            Filling::of(shelf.purpose()?, count, |limit| broker.limit(&broker.store.sequencer(), limit))?,
        ))
    });
    for (shelf, usage) in filling.take(MAX_SHELVES_READ) {
        let first =
            broker.read_disk(move |store| first_in(store, shelf, Rank::default()..Rank::at(u64::MAX))).await;
        let first = report.unless_failed("limit-filling", first).flatten();
        report.extend(first.map(|held| usage.finding(&owner(&held))));
    }
}

fn name_of(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Timer => "timers-late",
        Purpose::DeadLetter => "dead-letters-new",
        Purpose::Pending => "transactions-unchecked",
        Purpose::Parked => "transactions-parked",
        Purpose::LateCommit | Purpose::LateRollback => "transactions-conflict",
    }
}

fn owner(held: &Held) -> String {
    let topic = content(&held.payload).topic;
    match held.hold.shelf.purpose() {
        Some(Purpose::Timer) => topic.into(),
        Some(Purpose::DeadLetter) => topic.strip_prefix(names::DEAD_LETTER_PREFIX).unwrap_or(topic).into(),
        _ => String::from_utf8_lossy(property(&held.payload, properties::PRODUCER_GROUP)).into(),
    }
}

impl Sample {
    fn read(
        store: &Store<Catalog>,
        (shelf, stock): (Shelf, Stock),
        purpose: Purpose,
        due_by: Timestamp,
        now: Timestamp,
    ) -> StoreResult<Option<Self>> {
        let ranks = if purpose == Purpose::DeadLetter {
            let queue = QueueKey { topic: shelf.topic(), ..QueueKey::default() };
            Rank::at(store.offset_at(queue, now - DEAD_LETTERS_ARE_NEW_FOR)?.0)..Rank::at(u64::MAX)
        } else {
            Rank::default()..Rank::at(due_by.0 + 1)
        };
        Ok(first_in(store, shelf, ranks)?.map(|held| Self {
            purpose,
            count: stock.count,
            owner: owner(&held),
            // A dead letter's rank is an offset, and a timer can be sent with a time that has passed.
            since: held.hold.since.max(Timestamp(held.hold.rank.due)),
            error: String::from_utf8_lossy(property(&held.payload, properties::LAST_ERROR)).into(),
        }))
    }

    fn check(&self, now: Timestamp, uptime: Duration) -> Option<Finding> {
        let (owner, age) = (shell_word(&self.owner), now.since(self.since));
        let (transactions, ago) = (count(self.count, "transaction"), span(age));
        let list = |state| format!("`apogee transaction list --producer-group {owner} --state {state}`");
        let (problem, fix) = match self.purpose {
            Purpose::Timer if age.min(uptime) < TIMER_PATIENCE => return None,
            Purpose::Timer => (
                format!(
                    "A timer was due {ago} ago, and is not delivered yet. The topic has {}.",
                    count(self.count, "timer")
                ),
                format!(
                    "See that the disk takes writes and keeps up, and spread out timers that are due \
                     together. `apogee timer list {owner}` shows them."
                ),
            ),
            Purpose::DeadLetter => (
                format!(
                    "It has {}. The first of the last 24 hours died {ago} ago{}.",
                    count(self.count, "dead letter"),
                    if self.error.is_empty() {
                        String::new()
                    } else {
                        format!(", of `{}`", shown(&self.error))
                    }
                ),
                format!(
                    "See them with `apogee dlq list {owner}`. Mend the cause and run `apogee dlq redrive \
                     {owner} --all`, or `apogee dlq discard {owner} --all`."
                ),
            ),
            Purpose::Pending if age.min(uptime) < CHECK_PATIENCE => return None,
            Purpose::Pending => (
                format!(
                    "It has {transactions} pending. A check was due {ago} ago, and no producer has taken it."
                ),
                format!(
                    "Start a producer of this group that answers checks, or settle those in {}.",
                    list("pending")
                ),
            ),
            Purpose::Parked => (
                format!("It has {transactions} with no outcome after the last check."),
                format!(
                    "See {}, and run `apogee transaction commit ID` or `rollback ID` for each. Or mend the \
                     checker, and run `apogee transaction recheck --producer-group {owner} --parked`.",
                    list("parked")
                ),
            ),
            Purpose::LateCommit => (
                format!(
                    "It committed {transactions} after the rollback, so consumers lack what may have \
                     happened."
                ),
                format!(
                    "See {}. `apogee transaction commit ID` publishes one, and `apogee transaction \
                     rollback ID` dismisses it.",
                    list("late-commit")
                ),
            ),
            Purpose::LateRollback => (
                format!(
                    "It rolled back {transactions} after the commit, so consumers have what may not have \
                     happened."
                ),
                format!(
                    "See {}. Undo each one's effects, and dismiss it with `apogee transaction commit ID`.",
                    list("late-rollback")
                ),
            ),
        };
        Some(finding(name_of(self.purpose), &self.owner, problem, fix))
    }
}

struct Filling {
    used: u64,
    limit: u64,
    what: &'static str,
    setting: &'static str,
    /// Lists an owner's.
    command: &'static str,
}

impl Filling {
    /// `None` under four fifths of the limit.
    fn of(purpose: Purpose, used: u64, value_of: impl Fn(Limit) -> u64) -> Option<Self> {
        let (limit, what, command) = match purpose {
            Purpose::Timer => (Limit::Timers, "timers", "timer list"),
            Purpose::DeadLetter => (Limit::DeadLetters, "dead letters", "dlq list"),
            _ => (Limit::Transactions, "unsettled transactions", "transaction list --producer-group"),
        };
        let (limit, setting) = (value_of(limit), limit.key());
        super::is_filling(used, limit).then_some(Self { used, limit, what, setting, command })
    }

    fn finding(&self, owner: &str) -> Finding {
        let Self { used, limit, what, setting, command } = self;
        finding(
            "limit-filling",
            owner,
            format!("It has {used} of the {limit} {what} that it may have. Past that, no more are taken."),
            format!(
                "Settle some of `apogee {command} {}`, or raise it with `apogee config set {setting}=COUNT`.",
                shell_word(owner)
            ),
        )
    }
}
