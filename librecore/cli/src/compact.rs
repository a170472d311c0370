//! `recore compact`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::{Args, value_parser};
use recore_engine::Backend;

use crate::store::WriteArgs;
use crate::terminal::{say, spinner};

#[derive(Args)]
pub struct Compact {
    #[command(flatten)]
    store: WriteArgs,
    /// From now on, keep this many of the newest checkpoints, besides the named ones and the head
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    keep: Option<u32>,
}

impl Compact {
    pub fn run(self) -> Result<()> {
        // Opening already removes files, so they are measured first.
        let (before, spinner) = (size(&self.store.path), spinner("compacting"));
        let engine = self.store.open(false, self.keep)?;
        engine.checkpoints()?.compact()?;
        engine.close(false)?;
        drop(spinner);
        say(format!("Compacted from {before} bytes to {} bytes.", size(&self.store.path)))
    }
}

fn size(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.metadata().ok()).filter(|it| it.is_file()).map(|it| it.len()).sum()
}
