//! One thread's share of a read: a run of output rows.

use std::ops::Range;

use crate::init::Filler;
use crate::kernels::math::add_scaled;
use crate::reader::{Check, Found, Reader};
use crate::rows::Rows;
use crate::{Bags, Kernels, Keys, MatrixMut, Table};

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

pub struct Outputs<'a> {
    pub rows: MatrixMut<'a>,
    pub state: Option<MatrixMut<'a>>,
    pub found: Option<&'a mut [u8]>,
}

pub struct Piece<'a> {
    pub table: &'a Table,
    pub rows: &'a Rows,
    pub keys: &'a Keys<'a>,
    /// Its rows among the whole part's.
    pub range: Range<usize>,
    pub filler: Filler,
}

impl Piece<'_> {
    /// Bets that no one writes to the table meanwhile, and reads again with care if someone did.
    pub fn run(&self, kernels: Kernels, out: &mut Outputs) {
        let activity = &self.rows.activity;
        if let Some(quiet) = activity.quiet().filter(|_| out.state.is_none()) {
            self.run_with(Check::WholeTable, kernels, out);
            if activity.is_still(quiet) {
                return;
            }
        }
        self.run_with(Check::EachRow, kernels, out);
    }

    fn run_with(&self, check: Check, kernels: Kernels, out: &mut Outputs) {
        match &self.keys.bags {
            None => kernels.run_at(
                self.table.width(),
                #[inline(always)]
                |width| self.read(check, out, width),
            ),
            Some(bags) => kernels.run_at(
                self.table.width(),
                #[inline(always)]
                |width| self.pool(check, bags, &mut out.rows, width),
            ),
        }
    }

    #[inline(always)]
    fn fill_missing(&self, key: u64, row: &mut [f32]) {
        if self.keys.padding == Some(key) { &Filler::ZEROS } else { &self.filler }.fill(key, row);
    }

    #[inline(always)]
    fn read(&self, check: Check, out: &mut Outputs, width: usize) {
        let (keys, state_width) = (&self.keys.ids[self.range.clone()], self.rows.state_width());
        let mut reader = Reader::new(self.rows, keys.len(), check);
        for (first, keys) in (0..).step_by(check.run()).zip(keys.chunks(check.run())) {
            let found = reader.find(keys, self.keys.padding, width);
            let targets = out.rows.rows(first..first + keys.len(), width);
            for ((values, target), key) in found.rows(0..keys.len()).zip(targets).zip(keys) {
                match values {
                    Some(values) => values.copy_to(target),
                    None => self.fill_missing(*key, target),
                }
            }
            if let Some(state) = &mut out.state {
                for (at, state) in state.rows(first..first + keys.len(), state_width).enumerate() {
                    if !reader.copy_state(at, state) {
                        self.table.settings().optimizer.reset(state);
                    }
                }
            }
            if let Some(mask) = &mut out.found {
                (0..keys.len()).for_each(|at| mask[first + at] = reader.has_row(at).into());
            }
            for at in reader.stale() {
                let state = out.state.as_mut().map(|state| state.row(first + at, state_width));
                let exists = self.read_locked(keys[at], out.rows.row(first + at, width), state);
                if let Some(mask) = &mut out.found {
                    mask[first + at] = exists.into();
                }
            }
        }
    }

    /// For a row that changed while it was being read. Says whether it still exists.
    #[cold]
    fn read_locked(&self, key: u64, row: &mut [f32], state: Option<&mut [f32]>) -> bool {
        let mut locked = self.rows.lock(key);
        match locked.as_mut().map(|locked| locked.parts()) {
            Some((values, current)) => {
                row.copy_from_slice(values);
                state.into_iter().for_each(|state| state.copy_from_slice(current));
            }
            None => {
                self.fill_missing(key, row);
                state.into_iter().for_each(|state| self.table.settings().optimizer.reset(state));
            }
        }
        locked.is_some()
    }

    /// The keys of the piece's bag number `bag`.
    #[inline(always)]
    fn members(&self, bags: &Bags, bag: usize) -> Range<usize> {
        bags.keys_of(self.range.start + bag..self.range.start + bag + 1)
    }

    #[inline(always)]
    fn pool(&self, check: Check, bags: &Bags, out: &mut MatrixMut, width: usize) {
        let span = bags.keys_of(self.range.clone());
        let mut reader = Reader::new(self.rows, span.len(), check);
        let mut scratch = vec![0.0; width];
        let mut torn = Vec::new();
        // A bag that a run of keys cuts through is summed in two goes.
        let mut bag = 0;
        for (first, keys) in span.clone().step_by(check.run()).zip(self.keys.ids[span].chunks(check.run())) {
            let found = reader.find(keys, self.keys.padding, width);
            let mut next = 0;
            while next < keys.len() {
                let (members, target) = (self.members(bags, bag), out.row(bag, width));
                let (run, is_begun) =
                    (next..keys.len().min(members.end - first), members.start < first + next);
                next = run.end;
                bag += usize::from(members.end == first + next);
                let sum = Sum { piece: self, found, keys, run, scratch: &mut scratch[..width] };
                match bags.weights.as_deref() {
                    None => sum.store(target, is_begun, |_| 1.0),
                    Some(weights) => sum.store(target, is_begun, |at| weights[first + at]),
                }
            }
            torn.extend(reader.stale().map(|at| bags.bag_of(first + at) - self.range.start));
        }
        out.rows(bag..self.range.len(), width).for_each(|empty| empty.fill(0.0));
        torn.dedup();
        for bag in torn {
            self.pool_locked(bags, bag, out.row(bag, width), &mut scratch);
        }
        for bag in 0..self.range.len() {
            if let Some(divisor) = self.keys.divisor(bags, self.members(bags, bag)) {
                out.row(bag, width).iter_mut().for_each(|value| *value /= divisor);
            }
        }
    }

    /// Sums a bag again, after one of its rows changed while it was being added.
    #[cold]
    fn pool_locked(&self, bags: &Bags, bag: usize, sum: &mut [f32], scratch: &mut [f32]) {
        sum.fill(0.0);
        for member in
            self.members(bags, bag).filter(|&member| self.keys.padding != Some(self.keys.ids[member]))
        {
            self.read_locked(self.keys.ids[member], scratch, None);
            add_scaled(sum, bags.weight(member), scratch);
        }
    }
}

/// The keys of one bag within one run.
struct Sum<'a> {
    piece: &'a Piece<'a>,
    found: Found<'a>,
    keys: &'a [u64],
    run: Range<usize>,
    scratch: &'a mut [f32],
}

impl Sum<'_> {
    /// Sets `target` to the sum, or adds to it if the bag `is_begun`.
    #[inline(always)]
    fn store(self, target: &mut [f32], is_begun: bool, weight: impl Fn(usize) -> f32) {
        match [0.0; REGISTER_WIDTH].get_mut(..target.len()) {
            Some(sum) => {
                if is_begun {
                    sum.copy_from_slice(target);
                }
                self.add_to(sum, weight);
                target.copy_from_slice(sum);
            }
            None => {
                if !is_begun {
                    target.fill(0.0);
                }
                self.add_to(target, weight);
            }
        }
    }

    #[inline(always)]
    fn add_to(self, sum: &mut [f32], weight: impl Fn(usize) -> f32) {
        for (values, at) in self.found.rows(self.run.clone()).zip(self.run) {
            match values {
                Some(values) => values.add_to(sum, weight(at)),
                None if self.piece.keys.padding == Some(self.keys[at]) => {}
                None => {
                    self.piece.filler.fill(self.keys[at], self.scratch);
                    add_scaled(sum, weight(at), self.scratch);
                }
            }
        }
    }
}
