//! A column of atomics, which any thread may use.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64};

use recore_common::Result;

use super::Column;

/// Types for which zero bytes are a value, and that change only through `&self`.
pub trait Atomic {}
impl Atomic for AtomicU8 {}
impl Atomic for AtomicU64 {}

/// The same number of atomics for each slot, zero at first.
pub struct Cells<T> {
    column: Column,
    each: usize,
    items: PhantomData<T>,
}

impl<T: Atomic> Cells<T> {
    pub fn new(each: usize) -> Self {
        Self { column: Column::new(each * size_of::<T>()), each, items: PhantomData }
    }

    /// Whether a slot has any.
    #[inline(always)]
    pub fn is_kept(&self) -> bool {
        self.each > 0
    }

    pub fn grow_to(&self, slots: u64) -> Result<()> {
        self.column.grow_to(slots)
    }

    pub fn release_from(&mut self, slot: u64) {
        self.column.release_from(slot);
    }

    /// All those of these slots, in as few slices as the column allows.
    pub fn runs(&self, mut slots: Range<u32>) -> impl Iterator<Item = &[T]> {
        std::iter::from_fn(move || {
            let first = slots.clone().next()?;
            slots.start = self.column.chunk_end(first.into()).min(slots.end.into()) as u32;
            assert!(self.column.is_mapped(first));
            let len = (slots.start - first) as usize * self.each;
            // SAFETY: as in `of`; the cells lie in one chunk, which is mapped whole.
            Some(unsafe { std::slice::from_raw_parts(self.column.cell(first).cast(), len) })
        })
    }

    /// For a prefetch: the slot need not be mapped.
    #[inline(always)]
    pub fn address_of(&self, slot: u32) -> *const T {
        self.column.cell(slot).cast()
    }

    #[inline(always)]
    pub fn first_of(&self, slot: u32) -> &T {
        assert!(self.column.is_mapped(slot));
        // SAFETY: as in `of`. A column of empty cells maps none.
        unsafe { &*self.address_of(slot) }
    }

    #[inline(always)]
    pub fn of(&self, slot: u32) -> &[T] {
        assert!(self.column.is_mapped(slot));
        // SAFETY: the cell is mapped and aligned, and holds atomics, which only this type gives out.
        unsafe { std::slice::from_raw_parts(self.column.cell(slot).cast(), self.each) }
    }
}
