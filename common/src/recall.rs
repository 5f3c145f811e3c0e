//! What a producer is given for a timer, to recall it with.
//!
//! Java takes the topic and the broker out of it, so it is RocketMQ's, URL-safe base64 of
//! `v1 topic broker due id`, with the timer's position after that.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;

use crate::{LogPosition, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecallHandle {
    pub topic: String,
    pub broker: String,
    pub due: Timestamp,
    pub unique_id: String,
    /// Apache RocketMQ's handles have none.
    pub position: Option<LogPosition>,
}

impl RecallHandle {
    pub fn parse(handle: &str) -> Option<Self> {
        let text = String::from_utf8(URL_SAFE.decode(handle).ok()?).ok()?;
        let ["v1", topic, broker, due, rest] = text.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (unique_id, position) = match rest.rsplit_once(' ') {
            Some((unique_id, position)) => (unique_id, Some(LogPosition(position.parse().ok()?))),
            None => (rest, None),
        };
        let (topic, broker, unique_id) = (topic.into(), broker.into(), unique_id.into());
        Some(Self { topic, broker, due: Timestamp(due.parse().ok()?), unique_id, position })
    }

    /// The same, for a request that may name the topic too.
    pub fn parse_for(handle: &str, topic: Option<&str>) -> Result<Self, &'static str> {
        let handle = Self::parse(handle).filter(|handle| topic.is_none_or(|topic| topic == handle.topic));
        handle.ok_or("this is no handle of a timer of the topic")
    }
}

impl fmt::Display for RecallHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, broker, due, unique_id, position } = self;
        let position = position.map(|position| format!(" {position}")).unwrap_or_default();
        f.write_str(&URL_SAFE.encode(format!("v1 {topic} {broker} {due} {unique_id}{position}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users store handles for up to 400 days.
    #[test]
    fn a_handle_is_pinned_and_its_id_may_hold_spaces() {
        let (topic, broker, unique_id) = ("t".into(), "b".into(), "my id".into());
        let handle =
            RecallHandle { topic, broker, due: Timestamp(5), unique_id, position: Some(LogPosition(7)) };
        assert_eq!(handle.to_string(), "djEgdCBiIDUgbXkgaWQgNw==");
        assert_eq!(RecallHandle::parse(&handle.to_string()), Some(handle));
        assert_eq!(RecallHandle::parse("djEgdCBi"), None);
    }
}
