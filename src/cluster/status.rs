//! What `apogee cluster status` prints.

use anyhow::Result;
use apogee_client::admin::{BrokerSet, ClusterStatus, Node, Replica};
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::values::{self, or_dash};
use crate::output::{Output, printable, table};

pub fn print(status: ClusterStatus, output: Output) -> Result<()> {
    let value = json!({
        "feature_level": status.feature_level,
        "problem": status.problem,
        "nameservers": Value::from_iter(status.nameservers.iter().map(node_json)),
        "sets": Value::from_iter(status.sets.iter().map(set_json)),
    });
    output.print(&value, || text(&status))
}

fn node_json(node: &Node) -> Value {
    json!({
        "id": node.id,
        "address": node.address,
        "state": node.state.to_string(),
        "version": node.version,
        "max_feature_level": node.max_feature_level,
    })
}

fn set_json(set: &BrokerSet) -> Value {
    let replicas = set.replicas.iter().map(|replica| {
        let mut value = node_json(&replica.node);
        value["zone"] = json!(replica.zone);
        value["in_sync"] = json!(replica.in_sync);
        value["end"] = json!(replica.end.map(apogee_common::LogPosition));
        value["lag_bytes"] = json!(replica.lag_bytes);
        value["problem"] = json!(replica.problem);
        value
    });
    json!({
        "name": set.name,
        "cluster": set.cluster,
        "epoch": set.epoch,
        "master": set.master,
        "draining": set.draining,
        "min_in_sync": set.min_in_sync,
        "min_zones": set.min_zones,
        "master_zone": set.master_zone,
        "problem": set.problem,
        "replicas": Value::from_iter(replicas),
    })
}

fn text(status: &ClusterStatus) -> String {
    let rows = status.nameservers.iter().map(|node| {
        let [version, level] = support(node);
        [node.address.clone(), or_dash(node.id.clone()), node.state.to_string(), version, level]
    });
    let mut parts = vec![
        values::details([
            ("Feature level", status.feature_level.to_string()),
            ("Problem", status.problem.clone().unwrap_or_default()),
        ]),
        table(["NAMESERVER", "ID", "STATE", "VERSION", "MAX LEVEL"], rows),
    ];
    parts.extend(status.sets.iter().map(set_text));
    if status.sets.is_empty() {
        parts.push("There is no set. Start one with `apogee broker`.".into());
    }
    parts.join("\n\n")
}

fn set_text(set: &BrokerSet) -> String {
    let master = set.replicas.iter().find(|replica| Some(&replica.node.id) == set.master.as_ref());
    let in_sync = set.replicas.iter().filter(|replica| replica.in_sync).count();
    let zones = if set.min_zones > 1 { format!(", in {} zones", set.min_zones) } else { String::new() };
    let problems = set.replicas.iter().filter_map(|replica| {
        Some(format!("\n{}", printable(&format!("{}: {}", replica.node.address, replica.problem.as_ref()?))))
    });
    let details = values::details([
        ("Set", format!("{} of {}{}", set.name, set.cluster, if set.draining { ", draining" } else { "" })),
        ("Master", master.map_or("none".into(), |master| master.node.address.clone())),
        ("Master zone", set.master_zone.clone().unwrap_or_default()),
        ("Epoch", set.epoch.to_string()),
        ("In sync", format!("{in_sync} of {}; sends need {}{zones}", set.replicas.len(), set.min_in_sync)),
        ("Problem", set.problem.clone().unwrap_or_default()),
    ]);
    let heading = ["BROKER", "ID", "STATE", "IN SYNC", "LAG", "ZONE", "VERSION", "MAX LEVEL"];
    format!("{details}\n\n{}{}", table(heading, set.replicas.iter().map(row)), problems.collect::<String>())
}

fn row(Replica { node, zone, in_sync, lag_bytes, .. }: &Replica) -> [String; 8] {
    let [version, level] = support(node);
    [
        node.address.clone(),
        node.id.clone(),
        node.state.to_string(),
        if *in_sync { "yes" } else { "no" }.into(),
        lag_bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string()),
        or_dash(zone.clone().unwrap_or_default()),
        version,
        level,
    ]
}

fn support(node: &Node) -> [String; 2] {
    [node.version.clone(), node.max_feature_level.map(|level| level.to_string())]
        .map(|cell| or_dash(cell.unwrap_or_default()))
}
