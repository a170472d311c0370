//! `recore copy`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use recore_engine::{LocalDisk, StoreBuilder};

use crate::store::Reading;
use crate::terminal::{say, spinner};

#[derive(Args)]
pub struct CopyCheckpoint {
    #[command(flatten)]
    store: Reading,
    /// The new store's directory
    dest: PathBuf,
}

impl CopyCheckpoint {
    pub fn run(self) -> Result<()> {
        let (snapshot, spinner) = (self.store.whole_snapshot()?, spinner("copying"));
        StoreBuilder::copy(&snapshot, LocalDisk::new(&self.dest))?;
        drop(spinner);
        say(format!("Copied checkpoint {} to {}.", snapshot.checkpoint().id, self.dest.display()))
    }
}
