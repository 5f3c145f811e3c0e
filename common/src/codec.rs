//! The one door to bincode, for our own records and messages between nodes.
//!
//! The encoding describes nothing, so a type that goes through here is frozen: a change takes a new
//! record kind, request code or enum variant at the end.

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Malformed;

/// The most that one decode may allocate.
const MAX_DECODED_BYTES: usize = 256 << 20;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, standard()).expect("our types have known lengths")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    decode_with(bytes, standard().with_limit::<MAX_DECODED_BYTES>())
}

/// For a file of our own, which has passed its CRC and can be of any size.
pub fn decode_large<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    // Against the limit, a number of one byte counts as eight.
    if bytes.len() < MAX_DECODED_BYTES / 8 { decode(bytes) } else { decode_with(bytes, standard()) }
}

fn decode_with<T: DeserializeOwned>(bytes: &[u8], config: impl Config) -> Result<T, Malformed> {
    match bincode::serde::borrow_decode_from_slice(bytes, config) {
        Ok((value, read)) if read == bytes.len() => Ok(value),
        Ok((_, read)) => Err(Malformed(format!("{} bytes are left over", bytes.len() - read))),
        Err(error) => Err(Malformed(error.to_string())),
    }
}

/// The refusal of a file that a later release wrote.
pub fn newer_file(path: &str, version: u64) -> std::io::Error {
    std::io::Error::other(format!(
        "{path} has format version {version}; it was written by a newer Apogee, so run that one"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_of_our_own_may_decode_to_more_than_the_limit() {
        let bytes = encode(&"x".repeat(MAX_DECODED_BYTES));
        assert!(decode::<String>(&bytes).is_err());
        assert_eq!(decode_large::<String>(&bytes).map(|text| text.len()), Ok(MAX_DECODED_BYTES));
    }
}
