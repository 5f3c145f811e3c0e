//! What a set still holds that someone would miss, were it removed.

use std::collections::{BTreeMap, BTreeSet};

use apogee_common::{QueueId, names};
use apogee_store::{Bounds, Purpose};

use crate::transactions::PURPOSES;
use crate::{Broker, Catalog, Error};

const MAX_LISTED: usize = 20;

impl Broker {
    /// Each as a phrase for an operator.
    pub(crate) async fn leftovers(&self) -> Result<Vec<String>, Error> {
        // First, so that the bounds count every message that was taken.
        self.decide(|_| Ok(())).await?;
        self.decide(|turn| {
            self.unlogged.log(turn);
            let (catalog, mut found) = (turn.state(), Vec::new());
            let transactions = PURPOSES.iter().flat_map(|purpose| turn.stocks(*purpose));
            found.push((
                transactions.map(|(_, stock)| stock.count).sum(),
                "unsettled transactions".to_owned(),
            ));
            for (purpose, what) in [(Purpose::Timer, "timers"), (Purpose::DeadLetter, "dead letters")] {
                for (shelf, stock) in turn.stocks(purpose) {
                    let topic = catalog.topic_names.get(&shelf.topic()).map_or("", String::as_str);
                    found.push((stock.count, format!("{what} of `{topic}`")));
                }
            }
            let mut readers = self.groups_by_topic(catalog);
            for name in catalog.topic_names.values() {
                if self.is_always_routed(name) || name.starts_with(names::DEAD_LETTER_PREFIX) {
                    continue;
                }
                let partitions = catalog.maps.get(name).map_or(0, |map| map.count_on(&self.config.name));
                found.push((partitions.into(), format!("Kafka partitions of `{name}`")));
                let topic = &catalog.topics[name];
                let unread_by = |group: &str| -> u64 {
                    let queues = (0..topic.config.queues.count()).map(|queue| topic.queue(QueueId(queue)));
                    let unread = |queue| {
                        let Bounds { first, next, .. } = turn.bounds(queue);
                        let committed = catalog.committed(group, queue);
                        next - committed.map_or(first, |committed| committed.offset.clamp(first, next))
                    };
                    queues.map(unread).sum()
                };
                let groups = readers.remove(name.as_str()).unwrap_or_default();
                if groups.is_empty() {
                    found.push((unread_by(""), format!("messages of `{name}` that no group has read")));
                }
                found.extend(
                    groups
                        .iter()
                        .map(|group| (unread_by(group), format!("messages of `{name}` unread by `{group}`"))),
                );
            }
            found.retain(|(count, _)| *count > 0);
            let more =
                found.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more such", more + 1));
            Ok(found
                .into_iter()
                .take(MAX_LISTED)
                .map(|(count, what)| format!("{count} {what}"))
                .chain(more)
                .collect())
        })
        .await
    }

    /// Those that exist and have offsets in it, and those that subscribe to it.
    fn groups_by_topic<'a>(&self, catalog: &'a Catalog) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
        let (members, mut found) = (self.members.lock(), BTreeMap::<_, BTreeSet<_>>::new());
        for group in catalog.groups.keys() {
            let subscribed = members.of(group).flat_map(|member| member.subscriptions.keys());
            let subscribed = subscribed.filter_map(|topic| Some(&catalog.topics.get(topic)?.id));
            let read = catalog.readings.get(group).into_iter().flat_map(BTreeMap::keys);
            for topic in read.chain(subscribed).filter_map(|id| catalog.topic_names.get(id)) {
                found.entry(topic.as_str()).or_default().insert(group.as_str());
            }
        }
        found
    }
}
