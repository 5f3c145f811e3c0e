//! A message on its way out, and the rules that it must meet.

use std::collections::BTreeMap;

use apogee_common::properties;
use apogee_common::remoting::{MAX_FRAME_BYTES, MAX_HEADER_BYTES};
use bytes::Bytes;

use crate::{Error, Result};

/// What a frame can carry. A broker's own limit is lower: 4 MiB by default.
const MAX_BODY_BYTES: usize = MAX_FRAME_BYTES - MAX_HEADER_BYTES;

/// Properties that brokers and clients act on. A user can neither set them nor finds them among their own.
const SYSTEM_PROPERTIES: &[&str] = &[
    properties::UNIQUE_ID,
    properties::TAG,
    properties::KEYS,
    properties::CLUSTER,
    "DELAY",
    "INNER_MULTI_DISPATCH",
    "INNER_MULTI_QUEUE_OFFSET",
    "MAX_OFFSET",
    "MAX_RECONSUME_TIMES",
    "MIN_OFFSET",
    "MSG_REGION",
    "ORIGIN_MESSAGE_ID",
    "PGROUP",
    "POP_CK",
    "REAL_QID",
    "REAL_TOPIC",
    "RECONSUME_TIME",
    "RETRY_TOPIC",
    "TIMER_DELAY_LEVEL",
    "TIMER_DELAY_MS",
    "TIMER_DELAY_SEC",
    "TIMER_DELIVER_MS",
    "TIMER_DEL_UNIQKEY",
    "TIMER_DEQUEUE_MS",
    "TIMER_ENQUEUE_MS",
    "TIMER_OUT_MS",
    "TIMER_ROLL_TIMES",
    "TRACE_ON",
    "TRAN_MSG",
    "WAIT",
];

pub(crate) fn is_system_property(name: &str) -> bool {
    SYSTEM_PROPERTIES.contains(&name)
}

/// A message to send. Text and bytes convert into one, so `producer.send("hello")` works too.
///
/// ```
/// let message = apogee_client::Message::new("order 42 paid").key("order-42").tag("paid").property("region", "eu");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Message {
    pub(crate) body: Bytes,
    pub(crate) keys: Vec<String>,
    tag: Option<String>,
    properties: BTreeMap<String, String>,
}

impl Message {
    /// A message with this body, which must not be empty.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), keys: Vec::new(), tag: None, properties: BTreeMap::new() }
    }

    /// Adds a key, by which the message can be looked up. It must hold no space.
    ///
    /// The first key also picks the queue, so messages that share it are stored in the order they were sent.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.keys.push(key.into());
        self
    }

    /// Sets the tag, by which consumers filter.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Sets a property. Neither part may be empty, and names that RocketMQ acts on, such as `DELAY`, are refused.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// Checks the whole message, and returns its properties as they go on the wire.
    pub(crate) fn encode_properties(&self, id: &str) -> Result<Vec<u8>> {
        if self.body.is_empty() {
            return Err(Error::invalid(
                "the message's body is empty; RocketMQ clients need at least one byte",
            ));
        }
        check_size("body", self.body.len(), MAX_BODY_BYTES)?;
        let mut encoded = Vec::with_capacity(64);
        properties::push(&mut encoded, properties::UNIQUE_ID, id);
        if let Some(tag) = &self.tag {
            check_tag(tag)?;
            properties::push(&mut encoded, properties::TAG, tag);
        }
        for key in &self.keys {
            check_text("key", key)?;
            if key.contains(' ') {
                return Err(Error::invalid(format_args!(
                    "the key {key:?} holds a space, which RocketMQ reads as two keys; use another character"
                )));
            }
        }
        if !self.keys.is_empty() {
            properties::push(&mut encoded, properties::KEYS, self.keys.join(" "));
        }
        for (name, value) in &self.properties {
            check_text("property name", name)?;
            check_text("property value", value)?;
            if is_system_property(name) {
                return Err(Error::invalid(format_args!(
                    "`{name}` is a system property; choose another name"
                )));
            }
            properties::push(&mut encoded, name, value);
        }
        check_size("tag, keys and properties", encoded.len(), properties::MAX_BYTES)?;
        Ok(encoded)
    }
}

/// Refuses a tag that no filter could name.
pub(crate) fn check_tag(tag: &str) -> Result<()> {
    check_text("tag", tag)?;
    if tag.contains('|') || tag == "*" || tag.trim() != tag {
        return Err(Error::invalid(format_args!(
            "no filter can name the tag {tag:?}; a tag is not `*`, holds no `|`, and has no space at its ends"
        )));
    }
    Ok(())
}

fn check_text(what: &str, text: &str) -> Result<()> {
    if text.is_empty() {
        return Err(Error::invalid(format_args!("a {what} is empty; fill it in or leave it out")));
    }
    if !properties::can_carry(text) {
        return Err(Error::invalid(format_args!(
            "the {what} {text:?} holds U+0001 or U+0002, which RocketMQ uses as separators; escape them"
        )));
    }
    Ok(())
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size > limit {
        return Err(Error::invalid(format_args!(
            "{size} bytes of {what} exceed the protocol's limit of {limit}; send less in one message"
        )));
    }
    Ok(())
}

macro_rules! from_body {
    (owned: $($owned:ty),*; borrowed: $($borrowed:ty),*) => {
        $(impl From<$owned> for Message {
            fn from(body: $owned) -> Self {
                Self::new(body)
            }
        })*
        $(impl From<$borrowed> for Message {
            fn from(body: $borrowed) -> Self {
                Self::new(body.to_owned())
            }
        })*
    };
}

from_body!(owned: String, Vec<u8>, Bytes; borrowed: &str, &String, &[u8]);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_not_arrive_as_it_was_sent_is_refused() {
        let message = || Message::new("body");
        for (bad, reason) in [
            (Message::new(""), "body is empty"),
            (Message::new(vec![0; MAX_BODY_BYTES + 1]), "exceed the protocol's limit"),
            (message().key("two words"), "holds a space"),
            (message().tag("a||b"), "no filter can name"),
            (message().property("a", "x\u{2}DELAY\u{1}3"), "separators"),
            (message().property("a", ""), "is empty"),
            (message().property("DELAY", "3"), "system property"),
            (message().property("a", "x".repeat(properties::MAX_BYTES)), "limit of 32767"),
        ] {
            let error = bad.encode_properties("id").unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
