//! One thread's share of a read: a run of output rows.

use std::ops::Range;

use crate::block::BLOCK;
use crate::index::Quiet;
use crate::init::Filler;
use crate::kernels::convert::Format;
use crate::kernels::math::add_scaled;
use crate::kernels::store::Store;
use crate::reader::{Found, Reader};
use crate::rows::Rows;
use crate::tier::Fetched;
use crate::{Bags, Kernels, Keys, MAX_KEYS, MatrixMut, Table};

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

/// Where a read puts its results.
#[allow(missing_docs)]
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
    /// Whether the output is written past the caches.
    pub bypasses: bool,
}

/// All of a piece's keys, found while no one was writing to the table.
pub type HeadStart<'a> = (Quiet, Reader<'a>);

/// How a piece gets through its keys.
struct Pass<'a> {
    reader: Reader<'a>,
    /// With a head start, all at once. Otherwise a block at a time, checking each row.
    is_found: bool,
}

impl Pass<'_> {
    fn run_length(&self) -> usize {
        if self.is_found { MAX_KEYS } else { BLOCK }
    }

    #[inline(always)]
    fn begin(&mut self, keys: &[u64], padding: Option<u64>, format: Format) -> Found<'_> {
        if !self.is_found {
            self.reader.find_each(format.kernels, keys, padding);
        }
        self.reader.begin(format)
    }
}

impl<'a> Piece<'a> {
    fn reader(&self) -> Reader<'a> {
        Reader::new(self.rows)
    }

    /// Bets that no one will write to the table until the piece is filled.
    pub fn find_all(&self, kernels: Kernels) -> Option<HeadStart<'a>> {
        let (quiet, mut reader) = (self.rows.activity.quiet()?, self.reader());
        let keys = &self.keys.ids[self.keys.keys_of(self.range.clone())];
        kernels.run_knowing(
            #[inline(always)]
            |kernels| reader.find_all(kernels, keys, self.keys.padding),
        );
        Some((quiet, reader))
    }

    /// If the bet is lost, or was never made, reads with a check of each row.
    pub fn fill(&self, kernels: Kernels, head_start: Option<HeadStart>, out: &mut Outputs) {
        let activity = &self.rows.activity;
        if let Some((quiet, reader)) =
            head_start.filter(|(quiet, _)| out.state.is_none() && activity.is_still(*quiet))
        {
            self.run(Pass { reader, is_found: true }, kernels, out);
            if activity.is_still(quiet) {
                return;
            }
        }
        self.run(Pass { reader: self.reader(), is_found: false }, kernels, out);
    }

    fn run(&self, pass: Pass, kernels: Kernels, out: &mut Outputs) {
        // Most features of a click model have one key a sample, and copying is a shorter loop than summing.
        match self.keys.bags.as_ref().filter(|bags| !bags.are_single_keys(self.range.clone())) {
            None => kernels.run_at(
                self.rows.shape.format,
                #[inline(always)]
                |format| self.read(pass, out, format),
            ),
            Some(bags) => kernels.run_at(
                self.rows.shape.format,
                #[inline(always)]
                |format| self.pool(pass, bags, &mut out.rows, format),
            ),
        }
    }

    #[inline(always)]
    fn fill_missing(&self, key: u64, row: &mut [f32], format: Format) {
        if self.keys.padding == Some(key) { &Filler::ZEROS } else { &self.filler }.fill(key, row);
        format.round(row);
    }

    #[inline(always)]
    fn read(&self, mut pass: Pass, out: &mut Outputs, format: Format) {
        let width = format.width;
        let (keys, state_width) =
            (&self.keys.ids[self.keys.keys_of(self.range.clone())], self.rows.shape.state_width);
        let store = Store::new(self.bypasses && pass.is_found, format.kernels);
        for (first, keys) in (0..).step_by(pass.run_length()).zip(keys.chunks(pass.run_length())) {
            let found = pass.begin(keys, self.keys.padding, format);
            let targets = out.rows.rows(first..first + keys.len(), width);
            for (at, target) in targets.enumerate() {
                match found.row(at) {
                    Some(values) => values.copy_to(target, &store),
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
                self.read_again(first + at, keys[at], &Fetched::default(), out);
            }
        }
    }

    /// Redoes the rows and bags that name a cold key, which `fill` took for missing.
    pub fn patch(&self, cold: &Fetched, out: &mut Outputs) {
        let keys = &self.keys.ids[self.keys.keys_of(self.range.clone())];
        let is_cold = |key: &u64| cold.entry(*key).is_some() && self.keys.padding != Some(*key);
        let Some(bags) = self.keys.bags.as_ref().filter(|bags| !bags.are_single_keys(self.range.clone()))
        else {
            let cold_keys = keys.iter().enumerate().filter(|(_, key)| is_cold(key));
            return cold_keys.for_each(|(at, &key)| self.read_again(at, key, cold, out));
        };
        let mut scratch = vec![0.0; self.table.width()];
        for bag in
            (0..self.range.len()).filter(|&bag| self.keys.ids[self.members(bags, bag)].iter().any(is_cold))
        {
            let sum = out.rows.row(bag, scratch.len());
            self.pool_again(bags, bag, cold, sum, &mut scratch);
            self.divide(bags, bag, sum);
        }
    }

    /// For a row that is cold, or that changed while it was being read.
    #[cold]
    fn read_again(&self, at: usize, key: u64, cold: &Fetched, out: &mut Outputs) {
        let state = out.state.as_mut().map(|state| state.row(at, self.rows.shape.state_width));
        let exists = self.read_locked(key, cold, out.rows.row(at, self.table.width()), state);
        if let Some(mask) = &mut out.found {
            mask[at] = exists.into();
        }
    }

    /// Says whether the row exists.
    fn read_locked(&self, key: u64, cold: &Fetched, row: &mut [f32], state: Option<&mut [f32]>) -> bool {
        let (shape, mut locked) = (self.rows.shape, self.rows.lock(key));
        let resident = locked.as_mut().map(|locked| locked.parts());
        let resident = resident.map(|(values, state)| (&*values, bytemuck::cast_slice(state)));
        let held =
            resident.or_else(|| cold.content(key).map(|it| shape.parse(it)).map(|it| (it.values, it.state)));
        match held {
            Some((values, current)) => {
                shape.format.decode(values, row);
                state.into_iter().for_each(|state| bytemuck::cast_slice_mut(state).copy_from_slice(current));
            }
            None => {
                self.fill_missing(key, row, shape.format);
                state.into_iter().for_each(|state| self.table.settings().optimizer.reset(state));
            }
        }
        held.is_some()
    }

    /// The keys of the piece's bag number `bag`.
    #[inline(always)]
    fn members(&self, bags: &Bags, bag: usize) -> Range<usize> {
        bags.keys_of(self.range.start + bag..self.range.start + bag + 1)
    }

    #[inline(always)]
    fn pool(&self, mut pass: Pass, bags: &Bags, out: &mut MatrixMut, format: Format) {
        let (span, width) = (bags.keys_of(self.range.clone()), format.width);
        let store = Store::new(self.bypasses && pass.is_found, format.kernels);
        let mut scratch = vec![0.0; width];
        let mut torn = Vec::new();
        // A bag that a run of keys cuts through is summed in two goes.
        let mut bag = 0;
        for (first, keys) in
            span.clone().step_by(pass.run_length()).zip(self.keys.ids[span].chunks(pass.run_length()))
        {
            let found = pass.begin(keys, self.keys.padding, format);
            let mut next = 0;
            while next < keys.len() {
                let (members, target) = (self.members(bags, bag), out.row(bag, width));
                let (run, is_begun) =
                    (next..keys.len().min(members.end - first), members.start < first + next);
                next = run.end;
                bag += usize::from(members.end == first + next);
                let sum = Sum { piece: self, format, found, keys, run, scratch: &mut scratch[..width] };
                match bags.weights.as_deref() {
                    None => sum.finish(target, &store, is_begun, |_| 1.0),
                    Some(weights) => sum.finish(target, &store, is_begun, |at| weights[first + at]),
                }
            }
            torn.extend(pass.reader.stale().map(|at| bags.bag_of(first + at) - self.range.start));
        }
        drop(store);
        out.rows(bag..self.range.len(), width).for_each(|empty| empty.fill(0.0));
        torn.dedup();
        for bag in torn {
            self.pool_again(bags, bag, &Fetched::default(), out.row(bag, width), &mut scratch);
        }
        for bag in 0..self.range.len() {
            self.divide(bags, bag, out.row(bag, width));
        }
    }

    #[inline(always)]
    fn divide(&self, bags: &Bags, bag: usize, sum: &mut [f32]) {
        if let Some(divisor) = self.keys.divisor(bags, self.members(bags, bag)) {
            sum.iter_mut().for_each(|value| *value /= divisor);
        }
    }

    /// For a bag with a row that is cold, or that changed while it was being added.
    #[cold]
    fn pool_again(&self, bags: &Bags, bag: usize, cold: &Fetched, sum: &mut [f32], scratch: &mut [f32]) {
        sum.fill(0.0);
        for member in
            self.members(bags, bag).filter(|&member| self.keys.padding != Some(self.keys.ids[member]))
        {
            self.read_locked(self.keys.ids[member], cold, scratch, None);
            add_scaled(sum, bags.weight(member), scratch);
        }
    }
}

/// The keys of one bag within one run.
struct Sum<'a> {
    piece: &'a Piece<'a>,
    format: Format,
    found: Found<'a>,
    keys: &'a [u64],
    run: Range<usize>,
    scratch: &'a mut [f32],
}

impl Sum<'_> {
    /// Sets `target` to the sum, or adds to it if the bag `is_begun`.
    #[inline(always)]
    fn finish(self, target: &mut [f32], store: &Store, is_begun: bool, weight: impl Fn(usize) -> f32) {
        match [0.0; REGISTER_WIDTH].get_mut(..target.len()) {
            Some(sum) => {
                if is_begun {
                    sum.copy_from_slice(target);
                }
                self.add_to(sum, weight);
                store.copy(target, sum);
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
        for at in self.run {
            match self.found.row(at) {
                Some(values) => values.add_to(sum, weight(at)),
                None if self.piece.keys.padding == Some(self.keys[at]) => {}
                None => {
                    self.piece.filler.fill(self.keys[at], self.scratch);
                    self.format.round(self.scratch);
                    add_scaled(sum, weight(at), self.scratch);
                }
            }
        }
    }
}
