//! What commands print: tables for people, JSON for scripts, and progress on a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// The rows that [`Rows`] aligns with each other.
const BLOCK_ROWS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else what `text` makes.
    pub fn print<T: Display>(self, value: &impl Serialize, text: impl FnOnce() -> T) -> Result<()> {
        if self.json { line(serde_json::to_string(value)?) } else { line(text()) }
    }
}

/// Standard output failed. Its own type keeps it apart from a broken connection.
#[derive(Debug)]
struct StdoutError(io::Error);

impl Display for StdoutError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot write to standard output: {}", self.0)
    }
}

impl std::error::Error for StdoutError {}

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout().lock(), "{text}").map_err(StdoutError)?)
}

/// [`line()`] while `progress` is shown, which may be on the same terminal.
pub fn line_under(progress: &ProgressBar, text: impl Display) -> Result<()> {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());
    if *IS_TERMINAL { progress.suspend(|| line(text)) } else { line(text) }
}

/// Whether the command failed only because its output went to something like `head`, which has had enough.
pub fn reader_left(error: &anyhow::Error) -> bool {
    error.downcast_ref::<StdoutError>().is_some_and(|error| error.0.kind() == io::ErrorKind::BrokenPipe)
}

/// Aligned columns under a heading.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)).join("\t"));
    let text = std::iter::once(heading.join("\t")).chain(rows).collect::<Vec<_>>().join("\n");
    let mut columns = tabwriter::TabWriter::new(Vec::new());
    columns.write_all(text.as_bytes()).expect("a vector takes any bytes");
    String::from_utf8_lossy(&columns.into_inner().expect("a vector takes any bytes")).into_owned()
}

/// A [`table`] of any length, printed a block at a time.
pub struct Rows<const N: usize> {
    heading: [&'static str; N],
    has_begun: bool,
    block: Vec<[String; N]>,
    progress: ProgressBar,
}

impl<const N: usize> Rows<N> {
    pub fn new(heading: [&'static str; N], progress: &ProgressBar) -> Self {
        Self { heading, has_begun: false, block: Vec::new(), progress: progress.clone() }
    }

    pub fn push(&mut self, row: [String; N]) -> Result<()> {
        self.block.push(row);
        if self.block.len() < BLOCK_ROWS { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result<()> {
        let text = table(self.heading, self.block.drain(..));
        let Some((_, rows)) = text.split_once('\n') else { return Ok(()) };
        line_under(&self.progress, if std::mem::replace(&mut self.has_begun, true) { rows } else { &text })
    }
}

/// Users' text with its control characters spelled out, so that it cannot steer a terminal or break a table.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

/// A bar on standard error, drawn only on a terminal. `template` is indicatif's.
pub fn progress(length: u64, template: &str) -> ProgressBar {
    ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(template).expect("our templates are valid"))
}

/// "1 message", "2 messages".
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
