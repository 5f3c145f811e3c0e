//! A node's figures as Prometheus metrics. Their names and labels are public: `docs/monitoring.md` lists them.

use std::fmt;

use apogee_broker::{Broker, Dating, Replica, Selector};
use apogee_common::Timestamp;
use apogee_common::latency::{BOUNDS_US, Latencies};
use apogee_common::net::Budget;
use apogee_common::remoting::insight::{Figures, GroupRow};
use apogee_nameserver::Nameserver;
use apogee_store::Outcome;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// Of groups, and of topics. Those with the most lag, or the most sends, come first.
const MAX_LABELLED: usize = 1000;

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
enum Value {
    Counter(u64),
    Gauge(f64),
    Histogram(Box<Latencies>),
}

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    samples: Vec<(Labels, Value)>,
}

#[derive(Debug)]
pub struct Metrics {
    /// For the families that are added from now on.
    labels: Labels,
    families: Vec<Family>,
}

fn gauge(value: u64) -> Value {
    Value::Gauge(value as f64)
}

impl Metrics {
    pub fn new(is_ready: bool, budget: &Budget) -> Self {
        let mut this = Self { labels: Vec::new(), families: Vec::new() };
        this.each("build_info", "Always 1", "version", [(env!("CARGO_PKG_VERSION"), gauge(1))]);
        this.one("ready", "Whether /readyz succeeds", gauge(is_ready.into()));
        this.one("connections", "Open connections, over all listeners", gauge(budget.connections() as u64));
        this.one(
            "dropped_connections",
            "Turned away, or closed for stalling or to make room",
            Value::Counter(budget.dropped()),
        );
        this.one(
            "memory_budget_bytes",
            "For buffered requests, held polls and replies",
            gauge(budget.limit() as u64),
        );
        this.one("memory_budget_used_bytes", "How much of that is in use", gauge(budget.used() as u64));
        this
    }

    pub fn add_nameserver(&mut self, nameserver: &Nameserver) {
        self.one(
            "nameserver_leader",
            "Whether this nameserver leads its group",
            gauge(nameserver.is_leader().into()),
        );
        let sets =
            nameserver.status().sets.into_iter().map(|set| (set.name, gauge(set.problem.is_none().into())));
        self.each(
            "set_available",
            "Whether a set has a master and enough replicas to take sends",
            "set",
            sets,
        );
    }

    pub async fn add_broker(&mut self, cluster: &str, set: &str, replica: &Replica) {
        self.labels = vec![("cluster", cluster.into()), ("set", set.into())];
        let (health, now) = (replica.health(), Timestamp::now());
        self.one("master", "Whether this broker is its set's master", gauge(health.is_master.into()));
        self.one("epoch", "It rises each time a replica starts as master", gauge(health.epoch));
        self.one("replicas", "The brokers of its set", gauge(health.replicas as u64));
        self.one(
            "replicas_in_sync",
            "Those that have all that was acknowledged",
            gauge(health.in_sync as u64),
        );
        let lags = health.lags.into_iter().map(|(address, bytes)| (address, gauge(bytes)));
        self.each("replica_lag_bytes", "What a slave has yet to confirm", "slave", lags);
        // What cannot be read is left out, and never given as zero.
        let Some(broker) = replica.broker() else { return };
        let Ok((figures, groups)) = broker.figures(Dating::Wanted, now).await else { return };
        self.add_traffic(&figures);
        // A slave has the same state, which would be counted twice.
        if health.is_master {
            self.add_state(&figures);
            self.add_labelled(&broker, groups, now).await;
        }
    }

    fn add_traffic(&mut self, figures: &Figures) {
        let histogram = |latencies: &Latencies| Value::Histogram(Box::new(latencies.clone()));
        self.one("sent_messages", "Messages that were stored", Value::Counter(figures.sent));
        self.one("sent_bytes", "Their size", Value::Counter(figures.sent_bytes));
        self.one("refused_sends", "Sends that were refused", Value::Counter(figures.refused));
        let left_out = Value::Counter(figures.headers_left_out);
        self.one("kafka_headers_left_out", "Headers that a RocketMQ reader could not be given", left_out);
        self.one(
            "delivered_messages",
            "Messages that were given to consumer groups",
            Value::Counter(figures.delivered),
        );
        self.one("delivered_bytes", "Their size", Value::Counter(figures.delivered_bytes));
        self.one(
            "commit_duration_seconds",
            "From a send's place in the log to its commit",
            histogram(&figures.send_latency),
        );
        self.one("fsync_duration_seconds", "Syncs of the log", histogram(&figures.sync_latency));
        self.one("log_bytes", "The size of the log", gauge(figures.log_bytes));
        self.one("disk_free_bytes", "On the log's file system", gauge(figures.disk_free_bytes));
        self.one("disk_used_bytes", "On the log's file system", gauge(figures.disk_used_bytes));
    }

    fn add_state(&mut self, figures: &Figures) {
        self.one(
            "refusing_sends",
            "Whether the master takes no sends, as on a full disk",
            gauge(figures.refusal.is_some().into()),
        );
        self.one("topics", "Topics, the brokers' own among them", gauge(figures.topics));
        self.one("groups", "Consumer groups", gauge(figures.groups));
        if let Some(lag) = figures.lag {
            self.one("lag_messages", "The lag of all groups", gauge(lag));
        }
        self.one("timers", "Timers that wait", gauge(figures.timers));
        self.one("waiting_retries", "Failed messages that wait for their retry", gauge(figures.retries));
        self.one(
            "timer_lateness_seconds",
            "How overdue the earliest timer or retry is",
            Value::Gauge(figures.timers_late_ms as f64 / 1e3),
        );
        let states =
            [("pending", figures.pending), ("parked", figures.parked), ("conflict", figures.conflicts)];
        self.each(
            "transactions",
            "Those that are not settled",
            "state",
            states.map(|(state, count)| (state, gauge(count))),
        );
        self.one("dead_letters", "Of all groups", gauge(figures.dead_letters));
        // Being carried to a newer segment is nothing that became of a message.
        let outcomes = figures.outcomes.iter().filter(|(word, _)| word.as_str() != Outcome::Carried.word());
        let outcomes = outcomes.map(|(word, count)| (word, Value::Counter(*count)));
        self.each(
            "outcomes",
            "What became of transactions, timers, attempts and dead letters",
            "outcome",
            outcomes,
        );
    }

    async fn add_labelled(&mut self, broker: &Broker, mut groups: Vec<GroupRow>, now: Timestamp) {
        let mut topics = broker.topic_rows(&Selector::ALL, now).await;
        topics.retain(|topic| topic.sent > 0);
        topics.sort_by_key(|topic| u64::MAX - topic.sent);
        groups.sort_by_key(|group| std::cmp::Reverse((group.lag, group.dead_letters)));
        let omitted = |count: usize| gauge(count.saturating_sub(MAX_LABELLED) as u64);
        self.one("omitted_topics", "Those too many to have series of their own", omitted(topics.len()));
        self.one("omitted_groups", "Those too many to have series of their own", omitted(groups.len()));
        let sent =
            topics.into_iter().take(MAX_LABELLED).map(|topic| (topic.name, Value::Counter(topic.sent)));
        self.each("topic_sent_messages", "Messages that were stored", "topic", sent);
        let mut per_group = |name, help, value: &dyn Fn(&GroupRow) -> Option<Value>| {
            self.each(
                name,
                help,
                "group",
                groups.iter().take(MAX_LABELLED).filter_map(|group| Some((&group.name, value(group)?))),
            );
        };
        let waited = |group: &GroupRow| match group.lag? {
            0 => Some(0.0),
            _ => Some(now.since(group.waiting_since?).as_secs_f64()),
        };
        per_group("group_lag_messages", "Retained messages past its committed offsets", &|group| {
            group.lag.map(gauge)
        });
        per_group("group_lag_seconds", "The age of the oldest of those", &|group| {
            waited(group).map(Value::Gauge)
        });
        per_group("group_in_flight_messages", "Popped, and not acknowledged", &|group| {
            Some(gauge(group.in_flight))
        });
        per_group("group_members", "Its consumers that are connected", &|group| {
            Some(gauge(group.members.len() as u64))
        });
        per_group("group_dead_letters", "Its dead letters", &|group| Some(gauge(group.dead_letters)));
        per_group("group_delivered_messages", "Messages that it was given", &|group| {
            Some(Value::Counter(group.delivered))
        });
    }

    fn one(&mut self, name: &'static str, help: &'static str, value: Value) {
        self.families.push(Family { name, help, samples: vec![(self.labels.clone(), value)] });
    }

    fn each(
        &mut self,
        name: &'static str,
        help: &'static str,
        label: &'static str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, Value)>,
    ) {
        let samples = samples.into_iter().map(|(text, value)| {
            // The library writes a label's value as it is, and a Kafka group's name is any text.
            let text = text.as_ref().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            ([&self.labels[..], &[(label, text)]].concat(), value)
        });
        self.families.push(Family { name, help, samples: samples.collect() });
    }

    pub fn encode(self) -> String {
        let (mut registry, mut encoded) = (Registry::with_prefix("apogee"), String::new());
        registry.register_collector(Box::new(self));
        text::encode(&mut encoded, &registry).expect("a string takes any text");
        encoded
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, samples } in &self.families {
            let kind = match samples.first() {
                Some((_, Value::Counter(_))) => MetricType::Counter,
                Some((_, Value::Gauge(_))) => MetricType::Gauge,
                Some((_, Value::Histogram(_))) => MetricType::Histogram,
                None => continue,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in samples {
                match labels.is_empty() {
                    true => value.encode(&mut family),
                    false => value.encode(&mut family.encode_family(labels)?),
                }?;
            }
        }
        Ok(())
    }
}

impl Value {
    fn encode(&self, sample: &mut MetricEncoder<'_>) -> fmt::Result {
        match self {
            Self::Counter(count) => sample.encode_counter::<NoLabelSet, _, u64>(count, None),
            Self::Gauge(value) => sample.encode_gauge(value),
            Self::Histogram(latencies) => {
                let bounds = BOUNDS_US.into_iter().map(|us| us as f64 / 1e6).chain([f64::MAX]);
                let buckets: Vec<_> = bounds.zip(latencies.counts).collect();
                sample.encode_histogram::<NoLabelSet>(
                    latencies.sum_us as f64 / 1e6,
                    latencies.count(),
                    &buckets,
                    None,
                )
            }
        }
    }
}
