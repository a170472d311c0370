//! `recore copy`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use recore_engine::{CheckpointReader, Checkpoints, LocalDisk, StoreBuilder};

use crate::servers::{AccessArgs, path_or_servers};
use crate::store::ReadArgs;
use crate::terminal::{say, spinner};

#[derive(Args)]
#[command(mut_args(path_or_servers))]
pub struct CopyCheckpoint {
    #[command(flatten)]
    store: ReadArgs,
    /// The new store's directory
    dest: PathBuf,
    #[command(flatten)]
    access: AccessArgs,
}

impl CopyCheckpoint {
    pub fn run(self) -> Result<()> {
        let (disk, spinner) = (|| LocalDisk::new(&self.dest), spinner("copying"));
        match self.access.attach(&self.store.path)? {
            Some(client) => client.copy(self.store.checkpoint.as_deref(), disk())?,
            None => StoreBuilder::copy(&self.store.unsharded_reader()?, disk())?,
        }
        drop(spinner);
        let id = CheckpointReader::list(disk())?.head.expect("the copy has a checkpoint");
        say(format!("Copied checkpoint {id} to {}.", self.dest.display()))
    }
}
