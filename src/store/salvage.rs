//! `apogee store salvage`: repairs the log, and lists what that cost.

use std::sync::Arc;

use anyhow::Result;
use apogee_broker::{Gap, Salvaged};
use apogee_store::disk::OsDisk;

use super::Reading;
use crate::output::{Output, table};

pub fn run(disk: OsDisk, output: Output) -> Result<()> {
    let reading = Reading::new();
    let salvaged = apogee_broker::salvage(Arc::new(disk), |progress| reading.show(progress))?;
    drop(reading);
    output.print(&salvaged, || describe(&salvaged))
}

fn describe(Salvaged { losses, gaps, recreated_topics }: &Salvaged) -> String {
    let mut lines = Vec::new();
    for loss in losses {
        lines.push(loss.damage.to_string());
        lines.extend(loss.unreadable.iter().map(|range| match range.is_empty() {
            true => format!("  lost: whatever the segment held from position {} on", range.start),
            false => format!(
                "  lost: positions {} to {}, which held messages or changes of state",
                range.start, range.end
            ),
        }));
        lines.extend(loss.copy.iter().map(|copy| format!("  the bytes as they were: {copy}")));
    }
    lines.extend(
        recreated_topics
            .iter()
            .map(|topic| format!("The topic `{topic}` was made again; check its settings.")),
    );
    if !gaps.is_empty() {
        let row = |Gap { topic, queue, offsets }: &Gap| {
            let count = (offsets.end - offsets.start).to_string();
            [
                topic.clone(),
                queue.to_string(),
                offsets.start.to_string(),
                (offsets.end.0 - 1).to_string(),
                count,
            ]
        };
        lines.push("These messages are lost, and consumers will skip their offsets:".into());
        lines.push(table(["TOPIC", "QUEUE", "FIRST", "LAST", "MESSAGES"], gaps.iter().map(row)));
    }
    lines.push(match losses.is_empty() {
        true => "The log has no damage to salvage.".into(),
        false => "Every other message keeps its offset. The broker can be started.".into(),
    });
    lines.join("\n")
}
