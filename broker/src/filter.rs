//! Which of a topic's messages a consumer wants.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use apogee_common::properties;
use apogee_common::record::Record;
use apogee_store::text_hash;
use foldhash::HashMap;

use crate::sql::Condition;
use crate::{Config, Error};

const MAX_EXPRESSION_BYTES: usize = 32 << 10;
/// Of the SQL92 expressions that each thread keeps parsed.
const MAX_REMEMBERED_BYTES: usize = 256 << 10;
const MAX_SHOWN_CHARS: usize = 255;

/// The default takes every message. Filters that differ only in spacing, or in the order of tags, hash alike.
#[derive(Clone, Debug, Default, Hash)]
pub struct Filter(Rule);

#[derive(Clone, Debug, Default, Hash)]
enum Rule {
    #[default]
    Everything,
    Tags {
        names: Arc<[String]>,
        hashes: Arc<[u32]>,
    },
    Sql(Arc<Condition>),
}

impl Filter {
    /// `language` is RocketMQ's expression type. Empty means `TAG`.
    pub fn parse(language: &str, expression: &str) -> Result<Self, Error> {
        if expression.len() > MAX_EXPRESSION_BYTES {
            return Err(Error::BadFilter(format!(
                "a filter exceeds the limit of {MAX_EXPRESSION_BYTES} bytes"
            )));
        }
        match language {
            "" | "TAG" => Ok(Self(properties::parse_tags(expression).map_or(Rule::Everything, |tags| {
                let tags = BTreeSet::from_iter(tags);
                Rule::Tags {
                    hashes: tags.iter().map(|tag| text_hash(tag.as_bytes())).collect(),
                    names: tags.into_iter().map(Into::into).collect(),
                }
            }))),
            "SQL92" => remembered(expression).map(|condition| Self(Rule::Sql(condition))),
            _ => Err(Error::BadFilter(format!(
                "{} filters are not supported; use TAG or SQL92",
                shown(language)
            ))),
        }
    }

    /// Refuses a filter of a kind that is switched off.
    pub fn check(&self, config: &Config) -> Result<(), Error> {
        if matches!(self.0, Rule::Sql(_)) && !config.sql_filters {
            return Err(Error::BadFilter(
                "SQL92 filters are switched off on this broker; filter by tag, or set `sql_filters = true` \
                 (`enablePropertyFilter` in a broker.conf)"
                    .into(),
            ));
        }
        Ok(())
    }

    /// What the index can tell without reading a message.
    pub(crate) fn tag_hashes(&self) -> Option<&Arc<[u32]>> {
        if let Rule::Tags { hashes, .. } = &self.0 { Some(hashes) } else { None }
    }

    pub(crate) fn matches(&self, mut record: &[u8]) -> bool {
        let mut encoded = || Record::decode(&mut record).ok().map(|record| record.content.properties);
        match &self.0 {
            Rule::Everything => true,
            Rule::Tags { names, .. } => {
                let tag = encoded().and_then(|encoded| properties::get(encoded, properties::TAG));
                names.iter().any(|name| Some(name.as_bytes()) == tag)
            }
            Rule::Sql(condition) => encoded().is_some_and(|encoded| condition.holds_for(encoded)),
        }
    }
}

/// Some clients send their expression with every pull.
fn remembered(expression: &str) -> Result<Arc<Condition>, Error> {
    thread_local!(static PARSED: RefCell<(HashMap<String, Arc<Condition>>, usize)> = RefCell::default());
    PARSED.with_borrow_mut(|(parsed, bytes)| {
        if let Some(condition) = parsed.get(expression) {
            return Ok(condition.clone());
        }
        let condition = Arc::new(Condition::parse(expression)?);
        if *bytes + expression.len() > MAX_REMEMBERED_BYTES {
            (*parsed, *bytes) = Default::default();
        }
        *bytes += expression.len();
        parsed.insert(expression.into(), condition.clone());
        Ok(condition)
    })
}

/// A client's text, cut to what a message can quote. Unlike in a name, quotes and other alphabets belong
/// there.
pub(crate) fn shown(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    let more = text.chars().nth(MAX_SHOWN_CHARS).map(|_| "...".into());
    text.chars().take(MAX_SHOWN_CHARS).map(escaped).chain(more).collect()
}
