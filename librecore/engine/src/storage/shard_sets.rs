//! Telling a store from a directory of shards.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use recore_common::{Result, error, require};

use super::{CheckpointReader, Disk, LocalDisk};

/// Refuses the directory of a torchrun job, or of one set of its shards. Any store in it would be a stale one.
pub fn check_not_of_shards(path: &Path) -> Result<()> {
    let is_set = |set: &PathBuf| {
        CheckpointReader::list(LocalDisk::new(set.join("0"))).is_ok_and(|it| it.shard.is_some())
    };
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

impl CheckpointReader {
    /// As `open`, for work that would silently miss other shards' rows, or those in a stopped writer's log.
    pub fn open_whole(disk: Arc<dyn Disk>, which: Option<&str>) -> Result<Self> {
        let path = disk.path().display();
        check_not_of_shards(disk.path())?;
        Self::list(disk.clone())?.check_unsharded(&path)?;
        require!(
            which.is_some() || !Self::has_logged_changes(disk.clone()),
            "{path} has changes that are only in its log; `recore compact` saves them, or naming a checkpoint leaves \
             them out"
        );
        Self::open(disk.clone(), which)
    }
}
