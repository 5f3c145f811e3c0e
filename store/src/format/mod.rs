//! The commitlog's bytes, which every later version must read. `docs/log-format.md` describes them.
//!
//! A segment is frames, end to end; a frame is a header and records; a record is an envelope and a payload.
//! Numbers are little-endian. Each header's and envelope's CRC also covers its position, so that bytes left
//! from an earlier life of the file never pass.

mod batch;
mod control;
mod frame;
mod held;
mod record;

use apogee_common::codec::newer_file;

pub use batch::BatchPayload;
pub(crate) use control::Control;
pub(crate) use frame::{FORMAT_VERSION, FrameHeader, SKIP_DISTANCE, flag};
pub use held::{Fate, Hold, Outcome, Purpose, Rank, Shelf, Ticket};
pub(crate) use record::{Envelope, Place, Record, kind};

/// No offset or position that is read may reach this, so adding to one cannot overflow. Clients take both as signed.
pub(crate) const MAX_NUMBER: u64 = 1 << 63;

/// How indexes, trailers and leases know a tag or a key. Two texts can share a hash, so readers check the message itself.
pub fn text_hash(text: &[u8]) -> u32 {
    crc32fast::hash(text)
}

pub(crate) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

pub(crate) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the caller checked the length"))
}

/// The CRC of `context`, which is not stored, followed by `bytes`.
pub(crate) fn crc_in_context(context: u64, bytes: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&context.to_le_bytes());
    crc.update(bytes);
    crc.finalize()
}

/// Appends a CRC to the contents of a small file of the given format version.
pub fn seal(version: u64, mut bytes: Vec<u8>) -> Vec<u8> {
    let crc = crc_in_context(version, &bytes);
    bytes.extend_from_slice(&crc.to_le_bytes());
    bytes
}

/// What [`seal`] was given, unless the file is damaged or of another version.
pub fn unseal(version: u64, bytes: &[u8]) -> Option<&[u8]> {
    let (contents, crc) = bytes.split_last_chunk()?;
    (crc_in_context(version, contents) == u32::from_le_bytes(*crc)).then_some(contents)
}

/// [`unseal`], but it fails if a later version than ours sealed the file at `path`.
pub fn unseal_unless_newer<'a>(ours: u64, bytes: &'a [u8], path: &str) -> std::io::Result<Option<&'a [u8]>> {
    match (ours..ours + 256).find_map(|version| Some((version, unseal(version, bytes)?))) {
        Some((version, _)) if version > ours => Err(newer_file(path, version)),
        found => Ok(found.map(|(_, body)| body)),
    }
}

#[cfg(test)]
mod tests;
