//! A locked row.
#![allow(unsafe_code)]

use std::{ptr, slice};

use super::{LockGuard, RowLock};
use crate::schema::{Record, RowLayout, Stamps};
use crate::util::{DType, Format, Kernels, RacyFloats, racy_store};

/// A slot's cells, which stay mapped as long as its lock is borrowed.
#[derive(Clone, Copy)]
pub struct RowPlace<'a> {
    pub(super) values: *mut u8,
    pub(super) state: *mut f32,
    pub(super) lock: RowLock<'a>,
    pub(super) slot: u32,
}

impl<'a> RowPlace<'a> {
    /// `layout` is its table's.
    #[inline(always)]
    pub(super) fn lock(self, layout: &'a RowLayout) -> RowGuard<'a> {
        self.with_lock(layout, self.lock.lock())
    }

    /// `lock` is its own.
    #[inline(always)]
    pub(super) fn with_lock(self, layout: &'a RowLayout, lock: LockGuard<'a>) -> RowGuard<'a> {
        RowGuard { place: self, layout, _lock: lock }
    }
}

/// No one else writes to the row, though optimistic readers may be loading it.
pub struct RowGuard<'a> {
    place: RowPlace<'a>,
    layout: &'a RowLayout,
    _lock: LockGuard<'a>,
}

impl RowGuard<'_> {
    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.place.slot
    }

    /// The values, as they are held, and the optimizer state. A new row's are garbage.
    #[inline(always)]
    pub fn get(&self) -> (&[u8], &[f32]) {
        let Self { place, layout, .. } = self;
        // SAFETY: both cells are mapped and that long, and only this guard writes to them, through `&mut self`.
        unsafe {
            (
                slice::from_raw_parts(place.values, layout.format.bytes()),
                slice::from_raw_parts(place.state, layout.state_width),
            )
        }
    }

    /// Replaces both, within those kernels.
    #[inline(always)]
    pub fn set(&mut self, kernels: Kernels, values: &[u8], state: &[u8]) {
        assert!(state.len() == self.layout.state_bytes());
        self.set_values(kernels, values);
        // SAFETY: as in `set_values`.
        unsafe { racy_store(kernels, self.place.state.cast(), state) }
    }

    #[inline(always)]
    pub fn set_values(&mut self, kernels: Kernels, values: &[u8]) {
        assert!(values.len() == self.layout.format.bytes());
        // SAFETY: the cell is mapped and that long. The lock keeps out all but racy loads.
        unsafe { racy_store(kernels, self.place.values, values) }
    }

    /// Both, to be changed in place. `format` is the table's own, and unless it is float32 there are no values.
    #[inline(always)]
    pub fn floats(&mut self, format: Format) -> [RacyFloats<'_>; 2] {
        let (own, width) = (self.layout.format, if format.dtype == DType::F32 { format.width } else { 0 });
        assert!(width == 0 || (own.dtype, own.width) == (DType::F32, width));
        let values = if width == 0 { ptr::dangling_mut() } else { self.place.values.cast() };
        // SAFETY: both cells are mapped, aligned and that long. The lock keeps out all but racy loads.
        unsafe {
            [
                RacyFloats::from_raw(format.kernels, values, width),
                RacyFloats::from_raw(format.kernels, self.place.state, self.layout.state_width),
            ]
        }
    }

    /// As it would be saved, given its key and stamps.
    pub fn record(&self, key: u64, stamps: Stamps) -> Record<'_> {
        let (values, state) = self.get();
        Record { key, stamps, values, state: bytemuck::cast_slice(state) }
    }
}
