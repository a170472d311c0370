//! Reading rows without locks.
//!
//! This is the read side of a seqlock, and may overlap a writer. What it loads is only converted or summed,
//! never used as an address or a length, and callers overwrite it unless it is then validated.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use bytemuck::{Pod, cast_slice_mut};
use recore_common::streaming::StreamingWriter;

use super::MemTable;
use crate::index::{AHEAD, OptimisticRead, find_block, resolve_block};
use crate::util::{Cell, DType, Format, Kernels, LINE, LaneOp, prefetch_values, racy_load, racy_read};

/// Memory idles while a run's keys are hashed, and while its last buckets come. Longer ones would leave the cache.
const RUN: usize = 1024;

/// Where the rows of a run of keys were. Reads of them are validated in one of two ways: against the table's
/// `SeqLock`, or, if they were found by `find_each`, against each row's own version.
pub struct RowReader<'a> {
    rows: &'a MemTable,
    /// Each key's cell of values, or null; then `AHEAD` more nulls.
    addresses: Vec<*const u8>,
    hits: Vec<Option<OptimisticRead<'a>>>,
}

// SAFETY: the addresses point into `rows`, which any thread may read.
unsafe impl Send for RowReader<'_> {}

impl<'a> RowReader<'a> {
    pub fn new(rows: &'a MemTable) -> Self {
        Self { rows, addresses: Vec::new(), hits: Vec::new() }
    }

    /// Finds any number of keys, keeping no versions. `padding` has no row.
    #[inline(always)]
    pub fn find_all(&mut self, kernels: Kernels, keys: &[u64], padding: Option<u64>) {
        let rows = self.rows;
        self.hits.clear();
        self.addresses = vec![ptr::null(); keys.len() + AHEAD];
        for (keys, addresses) in keys.chunks(RUN).zip(self.addresses.chunks_mut(RUN)) {
            inlined!(find_block(kernels, &rows.index, keys), |at, hit| addresses[at] =
                rows.values_at(hit.slot()));
        }
        forget_padding(&mut self.addresses, keys, padding, ptr::null());
    }

    /// Finds a block of keys, keeping each one's version for `stale`.
    #[inline(always)]
    pub fn find_each(&mut self, kernels: Kernels, keys: &[u64], padding: Option<u64>) {
        resolve_block(kernels, &self.rows.index, keys, &mut self.hits);
        forget_padding(&mut self.hits, keys, padding, None);
        let address =
            |hit: &Option<OptimisticRead>| hit.map_or(ptr::null(), |it| self.rows.values_at(it.slot()));
        self.addresses.clear();
        self.addresses.extend(self.hits.iter().map(address).chain([ptr::null(); AHEAD]));
    }

    /// Starts fetching the first rows.
    #[inline(always)]
    pub fn begin(&self, format: Format) -> FoundRows<'_> {
        assert!(format.bytes() == self.rows.layout.format.bytes());
        let found = FoundRows { addresses: &self.addresses, format };
        found.addresses[..AHEAD].iter().for_each(|&address| found.fetch(address));
        found
    }

    /// Copies the optimizer state of key number `at`, if it has a row. Only after `find_each`.
    pub fn copy_state(&self, at: usize, out: &mut [f32]) -> bool {
        assert!(out.len() == self.rows.layout.state_width);
        if let Some(hit) = self.hits[at].filter(|_| !out.is_empty()) {
            // SAFETY: the cell is mapped and that long, and writers use `racy_store`.
            unsafe {
                racy_load(Kernels::BASELINE, self.rows.state_at(hit.slot()).cast(), cast_slice_mut(out))
            }
        }
        self.hits[at].is_some()
    }

    pub fn has_row(&self, at: usize) -> bool {
        !self.addresses[at].is_null()
    }

    /// The keys of the last run whose rows may have changed while they were read.
    #[inline(always)]
    pub fn stale(&self) -> impl Iterator<Item = usize> {
        (0..self.hits.len()).filter(|&at| self.hits[at].is_some_and(|hit| !hit.is_valid()))
    }
}

fn forget_padding<T: Copy>(found: &mut [T], keys: &[u64], padding: Option<u64>, nothing: T) {
    if let Some(padding) = padding {
        let padded = found.iter_mut().zip(keys).filter(|(_, key)| **key == padding);
        padded.for_each(|(found, _)| *found = nothing);
    }
}

/// The rows of a run of keys. All it holds fits in registers.
#[derive(Clone, Copy)]
pub struct FoundRows<'a> {
    addresses: &'a [*const u8],
    format: Format,
}

impl<'a> FoundRows<'a> {
    #[inline(always)]
    fn fetch(self, address: *const u8) {
        if !address.is_null() {
            prefetch_values(address, self.format);
        }
    }

    /// The row of key number `at`. It starts fetching a later one.
    #[inline(always)]
    pub fn row(self, at: usize) -> Option<RowValues<'a>> {
        self.fetch(self.addresses[at + AHEAD]);
        let start = self.addresses[at];
        (!start.is_null()).then_some(RowValues { start, format: self.format, reader: PhantomData })
    }
}

/// A mapped cell of values.
#[derive(Clone, Copy)]
pub struct RowValues<'a> {
    start: *const u8,
    format: Format,
    reader: PhantomData<&'a ()>,
}

// SAFETY: the cell is mapped and that long, and writers use `racy_store`.
unsafe impl Cell for RowValues<'_> {
    #[inline(always)]
    fn address(self, offset: usize, len: usize) -> *const u8 {
        assert!(offset + len <= self.format.bytes());
        self.start.wrapping_add(offset)
    }

    #[inline(always)]
    fn load<T: Pod>(self, offset: usize) -> T {
        // SAFETY: as for the trait.
        unsafe { racy_read(self.format.kernels, self.address(offset, size_of::<T>())) }
    }
}

impl RowValues<'_> {
    #[inline(always)]
    pub fn copy_to(self, out: &mut [f32], writer: &StreamingWriter) {
        if self.format.dtype != DType::F32 || !writer.bypasses_cache() || !out.len().is_multiple_of(LINE / 4)
        {
            return self.format.decode_with(self, out, |_, value| value);
        }
        for (first, target) in (0..).step_by(8).zip(out.chunks_mut(8 * 16)) {
            let lines = &mut [[0.0; 16]; 8][..target.len() / 16];
            for (at, line) in lines.iter_mut().enumerate() {
                *line = self.load((first + at) * LINE);
            }
            writer.copy_row(target, lines.as_flattened());
        }
    }

    #[inline(always)]
    pub fn add_to(self, sum: &mut [f32], weight: f32) {
        let is_plain = weight == 1.0 && self.format.dtype == DType::F32 && sum.len().is_multiple_of(16);
        if !is_plain || self.lanes(self.format.kernels, LaneOp::Add, 0, [0.0; 16]).is_none() {
            return self.format.decode_with(self, sum, |sum, value| sum + weight * value);
        }
        for (at, block) in sum.as_chunks_mut().0.iter_mut().enumerate() {
            *block = self.lanes(self.format.kernels, LaneOp::Add, at * LINE, *block).unwrap_or(*block);
        }
    }
}
