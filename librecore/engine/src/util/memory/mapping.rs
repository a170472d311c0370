//! Memory mappings.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use recore_common::{Result, error};

pub const HUGE_PAGE: usize = 2 << 20;

/// Bytes in a cache line.
pub const LINE: usize = 64;

/// What direct reads and writes are aligned to, at most.
pub const PAGE: usize = 4096;

/// Zeroed address space, which takes memory only as it is touched.
pub struct Mapping {
    map: MmapRaw,
    /// Of the first usable byte.
    offset: usize,
}

impl Mapping {
    pub fn new(usable: usize, on_huge_pages: bool) -> Result<Self> {
        let (alignment, advice) =
            if on_huge_pages { (HUGE_PAGE, Advice::HugePage) } else { (1, Advice::NoHugePage) };
        let (bytes, mut options) = (usable + alignment - 1, MmapOptions::new());
        // Miri has only plain mappings.
        let options = if cfg!(miri) { &mut options } else { options.no_reserve_swap() };
        let map = MmapRaw::from(options.len(bytes).map_anon().map_err(|cause| {
            error!(
                OutOfMemory,
                "the system refused {bytes} more bytes ({cause}); check `ulimit -v` and vm.overcommit_memory"
            )
        })?);
        // A forked child may not use tables. Sharing them would make the parent copy each page it trains.
        for advice in [advice, Advice::DontFork].into_iter().filter(|_| !cfg!(miri)) {
            _ = map.advise(advice);
        }
        Ok(Self { offset: map.as_ptr().addr().wrapping_neg() % alignment, map })
    }

    /// A page that is never read, which keeps the file open in this process and in no forked child.
    pub fn holding(file: BorrowedFd) -> Option<Self> {
        // SAFETY: no reference to the page is ever made, so a change to the file cannot matter.
        let map = MmapRaw::from(unsafe { MmapOptions::new().len(1).map_copy_read_only(&file) }.ok()?);
        map.advise(Advice::DontFork).ok().map(|()| Self { map, offset: 0 })
    }

    /// Gives back the memory of the pages that start within these usable bytes. They then read as zeros.
    pub fn release(&mut self, bytes: Range<usize>) {
        let start = bytes.start.next_multiple_of(rustix::param::page_size());
        assert!(self.offset + bytes.end <= self.map.len());
        if start < bytes.end && !cfg!(miri) {
            // SAFETY: the pages are ours, and nothing borrows from the mapping.
            _ = unsafe {
                self.map.unchecked_advise_range(
                    UncheckedAdvice::DontNeed,
                    self.offset + start,
                    bytes.end - start,
                )
            };
        }
    }

    /// The first usable byte, aligned to a page.
    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.offset)
    }
}

/// Bytes that start on a page, for direct reads and writes.
pub struct AlignedBuffer {
    mapping: Mapping,
    len: usize,
}

impl AlignedBuffer {
    /// Zeros, on huge pages if there are enough of them.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { mapping: Mapping::new(len, len >= HUGE_PAGE)?, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: mapped, zero at first, and borrowed exclusively through `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
