//! Reading rows without locks.
//!
//! This is the read side of a seqlock, and may overlap a writer. What it loads is only converted or summed,
//! never used as an address or a length, and callers overwrite it unless it is then validated.
#![allow(unsafe_code)]

use bytemuck::{Pod, cast_slice_mut};
use recore_common::streaming::StreamingWriter;

use super::{MemTable, RowVersion};
use crate::batch::NO_SLOT;
use crate::index::AHEAD;
use crate::util::{Cell, DType, Format, Kernels, LINE, LaneOp, prefetch_values, racy_load, racy_read};

/// Stands for the cell of a key that has no row. Fetching an address that is not mapped would be slow.
static NO_ROW: [u8; 16 * LINE] = [0; 16 * LINE];

/// The slots of a run of keys.
pub struct RowSlots<'a> {
    rows: &'a MemTable,
    slots: Vec<u32>,
}

impl<'a> RowSlots<'a> {
    /// `padding` has no row.
    pub fn find(kernels: Kernels, rows: &'a MemTable, keys: &[u64], padding: Option<u64>) -> Self {
        let mut slots = vec![NO_SLOT; keys.len()];
        inlined!(kernels.run_knowing(), |kernels| {
            let slots = &mut slots[..keys.len()];
            inlined!(rows.find_with(kernels, keys), |at, slot| slots[at] = slot);
            if let Some(padding) = padding {
                slots.iter_mut().zip(keys).filter(|it| *it.1 == padding).for_each(|it| *it.0 = NO_SLOT);
            }
        });
        Self { rows, slots }
    }

    pub fn slots(&self) -> &[u32] {
        &self.slots
    }

    pub fn addresses(&self, kernels: Kernels) -> RowAddresses<'_> {
        let Self { rows, slots } = self;
        let (bytes, mut cells) = (rows.layout.format.bytes(), Vec::with_capacity(slots.len() + AHEAD));
        inlined!(kernels.run(), || {
            cells.extend(slots.iter().map(|&slot| match slot {
                NO_SLOT => NO_ROW.as_ptr(),
                _ => rows.values.cell_of_size(slot, bytes).cast_const(),
            }));
        });
        cells.extend([NO_ROW.as_ptr(); AHEAD]);
        RowAddresses { rows, slots, cells }
    }
}

/// Their cells, worked out beforehand.
///
/// A prefetch that misses the TLB holds up the instructions behind it. So the fewer instructions lie between two rows'
/// prefetches, the more page walks overlap, and those decide the speed of a large table.
pub struct RowAddresses<'a> {
    rows: &'a MemTable,
    slots: &'a [u32],
    /// One for each slot, and `AHEAD` more.
    cells: Vec<*const u8>,
}

impl RowAddresses<'_> {
    /// Starts fetching the first rows. `format` is the table's own, which a kernel may know.
    #[inline(always)]
    pub fn reader(&self, format: Format, validates: bool) -> RowReader<'_> {
        let Self { rows, slots, cells } = self;
        assert!(format.bytes() == rows.layout.format.bytes());
        for &cell in &cells[..AHEAD.min(slots.len())] {
            prefetch_values(cell, format);
        }
        RowReader {
            rows,
            slots,
            cells: &cells[..slots.len()],
            later: &cells[AHEAD..][..slots.len()],
            format,
            validates,
        }
    }
}

/// Goes through the rows of a run of keys. All it holds fits in registers.
#[derive(Clone, Copy)]
pub struct RowReader<'a> {
    rows: &'a MemTable,
    slots: &'a [u32],
    cells: &'a [*const u8],
    later: &'a [*const u8],
    format: Format,
    /// Whether it notes each row's version. If not, the caller validates against the table's `SeqLock`.
    validates: bool,
}

impl<'a> RowReader<'a> {
    /// The row of key number `at`. They are asked for in order, and each block's first starts fetching the next block.
    #[inline(always)]
    pub fn row(self, at: usize) -> Option<RowValues<'a>> {
        if at.is_multiple_of(AHEAD) {
            for &cell in self.later[at..].iter().take(AHEAD) {
                prefetch_values(cell, self.format);
            }
            if self.validates {
                for &slot in self.slots[at..].iter().skip(AHEAD).take(AHEAD) {
                    self.rows.locks.prefetch(slot);
                }
            }
        }
        let start = Some(self.cells[at]).filter(|&cell| cell != NO_ROW.as_ptr())?;
        let mut version = None;
        if self.validates {
            version = Some(self.rows.locks.read_begin(self.slots[at]));
        }
        Some(RowValues { start, format: self.format, version })
    }

    /// Copies the optimizer state of key number `at`, which has a row.
    #[inline(never)]
    pub fn copy_state(self, at: usize, out: &mut [f32]) {
        assert!(out.len() == self.rows.layout.state_width && self.slots[at] != NO_SLOT);
        // SAFETY: the cell is mapped and that long, and writers use `racy_store`.
        unsafe {
            racy_load(Kernels::BASELINE, self.rows.state_at(self.slots[at]).cast(), cast_slice_mut(out))
        }
    }
}

/// A mapped cell of values.
#[derive(Clone, Copy)]
pub struct RowValues<'a> {
    start: *const u8,
    format: Format,
    version: Option<RowVersion<'a>>,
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
    /// Whether the row may have changed since it was given.
    #[inline(always)]
    pub fn is_torn(self) -> bool {
        matches!(self.version, Some(version) if !version.is_valid())
    }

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
