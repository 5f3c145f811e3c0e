//! The body of a batch send. Each message is `size, 0, 0, flag, body (u32 length), properties (u16 length)`.

use crate::cursor::{Cursor, Malformed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub flag: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

impl<'a> Item<'a> {
    pub fn encoded_len(&self) -> usize {
        22 + self.body.len() + self.properties.len()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&(self.encoded_len() as u32).to_be_bytes());
        out.extend_from_slice(&[0; 8]);
        out.extend_from_slice(&self.flag.to_be_bytes());
        out.extend_from_slice(&(self.body.len() as u32).to_be_bytes());
        out.extend_from_slice(self.body);
        out.extend_from_slice(&(self.properties.len() as u16).to_be_bytes());
        out.extend_from_slice(self.properties);
    }

    /// The messages of a batch. It ends after the first error.
    pub fn iter(body: &'a [u8]) -> impl Iterator<Item = Result<Self, Malformed>> {
        let mut at = Cursor { rest: body, what: "a message of the batch" };
        std::iter::from_fn(move || {
            (!at.rest.is_empty()).then(|| Self::decode(&mut at).inspect_err(|_| at.rest = &[]))
        })
    }

    fn decode(at: &mut Cursor<'a>) -> Result<Self, Malformed> {
        at.take(12)?;
        Ok(Self { flag: at.i32()?, body: at.long_bytes()?, properties: at.short_bytes()? })
    }
}
