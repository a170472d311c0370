//! A store's files that are somewhere else, as a disk that can only be read.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use recore_common::Result;

use super::{Disk, File, Lease, Lock, OpenMode};

/// Its errors reach the store's caller as they are.
pub trait RemoteDirectory: Send + Sync + 'static {
    /// For messages.
    fn path(&self) -> &Path;
    fn names(&self) -> Result<Vec<String>>;
    /// `None` if there is no such file. It is asked each time that one is opened.
    fn size(&self, name: &str) -> Result<Option<u64>>;
    /// Fills the buffer, which is not empty and ends within that size.
    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

pub struct RemoteDisk(Arc<dyn RemoteDirectory>);

struct RemoteFile {
    directory: Arc<dyn RemoteDirectory>,
    name: String,
    size: u64,
}

impl RemoteDisk {
    pub fn of(directory: impl RemoteDirectory) -> Arc<dyn Disk> {
        Arc::new(Self(Arc::new(directory)))
    }
}

fn read_only<T>() -> io::Result<T> {
    Err(ErrorKind::ReadOnlyFilesystem.into())
}

impl Disk for RemoteDisk {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn make(&self) -> io::Result<()> {
        read_only()
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.0.names().map_err(io::Error::other)
    }

    fn open(&self, name: &str, access: OpenMode) -> io::Result<Arc<dyn File>> {
        let OpenMode::Read { .. } = access else { return read_only() };
        let size = self.0.size(name).map_err(io::Error::other)?.ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(RemoteFile { directory: self.0.clone(), name: name.into(), size }))
    }

    fn scratch(&self) -> io::Result<Arc<dyn File>> {
        read_only()
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        read_only()
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }

    fn free_bytes(&self) -> u64 {
        0
    }

    fn total_bytes(&self) -> u64 {
        0
    }

    /// It has no writer to keep out.
    fn lock(&self, _: &str, _: Lock) -> io::Result<Option<Lease>> {
        Ok(Some(Box::new(())))
    }
}

impl File for RemoteFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if len > 0 {
            self.directory.read(&self.name, offset, &mut buffer[..len]).map_err(io::Error::other)?;
        }
        Ok(len)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        read_only()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn allocate(&self, _: Range<u64>) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }
}

/// Whether it starts with a scheme, such as `s3://`.
pub fn is_url(path: impl AsRef<Path>) -> bool {
    let scheme = path.as_ref().to_str().and_then(|it| it.split_once("://")).map_or("", |it| it.0);
    !scheme.is_empty() && scheme.bytes().all(|it| it.is_ascii_alphanumeric())
}

/// What a cluster's URL begins with.
pub const CLUSTER_SCHEME: &str = "etcd://";

/// Whether it is servers' addresses or a cluster's URL. A directory that has a colon must start with a slash or a dot.
pub fn names_servers(text: &str) -> bool {
    text.starts_with(CLUSTER_SCHEME) || text.contains(':') && !text.starts_with(['/', '.']) && !is_url(text)
}
