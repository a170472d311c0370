//! All that a store asks of a file system. Tests put one here that fills up and loses power.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

/// Why a file is opened. `direct` asks to bypass the kernel's cache, where that is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Read {
        direct: bool,
    },
    /// Makes the file, or empties it.
    Create,
    /// Opens a file that exists, to write to it.
    Amend {
        direct: bool,
    },
}

/// A kind of lock on a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    Shared,
    Exclusive,
}

/// A lock, held until this is dropped or the process ends.
pub type Lease = Box<dyn Send + Sync>;

/// One directory. New, renamed and removed names last through a power loss only after `sync`.
pub trait Disk: Send + Sync {
    /// For messages.
    fn path(&self) -> &Path;
    /// Makes the directory and its parents, if they are missing.
    fn make(&self) -> io::Result<()>;
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str, access: OpenMode) -> io::Result<Arc<dyn File>>;
    /// A file without a name, which goes when it is dropped.
    fn scratch(&self) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// A hint: a quota may refuse less, and some file systems take more.
    fn free_bytes(&self) -> u64;
    fn total_bytes(&self) -> u64;
    /// `None` if another lock on the file rules this one out.
    fn lock(&self, name: &str, lock: Lock) -> io::Result<Option<Lease>>;
}

/// An open file. Its bytes and size last through a power loss only after `sync`.
pub trait File: Send + Sync {
    /// Reads less than the whole buffer only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Takes space for these bytes, whose values do not matter.
    fn allocate(&self, bytes: Range<u64>) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    /// Writes all the pieces, one after another.
    fn write_vectored_at(&self, pieces: &mut [IoSlice], offset: u64) -> io::Result<()> {
        self.write_at(&Vec::from_iter(pieces.iter().map(|piece| &piece[..])).concat(), offset)
    }

    /// Hints that the bytes before `end` need not stay in the kernel's cache.
    fn uncache(&self, _end: u64) {}

    /// What offsets, lengths and buffers' addresses must be multiples of: 1, unless the file is direct.
    fn alignment(&self) -> usize {
        1
    }

    /// For io_uring.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
