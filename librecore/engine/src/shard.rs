//! What a store needs in order to be one of several that share out the keys.

use std::path::{Path, PathBuf};

use recore_common::{Result, bail, error};
use serde::{Deserialize, Serialize};

use crate::index::mix;
use crate::storage::{Layout, Manifest, SavedTable};
use crate::{Catalog, Checkpoint, Description, Dropped, Engine, LocalDisk, Snapshot};

/// Keys fall into this many partitions, by a hash that never changes. Shards get whole partitions.
pub const PARTITIONS: usize = 1024;

pub(crate) fn partition(key: u64) -> usize {
    (mix(key) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// Which of `count` shards has the key. It never changes.
#[inline]
pub fn shard_of(key: u64, count: usize) -> usize {
    partition(key) * count / PARTITIONS
}

/// A store's place among shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// From 0.
    pub index: usize,
    /// At most `PARTITIONS`.
    pub count: usize,
}

impl Place {
    /// Of a store that has all the keys.
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// This shard's part of a limit on the whole.
    pub(crate) fn part_of(self, total: u64) -> u64 {
        (total + (self.count - 1 - self.index) as u64) / self.count as u64
    }
}

/// What the catalog of a server's directory has besides checkpoints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    /// Which keys it has.
    #[serde(flatten)]
    pub place: Place,
    /// The server's own, which change atomically with the checkpoints.
    pub notes: serde_json::Value,
}

/// Refuses the directory of a torchrun job, or of one set of its shards. Any store in it would be a stale one.
pub fn check_not_of_shards(path: &Path) -> Result<()> {
    let is_set =
        |set: &PathBuf| Snapshot::list(LocalDisk::new(set.join("0"))).is_ok_and(|it| it.shard.is_some());
    let itself = (!path.join("catalog").exists()).then(|| path.into());
    match itself.into_iter().chain([path.join("current")]).find(is_set) {
        None => Ok(()),
        Some(set) => Err(error!(
            InvalidArgument,
            "the rows of {} are in shards, {}/*; to open them as one store, join them with `recore reshard`",
            path.display(),
            set.display()
        )),
    }
}

impl Catalog {
    /// Fails if the store has only some of the keys. Errors call it `path`.
    pub fn check_whole(&self, path: impl std::fmt::Display) -> Result<()> {
        match self.shard.as_ref().map(|shard| shard.place) {
            Some(Place { index, count: count @ 2.. }) => Err(error!(
                InvalidArgument,
                "{path} is only shard {index} of {count}; serve it with the others, or join them with \
                 `recore reshard`"
            )),
            _ => Ok(()),
        }
    }

    /// Lists one that is set aside, as the newest. It ends no other, and becomes the head only if there is none.
    pub fn list_aside(&mut self, uid: &str) -> Result<()> {
        let Some(at) = self.aside.iter().position(|it| it.uid == uid) else {
            return self.find(uid).map(drop);
        };
        let new = self.aside.remove(at);
        (self.head, self.next_id) = (self.head.or(Some(new.id)), self.next_id.max(new.id.saturating_add(1)));
        self.checkpoints.push(new);
        Ok(())
    }

    /// Makes the list of checkpoints that of another shard, taking them from those listed or set aside here.
    pub fn follow(&mut self, leader: &Self) -> Result<()> {
        let own = |theirs: &Checkpoint| {
            let found = self.all().find(|own| own.uid == theirs.uid)?;
            Some(Checkpoint { manifest: found.manifest, checksum: found.checksum, ..theirs.clone() })
        };
        if let Some(head) = leader.head().filter(|head| own(head).is_none()) {
            bail!(Damaged, "its directory lacks checkpoint {}, the store's head", head.id);
        }
        self.checkpoints = leader.checkpoints.iter().filter_map(own).collect();
        self.aside.retain(|it| self.checkpoints.iter().all(|listed| listed.uid != it.uid));
        (self.head, self.keep, self.next_id) = (leader.head, leader.keep, leader.next_id);
        Ok(())
    }
}

impl Engine {
    /// From now on, its tables hold only this shard's part of their `max_rows`.
    pub fn set_place(&self, place: Place) {
        *self.place.lock().unwrap() = place;
    }

    pub(crate) fn place(&self) -> Place {
        *self.place.lock().unwrap()
    }

    /// Writes a checkpoint that shares the records of the one whose uid is `from`, and has `place` put it in the
    /// catalog. Those of `tables` that the other lacks are in it too, with no rows.
    pub fn restate(
        &self,
        from: Option<&str>,
        new: Checkpoint,
        tables: Vec<Description>,
        place: impl FnOnce(&mut Catalog, Checkpoint),
    ) -> Result<()> {
        let (history, _alone) = (self.history()?, self.upkeep.lock().unwrap());
        let loaded = from.map_or(Ok(None), |uid| history.load(Some(uid)))?;
        let mut manifest = loaded.map_or_else(Manifest::default, |loaded| loaded.manifest);
        for table in tables {
            table.check()?;
            if let Err(at) = manifest.tables.binary_search_by(|own| own.description.name.cmp(&table.name)) {
                let description = Description { dropped: Dropped::default(), ..table };
                let (rows, counters) = (Layout::default(), Layout::default());
                manifest.tables.insert(at, SavedTable { description, rows, counters });
            }
        }
        history.commit(&manifest, new, place).map(drop)
    }

    /// Replaces the catalog atomically, and removes the files that it no longer needs.
    pub fn edit_catalog(&self, edit: impl FnOnce(&mut Catalog) -> Result<()>) -> Result<()> {
        self.history()?.change(edit)?;
        self.history().map(|history| _ = history.sweep())
    }
}
