//! Reads, plain and pooled.

use std::sync::{Arc, Mutex};

use crate::init::Filler;
use crate::kernels::store::Store;
use crate::piece::{Outputs, Piece};
use crate::workers::cost;
use crate::{Engine, Keys, MatrixMut, Result, Table, require};

/// The most output rows, and about the most keys, in one task.
const PIECE_ROWS: usize = 256;
const PIECE_KEYS: usize = 4096;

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
        let floats = parts.iter().map(|part| part.keys.rows() * part.table.width()).sum();
        let bypasses = Store::is_too_large_to_cache(floats);
        let mut pieces = Vec::new();
        for (Lookup { table, keys, missing, out }, rows) in parts.iter_mut().zip(&contents) {
            let filler = if *missing == Missing::Zeros { Filler::ZEROS } else { table.filler };
            let hint = rows.hint(keys.ids.len());
            let mut found = out.found.as_deref_mut();
            for range in keys.pieces(PIECE_ROWS, PIECE_KEYS) {
                let out = Outputs {
                    rows: out.rows.take_rows(range.len()),
                    state: out.state.as_mut().map(|state| state.take_rows(range.len())),
                    found: found.as_mut().and_then(|found| found.split_off_mut(..range.len())),
                };
                pieces.push((Piece { table, rows, keys, range, filler, hint, bypasses }, out));
            }
        }

        // All keys are found before any row is touched, which keeps the index's page tables in the cache.
        // Then all parts' first rows go first: they often lie side by side in one array.
        let (pieces, outputs): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
        let heads: Vec<_> = pieces.iter().map(|_| Mutex::new(None)).collect();
        let mut fills: Vec<_> = outputs.into_iter().map(Some).enumerate().collect();
        fills.sort_by_key(|&(at, _)| pieces[at].range.start);
        let tasks = (0..pieces.len()).map(|at| (at, None)).chain(fills).collect();
        self.workers.map(total, tasks, |(at, out)| {
            let mut head_start = heads[at].lock().unwrap();
            match out {
                None => *head_start = pieces[at].find_all(self.kernels),
                Some(mut out) => pieces[at].fill(self.kernels, head_start.take(), &mut out),
            }
        });
        Ok(())
    }
}
