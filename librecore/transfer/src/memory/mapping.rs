//! Memory that two processes share. It is in a file with no name, which goes with its last user.
//!
//! After the region's bytes, at the next multiple of 64, is a u32 that is 1 once the region is closed.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use recore_common::{Result, cgroup, error};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{MremapFlags, mremap_fixed};
use rustix::process::{Resource, getrlimit};

use super::descriptor::{Access, fits, region_closed};

pub struct Mapping {
    pages: MmapRaw,
    /// The region's.
    len: usize,
    is_writable: bool,
}

fn file_len(len: usize) -> usize {
    len.next_multiple_of(64) + size_of::<u32>()
}

impl Mapping {
    /// New zeros. Also gives their file, if the kernel can keep whoever gets it to `access`.
    pub fn new(len: usize, access: Access) -> Result<(Self, Option<OwnedFd>)> {
        let refused = |cause: String| error!(OutOfMemory, "cannot allocate {len} shared bytes: {cause}");
        // The kernel would take any size, and kill a process once too much of it was touched.
        if len as u64 > most_bytes() {
            return Err(refused("the machine, or this process's cgroup, has less memory".into()));
        }
        // Past it, the kernel would end the process with SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| file_len(len) as u64 > limit) {
            return Err(refused("`ulimit -f` is lower".into()));
        }
        let make = || {
            let file = memfd_create("recore", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, file_len(len) as u64)?;
            Ok((Self::map(&file, len, true)?, file))
        };
        let (mapping, file) = make().map_err(|cause: io::Error| refused(cause.to_string()))?;
        let read_only = if access == Access::Write { SealFlags::empty() } else { SealFlags::FUTURE_WRITE };
        let sealed =
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | read_only);
        Ok((mapping, (sealed.is_ok() && access != Access::Local).then_some(file)))
    }

    /// A peer's file, unless it is too short or could become so: touching past its end would be a crash.
    pub fn of_peer(file: &OwnedFd, len: u64, access: Access) -> Option<Self> {
        let is_fixed = fcntl_get_seals(file).ok()?.contains(SealFlags::SHRINK);
        let size = u64::try_from(fstat(file).ok()?.st_size).ok()?;
        let is_long_enough = len <= size && file_len(len as usize) as u64 <= size;
        (is_fixed && is_long_enough).then(|| Self::map(file, len as usize, access == Access::Write).ok())?
    }

    fn map(file: &OwnedFd, len: usize, is_writable: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.len(file_len(len));
        let pages = if is_writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
        Ok(Self { pages, len, is_writable })
    }

    pub fn address(&self) -> usize {
        self.pages.as_mut_ptr() as usize
    }

    /// The start of a range, which must lie in the region and allow the access.
    pub(super) fn pointer(&self, offset: u64, len: u64, writes: bool) -> *mut u8 {
        assert!(fits((offset, len), self.len as u64) && (self.is_writable || !writes));
        (self.address() + offset as usize) as *mut u8
    }

    fn is_closed(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, and stays mapped. A relaxed load may be of read-only memory.
        unsafe { AtomicU32::from_ptr((self.address() + self.len.next_multiple_of(64)) as *mut u32) }
    }

    /// A peer's copy either is complete in what the owner sees after this, or fails.
    pub fn mark_closed(&self) {
        self.is_closed().store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Puts a private copy in its place, which no peer's late write can reach.
    pub fn detach(&self) -> Result<()> {
        let (here, size) = (self.pages.as_mut_ptr(), self.pages.len());
        let replace = || {
            let mut copy = MmapMut::map_anon(size)?;
            // SAFETY: the copy is as large as this mapping, which it replaces in one step, and whose bytes
            // are never behind a reference. Once it has moved, `self.pages` owns it.
            unsafe {
                copy.as_mut_ptr().copy_from_nonoverlapping(here, size);
                mremap_fixed(copy.as_mut_ptr().cast(), size, size, MremapFlags::MAYMOVE, here.cast())?;
            }
            std::mem::forget(copy);
            io::Result::Ok(())
        };
        let refused = |cause| error!(OutOfMemory, "the region is closed, but still shared: {cause}");
        replace().map_err(refused)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_closed().load(Ordering::Relaxed) == 0 { Ok(()) } else { Err(region_closed()) }
    }
}

fn most_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let [memory, swap] = [machine.totalram, machine.totalswap].map(|it| it * u64::from(machine.mem_unit));
    memory.min(cgroup::memory().limit) + swap
}
