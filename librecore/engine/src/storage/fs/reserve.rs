//! Disk space that is set aside, so that whatever frees space still works on a full disk.
//!
//! It is a file with a share for each use. Other writes leave it alone. A loan shortens the file, though never
//! into the shares of more urgent uses, and by no more than it needs, since other programs can take that space too.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock, RwLockReadGuard};

use recore_common::Result;

use super::{Disk, File, OpenMode};
use crate::util::PAGE;

pub const RESERVE_FILE: &str = "reserve";

/// Room for the metadata of one more checkpoint.
const SLACK_BYTES: u64 = 64 << 10;

/// The rows that a store may save after deletions: this part of what it has stored, up to a limit.
const ROWS_SHARE: u64 = 16;
const MAX_ROWS_BYTES: u64 = 64 << 20;

/// What a write is for, the most urgent first.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum SpaceUse {
    Catalog,
    Manifests,
    Compaction,
    #[default]
    Rows,
    /// These have no share.
    Log,
    Index,
}

pub struct Reserve {
    disk: Arc<dyn Disk>,
    /// The sizes of the catalog, of the manifests that it lists, and of the largest segment.
    pub(in crate::storage) catalog_bytes: AtomicU64,
    pub(in crate::storage) manifest_bytes: AtomicU64,
    pub(in crate::storage) segment_bytes: AtomicU64,
    /// And of all the segments in use.
    pub(in crate::storage) stored_bytes: AtomicU64,
    /// The most that the segments in use add to a manifest.
    pub(in crate::storage) entry_bytes: AtomicU64,
    /// The disk has refused a write for lack of space, and has taken no rows since.
    pub(in crate::storage) is_disk_full: AtomicBool,
    /// Shared while records are written, so that none takes what was lent for something else.
    state: RwLock<ReserveState>,
}

#[derive(Default)]
struct ReserveState {
    /// How many there are, by use, and the bytes that they have released.
    loans: [u32; 4],
    lent_bytes: u64,
    size: u64,
}

impl ReserveState {
    fn lent_for(&self) -> Option<SpaceUse> {
        let uses = [SpaceUse::Catalog, SpaceUse::Manifests, SpaceUse::Compaction, SpaceUse::Rows];
        uses.into_iter().find(|&it| self.loans[it as usize] > 0)
    }
}

/// The space stays lent until this is dropped.
pub struct Loan<'a>(&'a Reserve, SpaceUse);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.state.write().unwrap().loans[self.1 as usize] -= 1;
        self.0.fill();
    }
}

/// Lets its holder write records.
pub struct Permit<'a> {
    reserve: &'a Reserve,
    state: RwLockReadGuard<'a, ReserveState>,
}

impl Permit<'_> {
    pub fn succeeded(self) {
        if self.state.lent_for().is_none() {
            self.reserve.is_disk_full.store(false, Relaxed);
        }
    }
}

impl Reserve {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            catalog_bytes: 0.into(),
            manifest_bytes: 0.into(),
            segment_bytes: 0.into(),
            stored_bytes: 0.into(),
            entry_bytes: 0.into(),
            is_disk_full: false.into(),
            state: RwLock::default(),
        }
    }

    /// By use.
    fn shares(&self) -> [u64; 4] {
        let entries = self.entry_bytes.load(Relaxed);
        [
            self.catalog_bytes.load(Relaxed) + 2 * PAGE as u64,
            // Compaction writes them all anew.
            self.manifest_bytes.load(Relaxed) + entries,
            // With the default `keep`, it takes two saves before there is anything to compact.
            self.segment_bytes.load(Relaxed) + 2 * (entries + SLACK_BYTES),
            (self.stored_bytes.load(Relaxed) / ROWS_SHARE).min(MAX_ROWS_BYTES),
        ]
    }

    /// The size of the listed manifests.
    pub fn manifest_bytes(&self) -> u64 {
        self.manifest_bytes.load(Relaxed)
    }

    /// The size of the largest segment.
    pub fn segment_bytes(&self) -> u64 {
        self.segment_bytes.load(Relaxed)
    }

    /// For when space has been freed.
    pub fn clear_disk_full(&self) {
        self.is_disk_full.store(false, Relaxed);
    }

    pub fn wanted(&self) -> u64 {
        // In steps, since growing it holds up every writer.
        let bytes = self.shares().iter().sum::<u64>();
        bytes.next_multiple_of(SLACK_BYTES.max(bytes.next_power_of_two() / 16))
    }

    /// How much it has yet to take, once `bytes` more are written, in segments of up to this size.
    pub fn shortfall(&self, bytes: u64, segment_bytes: u64) -> u64 {
        let growth = segment_bytes.min(bytes).saturating_sub(self.segment_bytes.load(Relaxed))
            + (bytes / ROWS_SHARE).min(MAX_ROWS_BYTES);
        (self.wanted() + growth + SLACK_BYTES).saturating_sub(self.state.read().unwrap().size)
    }

    /// Makes the file as long as it should be, or as the disk allows, unless some of it is lent.
    pub fn fill(&self) {
        let mut state = self.state.write().unwrap();
        if state.lent_for().is_none() {
            state.lent_bytes = 0;
            _ = self.resize(&mut state);
        }
    }

    fn open(&self) -> io::Result<Arc<dyn File>> {
        self.disk
            .open(RESERVE_FILE, OpenMode::Amend { direct: false })
            .or_else(|_| self.disk.open(RESERVE_FILE, OpenMode::Create))
    }

    fn resize(&self, state: &mut ReserveState) -> io::Result<()> {
        let (wanted, file) = (self.wanted(), self.open()?);
        let mut size = file.size()?;
        if size > wanted {
            return file.truncate(wanted).map(|()| state.size = wanted);
        }
        // A copy of the directory may have holes in the file, so its first size proves nothing.
        if state.size < size.min(wanted) {
            _ = file.allocate(0..size);
        }
        let mut step = wanted - size;
        while size < wanted && step > 0 {
            let end = wanted.min(size + step);
            match file.allocate(size..end) {
                Ok(()) => size = end,
                Err(_) => step = step / 2 / PAGE as u64 * PAGE as u64,
            }
        }
        state.size = size;
        Ok(())
    }

    /// Releases that many bytes, or as many as the purpose may have.
    pub fn lend(&self, purpose: SpaceUse, bytes: u64) -> Loan<'_> {
        let mut state = self.state.write().unwrap();
        state.loans[purpose as usize] += 1;
        let mut shorten = || {
            let (file, kept) = (self.open()?, self.shares()[..purpose as usize].iter().sum::<u64>());
            let size = file.size()?;
            let left = size.saturating_sub(bytes.saturating_add(2 * PAGE as u64)).max(kept).min(size);
            file.truncate(left)
                .map(|()| (state.lent_bytes, state.size) = (state.lent_bytes + size - left, left))
        };
        _ = shorten();
        Loan(self, purpose)
    }

    /// If writing that many bytes fails, tries again with a loan, and then with the largest.
    pub fn retry<R, E>(
        &self,
        purpose: SpaceUse,
        bytes: u64,
        write: impl Fn() -> Result<R, E>,
    ) -> Result<R, E> {
        let with_loan = |bytes| {
            let _loan = self.lend(purpose, bytes);
            write()
        };
        write().or_else(|_| with_loan(bytes)).or_else(|_| with_loan(u64::MAX))
    }

    /// Comes before `bytes` of records are written to a segment, which will then have `segment_bytes`.
    pub fn permit(&self, purpose: SpaceUse, segment_bytes: u64, bytes: u64) -> io::Result<Permit<'_>> {
        self.stored_bytes.fetch_add(if purpose == SpaceUse::Rows { bytes } else { 0 }, Relaxed);
        self.segment_bytes.fetch_max(segment_bytes, Relaxed);
        let mut state = self.state.read().unwrap();
        if state.lent_for().is_none() && state.size < self.wanted() {
            drop(state);
            self.fill();
            state = self.state.read().unwrap();
        }
        let is_lent = state.lent_for().is_some_and(|lent_for| lent_for < purpose);
        if is_lent && self.disk.free_bytes() < state.lent_bytes + bytes {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(Permit { reserve: self, state })
    }
}
