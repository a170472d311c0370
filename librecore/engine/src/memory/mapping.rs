//! Memory mappings.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use recore_common::{Result, bail};

pub const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Pages {
    Small,
    Huge,
}

/// Zeroed address space, which takes memory only as it is touched.
pub struct Mapping {
    base: *mut libc::c_void,
    bytes: usize,
    start: *mut u8,
}

// SAFETY: a mapping only owns its address range; those who use `start` synchronize their accesses.
unsafe impl Send for Mapping {}
// SAFETY: likewise.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(usable: usize, pages: Pages) -> Result<Self> {
        let (alignment, advice) = match pages {
            Pages::Small => (1, libc::MADV_NOHUGEPAGE),
            Pages::Huge => (HUGE_PAGE, libc::MADV_HUGEPAGE),
        };
        let bytes = usable + alignment - 1;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let base =
            unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            bail!(
                OutOfMemory,
                "the system refused {bytes} more bytes ({cause}); check `ulimit -v` and vm.overcommit_memory"
            );
        }
        // SAFETY: the range is ours, and neither advice changes its contents, so either may fail.
        unsafe {
            libc::madvise(base, bytes, advice);
            // A forked child may not use tables. Sharing them would make the parent copy each page it trains.
            libc::madvise(base, bytes, libc::MADV_DONTFORK);
        }
        let start = base.cast::<u8>().map_addr(|address| address.next_multiple_of(alignment));
        Ok(Self { base, bytes, start })
    }

    /// An inaccessible page, which keeps the file open in this process and in no forked child.
    pub fn holding(file: BorrowedFd) -> Option<Self> {
        // SAFETY: a new mapping, at an address of the kernel's choice, aliases nothing.
        let base = unsafe {
            libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        let mapping = (base != libc::MAP_FAILED).then(|| Self { base, bytes: 1, start: base.cast() })?;
        // SAFETY: the page is ours.
        (unsafe { libc::madvise(base, 1, libc::MADV_DONTFORK) } == 0).then_some(mapping)
    }

    /// Gives back the memory of the pages that start within these usable bytes. They then read as zeros.
    pub fn release(&mut self, bytes: Range<usize>) {
        // SAFETY: it takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = bytes.start.next_multiple_of(page);
        assert!(self.start.addr() - self.base.addr() + bytes.end <= self.bytes);
        if start < bytes.end {
            // SAFETY: the pages are ours, and nothing borrows from the mapping.
            unsafe { libc::madvise(self.start.add(start).cast(), bytes.end - start, libc::MADV_DONTNEED) };
        }
    }

    /// The first usable byte, aligned to a page.
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range came from `mmap`, and its users borrow from this mapping's owner.
        unsafe { libc::munmap(self.base, self.bytes) };
    }
}

/// Bytes that start on a page, for direct reads and writes.
pub struct Buffer {
    mapping: Mapping,
    len: usize,
}

impl Buffer {
    /// Zeros, on huge pages if there are enough of them.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self {
            mapping: Mapping::new(len, if len >= HUGE_PAGE { Pages::Huge } else { Pages::Small })?,
            len,
        })
    }

    /// Its first byte.
    pub fn start(&self) -> *mut u8 {
        self.mapping.start
    }

    /// All of it.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: mapped, zero at first, and borrowed exclusively through `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
