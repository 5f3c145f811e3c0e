//! Who is in each consumer group right now. None of it is logged: members say it again every 30 seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use crate::{Error, Filter, Notice};

pub(crate) const EXPIRY: Duration = Duration::from_secs(120);

pub(crate) type SessionId = u64;

#[derive(Clone, Debug)]
pub struct Subscription {
    pub language: String,
    pub expression: String,
    /// Rises when a client subscribes anew.
    pub version: i64,
    /// One that we cannot run does not keep its member out, but fails its pulls.
    pub(crate) filter: Result<Filter, Error>,
}

impl Subscription {
    pub fn new(language: String, expression: String, version: i64) -> Self {
        Self { filter: Filter::parse(&language, &expression), language, expression, version }
    }
}

/// A consumer, as its last heartbeat described it.
#[derive(Clone, Debug)]
pub struct Member {
    pub client_id: Arc<str>,
    pub address: SocketAddr,
    pub is_broadcast: bool,
    /// By topic.
    pub subscriptions: BTreeMap<String, Subscription>,
    /// The rest is only shown to operators.
    pub language: &'static str,
    pub version: i32,
    pub consume_type: String,
    pub starts_from: String,
}

impl Member {
    /// About how much memory its subscriptions take.
    pub(crate) fn subscribed_bytes(&self) -> usize {
        let bytes = |(topic, asked): (&String, &Subscription)| {
            size_of::<Subscription>() + topic.len() + asked.language.len() + asked.expression.len()
        };
        self.subscriptions.iter().map(bytes).sum()
    }
}

struct Seat {
    member: Member,
    notices: mpsc::Sender<Notice>,
    heard_at: Instant,
}

#[derive(Default)]
pub(crate) struct Members {
    groups: BTreeMap<String, BTreeMap<SessionId, Seat>>,
    pub last_session: SessionId,
}

impl Members {
    pub fn join(
        &mut self,
        group: &str,
        session: SessionId,
        member: Member,
        notices: mpsc::Sender<Notice>,
        now: Instant,
    ) {
        let seats = self.groups.entry(group.into()).or_default();
        let is_unchanged = seats.get(&session).is_some_and(|Seat { member: was, .. }| {
            was.client_id == member.client_id && was.subscriptions.keys().eq(member.subscriptions.keys())
        });
        seats.insert(session, Seat { member, notices, heard_at: now });
        if !is_unchanged {
            notify(group, seats);
        }
    }

    /// A client leaves on every connection that it has.
    pub fn leave(&mut self, group: &str, client_id: &str) {
        self.remove(group, |_, seat| *seat.member.client_id == *client_id);
    }

    pub fn disconnect(&mut self, group: &str, session: SessionId) {
        self.remove(group, |id, _| id == session);
    }

    pub fn expire(&mut self, now: Instant) {
        let is_silent = |seat: &Seat| now.duration_since(seat.heard_at) >= EXPIRY;
        let affected = self.groups.iter().filter(|(_, seats)| seats.values().any(is_silent));
        for group in affected.map(|(group, _)| group.clone()).collect::<Vec<_>>() {
            self.remove(&group, |_, seat| is_silent(seat));
        }
    }

    fn remove(&mut self, group: &str, goes: impl Fn(SessionId, &Seat) -> bool) {
        let Some(seats) = self.groups.get_mut(group) else { return };
        if seats.extract_if(.., |session, seat| goes(*session, seat)).count() > 0 {
            notify(group, seats);
        }
        if seats.is_empty() {
            self.groups.remove(group);
        }
    }

    pub fn of(&self, group: &str) -> impl Iterator<Item = &Member> {
        self.groups.get(group).into_iter().flat_map(|seats| seats.values()).map(|seat| &seat.member)
    }

    pub fn groups_of(&self, topic: &str) -> BTreeSet<String> {
        let subscribes =
            |group: &&String| self.of(group).any(|member| member.subscriptions.contains_key(topic));
        self.groups.keys().filter(subscribes).cloned().collect()
    }

    /// What a pull on `session` asks for: that member's own subscription, or else the group's newest.
    pub fn subscription(
        &self,
        group: &str,
        session: SessionId,
        topic: &str,
    ) -> Option<(&Member, &Subscription)> {
        let seats = self.groups.get(group)?;
        let asked = |id: &SessionId| {
            seats.get(id).and_then(|seat| Some((&seat.member, seat.member.subscriptions.get(topic)?)))
        };
        asked(&session)
            .or_else(|| seats.keys().filter_map(asked).max_by_key(|(_, subscription)| subscription.version))
    }
}

fn notify(group: &str, seats: &BTreeMap<SessionId, Seat>) {
    for seat in seats.values() {
        // A member too far behind to take one more finds out at its next periodic rebalance.
        let _ = seat.notices.try_send(Notice::MembersChanged { group: group.into() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(client_id: &str, tag: &str, version: i64) -> Member {
        Member {
            client_id: client_id.into(),
            address: ([127, 0, 0, 1], 1).into(),
            is_broadcast: false,
            subscriptions: BTreeMap::from([(
                "orders".into(),
                Subscription::new("TAG".into(), tag.into(), version),
            )]),
            language: "JAVA",
            version: 0,
            consume_type: String::new(),
            starts_from: String::new(),
        }
    }

    #[test]
    fn a_silent_member_expires_and_only_changes_are_announced() {
        let (mut members, start) = (Members::default(), Instant::now());
        let (alice, mut notices) = mpsc::channel(9);
        members.join("g", 1, member("alice", "*", 1), alice.clone(), start);
        members.join("g", 2, member("bob", "*", 1), mpsc::channel(1).0, start);
        members.join("g", 1, member("alice", "*", 1), alice, start + EXPIRY / 2);
        assert_eq!(std::iter::from_fn(|| notices.try_recv().ok()).count(), 2);

        members.expire(start + EXPIRY);
        assert!(members.of("g").map(|member| &*member.client_id).eq(["alice"]));
        assert!(matches!(notices.try_recv(), Ok(Notice::MembersChanged { group }) if group == "g"));
    }

    #[test]
    fn a_pull_gets_its_own_members_filter_or_else_the_newest() {
        let mut members = Members::default();
        members.join("g", 1, member("alice", "paid", 1), mpsc::channel(1).0, Instant::now());
        members.join("g", 2, member("bob", "sent", 2), mpsc::channel(1).0, Instant::now());
        let asked = |session| members.subscription("g", session, "orders").unwrap().1.expression.as_str();
        assert_eq!([asked(1), asked(2), asked(3)], ["paid", "sent", "sent"]);
    }
}
