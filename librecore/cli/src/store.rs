//! Opening stores.

use std::cell::OnceCell;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use recore_cluster::Client;
use recore_common::{Result, Workers, error, require};
use recore_engine::{
    Backend, Catalog, CheckpointReader, Checkpoints, DirectoryOptions, Disk, Engine, Exec, LocalDisk,
    check_not_of_shards, is_url, names_servers,
};
use recore_frozen::{Contents, FrozenStore, RowSource};
use recore_s3::Location;

use crate::terminal::progress;

/// About the most bytes of rows that are held at a time.
pub const CHUNK_BYTES: usize = 4 << 20;

/// A store to read. It may have a writer.
#[derive(Args)]
pub struct ReadArgs {
    /// The store's directory, a frozen file, or an s3:// URL
    pub path: PathBuf,
    /// A checkpoint's id or name
    #[arg(long, value_name = "C")]
    pub checkpoint: Option<String>,
    #[arg(skip)]
    disk: OnceCell<Arc<dyn Disk>>,
}

/// Where a command's rows come from.
pub enum Opened {
    Checkpoint(Box<CheckpointReader>),
    Store(Box<dyn Backend>),
}

impl Opened {
    pub fn rows(&self) -> RowSource<'_> {
        match self {
            Self::Checkpoint(reader) => RowSource::Checkpoint(reader),
            Self::Store(store) => RowSource::Store(&**store),
        }
    }

    pub fn checkpoint(&self) -> Option<u64> {
        if let Self::Checkpoint(reader) = self { Some(reader.checkpoint().id) } else { None }
    }

    /// For a sentence about its rows.
    pub fn of_checkpoint(&self) -> String {
        self.checkpoint().map_or(String::new(), |id| format!(" of checkpoint {id}"))
    }
}

impl ReadArgs {
    pub fn disk(&self) -> Result<Arc<dyn Disk>> {
        let disk = self.disk.get().cloned().map_or_else(|| recore_s3::disk(&self.path), Ok)?;
        Ok(self.disk.get_or_init(|| disk).clone())
    }

    pub fn catalog(&self) -> Result<Catalog> {
        require!(
            self.path.exists() || !self.path.to_str().is_some_and(names_servers),
            "this takes a directory; for servers, use `recore status` or `recore checkpoints`"
        );
        check_not_of_shards(&self.path)?;
        CheckpointReader::list(self.disk()?)
    }

    /// The checkpoint that was asked for, or else the head. It may be only a shard's part.
    pub fn reader(&self) -> Result<CheckpointReader> {
        CheckpointReader::open(self.disk()?, self.checkpoint.as_deref())
    }

    /// All of that checkpoint: from the servers, if the path is theirs.
    pub fn whole_reader(&self, servers: Option<&Client>) -> Result<CheckpointReader> {
        match servers {
            Some(client) => client.open(self.checkpoint.as_deref()),
            None => CheckpointReader::open_whole(self.disk()?, self.checkpoint.as_deref()),
        }
    }

    /// The file, unless the path is a directory or a prefix. One in S3 is downloaded.
    pub fn file(&self) -> Result<Option<File>> {
        let name = self.path.to_string_lossy();
        let file = if is_url(&self.path) && !names_servers(&name) {
            let object = Location::parse(&name)?;
            let bar = object.size()?.map(|size| progress("downloading", size));
            bar.map(|bar| recore_s3::fetch(&object, |bytes| bar.inc(bytes))).transpose()?
        } else {
            let opened = self.path.is_file().then(|| File::open(&self.path)).transpose();
            opened.map_err(|cause| error!(Disk, "cannot read {name}: {cause}"))?
        };
        require!(file.is_none() || self.checkpoint.is_none(), "{name} is a file, and so has no checkpoints");
        Ok(file)
    }

    pub fn map(&self, file: File) -> Result<FrozenStore> {
        FrozenStore::open(Contents::map(file, &self.path.to_string_lossy())?, exec()?)
    }

    pub fn frozen(&self) -> Result<Option<FrozenStore>> {
        self.file()?.map(|file| self.map(file)).transpose()
    }

    /// A frozen file, or else as `whole_reader`.
    pub fn open(&self, servers: Option<&Client>) -> Result<Opened> {
        match self.frozen()? {
            Some(frozen) => Ok(Opened::Store(Box::new(frozen))),
            None => Ok(Opened::Checkpoint(Box::new(self.whole_reader(servers)?))),
        }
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
