//! A frame is one group of records, written at once. It is in the log whole, or not at all.
//!
//! ```text
//!  0 "APOG"   4 header CRC   8 format version   10 flags   12 length   16 log id   24 epoch
//! 32 commit point   40 synced to   48 the previous header's CRC   52 body CRC   56 records
//! ```

use apogee_common::LogPosition;

use super::{crc_in_context, u16_at, u32_at, u64_at};

/// A later version keeps the first 24 bytes of a header, and its CRC's rule, so that this one can refuse it by name.
pub(crate) const FORMAT_VERSION: u16 = 1;
/// Far more than can have been acknowledged and then lost.
pub(crate) const SKIP_DISTANCE: u64 = 1 << 40;

pub(crate) mod flag {
    use super::SKIP_DISTANCE;

    /// Ends its segment. The next begins where it ends.
    pub const LAST: u16 = 1;
    /// With `LAST`: the next segment begins [further on](skipped).
    pub const SKIP: u16 = 2;
    /// If the log ends here, frames after this one may have been acknowledged and lost.
    pub const AT_RISK: u16 = 4;
    /// Rewritten by a salvage, so it is outside the chain of CRCs. With `LAST`, any segment may follow.
    pub const SALVAGED: u16 = 8;
    /// With `SKIP`, the four bits from this one say how often [`SKIP_DISTANCE`] is doubled.
    const DOUBLINGS_AT: u32 = 8;
    const MAX_DOUBLINGS: u16 = 15;

    /// Those of the longest skip that is within `distance`, or else of the shortest.
    pub fn skipping(distance: u64) -> u16 {
        let doublings = (distance / SKIP_DISTANCE).max(1).ilog2() as u16;
        SKIP | doublings.min(MAX_DOUBLINGS) << DOUBLINGS_AT
    }

    /// The positions that are left out after a frame with these flags.
    pub fn skipped(flags: u16) -> u64 {
        if flags & SKIP == 0 { 0 } else { SKIP_DISTANCE << (flags >> DOUBLINGS_AT & MAX_DOUBLINGS) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrameHeader {
    pub version: u16,
    pub flags: u16,
    /// This header included.
    pub length: u32,
    pub log_id: u64,
    pub epoch: u64,
    /// All before this was committed when the frame was written.
    pub commit: LogPosition,
    /// All before this was durable when the frame was written, so bad bytes there are damage.
    pub synced_to: LogPosition,
    pub previous_crc: u32,
    /// The CRC of the records' envelope CRCs, each of which covers its payload's.
    pub body_crc: u32,
}

impl FrameHeader {
    pub const BYTES: usize = 56;
    pub const MAGIC: &[u8] = b"APOG";

    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// Where the frame after the one at `position` begins.
    pub fn next(&self, position: LogPosition) -> LogPosition {
        position + u64::from(self.length) + flag::skipped(self.flags)
    }

    /// Writes the header to the front of `out`, and returns its CRC.
    pub fn encode(&self, position: LogPosition, out: &mut [u8]) -> u32 {
        out[0..4].copy_from_slice(Self::MAGIC);
        out[8..10].copy_from_slice(&self.version.to_le_bytes());
        out[10..12].copy_from_slice(&self.flags.to_le_bytes());
        out[12..16].copy_from_slice(&self.length.to_le_bytes());
        out[16..24].copy_from_slice(&self.log_id.to_le_bytes());
        out[24..32].copy_from_slice(&self.epoch.to_le_bytes());
        out[32..40].copy_from_slice(&self.commit.0.to_le_bytes());
        out[40..48].copy_from_slice(&self.synced_to.0.to_le_bytes());
        out[48..52].copy_from_slice(&self.previous_crc.to_le_bytes());
        out[52..56].copy_from_slice(&self.body_crc.to_le_bytes());
        let crc = crc_in_context(position.0, &out[8..Self::BYTES]);
        out[4..8].copy_from_slice(&crc.to_le_bytes());
        crc
    }

    /// The header at the front of `bytes` and its CRC, if one was written for this position.
    pub fn decode(position: LogPosition, bytes: &[u8]) -> Option<(Self, u32)> {
        let bytes = bytes.get(..Self::BYTES).filter(|bytes| bytes.starts_with(Self::MAGIC))?;
        let header = Self {
            version: u16_at(bytes, 8),
            flags: u16_at(bytes, 10),
            length: u32_at(bytes, 12),
            log_id: u64_at(bytes, 16),
            epoch: u64_at(bytes, 24),
            commit: LogPosition(u64_at(bytes, 32)),
            synced_to: LogPosition(u64_at(bytes, 40)),
            previous_crc: u32_at(bytes, 48),
            body_crc: u32_at(bytes, 52),
        };
        let crc = u32_at(bytes, 4);
        (crc == crc_in_context(position.0, &bytes[8..]) && header.length as usize >= Self::BYTES)
            .then_some((header, crc))
    }
}
