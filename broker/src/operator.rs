//! Lets an operator see what is held, and settle it.

use std::net::SocketAddr;
use std::str::FromStr;

use apogee_common::remoting::extensions::{Action, HELD_DUE, HELD_STATE, HeldKind, HeldState};
use apogee_common::{LogPosition, Timestamp, names};
use apogee_store::{Held, Hold, Outcome, Purpose, Rank, Shelf, ShelfRead};

use crate::broker::Turn;
use crate::copy::{content, rewrite};
use crate::held::Whereabouts;
use crate::producers::ProducerGroup;
use crate::pull::serve;
use crate::query::has_key;
use crate::{Broker, Error, Pass, Resolution, transactions};

const MAX_MESSAGES: usize = 1024;
/// A page ends once it has this much.
const MAX_BYTES: usize = 4 << 20;

/// Where a listing goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor(Shelf, Rank);

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}-{}", self.0.0, self.1.due, self.1.first)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers = text.splitn(4, '-').map(str::parse).collect::<Result<Vec<_>, _>>().map_err(drop)?;
        let [shelf, due, first] = numbers[..] else { return Err(()) };
        Ok(Self(Shelf(shelf), Rank { due, first: LogPosition(first) }))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Listing<'a> {
    pub kind: HeldKind,
    pub owner: Option<&'a str>,
    pub key: Option<&'a str>,
    pub cursor: Option<Cursor>,
    pub max_messages: usize,
    pub store_host: SocketAddr,
}

#[derive(Debug, Default)]
pub struct Page {
    /// Classic records, end to end.
    pub records: Vec<u8>,
    /// Where to go on after each of them.
    pub after_each: Vec<Cursor>,
    pub cursor: Option<Cursor>,
    /// Over all pages, whatever their keys.
    pub total: u64,
}

impl Listing<'_> {
    /// In order, each with its count.
    fn shelves(&self, turn: &Turn<'_>) -> Vec<(Shelf, u64)> {
        let topic = |name: &str| turn.state().topics.get(name).map(|topic| u64::from(topic.id.0));
        let (purposes, owner): (&[_], _) = match self.kind {
            HeldKind::Timer => (&[Purpose::Timer], self.owner.map(topic)),
            HeldKind::DeadLetter => {
                (&[Purpose::DeadLetter], self.owner.map(|group| topic(&names::dead_letter_topic(group))))
            }
            HeldKind::Transaction => {
                let owner = |group: &str| {
                    Some(ProducerGroup::named(group.as_bytes()).shelf(Purpose::Pending).owner())
                };
                (&transactions::PURPOSES, self.owner.map(owner))
            }
        };
        let stocks = purposes.iter().flat_map(|purpose| turn.stocks(*purpose));
        let wanted = stocks.filter(|(shelf, _)| owner.is_none_or(|owner| owner == Some(shelf.owner())));
        wanted.map(|(shelf, stock)| (shelf, stock.count)).collect()
    }
}

pub(crate) fn state_of(hold: &Hold, now: Timestamp) -> HeldState {
    match hold.shelf.purpose() {
        Some(Purpose::Timer) => HeldState::Waiting,
        Some(Purpose::DeadLetter) => HeldState::Dead,
        // Until then its last check may yet be answered.
        Some(Purpose::Parked) if hold.rank.due <= now.0 => HeldState::Parked,
        Some(Purpose::LateCommit) => HeldState::LateCommit,
        Some(Purpose::LateRollback) => HeldState::LateRollback,
        Some(Purpose::Pending | Purpose::Parked) | None => HeldState::Pending,
    }
}

impl Broker {
    pub async fn list_held(&self, pass: &Pass, listing: Listing<'_>, now: Timestamp) -> Result<Page, Error> {
        // Transactions are few, and of any topic, so they are scanned. The others' keys are in the index.
        let indexed_key = listing.key.filter(|_| listing.kind != HeldKind::Transaction);
        if indexed_key.is_some() && listing.owner.is_none() {
            return Err(Error::Invalid("to list by key, name the topic or the group too".into()));
        }
        let shelves = self.decide(|turn| Ok(listing.shelves(turn))).await?;
        let mut page = Page { total: shelves.iter().map(|(_, count)| count).sum(), ..Page::default() };
        let mut left = listing.max_messages.clamp(1, MAX_MESSAGES);
        for (shelf, _) in
            shelves.into_iter().filter(|(shelf, _)| listing.cursor.is_none_or(|at| at.0 <= *shelf))
        {
            let mut from = listing.cursor.filter(|at| at.0 == shelf).map_or(Rank::default(), |at| at.1);
            let (messages, has_more) = match indexed_key {
                _ if left == 0 || page.records.len() >= MAX_BYTES => (Vec::new(), true),
                Some(key) => self.read_keyed(shelf, key, &mut from, left).await?,
                None => {
                    let ranks = from..Rank::at(u64::MAX).max(from);
                    let read = ShelfRead {
                        shelf,
                        ranks,
                        max_messages: left,
                        max_bytes: MAX_BYTES - page.records.len(),
                    };
                    let found = self.read_disk(move |store| store.read_shelf(&read)).await?;
                    (found.messages, found.has_more)
                }
            };
            left -= messages.len();
            for held in messages {
                from = from.max(held.hold.rank.successor());
                if listing.key.is_none_or(|key| has_key(&held.payload, key.as_bytes())) {
                    let (after, start, mut record) =
                        (Cursor(shelf, held.hold.rank.successor()), page.records.len(), Vec::new());
                    serve(self.described(held, now).as_message(), listing.store_host, &mut record);
                    page.records.extend(pass.screened(&record));
                    page.after_each.extend((page.records.len() > start).then_some(after));
                }
            }
            if has_more {
                page.cursor = Some(Cursor(shelf, from));
                break;
            }
        }
        Ok(page)
    }

    /// Moves `from` past what it has looked at, and says whether there is more.
    async fn read_keyed(
        &self,
        shelf: Shelf,
        key: &str,
        from: &mut Rank,
        most: usize,
    ) -> Result<(Vec<Held>, bool), Error> {
        let purpose = shelf.purpose().expect("it was listed by its purpose");
        let ranks = self.find_held(purpose, shelf.topic(), key).await?.split_off(from);
        let (mut messages, mut bytes) = (Vec::new(), 0);
        for rank in ranks {
            if messages.len() == most || bytes >= MAX_BYTES {
                return Ok((messages, true));
            }
            *from = rank.successor();
            if let Whereabouts::Live(held) =
                self.decide_on_held(rank.first, |_, whereabouts| Ok(whereabouts)).await?
            {
                bytes += held.payload.len();
                messages.push(held);
            }
        }
        Ok((messages, false))
    }

    /// With its state and its next time among its properties.
    pub(crate) fn described(&self, held: Held, now: Timestamp) -> Held {
        let state = state_of(&held.hold, now);
        let due = match held.hold.shelf.purpose() {
            Some(Purpose::Timer | Purpose::Pending) => Some(Timestamp(held.hold.rank.due)),
            Some(Purpose::DeadLetter) => Some(self.expiry(&held)),
            _ => None,
        };
        let (state, due) = (state.to_string(), due.map(|due| due.to_string()).unwrap_or_default());
        let described =
            rewrite(content(&held.payload), &[(HELD_STATE, state.as_bytes()), (HELD_DUE, due.as_bytes())]);
        // Properties that are full to the brim are listed as they are.
        Held { payload: described.unwrap_or(held.payload), ..held }
    }

    /// Succeeds also if the same action has settled it before.
    pub async fn settle_held(&self, first: LogPosition, action: Action, now: Timestamp) -> Result<(), Error> {
        match action {
            Action::Commit => self.end_any_transaction(first, None, Resolution::Commit, now).await,
            Action::Rollback => self.end_any_transaction(first, None, Resolution::Rollback, now).await,
            Action::Recheck => self.recheck(first, now).await,
            Action::Cancel => self.withdraw(first, Purpose::Timer, Outcome::Recalled, now).await.map(drop),
            Action::Redrive => self.redrive(first, now).await,
            Action::Discard => {
                self.withdraw(first, Purpose::DeadLetter, Outcome::Discarded, now).await.map(drop)
            }
        }
    }
}
