//! One thread's share of a read: gathering or pooling a run of output rows.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;

use super::{MemTable, RowAddresses, RowReader, RowSlots};
use crate::batch::{Bags, Keys, MatrixMut, NO_SLOT, Outputs, TableHandle};
use crate::schema::{Initializer, Record};
use crate::util::{Format, Kernels, add_scaled};

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

/// Gives the record of a key whose row is cold. It is `None` if the table has no such key in the call.
pub type ColdLookup<'a> = Option<&'a dyn Fn(u64) -> Option<&'a [u8]>>;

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
    slots: OnceLock<RowSlots<'a>>,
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
        Self { table, rows, keys, range, initializer, bypasses, slots: OnceLock::new() }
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
        self.slots(kernels).slots()
    }

    fn slots(&self, kernels: Kernels) -> &RowSlots<'a> {
        self.slots.get_or_init(|| self.find(kernels))
    }

    fn find(&self, kernels: Kernels) -> RowSlots<'a> {
        RowSlots::find(kernels, self.rows, self.ids(), self.keys.padding)
    }

    pub fn run(&self, kernels: Kernels, cold: ColdLookup, out: &mut Outputs) {
        // Dense keys' are worked out here, in memory that the next task reuses while it is still near.
        let own = (self.rows.dense > 0).then(|| self.find(kernels));
        let slots = own.as_ref().unwrap_or_else(|| self.slots(kernels));
        let (addresses, seqlock) = (&slots.addresses(kernels), &self.rows.seqlock);
        if let Some(mask) = &mut out.found {
            mask.iter_mut().zip(slots.slots()).for_each(|(found, &slot)| *found = (slot != NO_SLOT).into());
        }
        // While no one writes to the table, one check does for all the rows.
        if let Some(version) = seqlock.read_begin() {
            self.pass::<false>(kernels, addresses, cold, out);
            if seqlock.validate(version) {
                return;
            }
        }
        let bags = self.keys.bags_to_pool(self.range.clone());
        for at in self.pass::<true>(kernels, addresses, cold, out) {
            match bags {
                None => self.read_again(at, self.ids()[at], cold, out),
                Some(bags) => self.pool_again(bags, self.range.start + at, cold, &mut out.rows),
            }
        }
    }

    /// Returns the output rows that are torn, if it `VALIDATES`.
    fn pass<const VALIDATES: bool>(
        &self,
        kernels: Kernels,
        rows: &RowAddresses,
        cold: ColdLookup,
        out: &mut Outputs,
    ) -> Vec<usize> {
        let format = self.rows.layout.format;
        match self.keys.bags_to_pool(self.range.clone()) {
            None => inlined!(kernels.run_at(format), |format| self.gather(
                rows.reader(format, VALIDATES),
                cold,
                out,
                format
            )),
            Some(bags) => inlined!(kernels.run_at(format), |format| {
                self.pool(rows.reader(format, VALIDATES), bags, cold, &mut out.rows, format)
            }),
        }
    }

    #[inline(always)]
    fn cold_record<'c>(&self, key: u64, cold: ColdLookup<'c>) -> Option<Record<'c>> {
        Some(self.rows.layout.parse(cold?(key).filter(|_| self.keys.padding != Some(key))?))
    }

    /// From the key's record, or else as for a key that has no row.
    #[inline(always)]
    fn fill(
        &self,
        key: u64,
        record: Option<Record>,
        row: &mut [f32],
        state: Option<&mut [f32]>,
        format: Format,
    ) {
        if let Some(record) = record {
            return self.decode(record, row, state);
        }
        let initializer =
            if self.keys.padding == Some(key) { &Initializer::ZEROS } else { &self.initializer };
        initializer.fill_rounded(key, row, format);
        state.into_iter().for_each(|state| self.table.settings().optimizer.reset(state));
    }

    #[inline(never)]
    fn decode(&self, record: Record, row: &mut [f32], state: Option<&mut [f32]>) {
        self.rows.layout.format.decode(record.values, row);
        state.into_iter().for_each(|state| bytemuck::cast_slice_mut(state).copy_from_slice(record.state));
    }

    #[inline(always)]
    fn gather(&self, reader: RowReader, cold: ColdLookup, out: &mut Outputs, format: Format) -> Vec<usize> {
        let (keys, state_width, mut torn) = (self.ids(), self.rows.layout.state_width, Vec::new());
        // SAFETY: each row is written once here.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses) };
        for (at, target) in out.rows.rows(0..keys.len(), format.width).enumerate() {
            let Some(values) = reader.row(at) else {
                let state = out.state.as_mut().map(|state| state.row(at, state_width));
                let record = self.cold_record(keys[at], cold);
                if let Some(mask) = &mut out.found {
                    mask[at] = record.is_some().into();
                }
                self.fill(keys[at], record, target, state, format);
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
    fn pool(
        &self,
        reader: RowReader,
        bags: &Bags,
        cold: ColdLookup,
        out: &mut MatrixMut,
        format: Format,
    ) -> Vec<usize> {
        let (ids, width) = (&self.keys.ids, format.width);
        // SAFETY: each row is written once here.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses) };
        let (mut scratch, mut torn) = (vec![0.0; 2 * width], Vec::new());
        let (sum, missing) = scratch[..2 * width].split_at_mut(width);
        let first = bags.keys_of(self.range.clone()).start;
        for (row, bag) in self.range.clone().enumerate() {
            let (mut members, mut is_torn) = (bags.keys_of(bag..bag + 1), false);
            sum.fill(0.0);
            // Two loops, so that the usual one multiplies by nothing.
            while let Some(at) = match bags.weights.as_deref() {
                None => self.add_rows(reader, first, &mut members, |_| 1.0, sum, &mut is_torn),
                Some(weights) => {
                    self.add_rows(reader, first, &mut members, |at| weights[at], sum, &mut is_torn)
                }
            } {
                self.fill(ids[at], self.cold_record(ids[at], cold), missing, None, format);
                add_scaled(sum, bags.weight(at), missing);
            }
            self.keys.average(bags, bag, sum);
            writer.copy_row(out.row(row, width), sum);
            if is_torn {
                torn.push(row);
            }
        }
        torn
    }

    /// Adds the members' rows up to the first that is not in memory, and gives that one. The reader starts at `first`.
    ///
    /// The loop calls nothing, so its sum stays in registers. With the sum in memory it is half as fast.
    #[inline(always)]
    fn add_rows(
        &self,
        reader: RowReader,
        first: usize,
        members: &mut Range<usize>,
        weight: impl Fn(usize) -> f32,
        out: &mut [f32],
        is_torn: &mut bool,
    ) -> Option<usize> {
        let (width, mut registers, mut missing) = (out.len(), [0.0; REGISTER_WIDTH], None);
        if let Some(sum) = registers.get_mut(..width) {
            sum.copy_from_slice(out);
        }
        let sum = registers.get_mut(..width).unwrap_or(&mut *out);
        for at in members {
            if let Some(values) = reader.row(at - first) {
                values.add_to(sum, weight(at));
                *is_torn |= values.is_torn();
            } else if self.keys.padding != Some(self.keys.ids[at]) {
                missing = Some(at);
                break;
            }
        }
        if let Some(sum) = registers.get(..width) {
            out.copy_from_slice(sum);
        }
        missing
    }

    /// For a row that changed while it was being read.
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
        let guard = self.rows.lock(key);
        let record =
            guard.as_ref().map(|guard| guard.record(key, [0; 2])).or_else(|| self.cold_record(key, cold));
        self.fill(key, record, row, state, self.rows.layout.format);
        record.is_some()
    }
}
