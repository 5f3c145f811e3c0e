//! A message's properties, as clients write them: `key 0x01 value 0x02`, over and over, with no escaping.

use crate::remoting::extensions;

pub const UNIQUE_ID: &str = "UNIQ_KEY";
pub const TAG: &str = "TAGS";
/// Holds the message's keys, separated by spaces.
pub const KEYS: &str = "KEYS";
/// A FIFO message's group. Pops deliver the messages of one group one at a time.
pub const ORDER_KEY: &str = "__SHARDINGKEY";
/// From 0. It picks the queue of a message that is not delayed, transactional or FIFO.
pub const PRIORITY: &str = "_SYS_MSG_PRIORITY_";
pub const LITE_TOPIC: &str = "__LITE_TOPIC";
pub const CLUSTER: &str = "CLUSTER";
/// Java 5 traces no message that lacks a region. There is only this one.
pub const REGION: (&str, &str) = ("MSG_REGION", "DefaultRegion");
/// `true` makes a send a half message. A committed message keeps it.
pub const TRANSACTIONAL: &str = "TRAN_MSG";
pub const PRODUCER_GROUP: &str = "PGROUP";
pub const CHECK_IMMUNITY_SECONDS: &str = "CHECK_IMMUNITY_TIME_IN_SECONDS";
pub const CHECKS: &str = "TRANSACTION_CHECK_TIMES";
/// Of these four, the first that is set counts.
pub const DELAY_LEVEL: &str = "DELAY";
pub const DELAY_SECONDS: &str = "TIMER_DELAY_SEC";
pub const DELAY_MS: &str = "TIMER_DELAY_MS";
pub const DELIVER_AT_MS: &str = "TIMER_DELIVER_MS";
/// On a retry or a dead letter: the topic that it was sent to, and its first offset id.
pub const ORIGINAL_TOPIC: &str = "RETRY_TOPIC";
pub const ORIGINAL_ID: &str = "ORIGIN_MESSAGE_ID";
pub const LAST_ERROR: &str = "LAST_ERROR";
/// How much of an error's text [`LAST_ERROR`] keeps.
pub const MAX_ERROR_BYTES: usize = 1024;
/// On a request and its reply: which request it is, which client waits, and for how many milliseconds.
pub const CORRELATION_ID: &str = "CORRELATION_ID";
pub const REPLY_TO: &str = "REPLY_TO_CLIENT";
pub const REQUEST_TIMEOUT_MS: &str = "TTL";
/// `reply` on a reply.
pub const MESSAGE_TYPE: &str = "MSG_TYPE";

/// The length is written as a signed 16-bit number.
pub const MAX_BYTES: usize = i16::MAX as usize;
/// Left free among a new message's, for what a check, a retry or a listing adds to them.
pub const SPARE_BYTES: usize = 384;

/// For the system properties of later releases, which can then take no name that a user has.
const RESERVED_PREFIX: &str = "__APOGEE_";
const KEY_END: u8 = 1;
const VALUE_END: u8 = 2;

/// Whether brokers or clients act on a property of this name, so that it is not a user's to set or see.
pub fn is_system(name: &str) -> bool {
    const NAMES: &[&str] = &[
        REGION.0,
        UNIQUE_ID,
        TAG,
        KEYS,
        ORDER_KEY,
        PRIORITY,
        CLUSTER,
        TRANSACTIONAL,
        PRODUCER_GROUP,
        CHECKS,
        DELAY_LEVEL,
        DELAY_SECONDS,
        DELAY_MS,
        DELIVER_AT_MS,
        ORIGINAL_TOPIC,
        ORIGINAL_ID,
        LAST_ERROR,
        CORRELATION_ID,
        REPLY_TO,
        REQUEST_TIMEOUT_MS,
        MESSAGE_TYPE,
        extensions::BODY_WITHHELD,
        extensions::HELD_STATE,
        extensions::HELD_DUE,
        "INNER_MULTI_DISPATCH",
        "INNER_MULTI_QUEUE_OFFSET",
        "MAX_OFFSET",
        "MAX_RECONSUME_TIMES",
        "MIN_OFFSET",
        "POP_CK",
        "PUSH_REPLY_TIME",
        "REAL_QID",
        "REAL_TOPIC",
        "RECONSUME_TIME",
        "TIMER_DELAY_LEVEL",
        "TIMER_DEL_UNIQKEY",
        "TIMER_DEQUEUE_MS",
        "TIMER_ENQUEUE_MS",
        "TIMER_OUT_MS",
        "TIMER_ROLL_TIMES",
        "TRACE_ON",
        "TRAN_PREPARED_QUEUE_OFFSET",
        "WAIT",
        "__BORNHOST",
        "__transactionId__",
        "1ST_POP_TIME",
        "CONSUME_START_TIME",
        LITE_TOPIC,
    ];
    NAMES.contains(&name) || name.starts_with(RESERVED_PREFIX)
}

/// Java's `String.hashCode`, by which RocketMQ knows a tag and its clients place a key.
pub fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

/// The pairs in `encoded`. Like the Java client, it passes over a pair with no key or no value.
pub fn iter(mut encoded: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        while !encoded.is_empty() {
            let end = memchr::memchr(VALUE_END, encoded).unwrap_or(encoded.len());
            let pair = &encoded[..end];
            encoded = encoded.get(end + 1..).unwrap_or_default();
            match pair.iter().position(|byte| *byte == KEY_END) {
                Some(split) if split > 0 && split + 1 < pair.len() => {
                    return Some((&pair[..split], &pair[split + 1..]));
                }
                _ => {}
            }
        }
        None
    })
}

/// The value of `key`. The last one counts, as it does when a client reads the pairs into a map.
pub fn get<'a>(encoded: &'a [u8], key: &str) -> Option<&'a [u8]> {
    iter(encoded).filter(|(found, _)| *found == key.as_bytes()).last().map(|(_, value)| value)
}

/// The keys in a value of [`KEYS`].
pub fn split_keys(keys: &[u8]) -> impl Iterator<Item = &[u8]> {
    keys.split(|byte| *byte == b' ').filter(|key| !key.is_empty())
}

/// Whether `text` can be a key or a value without being read as two.
pub fn can_carry(text: &str) -> bool {
    !text.bytes().any(|byte| byte == KEY_END || byte == VALUE_END)
}

pub fn push(encoded: &mut Vec<u8>, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    encoded.extend_from_slice(key.as_ref());
    encoded.push(KEY_END);
    encoded.extend_from_slice(value.as_ref());
    encoded.push(VALUE_END);
}

/// The tags that an expression such as `paid || shipped` asks for, or `None` if it takes every message.
pub fn parse_tags(expression: &str) -> Option<Vec<&str>> {
    let tags: Vec<&str> = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty()).collect();
    (!tags.is_empty() && tags != ["*"]).then_some(tags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_hashes_as_it_does_in_java() {
        assert_eq!(["hello", "polygenelubricants", "😀"].map(java_hash), [99162322, i32::MIN, 1772899]);
    }

    #[test]
    fn broken_pairs_are_passed_over_and_the_last_separator_is_optional() {
        let pairs: Vec<_> = iter(b"a\x011\x02empty\x01\x02\x01nokey\x02stray\x02b\x012").collect();
        assert_eq!(pairs, [(&b"a"[..], &b"1"[..]), (b"b", b"2")]);
    }

    #[test]
    fn a_star_or_nothing_takes_every_tag() {
        assert_eq!(parse_tags(" * "), None);
        assert_eq!(parse_tags(""), None);
        assert_eq!(parse_tags("paid|| shipped ||"), Some(vec!["paid", "shipped"]));
    }
}
