//! A message as the sequencer takes it.

use std::ops::Deref;

use crate::Digest;

/// A classic record, with all that could be worked out before taking the turn.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub bytes: &'a [u8],
    pub crc: u32,
    pub digest: Digest<'a>,
}

impl Payload<'_> {
    pub fn crc_of(bytes: &[u8]) -> u32 {
        crc32fast::hash(bytes)
    }
}

/// A [`Payload`] that owns its bytes.
#[derive(Clone, Debug)]
pub struct PayloadBuf {
    bytes: Vec<u8>,
    crc: u32,
    tag: u32,
    keys: Vec<u32>,
}

impl PayloadBuf {
    pub fn new(bytes: Vec<u8>) -> Self {
        let mut keys = Vec::new();
        let tag = Digest::of_payload(&bytes, &mut keys).expect("we encoded it, or it passed its CRC").tag;
        Self { crc: Payload::crc_of(&bytes), bytes, tag, keys }
    }

    pub fn as_payload(&self) -> Payload<'_> {
        Payload { bytes: &self.bytes, crc: self.crc, digest: Digest { tag: self.tag, keys: &self.keys } }
    }
}

impl Deref for PayloadBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
