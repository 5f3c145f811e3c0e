//! What is true of a topic or a broker, under Kafka's names for it. A setting that would not be kept is refused.

use std::sync::Arc;

use apogee_broker::{Denial, May, Terms, Verdict};

use super::codes::About;
use super::reader::{Read, Reader};
use super::writer::Writer;
use super::{Call, Handled};

/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const GROUP: i8 = 32;
/// Where a value comes from.
const SET_ON_TOPIC: i8 = 1;
const DEFAULT: i8 = 5;
/// Types of value.
const BOOLEAN: i8 = 1;
const STRING: i8 = 2;
const INT: i8 = 3;
const LONG: i8 = 5;
const LIST: i8 = 7;
/// What a change does.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;

const MAX_BYTES: &str = "max.message.bytes";

struct Config {
    name: &'static str,
    value: String,
    kind: i8,
    source: i8,
}

fn configs(resource: i8, terms: &Terms) -> Vec<Config> {
    let max_bytes = terms.own_max_bytes.unwrap_or(terms.max_message_bytes);
    let all = [
        ("", "auto.create.topics.enable", BOOLEAN, terms.auto_create_topics.to_string()),
        ("cleanup.policy", "log.cleanup.policy", LIST, "delete".into()),
        ("compression.type", "compression.type", STRING, "producer".into()),
        (MAX_BYTES, "message.max.bytes", INT, max_bytes.to_string()),
        ("message.timestamp.type", "log.message.timestamp.type", STRING, "CreateTime".into()),
        ("min.insync.replicas", "min.insync.replicas", INT, terms.min_in_sync.to_string()),
        ("", "num.partitions", INT, terms.default_queues.to_string()),
        ("retention.bytes", "log.retention.bytes", LONG, "-1".into()),
        ("retention.ms", "log.retention.ms", LONG, terms.retention.as_millis().to_string()),
        ("unclean.leader.election.enable", "unclean.leader.election.enable", BOOLEAN, "false".into()),
    ];
    let config = |(of_topic, of_broker, kind, value)| {
        let name = if resource == TOPIC { of_topic } else { of_broker };
        let source = if name == MAX_BYTES && terms.own_max_bytes.is_some() { SET_ON_TOPIC } else { DEFAULT };
        Config { name, value, kind, source }
    };
    all.into_iter().map(config).filter(|config| !config.name.is_empty()).collect()
}

impl Writer {
    fn config(&mut self, config: &Config) -> &mut Self {
        self.string(config.name)
            .string(&config.value)
            .bool(config.name != MAX_BYTES)
            .i8(config.source)
            .bool(false)
    }

    pub fn topic_configs(&mut self, terms: &Terms) -> &mut Self {
        self.structs(&configs(TOPIC, terms), Self::config)
    }
}

pub(super) struct Change<'a> {
    name: &'a str,
    operation: i8,
    value: Option<&'a str>,
}

impl<'a> Change<'a> {
    pub fn set(request: &mut Reader<'a>) -> Read<Self> {
        Ok(Self { name: request.string()?, operation: SET, value: request.nullable_string()? })
    }

    fn any(request: &mut Reader<'a>) -> Read<Self> {
        Ok(Self { name: request.string()?, operation: request.i8()?, value: request.nullable_string()? })
    }
}

/// A topic's terms after these changes.
pub(super) fn changed(mut terms: Terms, changes: &[Change<'_>]) -> Verdict<Terms> {
    let (known, most) = (configs(TOPIC, &terms), terms.max_message_bytes);
    for &Change { name, operation, value } in changes {
        let (config, value) =
            (known.iter().find(|config| config.name == name), value.unwrap_or_default().trim());
        let refusal = match (name, operation, config) {
            (_, _, None) => format!("Apogee has no setting `{name:.255}`, and would not keep to it"),
            (MAX_BYTES, DELETE, _) => {
                terms.own_max_bytes = None;
                continue;
            }
            (MAX_BYTES, SET, _) if let Some(bytes) = value.parse().ok().filter(|bytes| *bytes <= most) => {
                terms.own_max_bytes = Some(bytes);
                continue;
            }
            (MAX_BYTES, ..) => {
                format!("`{name}` is a number up to the broker's `max_message_size`, which is {most}")
            }
            (_, DELETE, _) => continue,
            (_, SET | APPEND, Some(config)) if config.value == value => continue,
            ("cleanup.policy", ..) => apogee_broker::NO_COMPACTION.into(),
            (_, _, Some(config)) => {
                format!(
                    "`{name}` is {} for every topic, and cannot be set for one; leave it out",
                    config.value
                )
            }
        };
        return Err(Denial::BadSetting.because(refusal));
    }
    Ok(terms)
}

fn unknown_resource<T>() -> Verdict<T> {
    Err(Denial::Invalid.because("Apogee has no such kind of resource"))
}

pub(super) async fn describe(call: &Call<'_>, request: &mut Reader<'_>, reply: &mut Writer) -> Handled {
    let resources = request.structs(|it| Ok((it.i8()?, it.string()?, it.nullable_list(Reader::string)?)))?;
    let with_synonyms = request.bool()?;
    reply.throttle(0).count(resources.len());
    for (resource, name, wanted) in resources {
        let allowed = match resource {
            TOPIC => call.check_topic(name),
            GROUP => call.check_group(name),
            _ => call.check_cluster(May::VIEW.cluster()),
        };
        let verdict = match (resource, name) {
            _ if let Err(denied) = allowed => Err(denied),
            (TOPIC, _) => call.cluster.terms(Some(&name.into())).await.map(|terms| configs(TOPIC, &terms)),
            // Neither the cluster nor a group has any that were set.
            (BROKER, "") | (GROUP, _) => Ok(Vec::new()),
            (BROKER, _) => call.cluster.terms(None).await.map(|terms| configs(BROKER, &terms)),
            _ => unknown_resource(),
        };
        reply.code(About::Admin, &verdict).reason(&verdict).i8(resource).string(name);
        let mut found = verdict.unwrap_or_default();
        found.retain(|config| {
            wanted.as_ref().is_none_or(|wanted| wanted.is_empty() || wanted.contains(&config.name))
        });
        reply.structs(&found, |it, config| {
            let synonyms = with_synonyms.then_some(config);
            it.config(config).structs(synonyms, |it, config| {
                it.string(config.name).string(&config.value).i8(config.source)
            });
            it.since(3, |it| it.i8(config.kind).nullable_string(None))
        });
        reply.tags();
    }
    Ok(())
}

/// What it does not name goes back to its default.
pub(super) async fn replace(call: &Call<'_>, request: &mut Reader<'_>, reply: &mut Writer) -> Handled {
    let resources = request.structs(|it| {
        let (resource, name, mut changes) = (it.i8()?, it.string()?, it.structs(Change::set)?);
        changes.insert(0, Change { name: MAX_BYTES, operation: DELETE, value: None });
        Ok((resource, name, changes))
    })?;
    alter(call, resources, request.bool()?, reply).await;
    Ok(())
}

pub(super) async fn change(call: &Call<'_>, request: &mut Reader<'_>, reply: &mut Writer) -> Handled {
    let resources = request.structs(|it| Ok((it.i8()?, it.string()?, it.structs(Change::any)?)))?;
    alter(call, resources, request.bool()?, reply).await;
    Ok(())
}

async fn alter(
    call: &Call<'_>,
    resources: Vec<(i8, &str, Vec<Change<'_>>)>,
    is_trial: bool,
    reply: &mut Writer,
) {
    reply.throttle(0).count(resources.len());
    for (resource, name, changes) in resources {
        let altering = async {
            let topic: Arc<str> = name.into();
            let terms = changed(call.cluster.terms(Some(&topic)).await?, &changes)?;
            if is_trial { Ok(()) } else { call.cluster.limit_topic(&topic, terms.own_max_bytes).await }
        };
        let verdict = match resource {
            TOPIC => call.change_topic("configure", name, is_trial, altering).await,
            BROKER => {
                Err(Denial::BadSetting
                    .because("change a broker's settings with `apogee config`, or in its file"))
            }
            GROUP => Err(Denial::BadSetting.because("change a group's settings with `apogee group update`")),
            _ => unknown_resource(),
        };
        reply.code(About::Admin, &verdict).reason(&verdict).i8(resource).string(name).tags();
    }
}
