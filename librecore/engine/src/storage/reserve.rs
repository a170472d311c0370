//! Disk space that is set aside, so that whatever frees space still works on a full disk.
//!
//! It is a file with a share for each use. Other writes leave it whole. Lending it shortens the file, down to
//! the shares of the more urgent uses.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock, RwLockReadGuard};

use super::{Access, Disk};
use crate::memory::PAGE;

const NAME: &str = "reserve";

/// Room for the metadata of one more checkpoint. The file also grows in steps of this.
const SLACK_BYTES: u64 = 64 << 10;

/// The rows that a store may save after deletions: this part of what it has stored, up to a limit.
const ROWS_SHARE: u64 = 16;
const MAX_ROWS_BYTES: u64 = 64 << 20;

/// What a write is for, the most urgent first.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Use {
    Catalog,
    Manifests,
    Compaction,
    #[default]
    Rows,
}

pub struct Reserve {
    disk: Arc<dyn Disk>,
    /// The sizes of the catalog, of the manifests that it lists, and of the largest segment.
    pub catalog_bytes: AtomicU64,
    pub manifest_bytes: AtomicU64,
    pub segment_bytes: AtomicU64,
    /// And of all the segments in use.
    pub stored_bytes: AtomicU64,
    /// The most that the segments in use add to a manifest.
    pub entry_bytes: AtomicU64,
    /// The disk has refused a write for lack of space, and has taken no rows since.
    pub is_disk_full: AtomicBool,
    /// Shared while records are written, so that none takes what was lent for something else.
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// By use.
    loans: [u32; 4],
    size: u64,
}

impl State {
    fn lent_for(&self) -> Option<Use> {
        let uses = [Use::Catalog, Use::Manifests, Use::Compaction, Use::Rows];
        uses.into_iter().find(|&it| self.loans[it as usize] > 0)
    }
}

/// The space stays lent until this is dropped.
pub struct Loan<'a>(&'a Reserve, Use);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.state.write().unwrap().loans[self.1 as usize] -= 1;
    }
}

/// Lets its holder write records.
pub struct Permit<'a> {
    reserve: &'a Reserve,
    state: RwLockReadGuard<'a, State>,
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

    fn wanted(&self, state: &State) -> u64 {
        let segment = self.segment_bytes.load(Relaxed) + 2 * PAGE as u64;
        let entries = self.entry_bytes.load(Relaxed);
        let shares = [
            self.catalog_bytes.load(Relaxed) + 2 * PAGE as u64,
            // Compaction writes them all anew.
            self.manifest_bytes.load(Relaxed) + entries,
            // With the default `keep`, it takes two saves before there is anything to compact.
            segment + 2 * (entries + SLACK_BYTES),
            (self.stored_bytes.load(Relaxed) / ROWS_SHARE).min(MAX_ROWS_BYTES),
        ];
        match state.lent_for() {
            Some(purpose) => shares[..purpose as usize].iter().sum(),
            None => shares.iter().sum::<u64>().next_multiple_of(SLACK_BYTES),
        }
    }

    /// How much it has yet to take, once `bytes` more are written, in segments of up to this size.
    pub fn shortfall(&self, bytes: u64, segment_bytes: u64) -> u64 {
        let growth = segment_bytes.min(bytes).saturating_sub(self.segment_bytes.load(Relaxed))
            + (bytes / ROWS_SHARE).min(MAX_ROWS_BYTES);
        (self.wanted(&State::default()) + growth + SLACK_BYTES)
            .saturating_sub(self.state.read().unwrap().size)
    }

    /// Makes the file as long as it should be, or as long as the disk allows.
    pub fn fill(&self) {
        _ = self.resize(&mut self.state.write().unwrap());
    }

    fn resize(&self, state: &mut State) -> io::Result<()> {
        let wanted = self.wanted(state);
        let file = self.disk.open(NAME, Access::Amend { direct: false });
        let file = file.or_else(|_| self.disk.open(NAME, Access::Create))?;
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

    pub fn lend(&self, purpose: Use) -> Loan<'_> {
        let mut state = self.state.write().unwrap();
        state.loans[purpose as usize] += 1;
        _ = self.resize(&mut state);
        Loan(self, purpose)
    }

    /// If `write` fails, tries it again with the space for that purpose.
    pub fn retry<R, E>(&self, purpose: Use, write: impl Fn() -> Result<R, E>) -> Result<R, E> {
        write().or_else(|_| {
            let _loan = self.lend(purpose);
            write()
        })
    }

    /// Comes before `bytes` of records are written to a segment, which will then have `segment_bytes`.
    pub fn admit(&self, purpose: Use, segment_bytes: u64, bytes: u64) -> io::Result<Permit<'_>> {
        self.stored_bytes.fetch_add(if purpose == Use::Rows { bytes } else { 0 }, Relaxed);
        self.segment_bytes.fetch_max(segment_bytes, Relaxed);
        let mut state = self.state.read().unwrap();
        if state.lent_for().is_none() && state.size < self.wanted(&state) {
            drop(state);
            self.fill();
            state = self.state.read().unwrap();
        }
        if state.lent_for().is_some_and(|lent_for| lent_for < purpose) {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(Permit { reserve: self, state })
    }
}
