//! A vector whose memory goes back to the kernel when it is dropped, which the allocator's need not.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use bytemuck::Pod;
use recore_common::Result;

use super::{Column, LINE};

pub struct MappedVec<T> {
    column: Column,
    len: u32,
    items: PhantomData<T>,
}

impl<T: Pod> MappedVec<T> {
    pub fn new() -> Self {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= LINE) };
        Self { column: Column::new(size_of::<T>()), len: 0, items: PhantomData }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn reserve(&mut self, more: u32) -> Result<()> {
        self.column.grow_to(self.len.saturating_add(more).into())
    }

    /// Adds an item of zeros, for which there must be room.
    pub fn push_zeroed(&mut self) {
        assert!(self.column.is_mapped(self.len));
        self.len += 1;
    }

    #[inline(always)]
    pub fn get(&self, at: u32) -> &T {
        assert!(at < self.len);
        // SAFETY: the cell is mapped and aligned, any bytes are a `T`, and only `get_mut` changes them.
        unsafe { &*self.column.cell(at).cast() }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, at: u32) -> &mut T {
        assert!(at < self.len);
        // SAFETY: as in `get`, and nothing else borrows the vector.
        unsafe { &mut *self.column.cell(at).cast() }
    }
}
