//! `recore inspect`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use clap::Args;
use recore_engine::{
    Catalog, Checkpoint, CheckpointInfo, CheckpointReader, SavedTableReader, Settings, ShardId,
};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::store::ReadArgs;
use crate::terminal::{columns, say};

/// Longer metadata is cut short, except in JSON.
const METADATA_CHARS: usize = 60;

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    store: ReadArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    keep: u32,
    head: Option<u64>,
    checkpoints: Vec<CheckpointInfo>,
    /// The one that `tables` are from.
    checkpoint: Option<u64>,
    tables: Vec<TableReport<'a>>,
}

#[derive(Serialize)]
struct TableReport<'a> {
    name: &'a str,
    width: usize,
    rows: u64,
    steps: u64,
    lr: f64,
    live_bytes: u64,
    settings: Settings,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let catalog = self.store.catalog()?;
        let has_one = catalog.head.is_some() || self.store.checkpoint.is_some();
        let reader = has_one.then(|| self.store.reader()).transpose();
        if self.json {
            return print_json(&catalog, reader?.as_ref());
        }
        if let Some(ShardId { index, count: count @ 2.. }) = catalog.shard.as_ref().map(|shard| shard.id) {
            let prepared =
                if catalog.prepared.is_empty() { "" } else { " It also has rows that it saved by itself." };
            say(format!("This is shard {index} of {count}.{prepared}"))?;
        }
        // The list comes even if the head is damaged: it shows what there is to roll back to.
        if catalog.head.is_some() {
            print_checkpoints(&catalog)?;
        }
        reader?.map_or_else(|| say("The store has no checkpoint yet."), |it| print_tables(&it))
    }
}

fn print_json(catalog: &Catalog, reader: Option<&CheckpointReader>) -> Result<()> {
    let report = Report {
        keep: catalog.keep,
        head: catalog.head,
        checkpoints: catalog.checkpoints.iter().cloned().map(CheckpointInfo::from).collect(),
        checkpoint: reader.map(|it| it.checkpoint().id),
        tables: reader.into_iter().flat_map(CheckpointReader::tables).map(TableReport::new).collect(),
    };
    say(one_line(&serde_json::to_string(&report)?))
}

fn print_checkpoints(catalog: &Catalog) -> Result<()> {
    let row = |it: &Checkpoint| {
        let mut metadata = one_line(it.label.metadata.as_deref().map_or("-", RawValue::get));
        if let Some((end, _)) = metadata.char_indices().nth(METADATA_CHARS) {
            metadata.replace_range(end.., "...");
        }
        let head = if catalog.head == Some(it.id) { " (head)" } else { "" };
        [format!("{}{head}", it.id), it.label.name.as_deref().unwrap_or("-").into(), date(it.time), metadata]
    };
    columns(["CHECKPOINT", "NAME", "TIME", "METADATA"], catalog.checkpoints.iter().map(row))
}

fn print_tables(reader: &CheckpointReader) -> Result<()> {
    let row = |it: TableReport| {
        let settings = serde_json::json!(it.settings);
        let word = |value: &serde_json::Value| value.as_str().unwrap_or("?").to_owned();
        [
            it.name.into(),
            it.width.to_string(),
            word(&settings["dtype"]),
            word(&settings["optimizer"]["kind"]),
            it.rows.to_string(),
            it.steps.to_string(),
            it.live_bytes.to_string(),
        ]
    };
    say("")?;
    say(format!("Tables of checkpoint {}:", reader.checkpoint().id))?;
    let titles = ["TABLE", "WIDTH", "DTYPE", "OPTIMIZER", "ROWS", "STEPS", "LIVE BYTES"];
    columns(titles, reader.tables().map(TableReport::new).map(row))
}

impl<'a> TableReport<'a> {
    fn new(table: SavedTableReader<'a>) -> Self {
        let (it, rows, live_bytes) = (table.description(), table.row_count(), table.live_bytes());
        Self {
            name: &it.name,
            width: it.width,
            rows,
            steps: it.steps,
            lr: it.schema.lr,
            live_bytes,
            settings: it.schema.settings,
        }
    }
}

/// Metadata is kept as it was written. JSON has these characters only between its tokens.
fn one_line(json: &str) -> String {
    json.replace(['\n', '\r', '\t'], " ")
}

fn date(seconds: f64) -> String {
    const YEAR_10000: f64 = 253_402_300_800.0;
    if !(0.0..YEAR_10000).contains(&seconds) {
        return format!("{seconds:e}");
    }
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds as u64)).to_string()
}
