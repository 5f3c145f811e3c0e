//! `apogee doctor`.

use anyhow::{Result, ensure};
use apogee_client::Error;
use serde::Serialize;
use serde_json::json;

use super::{Cluster, spinner};
use crate::output::{self, Output, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    subject: String,
    problem: String,
    fix: String,
    sets: Vec<String>,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let (sets, findings) = examine(&args.cluster).await?;
    let value = json!({ "healthy": findings.is_empty(), "sets": sets, "findings": findings });
    let printed = output.print(&value, || match &findings[..] {
        [] => format!("All is well. Examined {}.", printable(&sets.join(", "))),
        findings => findings.iter().map(text).collect::<Vec<_>>().join("\n\n"),
    });
    // A reader that has left must not turn the verdict around.
    if !printed.as_ref().is_err_and(output::reader_left) {
        printed?;
    }
    ensure!(findings.is_empty(), "found {}", output::count(findings.len() as u64, "problem"));
    Ok(())
}

async fn examine(Cluster { nameserver, login }: &Cluster) -> Result<(Vec<String>, Vec<Finding>)> {
    let _spinner = spinner("{spinner} examining the cluster, {elapsed}");
    let report = match apogee_client::connect(nameserver).dialer(login.dialer()?).await {
        Ok(client) => client.admin().diagnose().await,
        Err(Error::NoNameserver { reasons, .. }) => {
            let finding = Finding {
                check: "nameserver-unreachable".into(),
                subject: nameserver.clone(),
                problem: reasons,
                fix: "Check the address, or start one with `apogee serve`.".into(),
                sets: Vec::new(),
            };
            return Ok((Vec::new(), vec![finding]));
        }
        Err(error) => return Err(error.into()),
    };
    let findings = report.findings.into_iter().map(|found| Finding {
        check: found.check,
        subject: found.subject,
        problem: found.problem,
        fix: found.fix,
        sets: found.sets,
    });
    Ok((report.sets, findings.collect()))
}

fn text(Finding { check, subject, problem, fix, sets }: &Finding) -> String {
    let on = if sets.is_empty() { String::new() } else { format!(" (on {})", sets.join(", ")) };
    let lines = [format!("{check}: {subject}{on}"), format!("  {problem}"), format!("  Fix: {fix}")];
    lines.map(|line| printable(&line)).join("\n")
}
