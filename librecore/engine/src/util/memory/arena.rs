//! Slices that live until their arena is dropped, so that readers need no lock to keep them alive.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};

use recore_common::{Result, bail};

use super::{Column, LINE};
use crate::util::sync::AtomicPtr;

const MAX_LINES: u64 = 1 << 32;

pub struct Arena {
    lines: Column,
    used: Mutex<u64>,
}

impl Arena {
    pub fn new() -> Self {
        Self { lines: Column::new(LINE), used: Mutex::new(0) }
    }

    /// Maps the arena's first `bytes` now, so that allocating them cannot fail later.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.lines.grow_to((bytes / LINE as u64).min(MAX_LINES))
    }

    pub fn used_bytes(&self) -> u64 {
        *self.used.lock().unwrap() * LINE as u64
    }

    /// Allocates `len` items, a power of two. They are never dropped.
    pub fn allocate<T>(&self, len: usize, mut item: impl FnMut(usize) -> T) -> Result<&[T]> {
        assert!(len.is_power_of_two() && align_of::<T>() <= LINE);
        let start = self.take_lines((len * size_of::<T>()).div_ceil(LINE) as u64)?.cast::<T>();
        for at in 0..len {
            // SAFETY: the lines are mapped, aligned, long enough, and given to no one else.
            unsafe { start.add(at).write(item(at)) };
        }
        // SAFETY: they are filled, and stay mapped as long as the arena.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    fn take_lines(&self, count: u64) -> Result<*mut u8> {
        let mut used = self.used.lock().unwrap();
        let mut start = *used;
        while start + count > self.lines.chunk_end(start) {
            start = self.lines.chunk_end(start);
        }
        if start + count > MAX_LINES {
            bail!(OutOfMemory, "the table's index has reached its limit of 256 GiB");
        }
        self.lines.grow_to(start + count)?;
        *used = start + count;
        Ok(self.lines.cell(start as u32))
    }
}

/// An arena's slice that can be replaced while others read it: its address, with log2 of its length in the low bits.
pub struct AtomicSlice<T>(AtomicPtr<T>);

impl<T: Sync> AtomicSlice<T> {
    /// # Safety
    /// The slice is from `Arena::allocate`, and this is not used once that arena is dropped.
    pub unsafe fn new(slice: &[T]) -> Self {
        Self(AtomicPtr::new(Self::pack(slice)))
    }

    /// # Safety
    /// As for `new`.
    pub unsafe fn store(&self, slice: &[T]) {
        self.0.store(Self::pack(slice), Release);
    }

    fn pack(slice: &[T]) -> *mut T {
        slice.as_ptr().cast_mut().map_addr(|address| address | slice.len().ilog2() as usize)
    }

    #[inline(always)]
    pub fn load(&self) -> &[T] {
        let word = self.0.load(Acquire);
        // SAFETY: this undoes `pack`, since the slice starts on a line. Its arena outlives `self`.
        unsafe {
            std::slice::from_raw_parts(
                word.map_addr(|address| address & !(LINE - 1)),
                1 << (word.addr() % LINE),
            )
        }
    }
}
