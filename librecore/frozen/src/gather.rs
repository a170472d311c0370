//! One thread's share of a read: gathering or pooling a run of output rows, with the same bits as an engine's.
#![allow(unsafe_code)]

use std::ops::Range;

use recore_common::Result;
use recore_common::streaming::StreamingWriter;
use recore_engine::{
    Bags, DType, Format, Initializer, Kernels, Keys, MatrixMut, add_scaled, inlined, prefetch_values,
};

use crate::contents::Contents;
use crate::table::{NO_SLOT, Table};

/// How many rows are fetched together, and that far ahead.
const AHEAD: usize = 32;

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

pub struct ReadTask<'a> {
    pub table: &'a Table,
    pub keys: &'a Keys<'a>,
    /// Its rows among the whole part's.
    pub range: Range<usize>,
    pub initializer: Initializer,
    /// Whether the output is written past the caches.
    pub bypasses: bool,
}

/// The checked rows of a run of keys.
#[derive(Clone, Copy)]
struct Cells<'a> {
    values: &'a [u8],
    slots: &'a [u64],
    /// Only for prefetching. The fewer instructions lie between two prefetches, the more page walks overlap.
    addresses: &'a [*const u8],
    format: Format,
}

impl<'a> Cells<'a> {
    #[inline(always)]
    fn prefetch(self, from: usize) {
        for &address in self.addresses.get(from..).unwrap_or_default().iter().take(AHEAD) {
            prefetch_values(address, self.format);
        }
    }

    /// They are asked for in order, and each block's first starts fetching the next block.
    #[inline(always)]
    fn get(self, at: usize) -> Option<&'a [u8]> {
        if at.is_multiple_of(AHEAD) {
            self.prefetch(at + AHEAD);
        }
        let (slot, bytes) = (self.slots[at], self.format.bytes());
        if slot == NO_SLOT { None } else { Some(&self.values[slot as usize * bytes..][..bytes]) }
    }
}

impl ReadTask<'_> {
    fn ids(&self) -> &[u64] {
        &self.keys.ids[self.keys.keys_of(self.range.clone())]
    }

    /// Its keys' slots, whose rows have been checked. Padding has none.
    pub fn resolve(&self, contents: &Contents, kernels: Kernels) -> Result<Vec<u64>> {
        let mut slots = self.table.find(contents, kernels, self.ids())?;
        if let Some(padding) = self.keys.padding {
            slots.iter_mut().zip(self.ids()).filter(|it| *it.1 == padding).for_each(|it| *it.0 = NO_SLOT);
        }
        self.table
            .values
            .check(contents, slots.iter().copied().filter(|&slot| slot != NO_SLOT))
            .map(|()| slots)
    }

    /// `slots` are those that `resolve` gave.
    pub fn run(&self, contents: &Contents, kernels: Kernels, slots: &[u64], out: &mut MatrixMut) {
        let (values, format) = (self.table.values.bytes(contents), self.table.format);
        let mut addresses = Vec::with_capacity(slots.len());
        // Fetching an address that is not mapped would be slow.
        let offset = |slot: u64| if slot == NO_SLOT { 0 } else { slot as usize * format.bytes() };
        inlined!(kernels.run(), || {
            addresses.extend(slots.iter().map(|&slot| values.as_ptr().wrapping_add(offset(slot))));
        });
        let cells = Cells { values, slots, addresses: &addresses, format };
        match self.keys.bags_to_pool(self.range.clone()) {
            None => inlined!(kernels.run_at(format), |format| self.gather(Cells { format, ..cells }, out)),
            Some(bags) => {
                inlined!(kernels.run_at(format), |format| self.pool(Cells { format, ..cells }, bags, out))
            }
        }
    }

    #[inline(always)]
    fn begin(&self, cells: Cells) -> StreamingWriter {
        cells.prefetch(0);
        // SAFETY: its callers write each row once, and read none.
        unsafe { cells.format.kernels.streaming_writer(self.bypasses) }
    }

    #[inline(always)]
    fn gather(&self, cells: Cells, out: &mut MatrixMut) {
        let (keys, format, writer) = (self.ids(), cells.format, self.begin(cells));
        for (at, target) in out.rows(0..keys.len(), format.width).enumerate() {
            match cells.get(at).map(|cell| (cell, bytemuck::try_cast_slice(cell))) {
                Some((_, Ok(row))) if format.dtype == DType::F32 && self.bypasses => {
                    writer.copy_row(target, row)
                }
                Some((cell, _)) => format.decode(cell, target),
                None if self.keys.padding == Some(keys[at]) => target.fill(0.0),
                None => self.initializer.fill_rounded(keys[at], target, format),
            }
        }
    }

    #[inline(always)]
    fn pool(&self, cells: Cells, bags: &Bags, out: &mut MatrixMut) {
        let (format, writer, first) =
            (cells.format, self.begin(cells), bags.keys_of(self.range.clone()).start);
        let mut scratch = vec![0.0; 2 * format.width];
        let (sum, missing) = scratch[..2 * format.width].split_at_mut(format.width);
        for (row, bag) in self.range.clone().enumerate() {
            let mut members = bags.keys_of(bag..bag + 1);
            sum.fill(0.0);
            // Two loops, so that the usual one multiplies by nothing.
            while let Some(at) = match bags.weights.as_deref() {
                None => add_rows(cells, first, &mut members, |_| 1.0, sum),
                Some(weights) => add_rows(cells, first, &mut members, |at| weights[at], sum),
            } {
                if self.keys.padding != Some(self.keys.ids[at]) {
                    self.initializer.fill_rounded(self.keys.ids[at], missing, format);
                    add_scaled(sum, bags.weight(at), missing);
                }
            }
            self.keys.average(bags, bag, sum);
            writer.copy_row(out.row(row, format.width), sum);
        }
    }
}

/// Adds the members' rows up to the first that has none, and gives that one. The cells start at `first`.
///
/// The loop calls nothing, so its sum stays in registers.
#[inline(always)]
fn add_rows(
    cells: Cells,
    first: usize,
    members: &mut Range<usize>,
    weight: impl Fn(usize) -> f32,
    out: &mut [f32],
) -> Option<usize> {
    let (width, mut registers, mut missing) = (cells.format.width, [0.0; REGISTER_WIDTH], None);
    if let Some(sum) = registers.get_mut(..width) {
        sum.copy_from_slice(out);
    }
    let sum = registers.get_mut(..width).unwrap_or(&mut *out);
    for at in members {
        let Some(cell) = cells.get(at - first) else {
            missing = Some(at);
            break;
        };
        cells.format.add_to(cell, sum, weight(at));
    }
    if let Some(sum) = registers.get(..width) {
        out.copy_from_slice(sum);
    }
    missing
}
