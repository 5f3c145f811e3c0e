//! A message's life, as the log tells it.
//!
//! Each step leaves a copy, and a fate of the copy before. They share the message's unique id, so the key index
//! finds them whichever one is asked about. For a message with no id, the fates lead forwards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Instant;

use apogee_common::record::Content;
use apogee_common::remoting::insight::{Event, Reception, Timeline};
use apogee_common::{LogPosition, QueueKey, QueueOffset, Timestamp, TopicId, names, properties};
use apogee_store::{Fate, Held, Hold, Message, Outcome, Purpose, Reach, Store};

use crate::broker::Turn;
use crate::copy::{content, property, rewrite};
use crate::held::{StoreResult, Whereabouts};
use crate::operator::state_of;
use crate::pop::{Lease, next_of};
use crate::query::SEARCH_LIMIT;
use crate::traffic::Traffic;
use crate::{Broker, Catalog, Error, Filter, May, Pass};

const MAX_STAGES: usize = 512;
const MAX_FATES_PER_STAGE: usize = 512;
const MAX_FATES: usize = 4096;

/// One copy, by its first record.
struct Stage {
    queue: QueueKey,
    offset: QueueOffset,
    stored_at: Timestamp,
    hold: Option<Hold>,
    /// Without its body.
    payload: Vec<u8>,
    /// While it is held: its record that is unsettled.
    live: Option<Hold>,
    fates: Vec<Fate>,
}

impl Stage {
    fn new(message: Message<'_>) -> Self {
        let bare = rewrite(Content { body: &[], ..content(message.payload) }, &[]);
        let Message { queue, offset, stored_at, held, .. } = message;
        let payload = bare.map_or_else(|_| message.payload.to_vec(), |bare| bare.to_vec());
        Self {
            queue,
            offset,
            stored_at,
            hold: held.map(|(_, hold)| hold),
            payload,
            live: None,
            fates: Vec::new(),
        }
    }

    fn read(store: &Store<Catalog>, first: LogPosition) -> StoreResult<Option<Self>> {
        let original = store.message_at(first, Reach::Disk, |message| {
            message.to_held().as_ref().map(Held::as_message).map_or_else(
                || Some(Self::new(message)),
                |held| (held.position == first).then(|| Self::new(held)),
            )
        })?;
        let mut copy = original.flatten();
        if copy.as_ref().is_none_or(|copy| copy.hold.is_some()) {
            let whereabouts = Whereabouts::read(store, first)?;
            copy = copy.or(whereabouts.record().map(|held| Self::new(held.as_message())));
            if let (Some(copy), Whereabouts::Live(held)) = (&mut copy, whereabouts) {
                copy.live = Some(held.hold);
            }
        }
        let Some(mut copy) = copy else { return Ok(None) };
        store.last_fate(first, usize::MAX, |fate| {
            copy.fates.extend(Some(*fate).filter(|fate| fate.outcome != Outcome::Carried));
            copy.fates.len() >= MAX_FATES_PER_STAGE
        })?;
        copy.fates.reverse();
        Ok(Some(copy))
    }

    fn purpose(&self) -> Option<Purpose> {
        self.hold?.shelf.purpose()
    }

    fn group(&self) -> Option<&str> {
        names::group_of(content(&self.payload).topic)
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(property(&self.payload, name)).into_owned())
            .filter(|text| !text.is_empty())
    }

    fn arrival(&self, position: LogPosition) -> Event {
        let event =
            Event { at: self.stored_at, position, group: self.group().map(Into::into), ..Event::default() };
        match self.purpose() {
            None => Event { kind: "queued".into(), place: Some((self.queue.queue, self.offset)), ..event },
            Some(Purpose::Timer) => Event {
                kind: "scheduled".into(),
                due: self.hold.map(|hold| Timestamp(hold.rank.due)),
                ..event
            },
            Some(Purpose::DeadLetter) => Event { kind: "dead".into(), ..event },
            Some(_) => Event { kind: "half-sent".into(), ..event },
        }
    }
}

/// A topic, and the retry and dead-letter topics of the groups that read it.
fn topics_on_the_way(catalog: &Catalog, topic: &str, group: Option<&str>) -> Vec<TopicId> {
    let id_of = |name: &str| catalog.topics.get(name).map(|topic| topic.id);
    let own = id_of(topic);
    let readers = own.into_iter().flat_map(|own| catalog.readers_of(own));
    let groups = readers.map(String::as_str).chain(group);
    let names = groups.flat_map(|group| [names::retry_topic(group), names::dead_letter_topic(group)]);
    names.filter_map(|name| id_of(&name)).chain(own).collect()
}

/// By position, which is the order of their making.
struct Life {
    copies: BTreeMap<LogPosition, Stage>,
    is_cut_short: bool,
}

impl Life {
    fn read(store: &Store<Catalog>, pass: &Pass, position: LogPosition) -> StoreResult<Option<Self>> {
        let Some(asked) = Stage::read(store, position)? else { return Ok(None) };
        let (mut unread, mut is_cut_short) = (BTreeSet::from([position]), false);
        let own_topic = |copy: &Stage| {
            copy.group()
                .and(copy.text(properties::ORIGINAL_TOPIC))
                .unwrap_or_else(|| content(&copy.payload).topic.into())
        };
        // Whoever sends a retry can give it any topic and any id.
        let (topic, began) = (own_topic(&asked), Instant::now());
        if let Some(id) = asked.text(properties::UNIQUE_ID).filter(|_| pass.allows(May::LIST.topic(&topic))) {
            let topics = topics_on_the_way(store.sequencer().state(), &topic, asked.group());
            let stopped = store.search_topics(
                &topics,
                id.as_bytes(),
                || began.elapsed() > SEARCH_LIMIT,
                |message| {
                    if property(message.payload, properties::UNIQUE_ID) == id.as_bytes()
                        && own_topic(&Stage::new(message)) == topic
                    {
                        unread.insert(message.held.map_or(message.position, |(_, hold)| hold.rank.first));
                    }
                    if unread.len() < MAX_STAGES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                },
            )?;
            is_cut_short = stopped.is_some();
        }
        let (mut copies, mut fates, began) = (BTreeMap::new(), 0, Instant::now());
        while copies.len() < MAX_STAGES
            && fates < MAX_FATES
            && began.elapsed() < SEARCH_LIMIT
            && let Some(position) = unread.pop_first()
        {
            let Some(copy) = Stage::read(store, position)? else { continue };
            let made =
                copy.fates.iter().filter(|fate| !fate.outcome.holds_again()).filter_map(|fate| fate.next);
            unread.extend(made.filter(|next| *next > position));
            is_cut_short |= copy.fates.len() >= MAX_FATES_PER_STAGE;
            fates += copy.fates.len();
            copies.insert(position, copy);
        }
        let mut life = Self { copies, is_cut_short: is_cut_short || !unread.is_empty() };
        life.drop_namesakes(position);
        Ok(Some(life))
    }

    /// These copies, and all that fates link them with.
    fn kin(&self, mut kin: BTreeSet<LogPosition>) -> BTreeSet<LogPosition> {
        loop {
            let known = kin.len();
            for (position, copy) in &self.copies {
                for next in copy.fates.iter().filter_map(|fate| fate.next) {
                    if kin.contains(position) || kin.contains(&next) {
                        kin.extend([*position, next]);
                    }
                }
            }
            if kin.len() == known {
                return kin;
            }
        }
    }

    /// Two sends have one id if a client repeats one, or uses a `Message` again. A retry that a client has sent by
    /// itself is linked with neither, and stays.
    fn drop_namesakes(&mut self, position: LogPosition) {
        let ours = self.kin([position].into());
        let sent = self.copies.iter().filter(|(_, copy)| copy.group().is_none()).map(|(at, _)| *at);
        let (own, others): (BTreeSet<_>, _) = sent.partition(|at| ours.contains(at));
        if !own.is_empty() {
            let theirs = self.kin(others);
            self.copies.retain(|at, _| !theirs.contains(at));
        }
    }

    fn events(&self, catalog: &Catalog) -> Vec<Event> {
        // A turn logs a copy before the fate that made it, and people tell them the other way round.
        let mut events = Vec::new();
        let makers = self
            .copies
            .values()
            .flat_map(|copy| &copy.fates)
            .filter(|fate| fate.outcome != Outcome::Superseded);
        let made_at: BTreeMap<_, _> = makers.rev().filter_map(|fate| Some((fate.next?, fate.at))).collect();
        for (&position, copy) in &self.copies {
            events.push((
                (*made_at.get(&position).unwrap_or(&copy.stored_at), position, 1),
                copy.arrival(position),
            ));
            for fate in &copy.fates {
                let mut event = Event {
                    at: fate.at,
                    kind: fate.outcome.word().into(),
                    position,
                    group: copy.group().map(Into::into),
                    ..Event::default()
                };
                if let Outcome::SentBack(topic) = fate.outcome {
                    let next = fate.next.and_then(|next| self.copies.get(&next));
                    event.group = catalog
                        .topic_names
                        .get(&topic)
                        .and_then(|name| names::group_of(name))
                        .map(Into::into);
                    event.attempt =
                        next.and_then(|next| content(&next.payload).reconsume_times.try_into().ok());
                    event.error = next.and_then(|next| next.text(properties::LAST_ERROR));
                }
                events.push((
                    (fate.at, fate.next.filter(|next| *next > position).unwrap_or(LogPosition(u64::MAX)), 0),
                    event,
                ));
            }
        }
        events.sort_by_key(|(order, _)| *order);
        events.into_iter().map(|(_, event)| event).collect()
    }

    /// The copy that every group reads.
    fn published(&self) -> Option<(LogPosition, &Stage)> {
        self.copies
            .iter()
            .rfind(|(_, copy)| copy.hold.is_none() && copy.group().is_none())
            .map(|(at, copy)| (*at, copy))
    }

    fn reception(&self, turn: &Turn<'_>, traffic: &Traffic, group: String) -> Option<Reception> {
        let own =
            self.copies.iter().rfind(|(_, copy)| copy.group() == Some(&group)).map(|(at, copy)| (*at, copy));
        let (position, copy) = own.or(self.published())?;
        let trail = turn.state().trails.get(&group, copy.queue.topic);
        let jumps = turn.state().trails.jumps(&group, copy.queue);
        let lease = turn.state().leases.window(&group, copy.queue).and_then(|window| window.get(copy.offset));
        let is_passed = lease.is_none()
            && next_of(turn.state(), &group, copy.queue).is_some_and(|next| next > copy.offset);
        let asked = trail.and_then(|trail| trail.filter.as_ref()).filter(|_| own.is_none());
        let is_unwanted = asked.is_some_and(|asked| {
            Filter::parse(&asked.language, &asked.expression)
                .is_ok_and(|filter| !filter.matches(&copy.payload))
        });
        let is_filter_known = own.is_some() || asked.is_some_and(|asked| asked.since <= copy.stored_at);
        let is_in_doubt = jumps.is_some_and(|jumps| jumps.doubt.contains(&copy.offset))
            || traffic.last_visit(&group, copy.queue).is_some_and(|visit| visit.served <= copy.offset);
        let state = match (copy.purpose(), copy.live) {
            (Some(Purpose::DeadLetter), Some(_)) => "dead",
            (Some(_), Some(_)) => "retrying",
            (Some(_), None) if copy.fates.iter().any(|fate| fate.outcome == Outcome::Expired) => "expired",
            (Some(_), None) => "discarded",
            _ if lease.is_some_and(|lease| lease.ticket != 0) => "in-flight",
            _ if lease.is_some_and(|lease| lease.until == Lease::BLOCKED) => "blocked",
            _ if is_passed && jumps.is_some_and(|jumps| jumps.has_skipped(copy.offset)) => "skipped",
            // Where it began, or which of its filters it had then, is not known.
            _ if is_passed && (jumps.is_none() || !is_filter_known) => "passed",
            _ if is_unwanted => "filtered-out",
            _ if is_passed && is_in_doubt => "passed",
            _ if is_passed => "consumed",
            _ if own.is_some() => "retrying",
            _ => "waiting",
        };
        let filter = asked.filter(|_| state == "filtered-out").map(|asked| asked.expression.clone());
        Some(Reception { group, state: state.into(), held: copy.live.map(|_| position), filter })
    }
}

impl Broker {
    /// `None` if no message is at `position`. It leaves out the groups that `pass` may not know of.
    pub async fn timeline(
        &self,
        pass: &Pass,
        position: LogPosition,
        now: Timestamp,
    ) -> Result<Option<Timeline>, Error> {
        let reader = pass.clone();
        let Some(life) = self.read_disk(move |store| Life::read(store, &reader, position)).await? else {
            return Ok(None);
        };
        let mut groups: BTreeSet<String> =
            life.copies.values().filter_map(Stage::group).map(Into::into).collect();
        if let Some((_, copy)) = life.published() {
            groups.extend(self.groups_of(content(&copy.payload).topic).await?);
        }
        let is_known = |group: &str| pass.allows(May::KNOW.group(group));
        groups.retain(|group| is_known(group));
        let deciding = self.decide(|turn| {
            self.unlogged.log(turn);
            let is_broadcast = |group: &String| self.members.lock().is_broadcast(group);
            let groups = groups.into_iter().filter_map(|group| match is_broadcast(&group) {
                true => Some(Reception { group, state: "broadcast".into(), ..Reception::default() }),
                false => life.reception(turn, &self.traffic, group),
            });
            let mut own = life.copies.iter().rev().filter(|(_, copy)| copy.group().is_none());
            let held =
                own.find_map(|(position, copy)| Some((*position, state_of(&copy.live?, now).to_string())));
            Ok(Timeline {
                events: life.events(turn.state()),
                held,
                groups: groups.collect(),
                is_cut_short: life.is_cut_short,
            })
        });
        let mut timeline = deciding.await?;
        timeline.events.retain(|event| event.group.as_deref().is_none_or(is_known));
        Ok(Some(timeline))
    }
}
