//! Settles held messages, and reports what became of each.

use std::fmt::Display;

use anyhow::{Context, Result, anyhow, ensure};
use apogee_client::admin::{Action, Admin, HeldMessage, internal};
use apogee_common::remoting::response::UNSUPPORTED;
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use serde_json::json;

use super::held::{self, Name};
use super::spinner;
use crate::output::{self, Output, Rows};

/// Requests that are out together, and so share the broker's syncs.
const BATCH: usize = 256;

pub struct Settling<'a> {
    admin: &'a Admin,
    action: Action,
    noun: &'static str,
    /// What a message is once the action has worked, as in "redriven".
    result: &'static str,
    output: Output,
    progress: ProgressBar,
    rows: Rows<2>,
    done: u64,
    failed: u64,
}

impl<'a> Settling<'a> {
    pub fn new(
        admin: &'a Admin,
        action: Action,
        noun: &'static str,
        result: &'static str,
        output: Output,
    ) -> Self {
        let progress = spinner(&format!("{{spinner}} {{human_pos}}{{msg}} {result}, {{per_sec}}"));
        let rows = Rows::new(["ID", "RESULT"], &progress);
        Self { admin, action, noun, result, output, progress, rows, done: 0, failed: 0 }
    }

    pub fn expect(&self, total: Option<u64>) {
        self.progress.set_message(total.map(|total| format!(" of {total}")).unwrap_or_default());
    }

    /// Settles all that `name` has `found`. A refusal fails one message; a broker that is lost ends the work.
    pub async fn all(
        &mut self,
        name: Name<'_>,
        found: impl Stream<Item = apogee_client::Result<HeldMessage>> + Unpin,
    ) -> Result<()> {
        let (admin, action, before) = (self.admin, self.action, self.done + self.failed);
        let calls = found.map_ok(|held| (held::id(&held), held.offset_id(), admin.settle(&held, action)));
        // Nothing is under way while we print, so a slow reader cannot make a request time out.
        let mut batches = calls.chunks(BATCH);
        while let Some(batch) = batches.next().await {
            let outcomes = batch.into_iter().map(|call| async {
                let (id, offset_id, settled) = call?;
                Ok((id, offset_id, settled.await))
            });
            let mut lost = None;
            for outcome in join_all(outcomes).await {
                match outcome {
                    Ok((id, offset_id, settled)) => {
                        self.report(&id, Some(&offset_id), settled.as_ref().err())?;
                        lost = lost.or(settled.err().filter(is_lost));
                    }
                    Err(error) => lost = Some(error),
                }
            }
            lost.map_or(Ok(()), Err)?;
        }
        match (name, name.missing(self.noun)) {
            (Name::Id(text) | Name::Key(text), Some(why)) if self.done + self.failed == before => {
                self.report(text, None, Some(why))
            }
            _ => Ok(()),
        }
    }

    /// Settles by an offset id alone, which also answers for what is settled already. False if `id` is none.
    pub async fn directly(&mut self, id: &str) -> Result<bool> {
        match internal::settle_by_offset_id(self.admin, id, self.action).await {
            Ok(false) => Ok(false),
            Err(error) if is_lost(&error) => Err(error.into()),
            outcome => self.report(id, Some(id), outcome.err()).map(|()| true),
        }
    }

    pub fn report(&mut self, id: &str, offset_id: Option<&str>, error: Option<impl Display>) -> Result<()> {
        let error = error.map(|error| error.to_string());
        *(if error.is_some() { &mut self.failed } else { &mut self.done }) += 1;
        self.progress.set_position(self.done);
        let printed = if self.output.json {
            let line = json!({ "id": id, "offset_id": offset_id, "ok": error.is_none(), "error": error });
            output::line_under(&self.progress, line)
        } else {
            self.rows.push([id.into(), error.map_or(self.result.into(), |error| format!("failed: {error}"))])
        };
        // Flattened to text: with work left undone, a closed pipe is a failure here.
        printed.map_err(|error| anyhow!("{error}"))
    }

    /// Sums up, after the work has ended as `worked` says.
    pub fn finish(mut self, worked: Result<()>) -> Result<()> {
        let flushed = self.rows.flush();
        self.progress.finish_and_clear();
        let summary = format!("{} {}", output::count(self.done, self.noun), self.result);
        if self.done + self.failed == 0 {
            worked?;
        } else {
            worked.with_context(|| format!("stopped with {summary}; run it again for the rest"))?;
        }
        ensure!(self.failed == 0, "{} failed; {summary}", self.failed);
        flushed?;
        if self.output.json { Ok(()) } else { output::line(format_args!("{summary}.")) }
    }
}

/// Whether the next request would fare no better.
fn is_lost(error: &apogee_client::Error) -> bool {
    !matches!(error, apogee_client::Error::Refused { code, .. } if *code != UNSUPPORTED)
}
