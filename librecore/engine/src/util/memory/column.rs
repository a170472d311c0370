//! An array that grows without moving.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use recore_common::Result;

use super::{HUGE_PAGE, Mapping};

/// Up to 2^32 cells of one size, zero at first.
///
/// The first chunk is at most one huge page long and uses small pages, so a small table stays small.
/// Each later chunk doubles the column, so a cell's bit length names its chunk.
pub struct Column {
    cell_bytes: usize,
    /// By bit length: where cell 0 would be, if that chunk reached back so far.
    origins: [AtomicPtr<u8>; 33],
    chunks: Mutex<Vec<Mapping>>,
    mapped: AtomicU64,
}

impl Column {
    pub fn new(cell_bytes: usize) -> Self {
        let origins = std::array::from_fn(|_| AtomicPtr::default());
        Self { cell_bytes, origins, chunks: Mutex::default(), mapped: AtomicU64::new(0) }
    }

    /// The cells of the first chunk, a power of two.
    pub fn first_chunk(&self) -> u64 {
        1 << (HUGE_PAGE / self.cell_bytes.max(1)).max(1).ilog2()
    }

    /// Maps cells `0..cells`.
    pub fn grow_to(&self, cells: u64) -> Result<()> {
        assert!(cells <= 1 << 32);
        while self.mapped.load(Acquire) < cells && self.cell_bytes > 0 {
            let mut chunks = self.chunks.lock().unwrap();
            let (start, end) = (self.mapped.load(Relaxed), self.first_chunk() << chunks.len());
            if start >= cells {
                break;
            }
            let chunk = Mapping::new((end - start) as usize * self.cell_bytes, start > 0)?;
            let origin = chunk.start().wrapping_sub(start as usize * self.cell_bytes);
            for entry in &self.origins[bit_length(start as u32)..=bit_length((end - 1) as u32)] {
                entry.store(origin, Relaxed);
            }
            chunks.push(chunk);
            self.mapped.store(end, Release);
        }
        Ok(())
    }

    /// The cell after the last that lies in one piece with this one.
    pub fn chunk_end(&self, cell: u64) -> u64 {
        (cell + 1).next_power_of_two().max(self.first_chunk())
    }

    #[inline(always)]
    pub fn is_mapped(&self, cell: u32) -> bool {
        u64::from(cell) < self.mapped.load(Acquire)
    }

    /// Gives back the memory of the cells from `first` on. They stay mapped, and may or may not turn to zeros.
    pub fn release_from(&mut self, first: u64) {
        let (mut start, mut end) = (0, self.first_chunk());
        for chunk in self.chunks.get_mut().unwrap() {
            let offset = |cell: u64| (cell.clamp(start, end) - start) as usize * self.cell_bytes;
            chunk.release(offset(first)..offset(end));
            (start, end) = (end, 2 * end);
        }
    }

    /// The cell's address: valid for as long as the column, if a `grow_to` that covers it happened before.
    #[inline(always)]
    pub fn cell(&self, cell: u32) -> *mut u8 {
        self.cell_of_size(cell, self.cell_bytes)
    }

    /// As `cell`. `bytes` is the column's own: passing it lets a kernel keep it constant.
    #[inline(always)]
    pub fn cell_of_size(&self, cell: u32, bytes: usize) -> *mut u8 {
        self.origins[bit_length(cell)].load(Relaxed).wrapping_add(cell as usize * bytes)
    }
}

#[inline(always)]
fn bit_length(cell: u32) -> usize {
    (u32::BITS - cell.leading_zeros()) as usize
}
