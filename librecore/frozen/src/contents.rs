//! The bytes of a frozen file: mapped, or lent by the caller.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;

use memmap2::{Advice, Mmap};
use recore_common::{Error, Result, bail, cgroup, error, proc_field};
use recore_engine::GuardedMap;

pub struct Contents {
    /// For messages.
    name: String,
    bytes: NonNull<[u8]>,
    mapped: Option<(GuardedMap, File)>,
    /// Whether the disk is asked for single blocks, rather than for huge pages.
    reads_blocks: bool,
}

// SAFETY: it only reads its bytes.
unsafe impl Send for Contents {}
// SAFETY: likewise.
unsafe impl Sync for Contents {}

/// A file's size and time of modification. The kernel changes them before it changes any byte.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stamp(u64, i64, i64);

impl Contents {
    /// Messages call it `name`.
    pub fn map(file: File, name: &str) -> Result<Self> {
        // SAFETY: another process may write to the file. Its bytes are used only as numbers, or as indices that are
        // checked after they were loaded, and a call that overlaps a write fails by its `stamp`.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| cannot_read(name, cause))?;
        let map = GuardedMap::new(map);
        Ok(Self {
            name: name.into(),
            bytes: NonNull::from(&map.map()[..]),
            mapped: Some((map, file)),
            reads_blocks: false,
        })
    }

    pub fn open(path: &str) -> Result<Self> {
        Self::map(File::open(path).map_err(|cause| cannot_read(path, cause))?, path)
    }

    /// # Safety
    /// The bytes are valid and unchanged during each call on the store that gets this, other than closing it.
    pub unsafe fn lent(bytes: NonNull<[u8]>) -> Self {
        Self { name: "the frozen file in memory".into(), bytes, mapped: None, reads_blocks: false }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: they are this one's mapping, or else as `lent` asks.
        unsafe { self.bytes.as_ref() }
    }

    /// Huge pages warm a file that fits in memory, and make its reads fast. They would only push hot rows out of
    /// one that does not.
    pub(crate) fn expect_lookups(&mut self) {
        if let Some((map, _)) = &self.mapped {
            let fits = self.len() as u64 <= memory() / 2;
            let is_advised = map.map().advise(if fits { Advice::HugePage } else { Advice::Random }).is_ok();
            self.reads_blocks = !(fits && is_advised);
        }
    }

    /// Starts reading these bytes from the disk, unless they are in memory.
    pub(crate) fn will_need(&self, range: Range<usize>) {
        if let Some((map, _)) = self.mapped.as_ref().filter(|_| self.reads_blocks) {
            _ = map.map().advise_range(Advice::WillNeed, range.start, range.len());
        }
    }

    /// Fails if a read has faulted.
    pub(crate) fn stamp(&self) -> Result<Stamp> {
        let Some((map, file)) = &self.mapped else { return Ok(Stamp::default()) };
        let now = file.metadata().map_err(|cause| cannot_read(&self.name, cause))?;
        if now.len() != self.len() as u64 {
            return Err(self.overwritten());
        }
        if map.has_faulted() {
            bail!(Disk, "cannot read {}: its disk failed, or it was overwritten; open it again", self.name);
        }
        Ok(Stamp(now.len(), now.mtime(), now.mtime_nsec()))
    }

    pub(crate) fn overwritten(&self) -> Error {
        error!(
            Damaged,
            "{} was overwritten or touched while it was open; open it again, and replace it only by renaming",
            self.name
        )
    }

    pub(crate) fn damaged(&self, fault: impl std::fmt::Display) -> Error {
        error!(Damaged, "{} {fault}", self.name)
    }
}

fn cannot_read(name: &str, cause: io::Error) -> Error {
    error!(Disk, "cannot read {name}: {cause}")
}

fn memory() -> u64 {
    let total = proc_field("/proc/meminfo", "MemTotal:").and_then(|kibibytes| kibibytes.parse::<u64>().ok());
    total.map_or(u64::MAX, |it| it << 10).min(cgroup::memory().limit)
}
