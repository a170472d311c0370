//! Where a follower with a budget keeps its cold rows.

use std::fs;
use std::path::PathBuf;

use recore_common::{Result, error};
use tempfile::TempDir;

use crate::storage::{Disk, LOCK_FILE, LocalDisk, Lock};

const PREFIX: &str = "recore-follower-";

/// It is removed when this is dropped.
pub struct SpillDirectory(TempDir);

impl SpillDirectory {
    /// Within `parent`, or else the system's directory for temporary files. It first removes those that killed
    /// followers have left there: they have a catalog, and nobody has their lock.
    pub fn create(parent: Option<PathBuf>) -> Result<Self> {
        let parent = parent.unwrap_or_else(std::env::temp_dir);
        let siblings = fs::read_dir(&parent).into_iter().flatten().flatten();
        for path in
            siblings.filter(|it| it.file_name().to_string_lossy().starts_with(PREFIX)).map(|it| it.path())
        {
            if path.join("catalog").exists()
                && matches!(LocalDisk::new(&path).lock(LOCK_FILE, Lock::Exclusive), Ok(Some(_)))
            {
                _ = fs::remove_dir_all(path);
            }
        }
        let made = fs::create_dir_all(&parent).and_then(|()| TempDir::with_prefix_in(PREFIX, &parent));
        made.map(Self)
            .map_err(|cause| error!(Disk, "cannot make a directory in {}: {cause}", parent.display()))
    }

    pub fn path(&self) -> String {
        self.0.path().to_string_lossy().into_owned()
    }
}
