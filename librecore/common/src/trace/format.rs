//! The lines of a trace's file.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::id::{self, Id};

/// How many of a call's keys are recorded, for finding the hottest.
const SAMPLED_KEYS: usize = 32;

/// The part of the system that a span's time goes to.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Binding,
    Client,
    Transport,
    Server,
    Index,
    Ssd,
    Copy,
}

/// What a call did with one table.
#[derive(Serialize)]
pub struct TableAccess {
    pub table: String,
    pub keys: usize,
    pub rows: usize,
    pub width: usize,
    pub dtype: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sample: Vec<u64>,
}

impl TableAccess {
    /// Samples one table's keys, in a call that names so many `tables`.
    pub fn sample_of(keys: &[u64], tables: usize) -> Vec<u64> {
        let (count, start) =
            ((SAMPLED_KEYS / tables).max(2).min(keys.len()), id::fast_random() as usize % keys.len().max(1));
        (0..count).map(|at| keys[(start + at * keys.len() / count) % keys.len()]).collect()
    }
}

/// What a span may say besides its time.
#[derive(Default, Serialize)]
pub struct Attributes {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableAccess>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// It was kept only for being slow, so its parts are mostly missing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unsampled: bool,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename = "span")]
pub struct SpanLine {
    pub process: Id,
    pub trace: Id,
    pub id: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Id>,
    pub thread: i32,
    pub layer: Layer,
    pub name: &'static str,
    pub start: f64,
    pub duration: f64,
    pub weight: u32,
    #[serde(flatten)]
    pub attributes: Attributes,
}

#[derive(Serialize)]
#[serde(untagged)]
#[allow(clippy::large_enum_variant, reason = "nearly all are spans")]
pub enum Line {
    Span(SpanLine),
    Other(Value),
}

pub fn process_line() -> Line {
    let modes = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_default();
    stamped(json!({
        "kind": "process",
        "version": 1,
        "pid": std::process::id(),
        "host": rustix::system::uname().nodename().to_string_lossy(),
        "program": program.file_name().unwrap_or_default().to_string_lossy(),
        "cores": crate::cores(),
        "huge_pages": modes.split(['[', ']']).nth(1),
    }))
}

pub fn usage_line(resident: u64, huge: u64, dropped: u64) -> Line {
    stamped(json!({"kind": "usage", "resident": resident, "huge": huge, "dropped": dropped}))
}

/// From the stats of a store or a shard.
pub fn memory_line(mut stats: Map<String, Value>) -> Line {
    let budget = stats.remove("memory").filter(|budget| !budget.is_null());
    stats.retain(|name, _| match name.as_str() {
        "hits" | "misses" | "hit_curves" => budget.is_some(),
        name => ["store", "shard", "address", "disk_bytes", "tables", "gpu_cache"].contains(&name),
    });
    let tables = stats.get_mut("tables").and_then(Value::as_object_mut);
    for table in tables.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
        table.retain(|name, _| ["rows", "rows_in_memory", "bytes", "cold_bytes"].contains(&&name[..]));
    }
    stats.extend([("kind".into(), "memory".into()), ("budget".into(), budget.into())]);
    stamped(stats.into())
}

fn stamped(mut line: Value) -> Line {
    (line["process"], line["time"]) = (json!(id::process()), microseconds(SystemTime::now()).into());
    Line::Other(line)
}

/// Since 1970.
pub fn microseconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as f64 / 1e3
}
