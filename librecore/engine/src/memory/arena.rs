//! Slices that live until their arena is dropped, so that readers need no lock to keep them alive.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};

use recore_common::{Result, bail};

use super::{Column, LINE};
use crate::sync::AtomicPtr;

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
    ///
    /// # Safety
    /// The span, its copies and the slices they give must not be used once the arena is dropped.
    pub unsafe fn allocate<T>(&self, len: usize, mut item: impl FnMut(usize) -> T) -> Result<Span<T>> {
        assert!(len.is_power_of_two() && align_of::<T>() <= LINE);
        let start = self.take_lines((len * size_of::<T>()).div_ceil(LINE) as u64)?.cast::<T>();
        for at in 0..len {
            // SAFETY: the lines are mapped, aligned, long enough, and given to no one else.
            unsafe { start.add(at).write(item(at)) };
        }
        Ok(Span(start.map_addr(|address| address | len.ilog2() as usize)))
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

/// A slice of an arena in one word: a line's address, with log2 of the length in its low bits.
pub struct Span<T>(*mut T);

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T> Span<T> {
    #[inline(always)]
    pub fn get<'arena>(self) -> &'arena [T] {
        let start = self.0.map_addr(|address| address & !(LINE - 1));
        // SAFETY: only `allocate` makes spans. It filled this one, and its caller keeps the arena alive.
        unsafe { std::slice::from_raw_parts(start, 1 << (self.0.addr() % LINE)) }
    }
}

/// A span that can be replaced while others read it.
pub struct AtomicSpan<T>(AtomicPtr<T>);

impl<T: Sync> AtomicSpan<T> {
    pub fn new(span: Span<T>) -> Self {
        Self(AtomicPtr::new(span.0))
    }

    #[inline(always)]
    pub fn load(&self) -> Span<T> {
        Span(self.0.load(Acquire))
    }

    pub fn store(&self, span: Span<T>) {
        self.0.store(span.0, Release);
    }
}
