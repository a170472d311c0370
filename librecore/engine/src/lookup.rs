//! Reads, plain and pooled.

use std::ops::Range;
use std::sync::Arc;

use crate::init::Filler;
use crate::kernels::math::add_scaled;
use crate::rows::Rows;
use crate::stream::Stream;
use crate::workers::cost;
use crate::{Bags, Engine, Keys, MatrixMut, Result, Table, require};

/// What a key without a row reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The row that the table's initializer gives it.
    Initial,
    /// Zeros.
    Zeros,
}

/// One table's part of a read. It borrows its keys for `'i`, and its outputs for `'o`.
pub struct Lookup<'i, 'o> {
    table: Arc<Table>,
    keys: Keys<'i>,
    missing: Missing,
    out: Outputs<'o>,
}

struct Outputs<'a> {
    rows: MatrixMut<'a>,
    state: Option<MatrixMut<'a>>,
    found: Option<&'a mut [u8]>,
}

impl<'i, 'o> Lookup<'i, 'o> {
    /// Reads a row for each key, or pools one for each bag.
    pub fn new(table: Arc<Table>, keys: Keys<'i>, missing: Missing, rows: MatrixMut<'o>) -> Result<Self> {
        table.check_shape("out", rows.shape(), (keys.rows(), table.width()))?;
        Ok(Self { table, keys, missing, out: Outputs { rows, state: None, found: None } })
    }

    /// Also reads each key's optimizer state, from the same moment as its row.
    pub fn with_state(mut self, state: MatrixMut<'o>) -> Result<Self> {
        require!(self.keys.bags.is_none(), "a pooled read has no optimizer state");
        self.table.check_shape("state", state.shape(), (self.keys.rows(), self.table.state_width()))?;
        self.out.state = Some(state);
        Ok(self)
    }

    /// Also marks the keys that have a row.
    pub fn with_found(mut self, found: &'o mut [u8]) -> Result<Self> {
        require!(self.keys.bags.is_none(), "a pooled read has no mask of found keys");
        require!(
            found.len() == self.keys.rows(),
            "found has {} entries for {} keys",
            found.len(),
            self.keys.rows()
        );
        self.out.found = Some(found);
        Ok(self)
    }

    /// Copies the keys, so that the read can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Lookup<'static, 'o>> {
        Ok(Lookup { table: self.table, keys: self.keys.into_owned()?, missing: self.missing, out: self.out })
    }
}

impl Engine {
    /// Runs reads of any number of tables. It changes none of them.
    pub fn lookup(&self, mut parts: Vec<Lookup>) -> Result<()> {
        let contents = parts.iter().map(|part| part.table.rows()).collect::<Result<Vec<_>>>()?;
        let total = parts.iter().map(|part| cost(part.keys.ids.len(), part.table.width())).sum();
        // Several pieces a thread, so that one that wakes late still finds work.
        let piece_cost = match self.workers.threads_for(total) {
            1 => total,
            threads => total / (threads * 8),
        };
        let mut pieces = Vec::new();
        for (Lookup { table, keys, missing, out }, rows) in parts.iter_mut().zip(&contents) {
            let filler = if *missing == Missing::Zeros { Filler::ZEROS } else { table.filler };
            let mut found = out.found.as_deref_mut();
            for range in keys.pieces(piece_cost / cost(1, table.width()) + 1) {
                let out = Outputs {
                    rows: out.rows.take_rows(range.len()),
                    state: out.state.as_mut().map(|state| state.take_rows(range.len())),
                    found: found.as_mut().and_then(|found| found.split_off_mut(..range.len())),
                };
                pieces.push((Piece { table, rows, keys, range, filler }, out));
            }
        }
        self.workers.map(total, pieces, |(piece, out)| match &piece.keys.bags {
            None => self.kernels.run_at(
                piece.table.width(),
                #[inline(always)]
                |width| piece.read(out, width),
            ),
            Some(bags) => self.kernels.run_at(
                piece.table.width(),
                #[inline(always)]
                |width| piece.pool(bags, out.rows, width),
            ),
        });
        Ok(())
    }
}

/// One thread's run of output rows.
struct Piece<'a> {
    table: &'a Table,
    rows: &'a Rows,
    keys: &'a Keys<'a>,
    range: Range<usize>,
    filler: Filler,
}

impl Piece<'_> {
    #[inline(always)]
    fn read(&self, mut out: Outputs, width: usize) {
        let (rows, padding) = (self.rows, self.keys.padding);
        let keys = &self.keys.ids[self.range.clone()];
        let state_width = out.state.as_ref().map_or(0, |_| rows.state_width());
        let mut stream = Stream::new(rows, keys, width, state_width);
        for (at, &key) in keys.iter().enumerate() {
            let row = out.rows.row(at, width);
            let mut state = out.state.as_mut().map(|state| state.row(at, state_width));
            let found = match stream.next_row() {
                Some(seen) if padding != Some(key) => {
                    rows.copy(seen, row);
                    if let Some(state) = &mut state {
                        rows.copy_state(seen, state);
                    }
                    seen.is_current() || self.read_locked(key, row, state.as_deref_mut())
                }
                _ => false,
            };
            if !found {
                if padding == Some(key) { &Filler::ZEROS } else { &self.filler }.fill(key, row);
                if let Some(state) = state {
                    self.table.settings().optimizer.reset(state);
                }
            }
            if let Some(mask) = &mut out.found {
                mask[at] = found.into();
            }
        }
    }

    /// For a row that changed while it was being read. Says whether it still exists.
    #[cold]
    fn read_locked(&self, key: u64, row: &mut [f32], state: Option<&mut [f32]>) -> bool {
        let Some(mut locked) = self.rows.lock(key) else { return false };
        row.copy_from_slice(locked.parts().0);
        if let Some(state) = state {
            state.copy_from_slice(locked.parts().1);
        }
        true
    }

    #[inline(always)]
    fn pool(&self, bags: &Bags, mut out: MatrixMut, width: usize) {
        let (rows, ids, padding) = (self.rows, &*self.keys.ids, self.keys.padding);
        let mut stream = Stream::new(rows, &ids[bags.keys_of(self.range.clone())], width, 0);
        let mut scratch = vec![0.0; width];
        for (at, bag) in self.range.clone().enumerate() {
            let members = bags.keys_of(bag..bag + 1);
            let sum = out.row(at, width);
            sum.fill(0.0);
            let mut whole = true;
            for (member, &key) in members.clone().zip(&ids[members.clone()]) {
                match stream.next_row() {
                    _ if padding == Some(key) => {}
                    Some(seen) => {
                        match &bags.weights {
                            None => rows.add(seen, 1.0, sum),
                            Some(weights) => rows.add(seen, weights[member], sum),
                        }
                        whole &= seen.is_current();
                    }
                    None => {
                        self.filler.fill(key, &mut scratch[..width]);
                        add_scaled(sum, bags.weight(member), &scratch[..width]);
                    }
                }
            }
            if !whole {
                self.pool_locked(bags, members.clone(), sum, &mut scratch);
            }
            if let Some(divisor) = self.keys.divisor(bags, members) {
                sum.iter_mut().for_each(|value| *value /= divisor);
            }
        }
    }

    /// Sums a bag again, after one of its rows changed while it was being added.
    #[cold]
    fn pool_locked(&self, bags: &Bags, members: Range<usize>, sum: &mut [f32], scratch: &mut [f32]) {
        sum.fill(0.0);
        for member in members {
            let key = self.keys.ids[member];
            if self.keys.padding != Some(key) {
                if !self.read_locked(key, scratch, None) {
                    self.filler.fill(key, scratch);
                }
                add_scaled(sum, bags.weight(member), scratch);
            }
        }
    }
}
