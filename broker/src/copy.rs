//! Reads a stored message, and makes of it the next record in its life.

use apogee_common::properties;
use apogee_common::record::{Content, Record};
use apogee_store::PayloadBuf;

use crate::Error;

pub(crate) fn content(mut payload: &[u8]) -> Content<'_> {
    Record::decode(&mut payload).expect("we encoded it, and it passed its CRC").content
}

/// Empty if it is not set.
pub(crate) fn property<'a>(payload: &'a [u8], name: &str) -> &'a [u8] {
    properties::get(content(payload).properties, name).unwrap_or_default()
}

pub(crate) fn number(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.trim().parse().ok()
}

/// `content` with these properties set. An empty value removes one.
pub(crate) fn rewrite(content: Content<'_>, changes: &[(&str, &[u8])]) -> Result<PayloadBuf, Error> {
    let (mut changed, mut bytes) = (Vec::new(), Vec::new());
    properties::iter(content.properties)
        .filter(|(name, _)| changes.iter().all(|(changed, _)| changed.as_bytes() != *name))
        .chain(changes.iter().map(|(name, value)| (name.as_bytes(), *value)))
        .filter(|(_, value)| !value.is_empty())
        .for_each(|(name, value)| properties::push(&mut changed, name, value));
    check_property_bytes(changed.len())?;
    Content { properties: &changed, ..content }.encode(&mut bytes);
    Ok(PayloadBuf::new(bytes))
}

pub(crate) fn check_property_bytes(size: usize) -> Result<(), Error> {
    let limit = properties::MAX_BYTES;
    if size > limit {
        return Err(Error::BadMessage(format!(
            "{size} bytes of properties, with those that the broker adds, exceed the limit of {limit}"
        )));
    }
    Ok(())
}
