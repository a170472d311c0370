//! A file that gets its name only once it is complete.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use recore_common::error;
use recore_engine::is_url;
use recore_s3::Location;
use tempfile::NamedTempFile;

use crate::terminal::progress;

/// Dropping it leaves nothing behind.
pub struct Output {
    file: NamedTempFile,
    /// With its directory resolved, so that two spellings of it are equal.
    pub path: PathBuf,
    /// If the path is a URL, the file is uploaded there.
    object: Option<Location>,
    overwrites: bool,
}

impl Output {
    pub fn create(path: &Path, overwrites: bool) -> Result<Self> {
        let object = path.to_str().filter(|_| is_url(path)).map(Location::parse).transpose()?;
        check_is_free(path, object.as_ref(), overwrites)?;
        let create = || -> Result<Self> {
            if let Some(url) = object.as_ref().map(Location::url) {
                let file = NamedTempFile::with_prefix("recore-")
                    .context("cannot make a temporary file; set TMPDIR")?;
                return Ok(Self { file, path: url.into(), object, overwrites });
            }
            let directory = directory(&std::path::absolute(path)?).canonicalize()?;
            let path = directory.join(path.file_name().context("it is not a file's name")?);
            // The umask then decides, as for any new file.
            let mode = Permissions::from_mode(0o666);
            let mut builder = tempfile::Builder::new();
            let file =
                builder.prefix("recore-").suffix(".partial").permissions(mode).tempfile_in(directory)?;
            Ok(Self { file, path, object, overwrites })
        };
        create().with_context(|| cannot_write(path))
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

    /// For a writer whose errors are its own.
    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Names none of the files until all are on disk.
    pub fn finish(all: Vec<Self>) -> Result<()> {
        for output in all.iter().filter(|it| it.object.is_none()) {
            output.file.as_file().sync_all().with_context(|| cannot_write(&output.path))?;
        }
        all.into_iter().try_for_each(|Self { file, path, object, overwrites }| {
            if let Some(object) = object {
                return upload(file.as_file(), &object);
            }
            let named = if overwrites { file.persist(&path) } else { file.persist_noclobber(&path) };
            let synced = named.map_err(|it| it.error).and_then(|_| File::open(directory(&path))?.sync_all());
            synced.with_context(|| cannot_write(&path))
        })
    }
}

/// Fails if a file or an object is there that may not be replaced.
pub fn check_is_free(path: &Path, object: Option<&Location>, overwrites: bool) -> Result<()> {
    object.map(Location::check_fits_a_file).transpose()?;
    let exists = match object {
        Some(object) => !overwrites && object.size()?.is_some(),
        None => fs::symlink_metadata(path).is_ok(),
    };
    let is_regular = object.is_some() || path.is_file() || !path.exists();
    ensure!(is_regular, "{}: it is not a regular file", cannot_write(path));
    ensure!(overwrites || !exists, "{}: it exists; pass --force to overwrite it", cannot_write(path));
    Ok(())
}

/// From its start.
fn upload(mut file: &File, object: &Location) -> Result<()> {
    let bar = progress("uploading", file.metadata()?.len());
    file.rewind()?;
    let failed = |cause: io::Error| {
        cause.downcast().unwrap_or_else(|it| error!(Disk, "cannot read the file to upload: {it}"))
    };
    Ok(recore_s3::upload(object, |to| io::copy(&mut bar.wrap_read(file), to).map(drop).map_err(failed))?)
}

fn directory(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
