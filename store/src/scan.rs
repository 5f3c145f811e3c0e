//! Walks a segment file frame by frame, and finds its way past bad bytes.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use apogee_common::LogPosition;

use crate::aligned::{Aligned, BLOCK};
use crate::disk::{Access, Disk, File};
use crate::format::{FORMAT_VERSION, FrameHeader, Record, flag, kind};
use crate::{Error, layout};

const WINDOW_BYTES: usize = 2 << 20;

pub(crate) enum Piece<'a> {
    Frame(Frame<'a>),
    Bad(Bad),
}

/// A frame that has passed every check.
pub(crate) struct Frame<'a> {
    pub position: LogPosition,
    pub header: FrameHeader,
    pub crc: u32,
    body: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn end(&self) -> LogPosition {
        self.position + u64::from(self.header.length)
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        Record::iter(self.position + FrameHeader::BYTES as u64, self.body)
    }
}

/// From where a frame should begin to the next good header, or to the end of the file.
#[derive(Clone)]
pub(crate) struct Bad {
    pub range: Range<LogPosition>,
    /// The first position that is known to be wrong.
    pub at: LogPosition,
    pub reason: &'static str,
}

pub(crate) struct Scanner {
    window: Window,
    /// Taken from the first good header if it is not known.
    pub log_id: Option<u64>,
    /// The most that any header seen so far says was durable.
    pub synced_to: LogPosition,
    next: Option<LogPosition>,
    previous_crc: Option<u32>,
}

impl Scanner {
    pub fn open(disk: &dyn Disk, base: LogPosition, log_id: Option<u64>) -> io::Result<Self> {
        let file = disk.open(&layout::segment(base), Access::DirectRead)?;
        let window = Window { end: base + file.size()?, file, base, buffer: Aligned::default(), held: 0..0 };
        Ok(Self { window, log_id, synced_to: LogPosition(0), next: Some(base), previous_crc: None })
    }

    /// The pieces end with the segment's last frame, or else with a bad one, which may be empty.
    pub fn next(&mut self) -> Result<Option<Piece<'_>>, Error> {
        let Some(position) = self.next else { return Ok(None) };
        let previous_crc = self.previous_crc.take();
        let Some((header, crc)) = self.header_at(position)? else {
            let reason =
                if position < self.window.end { "a frame's header is bad" } else { "the file ends early" };
            return self.bad(position, position, reason, position + 1);
        };
        if header.version != FORMAT_VERSION {
            return Err(Error::Newer { what: format!("format version {}", header.version), position });
        }
        let (body_start, end) = (position + FrameHeader::BYTES as u64, position + u64::from(header.length));
        if previous_crc.is_some_and(|crc| crc != header.previous_crc) && !header.has(flag::SALVAGED) {
            return self.bad(position, position, "a frame does not follow the one before it", end);
        }
        if let Err((at, reason)) = check_body(&header, body_start, self.window.read(body_start..end)?) {
            return self.bad(position, at, reason, end);
        }
        self.next = (!header.has(flag::LAST)).then_some(end);
        self.previous_crc = (!header.has(flag::SALVAGED)).then_some(crc);
        Ok(Some(Piece::Frame(Frame { position, header, crc, body: self.window.read(body_start..end)? })))
    }

    /// The file's bytes, or as many of them as it has.
    pub fn bytes(&mut self, range: Range<LogPosition>) -> io::Result<&[u8]> {
        self.window.read(range)
    }

    fn header_at(&mut self, position: LogPosition) -> io::Result<Option<(FrameHeader, u32)>> {
        let bytes = self.window.read(position..position + FrameHeader::BYTES as u64)?;
        let found = FrameHeader::decode(position, bytes)
            .filter(|(header, _)| header.log_id == *self.log_id.get_or_insert(header.log_id));
        self.synced_to = found.map_or(self.synced_to, |(header, _)| header.synced_to.max(self.synced_to));
        Ok(found)
    }

    fn bad(
        &mut self,
        start: LogPosition,
        at: LogPosition,
        reason: &'static str,
        mut from: LogPosition,
    ) -> Result<Option<Piece<'_>>, Error> {
        self.next = None;
        while self.next.is_none() && from < self.window.end {
            let bytes = self.window.read(from..from + (64 << 10))?;
            match memchr::memmem::find(bytes, FrameHeader::MAGIC).map(|found| from + found as u64) {
                Some(found) => (self.next, from) = (self.header_at(found)?.map(|_| found), found + 1),
                None => from = from + ((64 << 10) - FrameHeader::MAGIC.len()) as u64,
            }
        }
        let end = self.next.unwrap_or(self.window.end.max(start));
        Ok(Some(Piece::Bad(Bad { range: start..end, at, reason })))
    }
}

fn check_body(
    header: &FrameHeader,
    start: LogPosition,
    body: &[u8],
) -> Result<(), (LogPosition, &'static str)> {
    let (mut crc, mut end) = (crc32fast::Hasher::new(), start);
    for record in Record::iter(start, body) {
        if !record.is_intact() {
            return Err((record.position, "a record fails its checksum"));
        }
        crc.update(record.envelope_crc());
        end = record.end();
    }
    if end - start != u64::from(header.length) - FrameHeader::BYTES as u64 {
        return Err((end, "a record is cut short or has a bad length"));
    }
    if crc.finalize() == header.body_crc {
        Ok(())
    } else {
        Err((start, "a frame holds another frame's records"))
    }
}

/// The records among bad bytes whose envelopes are intact. Their payloads may not be.
pub(crate) fn survivors(start: LogPosition, bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    let mut at = FrameHeader::BYTES;
    std::iter::from_fn(move || {
        while at < bytes.len() {
            let found = Record::at(start + at as u64, &bytes[at..]);
            match found.filter(|record| record.kind() <= kind::LAST && record.envelope_is_intact()) {
                Some(record) => {
                    at += record.size();
                    return Some(record);
                }
                None => at += 1,
            }
        }
        None
    })
}

/// The part of the file that is in memory.
struct Window {
    file: Arc<dyn File>,
    base: LogPosition,
    end: LogPosition,
    buffer: Aligned,
    held: Range<usize>,
}

impl Window {
    fn read(&mut self, range: Range<LogPosition>) -> io::Result<&[u8]> {
        let size = (self.end - self.base) as usize;
        let [from, to] = [range.start, range.end].map(|position| size.min((position - self.base) as usize));
        if from < self.held.start || to > self.held.end {
            let start = from - from % BLOCK;
            self.buffer.resize((to.max(start + WINDOW_BYTES).min(size) - start).next_multiple_of(BLOCK));
            self.held = start..start + self.file.read_at(&mut self.buffer, start as u64)?;
        }
        Ok(self
            .buffer
            .get(from - self.held.start..to.min(self.held.end) - self.held.start)
            .unwrap_or_default())
    }
}
