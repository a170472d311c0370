//! Opening stores.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use recore_common::{Result, Workers, require};
use recore_engine::{
    Catalog, CheckpointReader, DirectoryOptions, Engine, Exec, LocalDisk, check_not_of_shards,
};

use crate::servers::is_list_of_addresses;

/// About the most bytes of rows that are held at a time.
pub const CHUNK_BYTES: usize = 4 << 20;

/// A store to read. It may have a writer.
#[derive(Args)]
pub struct ReadArgs {
    /// The store's directory
    pub path: PathBuf,
    /// A checkpoint's id or name
    #[arg(long, value_name = "C")]
    pub checkpoint: Option<String>,
}

impl ReadArgs {
    pub fn catalog(&self) -> Result<Catalog> {
        require!(
            self.path.exists() || !self.path.to_str().is_some_and(is_list_of_addresses),
            "this takes a directory; for servers, use `recore status` or `recore checkpoints`"
        );
        check_not_of_shards(&self.path)?;
        CheckpointReader::list(LocalDisk::new(&self.path))
    }

    /// As `reader`, for work that would silently miss other shards' rows, or those in a stopped writer's log.
    pub fn unsharded_reader(&self) -> Result<CheckpointReader> {
        self.catalog()?.check_unsharded(self.path.display())?;
        require!(
            self.checkpoint.is_some() || !CheckpointReader::has_logged_changes(LocalDisk::new(&self.path)),
            "{} has changes that are only in its log; `recore compact` saves them, or --checkpoint leaves them out",
            self.path.display()
        );
        self.reader()
    }

    /// The checkpoint that was asked for, or else the head.
    pub fn reader(&self) -> Result<CheckpointReader> {
        CheckpointReader::open(LocalDisk::new(&self.path), self.checkpoint.as_deref())
    }
}

/// A store to change.
#[derive(Args)]
pub struct WriteArgs {
    /// The store's directory
    pub path: PathBuf,
    /// The memory budget for rows and index
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = budget)]
    pub memory: u64,
    /// Where the index of rows beyond the budget is kept
    #[arg(long, value_parser = ["memory", "ssd"], default_value = "memory")]
    index: String,
}

impl WriteArgs {
    pub fn open(&self, create: bool, keep: Option<u32>) -> Result<Engine> {
        check_not_of_shards(&self.path)?;
        let index_on_ssd = self.index == "ssd";
        let defaults = DirectoryOptions::new(LocalDisk::new(&self.path));
        Engine::new(
            exec()?,
            Some(self.memory),
            Some(DirectoryOptions { create, keep, index_on_ssd, ..defaults }),
        )
    }
}

/// An empty store without a directory.
pub fn in_memory() -> Result<Engine> {
    Engine::new(exec()?, None, None)
}

fn exec() -> Result<Exec> {
    // The disk sets the pace, so more would only take cores from a trainer.
    Workers::new(recore_common::cores().min(8)).map(Arc::new).and_then(Exec::new)
}

fn budget(size: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::parse_size(size.trim()).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("it must be a positive number of bytes, or a size like 8GiB")
}
