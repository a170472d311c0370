//! How a store is opened.

use std::sync::Arc;
use std::time::Duration;

use recore_common::{Result, bail, error, require};
use serde::Deserialize;
use serde_json::Value;

use super::{LogOptions, LogOwner, SyncMode};
use crate::storage::{Disk, LocalDisk, check_not_of_shards};

/// As `recore_store_open` describes them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    threads: Option<usize>,
    /// Bytes, or text such as "8GiB".
    pub(crate) memory: Option<Value>,
    /// The store's directory.
    pub path: Option<String>,
    read_only: bool,
    create: Option<bool>,
    /// An id, a name or a uid to open at.
    pub checkpoint: Option<Value>,
    /// How many of the newest checkpoints stay.
    pub keep: Option<u32>,
    pub(crate) index: IndexPlace,
    io: Io,
    /// Seconds between a reader's looks for a new checkpoint; zero for none.
    follow: Option<f64>,
    /// Whether mutations are logged. By default only a server's are.
    log: Option<bool>,
    sync: Option<SyncMode>,
    /// As `memory`.
    max_log: Option<Value>,
    /// As `DirectoryOptions::server`.
    #[serde(skip)]
    pub server: Option<Arc<dyn LogOwner>>,
    /// As `DirectoryOptions::skips_log`.
    #[serde(skip)]
    pub skips_log: bool,
    /// As `DirectoryOptions::loads_nothing`.
    #[serde(skip)]
    pub loads_nothing: bool,
    /// As `DirectoryOptions::in_cluster`.
    #[serde(skip)]
    pub in_cluster: bool,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum IndexPlace {
    #[default]
    Memory,
    Ssd,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Io {
    #[default]
    Auto,
    Nvme,
}

impl Options {
    /// The most that one call uses.
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(recore_common::cores)
    }

    pub(super) fn memory(&self) -> Result<Option<u64>> {
        self.memory.as_ref().map(|size| parse_bytes("memory", size)).transpose()
    }

    /// `None` if the store keeps no log.
    pub fn log(&self, is_server: bool) -> Result<Option<LogOptions>> {
        let (can_log, is_tuned) =
            (self.path.is_some() && !self.read_only, self.sync.is_some() || self.max_log.is_some());
        let is_on = self.log.unwrap_or(is_tuned || can_log && is_server);
        require!(
            can_log || !is_on,
            "log, sync and max_log are for a store with a path that is not read-only"
        );
        require!(is_on || !is_tuned, "sync and max_log are settings of the log, so they need it on");
        let max_bytes = self.max_log.as_ref().map(|size| parse_bytes("max_log", size)).transpose()?;
        Ok(is_on.then_some(LogOptions { sync: self.sync.unwrap_or_default(), max_bytes }))
    }

    pub(super) fn directory(&self) -> Result<Option<DirectoryOptions>> {
        let Self { read_only, keep, skips_log, loads_nothing, .. } = *self;
        let (log, server) = (self.log(self.server.is_some())?, self.server.clone());
        let (create, index_on_ssd) = (self.create.unwrap_or(true), self.index == IndexPlace::Ssd);
        let needs_nvme = self.io == Io::Nvme;
        let checkpoint =
            self.checkpoint.as_ref().map(|it| it.as_str().map_or_else(|| it.to_string(), Into::into));
        let Some(path) = &self.path else {
            let given = [
                ("read_only", read_only),
                ("create", !create),
                ("checkpoint", checkpoint.is_some()),
                ("keep", keep.is_some()),
                ("index", index_on_ssd),
                ("io", needs_nvme),
            ];
            if let Some((option, _)) = given.iter().find(|it| it.1) {
                bail!(InvalidArgument, "{option} is for a store with a path");
            }
            return Ok(None);
        };
        require!(!path.is_empty() && !path.contains('\0'), "a store's path must not be empty or hold NUL");
        let port = path.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        require!(
            port.is_none() || path.contains('/'),
            "{path:?} looks like an address: connect to a server, or start a directory like it with ./"
        );
        check_not_of_shards(path.as_ref())?;
        let base = DirectoryOptions {
            log,
            server,
            skips_log,
            loads_nothing,
            in_cluster: self.in_cluster,
            ..DirectoryOptions::new(LocalDisk::new(path))
        };
        Ok(Some(DirectoryOptions { read_only, create, checkpoint, keep, index_on_ssd, needs_nvme, ..base }))
    }

    /// How often the store moves to the newest checkpoint by itself, if it does.
    pub(super) fn follow_interval(&self) -> Result<Option<Duration>> {
        let follows = self.read_only;
        let seconds = self.follow.unwrap_or(if follows { 1.0 } else { 0.0 });
        require!((0.0..=1e9).contains(&seconds), "follow must be from 0 to 1e9 seconds; got {seconds}");
        require!(follows || seconds == 0.0, "follow is for a read-only store");
        Ok((seconds > 0.0).then(|| Duration::from_secs_f64(seconds)))
    }
}

/// Where a store is kept, and how to open it.
pub struct DirectoryOptions {
    pub disk: Arc<dyn Disk>,
    /// Any number of readers may have a directory open, beside one writer.
    pub read_only: bool,
    /// Whether a writer makes the store if there is none.
    pub create: bool,
    /// The checkpoint to open, by id or name, in place of the head, which stays what it is.
    pub checkpoint: Option<String>,
    /// Sets how many of the newest checkpoints are kept, from now on.
    pub keep: Option<u32>,
    /// Whether the index of cold rows is kept on disk.
    pub index_on_ssd: bool,
    /// Cold rows are read by NVMe passthrough, or else the store does not open.
    pub needs_nvme: bool,
    /// Set if mutations are to be logged. A log that is there already is replayed either way.
    pub log: Option<LogOptions>,
    /// The server that has it, if any. It may then be one shard of several.
    pub server: Option<Arc<dyn LogOwner>>,
    /// Opens it as if it had no log, as naming a `checkpoint` does. The log stays until the store is changed.
    pub skips_log: bool,
    /// Opens it with no tables, so that a store whose head is damaged can be rolled back.
    pub loads_nothing: bool,
    /// Tables then count each partition's rows, and give each its own share of `max_rows`. So what becomes of a row
    /// does not depend on which other partitions are here.
    pub in_cluster: bool,
}

impl DirectoryOptions {
    /// To write, at the head.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            read_only: false,
            create: true,
            checkpoint: None,
            keep: None,
            index_on_ssd: false,
            needs_nvme: false,
            log: None,
            server: None,
            skips_log: false,
            loads_nothing: false,
            in_cluster: false,
        }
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
