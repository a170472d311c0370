//! Opening stores.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use recore_common::{Result, Workers};
use recore_engine::{Catalog, Directory, Engine, Kernels, LocalDisk, Snapshot, check_not_of_shards};

/// A store to read. It may have a writer.
#[derive(Args)]
pub struct Reading {
    /// The store's directory
    pub path: PathBuf,
    /// A checkpoint's id or name
    #[arg(long, value_name = "C")]
    pub checkpoint: Option<String>,
}

impl Reading {
    pub fn catalog(&self) -> Result<Catalog> {
        check_not_of_shards(&self.path)?;
        Snapshot::list(LocalDisk::new(&self.path))
    }

    /// As `snapshot`, for work that would silently miss other shards' rows.
    pub fn whole_snapshot(&self) -> Result<Snapshot> {
        self.catalog()?.check_whole(self.path.display())?;
        self.snapshot()
    }

    /// The checkpoint that was asked for, or else the head.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::open(LocalDisk::new(&self.path), self.checkpoint.as_deref())
    }
}

/// A store to change.
#[derive(Args)]
pub struct Writing {
    /// The store's directory
    pub path: PathBuf,
    /// The memory budget for rows and index
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = budget)]
    pub memory: u64,
    /// Where the index of rows beyond the budget is kept
    #[arg(long, value_enum, default_value = "memory")]
    index: IndexPlace,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum IndexPlace {
    Memory,
    Ssd,
}

impl Writing {
    pub fn open(&self, create: bool, keep: Option<u32>) -> Result<Engine> {
        check_not_of_shards(&self.path)?;
        let index_on_ssd = self.index == IndexPlace::Ssd;
        let directory =
            Directory { create, keep, index_on_ssd, ..Directory::new(LocalDisk::new(&self.path)) };
        Engine::open(workers()?, Some(self.memory), Kernels::chosen()?, directory)
    }
}

/// An empty store without a directory.
pub fn in_memory() -> Result<Engine> {
    Ok(Engine::new(workers()?, None, Kernels::chosen()?))
}

fn workers() -> Result<Arc<Workers>> {
    // The disk sets the pace, so more would only take cores from a trainer.
    Workers::new(recore_common::cores().min(8)).map(Arc::new)
}

fn budget(size: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::parse_size(size.trim()).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("it must be a positive number of bytes, or a size like 8GiB")
}
