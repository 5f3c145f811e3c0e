//! A group's dead letters as a whole: grouped by their errors, and exported.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use apogee_client::admin::{HeldMessage, internal};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::extract::{Path, Query};
use super::held::Held;
use super::scan::{Choice, Kind, Scan, error_class};
use super::values::{GroupPath, Missing, Time};
use crate::problem::{Problem, Result};

const MAX_CLASSES: usize = 100;
const COUNTING_LIMIT: Duration = Duration::from_secs(2);
const WITHHELD: &str =
    "their bodies are withheld; only a user who may subscribe to the group can export them";
const COLUMNS: [&str; 12] = [
    "id",
    "set",
    "position",
    "topic",
    "tag",
    "keys",
    "died_at",
    "failed_attempts",
    "error",
    "properties",
    "body",
    "body_base64",
];

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(count_errors)).routes(routes!(export_dead_letters))
}

#[derive(Serialize, ToSchema)]
struct Errors {
    /// The 100 that are most common, in that order.
    items: Vec<ErrorCount>,
    total: u64,
    /// Less than `total` if there was no time for all. The oldest come first.
    counted: u64,
    missing: Vec<Missing>,
}

#[derive(Serialize, ToSchema)]
struct ErrorCount {
    /// Its first line, with `#` for each number. Empty for consumers that give none, as the official ones do not.
    error: String,
    count: u64,
    last_at: Time,
}

/// Count a group's dead letters by their errors
#[utoipa::path(get, path = "/groups/{group}/dead-letters/errors", tag = "held", params(GroupPath), responses((status = 200, description = "The errors", body = Errors)))]
async fn count_errors(app: App, Path(path): Path<GroupPath>) -> Result<Json<Errors>> {
    let view = app.view().await?;
    view.call(view.admin.group(&path.group)).await?;
    let choice = Choice { owner: Some(&path.group), ..Choice::default() };
    let mut scan = Scan::open(&view, Kind::DeadLetters, choice, None, 512).await?;
    let (mut classes, mut counted) = (BTreeMap::<String, (u64, Time)>::new(), 0);
    while let Some(held) = scan.next(COUNTING_LIMIT).await? {
        let (count, last_at) = classes.entry(error_class(&held)).or_default();
        *count += 1;
        *last_at = Time::from(held.stored_at()).max(*last_at);
        counted += 1;
    }
    let mut items: Vec<_> =
        classes.into_iter().map(|(error, (count, last_at))| ErrorCount { error, count, last_at }).collect();
    items.sort_by_key(|class| Reverse(class.count));
    items.truncate(MAX_CLASSES);
    let total = if scan.next_cursor().is_some() { scan.total().unwrap_or(counted) } else { counted };
    Ok(Json(Errors { items, total, counted, missing: view.missing() }))
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum Format {
    #[default]
    Jsonl,
    Csv,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Export {
    /// Lines of JSON are exact: one that text cannot hold has its `record_base64`.
    /// In CSV, a cell that a spreadsheet would run as a formula has a `'` put before it.
    #[param(inline)]
    format: Option<Format>,
    /// Only those with one of the errors that they are grouped by.
    error: Option<String>,
}

/// Download a group's dead letters. They stay where they are
#[utoipa::path(get, path = "/groups/{group}/dead-letters/export", tag = "held", params(GroupPath, Export), responses(
    (status = 200, description = "A line for each. If a set is lost meanwhile, the download breaks off", content((String = "application/jsonl"), (String = "text/csv"))),
))]
async fn export_dead_letters(
    app: App,
    Path(path): Path<GroupPath>,
    Query(Export { format, error }): Query<Export>,
) -> Result<Response> {
    let view = app.view().await?;
    view.whole("the file would lack its dead letters")?;
    view.call(view.admin.group(&path.group)).await?;
    let (kind, extension, heading, line): (_, _, _, fn(&HeldMessage) -> Vec<u8>) =
        match format.unwrap_or_default() {
            Format::Jsonl => ("application/jsonl", "jsonl", Vec::new(), json_line),
            // Without the mark, Excel does not take it for UTF-8.
            Format::Csv => (
                "text/csv; charset=utf-8",
                "csv",
                ["\u{FEFF}".as_bytes(), &row(COLUMNS.map(Into::into))].concat(),
                csv_line,
            ),
        };
    let mut letters = view.call(view.admin.dead_letters().owner(&path.group)).await?;
    let first = letters.next().await.transpose()?;
    if first.as_ref().is_some_and(|held| held.is_body_withheld()) {
        return Err(Problem::forbidden(WITHHELD));
    }
    // The right can be taken away meanwhile.
    let whole = stream::iter(first.map(Ok)).chain(letters).map(|held| match held {
        Ok(held) if held.is_body_withheld() => Err(BoxError::from(WITHHELD)),
        held => held.map_err(BoxError::from),
    });
    let wanted = whole.try_filter(move |held| {
        std::future::ready(error.as_ref().is_none_or(|error| error_class(held) == *error))
    });
    let meter = app.meter.clone();
    let lines = wanted.map_ok(move |held| line(&held)).inspect_ok(move |line| meter.count_page(line.len()));
    let lines = stream::iter([Ok(heading)]).chain(lines);
    let name = path.group.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    let disposition = format!("attachment; filename=\"dead-letters-{name}.{extension}\"");
    Ok(([(CONTENT_TYPE, kind), (CONTENT_DISPOSITION, &disposition)], axum::body::Body::from_stream(lines))
        .into_response())
}

fn json_line(held: &HeldMessage) -> Vec<u8> {
    let (mut line, (flag, record)) = (serde_json::json!(Held::new(held, None)), internal::remainder(held));
    line["flag"] = flag.into();
    line["record_base64"] = record.map(|record| BASE64_STANDARD.encode(record)).into();
    format!("{line}\n").into()
}

fn csv_line(held: &HeldMessage) -> Vec<u8> {
    let message = Held::new(held, None).message;
    row([
        message.id,
        message.set,
        message.position.into(),
        message.topic,
        message.tag.unwrap_or_default(),
        message.keys.join(" "),
        message.stored_at.to_string(),
        message.failed_attempts.to_string(),
        message.error.unwrap_or_default(),
        serde_json::json!(message.properties).to_string(),
        message.body.unwrap_or_default(),
        message.body_base64.unwrap_or_default(),
    ])
}

fn row(cells: [String; COLUMNS.len()]) -> Vec<u8> {
    let is_formula =
        |cell: &str| cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    // Every cell is quoted, for the spreadsheets that would split one at a semicolon.
    let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    writer
        .write_record(cells.map(|cell| if is_formula(&cell) { format!("'{cell}") } else { cell }))
        .expect("a vector takes any bytes");
    writer.into_inner().expect("a vector takes any bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula() {
        let cells =
            ["=1+1", " @SUM(A1)", "-2", "a\",b\n", "x;=1", "", "", "", "", "", "", ""].map(Into::into);
        assert!(row(cells).starts_with(b"\"'=1+1\",\"' @SUM(A1)\",\"'-2\",\"a\"\",b\n\",\"x;=1\",\"\""));
    }
}
