//! `recore checkpoint`, `checkpoints` and `rollback`.

use anyhow::Result;
use clap::Args;
use recore_engine::{Catalog, Checkpoint, CheckpointInfo, Checkpoints, Label};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::servers::Servers;
use crate::terminal::{columns, date, say, spinner};

/// Longer metadata is cut short, except in JSON.
const METADATA_CHARS: usize = 60;

#[derive(Args)]
pub struct Take {
    /// A checkpoint with a name stays until it is dropped, or another takes the name
    #[arg(long)]
    name: Option<String>,
    /// Kept with the checkpoint
    #[arg(long, value_name = "JSON")]
    metadata: Option<String>,
    /// Print the checkpoint as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Args)]
pub struct List {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Args)]
pub struct Rollback {
    /// The checkpoint's id or name. Every change since the last checkpoint is lost
    #[arg(long, value_name = "C")]
    to: String,
    /// Print the checkpoint as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Serialize)]
pub struct Listing {
    keep: u32,
    head: Option<u64>,
    checkpoints: Vec<CheckpointInfo>,
}

impl Take {
    pub fn run(self) -> Result<()> {
        let label = Label::new(self.name.as_deref(), self.metadata.as_deref())?;
        let (client, spinner, mut taken) = (self.servers.attach()?, spinner("saving"), None);
        client.take(label, &mut |checkpoint| taken = Some(checkpoint))?;
        drop(spinner);
        report("Took", taken.expect("it has begun"), self.json)
    }
}

impl List {
    pub fn run(self) -> Result<()> {
        match self.servers.attach()?.catalog()? {
            catalog if self.json => print_json(&Listing::of(&catalog)),
            catalog if catalog.checkpoints.is_empty() => say("The store has no checkpoint yet."),
            catalog => print_list(&catalog),
        }
    }
}

impl Rollback {
    pub fn run(self) -> Result<()> {
        let (client, spinner) = (self.servers.attach()?, spinner("rolling back"));
        let checkpoint = client.catalog()?.find(&self.to)?.clone();
        client.roll_back(&checkpoint.uid)?;
        drop(spinner);
        report("Rolled back to", checkpoint, self.json)
    }
}

impl Listing {
    pub fn of(catalog: &Catalog) -> Self {
        let checkpoints = catalog.checkpoints.iter().cloned().map(CheckpointInfo::from).collect();
        Self { keep: catalog.keep, head: catalog.head, checkpoints }
    }
}

fn report(verb: &str, checkpoint: Checkpoint, as_json: bool) -> Result<()> {
    let line = format!("{verb} checkpoint {}.", checkpoint.id);
    if as_json { print_json(&CheckpointInfo::from(checkpoint)) } else { say(line) }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    say(one_line(&serde_json::to_string(value)?))
}

pub fn print_list(catalog: &Catalog) -> Result<()> {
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

/// Metadata is kept as it was written. JSON has these characters only between its tokens.
fn one_line(json: &str) -> String {
    json.replace(['\n', '\r', '\t'], " ")
}
