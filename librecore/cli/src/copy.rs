//! `recore copy`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use recore_engine::{LocalDisk, StoreBuilder};

use crate::store::ReadArgs;
use crate::terminal::{say, spinner};

#[derive(Args)]
pub struct CopyCheckpoint {
    #[command(flatten)]
    store: ReadArgs,
    /// The new store's directory
    dest: PathBuf,
}

impl CopyCheckpoint {
    pub fn run(self) -> Result<()> {
        let (reader, spinner) = (self.store.unsharded_reader()?, spinner("copying"));
        StoreBuilder::copy(&reader, LocalDisk::new(&self.dest))?;
        drop(spinner);
        say(format!("Copied checkpoint {} to {}.", reader.checkpoint().id, self.dest.display()))
    }
}
