//! The report for programs. Unlike the page's data, its fields are documented, and so stay.

use serde_json::{Value, json};

use crate::advice::Advice;
use crate::comparison::compare;
use crate::group::Group;
use crate::run::Run;
use crate::shards::Load;
use crate::stats::group_by;

/// Of one run, or of two.
pub fn json(runs: &[Run]) -> Value {
    let changes = if let [first, second] = runs { Some(compare(first, second)) } else { None };
    json!({"format": 1, "runs": Value::from_iter(runs.iter().map(run)), "changes": changes})
}

fn run(run: &Run) -> Value {
    let advice = |Advice { title, evidence, remedy, shard }: &Advice| json!({"title": title, "evidence": evidence, "remedy": remedy, "shard": shard.map(|it| it.number)});
    let operation = |it: &Group| {
        json!({
            "operation": it.operation, "tables": Vec::from_iter(it.tables.iter().map(|it| it.table)),
            "calls": it.calls, "failed": it.failed, "keys": it.keys, "time": it.time, "p50": it.p50, "p99": it.p99,
        })
    };
    let loads = group_by(run.groups.iter().flat_map(|group| group.shards.iter().copied()), |load| load.shard);
    let shard = |Load { shard, requests, keys, time, .. }| json!({"shard": shard.number, "address": shard.address, "requests": requests, "keys": keys, "time": time});
    json!({
        "files": run.files, "summary": run.summary, "notes": run.notes, "duration": run.duration,
        "advice": Value::from_iter(run.advice.iter().map(advice)),
        "operations": Value::from_iter(run.groups.iter().map(operation)),
        "hit_curves": run.hit_curves,
        "shards": Value::from_iter(loads.map(Load::total).map(shard)),
    })
}
