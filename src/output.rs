//! What commands print: tables for people, JSON for scripts, and progress on a terminal.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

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

/// Users' text with its control characters spelled out, so that it cannot steer a terminal or break a table.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect()
}

/// A bar on standard error, drawn only on a terminal. `template` is indicatif's.
pub fn progress(length: u64, template: &str) -> ProgressBar {
    ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(template).expect("our templates are valid"))
}
