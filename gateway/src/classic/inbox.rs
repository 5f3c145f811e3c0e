//! A connection's bytes that are read and not yet handled.
//!
//! It starts small, and grows only as bytes really arrive, never by what a frame says its length is.

use std::io;

use apogee_common::Malformed;
use apogee_common::remoting::{Command, frame_length};
use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::net::tcp::ReadHalf;

const MIN_READ_BYTES: usize = 4 << 10;
/// A busy connection is read this much at a time, or a frame at a time if that is more.
const MAX_READ_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Inbox {
    bytes: Vec<u8>,
    handled: usize,
    /// The last read used all the room it had, so the next should have more.
    was_filled: bool,
}

impl Inbox {
    /// Cancel-safe. Zero means that the peer has stopped sending.
    pub async fn read_from(&mut self, socket: &mut ReadHalf<'_>) -> io::Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.handled));
        let (length, capacity) = (self.bytes.len(), self.bytes.capacity());
        if length == 0 && capacity > MAX_READ_BYTES {
            self.bytes = Vec::with_capacity(MAX_READ_BYTES);
        } else if length == capacity || std::mem::take(&mut self.was_filled) && capacity < MAX_READ_BYTES {
            let most =
                frame_length(&self.bytes).ok().flatten().unwrap_or(0).max(MAX_READ_BYTES).max(length + 1);
            self.bytes.reserve_exact((2 * capacity).clamp(MIN_READ_BYTES, most) - length);
        }
        let read = socket.read_buf(&mut self.bytes).await?;
        self.was_filled = self.bytes.len() == self.bytes.capacity();
        Ok(read)
    }

    pub fn waiting(&self) -> &[u8] {
        &self.bytes[self.handled..]
    }

    /// The next frame, if all of it is here.
    pub fn peek(&self) -> Result<Option<&[u8]>, Malformed> {
        Ok(frame_length(self.waiting())?.and_then(|length| self.waiting().get(..length)))
    }

    /// Takes the next frame, if all of it is here.
    pub fn take(&mut self) -> Result<Option<Command>, Malformed> {
        let Some(frame) = self.peek()? else { return Ok(None) };
        let mut command = Command::default();
        command.body = Bytes::copy_from_slice(command.header.decode(frame)?);
        self.advance(frame.len());
        Ok(Some(command))
    }

    /// Has these handled before all that is waiting.
    pub fn put_back(&mut self, commands: impl IntoIterator<Item = Command>) {
        let mut frames = Vec::new();
        commands.into_iter().for_each(|command| command.encode(&mut frames));
        self.bytes.splice(..std::mem::take(&mut self.handled), frames);
    }

    pub fn advance(&mut self, frame_length: usize) {
        self.handled += frame_length;
    }
}
