//! What the text of a source or a destination names: a directory, a file, an S3 URL, or servers.

use std::path::Path;
use std::sync::Arc;

use recore_common::{Error, Result, error, require};
use recore_engine::{CheckpointReader, Disk, is_url, names_servers};
use recore_frozen::{Contents, Freezer};
use serde_json::Value;

pub enum Location {
    /// Or a URL.
    Path(String),
    Servers(Value),
}

impl Location {
    /// Addresses have commas between them.
    pub fn parse(text: &str) -> Self {
        match names_servers(text) {
            true => Self::Servers(text.split(',').map(str::trim).collect()),
            false => Self::Path(text.into()),
        }
    }

    /// From text, or from a list of addresses.
    pub fn of(source: Value) -> Result<Self> {
        require!(
            source.is_string() || source.is_array(),
            "source must be a directory, or servers' addresses; got {source}"
        );
        Ok(source.as_str().map(Self::parse).unwrap_or(Self::Servers(source)))
    }
}

#[allow(dead_code, reason = "a full build misses none")]
pub fn missing_feature(name: &str) -> Error {
    error!(Unavailable, "this librecore was built without the Cargo feature {name:?}; rebuild it with that")
}

/// A store's directory, to read.
pub fn disk(path: &Path) -> Result<Arc<dyn Disk>> {
    require!(
        !path.as_os_str().is_empty() && !path.to_string_lossy().contains('\0'),
        "a store's path must not be empty or hold NUL"
    );
    if is_url(path) { s3::disk(path) } else { Ok(recore_engine::LocalDisk::new(path)) }
}

/// The frozen file that is there, unless that is a directory, or nothing. One in S3 is downloaded.
pub fn frozen_file(path: &str) -> Result<Option<Contents>> {
    if is_url(path) {
        return s3::fetch(path)?.map(|file| Contents::map(file, path)).transpose();
    }
    Path::new(path).is_file().then(|| Contents::open(path)).transpose()
}

/// Returns its rows.
pub fn write_frozen(freezer: &Freezer, path: &str) -> Result<u64> {
    if is_url(path) { s3::write_frozen(freezer, path) } else { freezer.write_file(path) }
}

pub use s3::copy_checkpoint as upload_checkpoint;

#[cfg(feature = "s3")]
mod s3 {
    use super::*;
    use recore_s3::Location;

    pub use recore_s3::disk;

    pub fn fetch(url: &str) -> Result<Option<std::fs::File>> {
        let object = Location::parse(url)?;
        object.size()?.map(|_| recore_s3::fetch(&object, |_| ())).transpose()
    }

    pub fn write_frozen(freezer: &Freezer, url: &str) -> Result<u64> {
        recore_s3::upload(&Location::parse(url)?, |object| freezer.write(object, url, &std::env::temp_dir()))
    }

    pub fn copy_checkpoint(reader: CheckpointReader, url: &str) -> Result<()> {
        recore_s3::copy_checkpoint(reader, &Location::parse(url)?, |_, _| ()).map(drop)
    }
}

#[cfg(not(feature = "s3"))]
mod s3 {
    use super::*;

    pub fn disk(_: &Path) -> Result<Arc<dyn Disk>> {
        Err(missing_feature("s3"))
    }

    pub fn fetch(_: &str) -> Result<Option<std::fs::File>> {
        Err(missing_feature("s3"))
    }

    pub fn write_frozen(_: &Freezer, _: &str) -> Result<u64> {
        Err(missing_feature("s3"))
    }

    pub fn copy_checkpoint(_: CheckpointReader, _: &str) -> Result<()> {
        Err(missing_feature("s3"))
    }
}
