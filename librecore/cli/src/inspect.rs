//! `recore inspect`.

use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use recore_engine::{
    Backend, CheckpointReader, Description, SavedTableReader, Settings, ShardId, TableHandle,
};
use recore_frozen::FrozenStore;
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
struct Report {
    #[serde(flatten)]
    listing: Listing,
    /// The one that `tables` are from.
    checkpoint: Option<u64>,
    tables: Vec<TableReport>,
}

#[derive(Serialize)]
struct TableReport {
    name: String,
    width: usize,
    rows: u64,
    steps: u64,
    lr: f64,
    live_bytes: u64,
    settings: Settings,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        if let Some(frozen) = self.store.frozen()? {
            return self.show_frozen(&frozen);
        }
        let catalog = self.store.catalog()?;
        let has_one = catalog.head.is_some() || self.store.checkpoint.is_some();
        let reader = has_one.then(|| self.store.reader()).transpose();
        if self.json {
            let reader = reader?;
            return print_json(&Report {
                listing: Listing::of(&catalog),
                checkpoint: reader.as_ref().map(|it| it.checkpoint().id),
                tables: reader.iter().flat_map(CheckpointReader::tables).map(TableReport::saved).collect(),
            });
        }
        if catalog.shard.as_ref().is_some_and(|shard| shard.in_cluster) {
            say("This is one server's part of a cluster. For the whole, give the cluster's URL.")?;
        } else if let Some(ShardId { index, count: count @ 2.. }) =
            catalog.shard.as_ref().map(|shard| shard.id)
        {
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
        let Some(reader) = reader? else { return say("The store has no checkpoint yet.") };
        say("")?;
        say(format!("Tables of checkpoint {}:", reader.checkpoint().id))?;
        print_tables(reader.tables().map(TableReport::saved).collect(), true)
    }

    fn show_frozen(&self, frozen: &FrozenStore) -> Result<()> {
        let report = |table: Arc<TableHandle>| {
            let stats = frozen.table_stats(&table)?;
            Ok(TableReport::new(&table.describe_without_rows(), stats.rows, stats.cold_bytes))
        };
        let tables = frozen.tables().all().into_iter().map(report).collect::<Result<Vec<_>>>()?;
        let about = frozen.stats()?.remove("frozen").unwrap_or_default();
        if self.json {
            return print_json(&serde_json::json!({"frozen": about, "tables": tables}));
        }
        let source =
            about["checkpoint"]["id"].as_u64().map_or(String::new(), |id| format!(", from checkpoint {id}"));
        say(format!("This is a frozen file of {} bytes{source}.", about["bytes"]))?;
        print_tables(tables, false)
    }
}

fn print_tables(tables: Vec<TableReport>, can_train: bool) -> Result<()> {
    let row = |it: TableReport| {
        let settings = serde_json::json!(it.settings);
        let word = |value: &serde_json::Value| value.as_str().unwrap_or("?").to_owned();
        [
            it.name,
            it.width.to_string(),
            word(&settings["dtype"]),
            if can_train { word(&settings["optimizer"]["kind"]) } else { "none".into() },
            it.rows.to_string(),
            it.steps.to_string(),
            it.live_bytes.to_string(),
        ]
    };
    let titles = ["TABLE", "WIDTH", "DTYPE", "OPTIMIZER", "ROWS", "STEPS", "LIVE BYTES"];
    columns(titles, tables.into_iter().map(row))
}

impl TableReport {
    fn saved(table: SavedTableReader) -> Self {
        Self::new(table.description(), table.row_count(), table.live_bytes())
    }

    fn new(it: &Description, rows: u64, live_bytes: u64) -> Self {
        Self {
            name: it.name.clone(),
            width: it.width,
            rows,
            steps: it.steps,
            lr: it.schema.lr,
            live_bytes,
            settings: it.schema.settings,
        }
    }
}
