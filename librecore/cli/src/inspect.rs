//! `recore inspect`.

use anyhow::Result;
use clap::Args;
use recore_engine::{CheckpointReader, SavedTableReader, Settings, ShardId};
use serde::Serialize;

use crate::checkpoints::{Listing, print_json, print_list};
use crate::store::ReadArgs;
use crate::terminal::{columns, say};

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
    #[serde(flatten)]
    listing: Listing,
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
            let reader = reader?;
            return print_json(&Report {
                listing: Listing::of(&catalog),
                checkpoint: reader.as_ref().map(|it| it.checkpoint().id),
                tables: reader.iter().flat_map(CheckpointReader::tables).map(TableReport::new).collect(),
            });
        }
        if let Some(ShardId { index, count: count @ 2.. }) = catalog.shard.as_ref().map(|shard| shard.id) {
            let prepared =
                if catalog.prepared.is_empty() { "" } else { " It also has rows that it saved by itself." };
            say(format!("This is shard {index} of {count}.{prepared}"))?;
        }
        if catalog.log.is_some() {
            say("It has a log. What follows leaves out the changes that only that has.")?;
        }
        // The list comes even if the head is damaged: it shows what there is to roll back to.
        if catalog.head.is_some() {
            print_list(&catalog)?;
        }
        reader?.map_or_else(|| say("The store has no checkpoint yet."), |it| print_tables(&it))
    }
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
