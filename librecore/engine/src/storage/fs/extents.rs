//! Where a file's bytes lie on its block device, as far as its file system vouches for that.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;

use bytemuck::Zeroable;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

const FS_IOC_FIEMAP: Opcode = opcode::read_write::<[u64; 4]>(b'f', 11);
const EXTENTS_A_CALL: usize = 128;

/// Writes what the kernel's cache has first, as after a copy.
const SYNC: u32 = 1;

/// Every other flag of an extent says that the device's bytes may not be the file's.
const LAST: u32 = 1;
const MERGED: u32 = 0x1000;
const SHARED: u32 = 0x2000;

/// `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
struct Extent {
    logical: u64,
    physical: u64,
    len: u64,
    _reserved: [u64; 2],
    flags: u32,
    _spare: [u32; 3],
}

/// `struct fiemap`, and its array.
#[repr(C)]
#[derive(Zeroable)]
struct Fiemap {
    start: u64,
    len: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; EXTENTS_A_CALL],
}

/// In the order of the file. They go stale if the file system moves the blocks, as defragmenting does.
pub struct Extents(Vec<Extent>);

impl Extents {
    pub fn of(file: BorrowedFd) -> io::Result<Self> {
        let (mut all, mut start) = (Vec::new(), 0);
        loop {
            let mut query = Fiemap {
                start,
                len: u64::MAX - start,
                flags: SYNC,
                room: EXTENTS_A_CALL as u32,
                ..Fiemap::zeroed()
            };
            // SAFETY: it is the request's structure, and the kernel fills at most `room` extents.
            unsafe { ioctl(file, Updater::<FS_IOC_FIEMAP, _>::new(&mut query)) }?;
            let found = &query.extents[..query.mapped as usize];
            all.extend(found.iter().filter(|it| it.flags & !(LAST | MERGED | SHARED) == 0));
            match found.last().filter(|it| it.flags & LAST == 0).map(|it| it.logical + it.len) {
                Some(end) if end > start => start = end,
                _ => return Ok(Self(all)),
            }
        }
    }

    /// The device's offset of these bytes, if they lie in one extent.
    pub fn locate(&self, offset: u64, len: usize) -> Option<u64> {
        let extent = self.0[..self.0.partition_point(|it| it.logical <= offset)].last()?;
        let skipped = offset - extent.logical;
        (skipped + len as u64 <= extent.len).then_some(extent.physical + skipped)
    }
}

#[test]
fn only_bytes_within_one_extent_are_located() {
    let extent = |logical, physical| Extent { logical, physical, len: 4096, ..Extent::zeroed() };
    let extents = Extents(vec![extent(4096, 1 << 20), extent(8192, 0), extent(16384, 4096)]);
    let found = [0, 4096, 7168, 7680, 8704, 12288, 19456, 19968].map(|offset| extents.locate(offset, 1024));
    assert_eq!(found, [None, Some(1 << 20), Some((1 << 20) + 3072), None, Some(512), None, Some(7168), None]);
}
