//! One thread's share of a read: gathering or pooling a run of output rows.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{FoundRows, MemTable, RowReader};
use crate::batch::{Bags, Keys, MAX_KEYS, MatrixMut, Outputs, TableHandle};
use crate::index::{BLOCK, SeqVersion};
use crate::schema::Initializer;
use crate::util::{Format, Kernels, add_scaled};

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

/// Gives the record of a key whose row is not in memory, if it has been read.
pub type ColdLookup<'a> = &'a dyn Fn(u64) -> Option<&'a [u8]>;

/// A run of one part's output rows.
pub struct ReadTask<'a> {
    pub table: &'a TableHandle,
    pub rows: &'a MemTable,
    pub keys: &'a Keys<'a>,
    /// Its rows among the whole part's.
    pub range: Range<usize>,
    pub initializer: Initializer,
    /// Whether the output is written past the caches.
    pub bypasses: bool,
}

/// All of a task's keys, found while no one was writing to the table.
pub type Resolved<'a> = (SeqVersion, RowReader<'a>);

/// How a task gets through its keys.
struct ReadPass<'a> {
    reader: RowReader<'a>,
    /// If not, it finds a block of keys at a time, and validates each row.
    is_resolved: bool,
}

impl ReadPass<'_> {
    fn run_length(&self) -> usize {
        if self.is_resolved { MAX_KEYS } else { BLOCK }
    }

    #[inline(always)]
    fn begin(&mut self, keys: &[u64], padding: Option<u64>, format: Format) -> FoundRows<'_> {
        if !self.is_resolved {
            self.reader.find_each(format.kernels, keys, padding);
        }
        self.reader.begin(format)
    }
}

impl<'a> ReadTask<'a> {
    fn ids(&self) -> &[u64] {
        &self.keys.ids[self.keys.keys_of(self.range.clone())]
    }

    /// Optimistic: the result is of use only if no one writes to the table until the task has run.
    pub fn resolve(&self, kernels: Kernels) -> Option<Resolved<'a>> {
        let (version, mut reader) = (self.rows.seqlock.read_begin()?, RowReader::new(self.rows));
        inlined!(kernels.run_knowing(), |kernels| reader.find_all(kernels, self.ids(), self.keys.padding));
        Some((version, reader))
    }

    /// Takes a key that is not in memory for one that has no row.
    pub fn run(&self, kernels: Kernels, resolved: Option<Resolved>, out: &mut Outputs) {
        let seqlock = &self.rows.seqlock;
        if let Some((version, reader)) = resolved.filter(|it| out.state.is_none() && seqlock.validate(it.0)) {
            self.pass(ReadPass { reader, is_resolved: true }, kernels, out);
            if seqlock.validate(version) {
                return;
            }
        }
        self.pass(ReadPass { reader: RowReader::new(self.rows), is_resolved: false }, kernels, out);
    }

    fn pass(&self, pass: ReadPass, kernels: Kernels, out: &mut Outputs) {
        let format = self.rows.layout.format;
        match self.keys.bags_to_pool(self.range.clone()) {
            None => inlined!(kernels.run_at(format), |format| self.gather(pass, out, format)),
            Some(bags) => {
                inlined!(kernels.run_at(format), |format| self.pool(pass, bags, &mut out.rows, format))
            }
        }
    }

    #[inline(always)]
    fn fill_missing(&self, key: u64, row: &mut [f32], format: Format) {
        if self.keys.padding == Some(key) { &Initializer::ZEROS } else { &self.initializer }.fill(key, row);
        format.round(row);
    }

    #[inline(always)]
    fn gather(&self, mut pass: ReadPass, out: &mut Outputs, format: Format) {
        let width = format.width;
        let (keys, state_width) = (self.ids(), self.rows.layout.state_width);
        // SAFETY: each row is written once. Only a pass that is not resolved, and so does not bypass, redoes any.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses && pass.is_resolved) };
        for (first, keys) in (0..).step_by(pass.run_length()).zip(keys.chunks(pass.run_length())) {
            let found = pass.begin(keys, self.keys.padding, format);
            let targets = out.rows.rows(first..first + keys.len(), width);
            for (at, target) in targets.enumerate() {
                match found.row(at) {
                    Some(values) => values.copy_to(target, &writer),
                    None => self.fill_missing(keys[at], target, format),
                }
            }
            if let Some(state) = &mut out.state {
                let optimizer = self.table.settings().optimizer;
                for (at, state) in state.rows(first..first + keys.len(), state_width).enumerate() {
                    if !pass.reader.copy_state(at, state) {
                        optimizer.reset(state);
                    }
                }
            }
            if let Some(mask) = &mut out.found {
                (0..keys.len()).for_each(|at| mask[first + at] = pass.reader.has_row(at).into());
            }
            for at in pass.reader.stale() {
                self.read_again(first + at, keys[at], &|_| None, out);
            }
        }
    }

    #[inline(always)]
    fn pool(&self, mut pass: ReadPass, bags: &Bags, out: &mut MatrixMut, format: Format) {
        let (Keys { ids, padding, .. }, width) = (self.keys, format.width);
        // SAFETY: each row is written once. Only a pass that is not resolved, and so does not bypass, redoes any.
        let writer = unsafe { format.kernels.streaming_writer(self.bypasses && pass.is_resolved) };
        let (mut scratch, mut torn) = (vec![0.0; width], Vec::new());
        for run in self.keys.split(self.range.clone(), MAX_KEYS, pass.run_length()) {
            let Range { start: first, end } = bags.keys_of(run.clone());
            let found = pass.begin(&ids[first..end], *padding, format);
            for bag in run {
                let (target, mut registers) = (out.row(bag - self.range.start, width), [0.0; REGISTER_WIDTH]);
                let sum = registers.get_mut(..width).unwrap_or(&mut *target);
                inlined!(self.keys.pool(bags, bag, sum), |sum, at, weight| match found.row(at - first) {
                    Some(values) => values.add_to(sum, weight),
                    None if *padding == Some(ids[at]) => {}
                    None => {
                        self.fill_missing(ids[at], &mut scratch[..width], format);
                        add_scaled(sum, weight, &scratch[..width]);
                    }
                });
                if let Some(sum) = registers.get(..width) {
                    writer.copy_row(target, sum);
                }
            }
            torn.extend(pass.reader.stale().map(|at| bags.bag_of(first + at)));
        }
        drop(writer);
        torn.dedup();
        torn.into_iter().for_each(|bag| self.pool_again(bags, bag, &|_| None, out, &mut scratch));
    }

    /// Redoes the rows and bags that name a cold key.
    pub fn patch(&self, cold: ColdLookup, out: &mut Outputs) {
        let is_cold = |key: &u64| cold(*key).is_some() && self.keys.padding != Some(*key);
        let Some(bags) = self.keys.bags_to_pool(self.range.clone()) else {
            let cold_keys = self.ids().iter().enumerate().filter(|(_, key)| is_cold(key));
            return cold_keys.for_each(|(at, &key)| self.read_again(at, key, cold, out));
        };
        let mut scratch = vec![0.0; self.table.width()];
        for bag in
            self.range.clone().filter(|&bag| self.keys.ids[bags.keys_of(bag..bag + 1)].iter().any(is_cold))
        {
            self.pool_again(bags, bag, cold, &mut out.rows, &mut scratch);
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
    fn pool_again(
        &self,
        bags: &Bags,
        bag: usize,
        cold: ColdLookup,
        out: &mut MatrixMut,
        scratch: &mut [f32],
    ) {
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
        let record = guard.as_ref().map(|guard| guard.record(key)).or_else(|| Some(layout.parse(cold(key)?)));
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
