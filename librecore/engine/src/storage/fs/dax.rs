//! Files on persistent or CXL memory, which a mapping reaches with no system call and no page cache.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{Advice, MmapOptions};
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};

use crate::util::{GuardedMap, HUGE_PAGE};

/// A quarter of what Linux allows a process by default.
const MAX_MAPPINGS: usize = 16 << 10;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub fn is_dax(file: BorrowedFd) -> bool {
    statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::DAX))
}

pub struct DaxMapping(GuardedMap);

impl DaxMapping {
    /// Of at least that many bytes, and room for the file to grow.
    pub fn new(file: BorrowedFd, bytes: u64) -> Option<Self> {
        if MAPPINGS.load(Relaxed) >= MAX_MAPPINGS || !is_dax(file) {
            return None;
        }
        let len = usize::try_from(bytes).ok()?.next_power_of_two().max(HUGE_PAGE);
        // SAFETY: the file may change, and a fault is caught. Its bytes are only ever copied, and checked afterwards.
        let map = unsafe { MmapOptions::new().len(len).map(&file) }.ok()?;
        // A child would keep the file's space after it is removed.
        map.advise(Advice::DontFork).ok()?;
        MAPPINGS.fetch_add(1, Relaxed);
        Some(Self(GuardedMap::new(map)))
    }

    pub fn len(&self) -> u64 {
        self.0.map().len() as u64
    }

    /// After a media error, the bytes are zeros. `None` beyond its length.
    pub fn copy_to(&self, target: &mut [u8], offset: u64) -> Option<()> {
        self.0.map().get(offset as usize..)?.get(..target.len()).map(|bytes| target.copy_from_slice(bytes))
    }
}

impl Drop for DaxMapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}
