//! Memory that two processes share. It is in a file with no name, which goes with its last user.
//!
//! After the region's bytes, at the next multiple of 64, the file has a u32 that is 1 once the region is closed.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use recore_common::{Result, cgroup, error};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mremap_fixed, munmap};
use rustix::process::{Resource, getrlimit};

use super::descriptor::fits;
use super::region::{self, Use};
use super::{Access, Direction, Piece};

pub struct Mapping {
    address: usize,
    /// The region's.
    len: usize,
    is_writable: bool,
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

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
        let (mapping, file) = make().map_err(|cause: Errno| refused(cause.to_string()))?;
        let read_only = if access == Access::Write { SealFlags::empty() } else { SealFlags::FUTURE_WRITE };
        let sealed =
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | read_only);
        Ok((mapping, (sealed.is_ok() && access != Access::Local).then_some(file)))
    }

    /// A peer's file, unless it is too short or could become so: touching past its end would be a crash.
    pub fn of_peer(file: &OwnedFd, len: u64, access: Access) -> Option<Self> {
        let is_fixed = fcntl_get_seals(file).ok()?.contains(SealFlags::SHRINK);
        let size = u64::try_from(fstat(file).ok()?.st_size).ok()?;
        let is_whole = len <= size && file_len(len as usize) as u64 <= size;
        (is_fixed && is_whole).then(|| Self::map(file, len as usize, access == Access::Write).ok())?
    }

    fn map(file: &OwnedFd, len: usize, is_writable: bool) -> rustix::io::Result<Self> {
        let protection = if is_writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses an address that nothing uses.
        let start = unsafe { mmap(ptr::null_mut(), file_len(len), protection, MapFlags::SHARED, file, 0) }?;
        Ok(Self { address: start as usize, len, is_writable })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    fn is_closed(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, and mapped for as long as this is. A relaxed load may be of read-only memory.
        unsafe { AtomicU32::from_ptr((self.address + self.len.next_multiple_of(64)) as *mut u32) }
    }

    /// A peer's copy either is whole in what the owner sees after this, or fails.
    pub fn mark_closed(&self) {
        self.is_closed().store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Puts a private copy in its place, which no peer's late write can reach.
    pub fn detach(&self) -> Result<()> {
        let (here, size) = (self.address as *mut _, file_len(self.len));
        // SAFETY: the new mapping is as large as this one, which it replaces in one step. Neither's bytes are
        // ever behind a reference.
        let replace = || unsafe {
            let copy = mmap_anonymous(ptr::null_mut(), size, READ_WRITE, MapFlags::PRIVATE)?;
            copy.copy_from_nonoverlapping(here, size);
            mremap_fixed(copy, size, size, MremapFlags::MAYMOVE, here).inspect_err(|_| _ = munmap(copy, size))
        };
        let refused = |cause| error!(OutOfMemory, "the region is closed, but still shared: {cause}");
        replace().map(drop).map_err(refused)
    }

    /// Makes a transfer of which this is the remote end.
    pub fn copy(&self, direction: Direction, local: &Use, pieces: &[Piece]) -> Result<()> {
        assert!(self.is_writable || direction == Direction::Read);
        self.check_open()?;
        for piece in pieces {
            assert!(fits((piece.remote, piece.len), self.len as u64));
            let near = local.host_pointer(piece.local, piece.len);
            let far = (self.address + piece.remote as usize) as *mut u8;
            let (from, to) = if direction == Direction::Read { (far, near) } else { (near, far) };
            // SAFETY: both ranges are checked and mapped. Bytes that a peer changes meanwhile are only copied.
            unsafe { ptr::copy(from, to, piece.len as usize) };
        }
        fence(Ordering::SeqCst);
        self.check_open()
    }

    fn check_open(&self) -> Result<()> {
        if self.is_closed().load(Ordering::Relaxed) == 0 { Ok(()) } else { Err(region::gone()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and its users have gone.
        _ = unsafe { munmap(self.address as *mut _, file_len(self.len)) };
    }
}

fn most_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let [memory, swap] = [machine.totalram, machine.totalswap].map(|it| it * u64::from(machine.mem_unit));
    memory.min(cgroup::memory().limit) + swap
}
