//! Floats that one thread changes in place while others may be loading them.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::{Floats, Kernels, map_columns, racy_write};

/// As a `&mut [f32]`, but it stores with `racy_write`, and never makes an exclusive reference.
pub struct RacyFloats<'a> {
    start: *mut f32,
    len: usize,
    kernels: Kernels,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> RacyFloats<'a> {
    /// # Safety
    /// The floats are valid and aligned, and for `'a` any other access to them is a racy load.
    #[inline(always)]
    pub unsafe fn from_raw(kernels: Kernels, start: *mut f32, len: usize) -> Self {
        Self { start, len, kernels, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn new(kernels: Kernels, floats: &'a mut [f32]) -> Self {
        Self { start: floats.as_mut_ptr(), len: floats.len(), kernels, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> RacyFloats<'_> {
        Self { ..*self }
    }

    /// Splits off its first `N` runs of `len` floats.
    #[inline(always)]
    pub fn take<const N: usize>(&mut self, len: usize) -> [Self; N] {
        assert!(len <= self.len / N);
        let start = self.start;
        (self.start, self.len) = (start.wrapping_add(N * len), self.len - N * len);
        std::array::from_fn(|at| Self { start: start.wrapping_add(at * len), len, ..*self })
    }

    #[inline(always)]
    pub fn copy_from(&mut self, source: &[f32]) {
        map_columns([self.reborrow()], source, |_, value| [value]);
    }
}

impl Floats for RacyFloats<'_> {
    #[inline(always)]
    fn get(&self) -> &[f32] {
        // SAFETY: they are valid, and only `set` writes to them, which cannot run while this is borrowed.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    #[inline(always)]
    fn set<const N: usize>(&mut self, at: usize, values: [f32; N]) {
        assert!(at < self.len && N <= self.len - at);
        // SAFETY: they are in bounds, and others only load them racily.
        unsafe { racy_write(self.kernels, self.start.add(at).cast(), values) }
    }
}
