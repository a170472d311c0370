//! A store with a directory: opening and closing it, and choosing among its checkpoints.

mod assembly;
mod repair;
mod restore;
mod save;
mod snapshot;
mod space;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Result, Workers, error, require};
use serde::Serialize;

use crate::home::Home;
use crate::storage::{History, Lease};
use crate::{Catalog, Checkpoint, Disk, Engine, IoStats, Kernels};

pub use assembly::Assembly;
pub use repair::{Repair, Repaired};
pub use snapshot::{Saved, SavedRows, Snapshot};

/// The most compaction that closing waits for.
const CLOSING_ROUNDS: usize = 64;

/// Where a store is kept, and how to open it.
pub struct Directory {
    /// Its files.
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
    /// Whether it may be one shard of several.
    pub as_shard: bool,
    /// Opens it with no tables, so that a store whose head is damaged can be rolled back.
    pub loads_nothing: bool,
}

impl Directory {
    /// To write, at the head.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            read_only: false,
            create: true,
            checkpoint: None,
            keep: None,
            index_on_ssd: false,
            as_shard: false,
            loads_nothing: false,
        }
    }
}

/// The checkpoint that a store was last equal to.
#[derive(Default)]
pub struct Current {
    checkpoint: Option<Checkpoint>,
    /// A reader's hold on its files.
    _lease: Option<Lease>,
}

/// The counters of a store with a directory.
#[derive(Clone, Debug, Serialize)]
pub struct DirectoryStats {
    /// The directory.
    pub path: String,
    /// Whether it was opened to read.
    pub read_only: bool,
    /// The id of the checkpoint that the store was last equal to.
    pub checkpoint: Option<u64>,
    /// Whether a call may have changed it since.
    pub changed: bool,
    /// The size of its files.
    pub disk_bytes: u64,
    /// With a budget: keys, repeats included, that calls found in memory.
    pub hits: u64,
    /// And those whose rows were cold.
    pub misses: u64,
    /// How it reaches its disk.
    #[serde(flatten)]
    pub io: IoStats,
}

impl Engine {
    /// Opens a store at a checkpoint. With `memory`, rows beyond that budget stay on disk.
    pub fn open(
        workers: Arc<Workers>,
        memory: Option<u64>,
        kernels: Kernels,
        directory: Directory,
    ) -> Result<Self> {
        let Directory { disk, read_only, create, checkpoint, keep, index_on_ssd, as_shard, loads_nothing } =
            directory;
        require!(keep != Some(0), "keep must be at least 1");
        require!(keep.is_none() || !read_only, "keep changes the store, so it needs a writer");
        require!(
            memory.is_some() || !index_on_ssd,
            "index=\"ssd\" needs a `memory` budget: without one, no row is cold"
        );
        let (history, existed) = match read_only {
            true => (History::open_to_read(disk)?, true),
            false => History::open_to_write(disk, create && checkpoint.is_none())?,
        };
        if !as_shard {
            history.catalog().check_whole(history.files.disk.path().display())?;
        }
        let loaded = if loads_nothing { None } else { history.load(checkpoint.as_deref())? };
        let catalog = history.catalog();
        let home = Home::new(memory, Some(history.files.clone()), index_on_ssd, read_only);
        let engine = Self { is_shard: as_shard, ..Self::with_home(workers, kernels, home, Some(history)) };
        loaded.map_or(Ok(()), |loaded| engine.switch_to(loaded, || Ok(())))?;

        let history = engine.history()?;
        // First, since it may give the room to change the catalog.
        history.sweep();
        if !read_only && (!existed || keep.is_some_and(|keep| keep != catalog.keep)) {
            engine.edit_catalog(|catalog| {
                catalog.keep = keep.unwrap_or(catalog.keep);
                catalog.trim(engine.current_checkpoint().map(|it| it.id));
                Ok(())
            })?;
        }
        if !read_only && !history.files.corrected.lock().unwrap().is_empty() {
            // It opens as it is, so a failure can wait for the next change.
            _ = history.mend_catalog();
        }
        if engine.is_tiered() {
            history.probe();
        }
        Ok(engine)
    }

    pub(crate) fn history(&self) -> Result<&History> {
        self.history.as_ref().ok_or_else(|| {
            error!(InvalidArgument, "the store is in memory only; open it with a path to have checkpoints")
        })
    }

    /// Fails unless the store can take a checkpoint.
    pub fn check_can_checkpoint(&self) -> Result<()> {
        self.history().and(self.check_writable())
    }

    /// The directory, if the store has one and may write to it.
    pub fn written_path(&self) -> Option<String> {
        let files = self.home.files.as_ref().filter(|_| !self.home.is_read_only)?;
        Some(files.disk.path().to_string_lossy().into_owned())
    }

    /// The checkpoints that are in the directory now.
    pub fn catalog(&self) -> Result<Catalog> {
        self.history()?.reread()
    }

    /// The checkpoint that the store was last equal to.
    pub fn current_checkpoint(&self) -> Option<Checkpoint> {
        self.current.lock().unwrap().checkpoint.clone()
    }

    /// `None` for a store in memory.
    pub fn directory_stats(&self) -> Option<DirectoryStats> {
        let files = self.home.files.as_ref()?;
        let checkpoint = self.current_checkpoint().as_ref().map(|checkpoint| checkpoint.id);
        Some(DirectoryStats {
            path: files.disk.path().to_string_lossy().into_owned(),
            read_only: self.home.is_read_only,
            checkpoint,
            changed: self.home.is_changed(),
            disk_bytes: files.disk_bytes(),
            hits: self.home.traffic.hits.load(Relaxed),
            misses: self.home.traffic.misses.load(Relaxed),
            io: files.stats(),
        })
    }

    /// Puts the store at the checkpoint with that id or name, between two calls. A writer loses the changes
    /// since its last checkpoint, and makes this one the head; later ones stay, until `keep` needs their place.
    pub fn roll_back(&self, which: &str) -> Result<()> {
        let (history, _alone) = (self.history()?, self.upkeep.lock().unwrap());
        self.check_open()?;
        self.catalog()?;
        let Some(loaded) = history.load(Some(which))? else { return Ok(()) };
        let head = Some(loaded.checkpoint.id);
        let set_head = |catalog: &mut Catalog| {
            catalog.head = head;
            Ok(())
        };
        self.switch_to(loaded, || if self.home.is_read_only { Ok(()) } else { history.change(set_head) })?;
        history.sweep();
        Ok(())
    }

    /// Moves a reader to the directory's head, between two calls, and says whether that was another
    /// checkpoint. If it cannot be read, the reader stays where it is.
    pub fn refresh(&self) -> Result<bool> {
        let (history, _alone) = (self.history()?, self.upkeep.lock().unwrap());
        require!(
            self.home.is_read_only,
            "only a store that was opened read-only has checkpoints to catch up with"
        );
        self.check_open()?;
        let file = |checkpoint: &Checkpoint| (checkpoint.manifest, checkpoint.checksum);
        let current = self.current_checkpoint();
        if history.reread()?.head().map(file) == current.as_ref().map(file) {
            return Ok(false);
        }
        let Some(loaded) = history.load(None)? else { return Ok(false) };
        let is_new = current.is_none_or(|it| it.uid != loaded.checkpoint.uid);
        self.switch_to(loaded, || Ok(())).map(|()| is_new)
    }

    /// Deletes a checkpoint. The head goes only if a new one has no room beside it, and then that is taken.
    pub fn drop_checkpoint(&self, which: &str) -> Result<()> {
        self.check_can_checkpoint()?;
        let (history, _alone) = (self.history()?, self.upkeep.lock().unwrap());
        self.check_open()?;
        let catalog = history.catalog();
        match catalog.find(which)? {
            head if Some(head.id) == catalog.head => self.replace_head(head),
            other => self.unlist(&other.uid),
        }
    }

    fn unlist(&self, uid: &str) -> Result<()> {
        self.edit_catalog(|catalog| {
            catalog.checkpoints.retain(|checkpoint| checkpoint.uid != uid);
            Ok(())
        })
    }

    /// Opens a checkpoint apart from the tables: the one with that id or name, or else the current one.
    pub fn snapshot(&self, which: Option<&str>) -> Result<Snapshot> {
        let current = self.current_checkpoint().map(|checkpoint| checkpoint.uid);
        self.catalog().and_then(|_| Snapshot::load(self.history()?, which.or(current.as_deref())))
    }

    /// Frees the tables, and lets the next writer in. If it `saves`, it first checkpoints any changes, and
    /// stays open if that fails.
    pub fn close(&self, saves: bool) -> Result<()> {
        self.is_closing.store(true, Relaxed);
        let (_alone, calls_have_ended) = (self.upkeep.lock().unwrap(), self.gate.write().unwrap());
        drop(calls_have_ended);
        if saves && self.check_can_checkpoint().is_ok() {
            // A process that is always brief would otherwise never compact.
            let rounds = if self.home.is_changed() { CLOSING_ROUNDS } else { 0 };
            (0..rounds).take_while(|_| self.compact_round() == Ok(true)).for_each(drop);
            self.save_or_mend().inspect_err(|_| self.is_closing.store(false, Relaxed))?;
        }
        let _between_calls = self.gate.write().unwrap();
        std::mem::take(&mut *self.tables.write().unwrap()).values().for_each(|table| table.destroy());
        *self.current.lock().unwrap() = Current::default();
        if let Some(history) = &self.history {
            history.sweep();
            history.close();
        }
        Ok(())
    }
}
