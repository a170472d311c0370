//! A file that gets its name only once it is complete.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use tempfile::{NamedTempFile, TempDir};

/// Dropping it leaves nothing behind.
pub struct Output {
    file: NamedTempFile,
    /// With its directory resolved, so that two spellings of it are equal.
    pub path: PathBuf,
    overwrites: bool,
}

impl Output {
    pub fn create(path: &Path, overwrites: bool) -> Result<Self> {
        let create = || {
            if fs::symlink_metadata(path).is_ok() {
                ensure!(path.is_file() || !path.exists(), "it is not a regular file");
                ensure!(overwrites, "it exists; pass --force to overwrite it");
            }
            let directory = directory(&std::path::absolute(path)?).canonicalize()?;
            let path = directory.join(path.file_name().context("it is not a file's name")?);
            // The umask then decides, as for any new file.
            let mode = Permissions::from_mode(0o666);
            let mut builder = tempfile::Builder::new();
            let file =
                builder.prefix("recore-").suffix(".partial").permissions(mode).tempfile_in(directory)?;
            Ok(Self { file, path, overwrites })
        };
        create().with_context(|| cannot_write(path))
    }

    /// A temporary directory beside it.
    pub fn scratch_directory(&self) -> Result<TempDir> {
        let made =
            tempfile::Builder::new().prefix("recore-").suffix(".partial").tempdir_in(directory(&self.path));
        made.with_context(|| cannot_write(&self.path))
    }

    /// Refuses at once what would fill the disk and then fail.
    pub fn check_space(&self, bytes: u128) -> Result<()> {
        // Some network file systems report no size at all.
        let disk = rustix::fs::fstatvfs(&self.file).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        ensure!(
            bytes <= free.min(i64::MAX as u64).into(),
            "{}: it would take {bytes} bytes, and its disk has {} free",
            cannot_write(&self.path),
            HumanBytes(free)
        );
        Ok(())
    }

    pub fn write_at<T: bytemuck::Pod>(&self, values: &[T], offset: u64) -> Result<()> {
        const { assert!(cfg!(target_endian = "little"), "the files are little-endian") };
        let written = self.file.as_file().write_all_at(bytemuck::cast_slice(values), offset);
        written.with_context(|| cannot_write(&self.path))
    }

    /// Writes it from start to end.
    pub fn stream(&self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        write(self.file.as_file()).with_context(|| cannot_write(&self.path))
    }

    /// Names none of the files until all are on disk.
    pub fn finish(all: Vec<Self>) -> Result<()> {
        for output in &all {
            output.file.as_file().sync_all().with_context(|| cannot_write(&output.path))?;
        }
        all.into_iter().try_for_each(|Self { file, path, overwrites }| {
            let named = if overwrites { file.persist(&path) } else { file.persist_noclobber(&path) };
            let synced = named.map_err(|it| it.error).and_then(|_| File::open(directory(&path))?.sync_all());
            synced.with_context(|| cannot_write(&path))
        })
    }
}

fn directory(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
