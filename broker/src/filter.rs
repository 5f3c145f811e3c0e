//! Which of a topic's messages a consumer wants.

use std::sync::Arc;

use apogee_common::properties;
use apogee_common::record::Record;
use apogee_store::text_hash;

use crate::Error;
use crate::error::quoted;

const MAX_EXPRESSION_BYTES: usize = 32 << 10;

/// The default takes every message.
#[derive(Clone, Debug, Default)]
pub struct Filter(Option<Tags>);

#[derive(Clone, Debug)]
struct Tags {
    names: Arc<[String]>,
    hashes: Arc<[u32]>,
}

impl Filter {
    /// `language` is RocketMQ's expression type. Empty means `TAG`.
    pub fn parse(language: &str, expression: &str) -> Result<Self, Error> {
        if !language.is_empty() && language != "TAG" {
            return Err(Error::BadFilter(format!(
                "{} filters are not supported; filter by tag",
                quoted(language)
            )));
        }
        if expression.len() > MAX_EXPRESSION_BYTES {
            return Err(Error::BadFilter(format!(
                "a filter exceeds the limit of {MAX_EXPRESSION_BYTES} bytes"
            )));
        }
        Ok(Self(properties::parse_tags(expression).map(|tags| Tags {
            hashes: tags.iter().map(|tag| text_hash(tag.as_bytes())).collect(),
            names: tags.into_iter().map(Into::into).collect(),
        })))
    }

    /// What the index can tell without reading a message.
    pub(crate) fn tag_hashes(&self) -> Option<&Arc<[u32]>> {
        self.0.as_ref().map(|tags| &tags.hashes)
    }

    pub(crate) fn matches(&self, mut record: &[u8]) -> bool {
        self.0.as_ref().is_none_or(|tags| {
            let record = Record::decode(&mut record).ok();
            let tag = record.and_then(|record| properties::get(record.content.properties, properties::TAG));
            tags.names.iter().any(|name| Some(name.as_bytes()) == tag)
        })
    }
}
