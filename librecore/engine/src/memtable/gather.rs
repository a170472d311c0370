//! One thread's share of a read: gathering or pooling a run of output rows.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;

use super::{MemTable, RowAddresses, RowReader};
use crate::batch::{Bags, Keys, MatrixMut, NO_SLOT, Outputs, TableHandle};
use crate::schema::Initializer;
use crate::util::{Format, Kernels, add_scaled};

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

/// Gives the record of a key whose row is not in memory, if it has been read.
pub type ColdLookup<'a> = &'a dyn Fn(u64) -> Option<&'a [u8]>;

/// A run of one part's output rows.
pub struct ReadTask<'a> {
    table: &'a TableHandle,
    rows: &'a MemTable,
    keys: &'a Keys<'a>,
    /// Its rows among the whole part's.
    range: Range<usize>,
    initializer: Initializer,
    /// Whether the output is written past the caches.
    bypasses: bool,
    addresses: OnceLock<RowAddresses<'a>>,
}

impl<'a> ReadTask<'a> {
    pub fn new(
        table: &'a TableHandle,
        rows: &'a MemTable,
        keys: &'a Keys<'a>,
        range: Range<usize>,
        initializer: Initializer,
        bypasses: bool,
    ) -> Self {
        Self { table, rows, keys, range, initializer, bypasses, addresses: OnceLock::new() }
    }

    pub fn rows(&self) -> &'a MemTable {
        self.rows
    }

    pub fn first_row(&self) -> usize {
        self.range.start
    }

    fn ids(&self) -> &[u64] {
        &self.keys.ids[self.keys.keys_of(self.range.clone())]
    }

    /// Its keys' slots, which the first call finds. Padding has none.
    pub fn resolve(&self, kernels: Kernels) -> &[u32] {
        self.addresses(kernels).slots()
    }

    fn addresses(&self, kernels: Kernels) -> &RowAddresses<'a> {
        self.addresses.get_or_init(|| self.find(kernels))
    }

    fn find(&self, kernels: Kernels) -> RowAddresses<'a> {
        RowAddresses::find(kernels, self.rows, self.ids(), self.keys.padding)
    }

    /// Takes a key that is not in memory for one that has no row.
    pub fn run(&self, kernels: Kernels, out: &mut Outputs) {
        // Dense keys' are worked out here, in memory that the next task reuses while it is still near.
        let own = (self.rows.dense > 0).then(|| self.find(kernels));
        let (addresses, seqlock) =
            (own.as_ref().unwrap_or_else(|| self.addresses(kernels)), &self.rows.seqlock);
        if let Some(mask) = &mut out.found {
            mask.iter_mut()
                .zip(addresses.slots())
                .for_each(|(found, &slot)| *found = (slot != NO_SLOT).into());
        }
        // While no one writes to the table, one check does for all the rows.
        if let Some(version) = seqlock.read_begin() {
            self.pass::<false>(kernels, addresses, out);
            if seqlock.validate(version) {
                return;
            }
        }
        let bags = self.keys.bags_to_pool(self.range.clone());
        for at in self.pass::<true>(kernels, addresses, out) {
            match bags {
                None => self.read_again(at, self.ids()[at], &|_| None, out),
                Some(bags) => self.pool_again(bags, self.range.start + at, &|_| None, &mut out.rows),
            }
        }
    }

    /// Returns the output rows that are torn, if it `VALIDATES`.
    fn pass<const VALIDATES: bool>(
        &self,
        kernels: Kernels,
        rows: &RowAddresses,
        out: &mut Outputs,
    ) -> Vec<usize> {
        let format = self.rows.layout.format;
        match self.keys.bags_to_pool(self.range.clone()) {
            None => inlined!(kernels.run_at(format), |format| self.gather(
                rows.reader(format, VALIDATES),
                out,
                format
            )),
            Some(bags) => inlined!(kernels.run_at(format), |format| {
                self.pool(rows.reader(format, VALIDATES), bags, &mut out.rows, format)
            }),
        }
    }

    #[inline(always)]
    fn fill_missing(&self, key: u64, row: &mut [f32], format: Format) {
        let initializer =
            if self.keys.padding == Some(key) { &Initializer::ZEROS } else { &self.initializer };
        initializer.fill_rounded(key, row, format);
    }

    #[inline(always)]
    fn gather(&self, reader: RowReader, out: &mut Outputs, format: Format) -> Vec<usize> {
        let (keys, state_width, mut torn) = (self.ids(), self.rows.layout.state_width, Vec::new());
        // SAFETY: each row is written once here.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses) };
        for (at, target) in out.rows.rows(0..keys.len(), format.width).enumerate() {
            let Some(values) = reader.row(at) else {
                self.fill_missing(keys[at], target, format);
                if let Some(state) = &mut out.state {
                    self.table.settings().optimizer.reset(state.row(at, state_width));
                }
                continue;
            };
            values.copy_to(target, &writer);
            if let Some(state) = &mut out.state {
                reader.copy_state(at, state.row(at, state_width));
            }
            if values.is_torn() {
                torn.push(at);
            }
        }
        torn
    }

    #[inline(always)]
    fn pool(&self, reader: RowReader, bags: &Bags, out: &mut MatrixMut, format: Format) -> Vec<usize> {
        let (Keys { ids, padding, .. }, width) = (self.keys, format.width);
        // SAFETY: each row is written once here.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses) };
        let (mut scratch, mut torn, first) =
            (vec![0.0; 2 * width], Vec::new(), bags.keys_of(self.range.clone()).start);
        for (row, bag) in self.range.clone().enumerate() {
            let (target, mut registers, mut is_torn) = (out.row(row, width), [0.0; REGISTER_WIDTH], false);
            let sum = registers.get_mut(..width).unwrap_or(&mut *target);
            inlined!(self.keys.pool(bags, bag, sum), |sum, at, weight| match reader.row(at - first) {
                Some(values) => {
                    values.add_to(sum, weight);
                    is_torn |= values.is_torn();
                }
                None if *padding == Some(ids[at]) => {}
                None => {
                    // A sum that is live across the call would be kept in memory throughout.
                    let (saved, row) = scratch[..2 * width].split_at_mut(width);
                    saved.copy_from_slice(sum);
                    self.fill_missing(ids[at], row, format);
                    sum.copy_from_slice(&std::hint::black_box(&*saved)[..width]);
                    add_scaled(sum, weight, row);
                }
            });
            if let Some(sum) = registers.get(..width) {
                writer.copy_row(target, sum);
            }
            if is_torn {
                torn.push(row);
            }
        }
        torn
    }

    /// Redoes the rows and bags that name a cold key.
    pub fn patch(&self, cold: ColdLookup, out: &mut Outputs) {
        let is_cold = |key: &u64| cold(*key).is_some() && self.keys.padding != Some(*key);
        let Some(bags) = self.keys.bags_to_pool(self.range.clone()) else {
            let cold_keys = self.ids().iter().enumerate().filter(|(_, key)| is_cold(key));
            return cold_keys.for_each(|(at, &key)| self.read_again(at, key, cold, out));
        };
        for bag in
            self.range.clone().filter(|&bag| self.keys.ids[bags.keys_of(bag..bag + 1)].iter().any(is_cold))
        {
            self.pool_again(bags, bag, cold, &mut out.rows);
        }
    }

    /// For a row that is cold, or that changed while it was being read.
    #[cold]
    fn read_again(&self, at: usize, key: u64, cold: ColdLookup, out: &mut Outputs) {
        let state = out.state.as_mut().map(|state| state.row(at, self.rows.layout.state_width));
        let exists = self.read_locked(key, cold, out.rows.row(at, self.table.width()), state);
        if let Some(mask) = &mut out.found {
            mask[at] = exists.into();
        }
    }

    /// Likewise, for a bag.
    #[cold]
    fn pool_again(&self, bags: &Bags, bag: usize, cold: ColdLookup, out: &mut MatrixMut) {
        let scratch = &mut vec![0.0; self.table.width()][..];
        self.keys.pool(bags, bag, out.row(bag - self.range.start, scratch.len()), |sum, at, weight| {
            if self.keys.padding != Some(self.keys.ids[at]) {
                self.read_locked(self.keys.ids[at], cold, scratch, None);
                add_scaled(sum, weight, scratch);
            }
        });
    }

    /// Says whether the row exists.
    fn read_locked(&self, key: u64, cold: ColdLookup, row: &mut [f32], state: Option<&mut [f32]>) -> bool {
        let (layout, guard) = (self.rows.layout, self.rows.lock(key));
        let record =
            guard.as_ref().map(|guard| guard.record(key, [0; 2])).or_else(|| Some(layout.parse(cold(key)?)));
        match record {
            Some(record) => {
                layout.format.decode(record.values, row);
                state
                    .into_iter()
                    .for_each(|state| bytemuck::cast_slice_mut(state).copy_from_slice(record.state));
            }
            None => {
                self.fill_missing(key, row, layout.format);
                state.into_iter().for_each(|state| self.table.settings().optimizer.reset(state));
            }
        }
        record.is_some()
    }
}
