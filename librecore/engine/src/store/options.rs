//! How a store is opened.

use std::sync::Arc;
use std::time::Duration;

use recore_common::{Result, Workers, error, require};
use serde::Deserialize;
use serde_json::Value;

use crate::{Directory, Engine, Kernels, LocalDisk, check_not_of_shards};

/// As `recore_store_open` describes them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    threads: Option<usize>,
    /// Bytes, or text such as "8GiB".
    memory: Option<Value>,
    /// The store's directory.
    pub path: Option<String>,
    read_only: bool,
    create: Option<bool>,
    /// An id, a name or a uid to open at.
    pub checkpoint: Option<Value>,
    /// How many of the newest checkpoints stay.
    pub keep: Option<u32>,
    index: IndexPlace,
    /// Seconds between a reader's looks for a new checkpoint; zero for none.
    follow: Option<f64>,
    /// Whether the directory may be one shard of several.
    #[serde(skip)]
    pub as_shard: bool,
    /// As `Directory::loads_nothing`.
    #[serde(skip)]
    pub loads_nothing: bool,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum IndexPlace {
    #[default]
    Memory,
    Ssd,
}

impl Options {
    /// The most that one call uses.
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(recore_common::cores)
    }

    pub(super) fn engine(&self, workers: Arc<Workers>) -> Result<Engine> {
        let kernels = Kernels::chosen()?;
        let memory = self.memory.as_ref().map(|size| parse_bytes("memory", size)).transpose()?;
        match self.directory()? {
            Some(directory) => Engine::open(workers, memory, kernels, directory),
            None => Ok(Engine::new(workers, memory, kernels)),
        }
    }

    fn directory(&self) -> Result<Option<Directory>> {
        let Self { read_only, keep, as_shard, loads_nothing, .. } = *self;
        let (create, index_on_ssd) = (self.create.unwrap_or(true), self.index == IndexPlace::Ssd);
        let checkpoint =
            self.checkpoint.as_ref().map(|it| it.as_str().map_or_else(|| it.to_string(), Into::into));
        let Some(path) = &self.path else {
            require!(
                !read_only && create && checkpoint.is_none() && keep.is_none() && !index_on_ssd,
                "read_only, create, checkpoint, keep and index are for a store with a path"
            );
            return Ok(None);
        };
        require!(!path.is_empty() && !path.contains('\0'), "a store's path must not be empty or hold NUL");
        let port = path.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        require!(
            port.is_none() || path.contains('/'),
            "{path:?} looks like an address: connect to a server, or start a directory like it with ./"
        );
        check_not_of_shards(path.as_ref())?;
        let disk = LocalDisk::new(path);
        Ok(Some(Directory {
            disk,
            read_only,
            create,
            checkpoint,
            keep,
            index_on_ssd,
            as_shard,
            loads_nothing,
        }))
    }

    /// How often the store moves to the newest checkpoint by itself, if it does.
    pub(super) fn follow(&self) -> Result<Option<Duration>> {
        let follows = self.read_only;
        let seconds = self.follow.unwrap_or(if follows { 1.0 } else { 0.0 });
        require!((0.0..=1e9).contains(&seconds), "follow must be from 0 to 1e9 seconds; got {seconds}");
        require!(follows || seconds == 0.0, "follow is for a read-only store");
        Ok((seconds > 0.0).then(|| Duration::from_secs_f64(seconds)))
    }
}

/// A number, or text such as "8GiB". Errors call it `what`.
pub fn parse_bytes(what: &str, size: &Value) -> Result<u64> {
    let bytes = size.as_u64().or_else(|| parse_size::parse_size(size.as_str()?.trim()).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| {
        error!(
            InvalidArgument,
            "{what} must be a positive whole number of bytes, or a size like \"8GiB\"; got {size}"
        )
    })
}
