//! Reads, plain and pooled, and the smaller calls that change nothing.

use std::sync::{Arc, Mutex};

use recore_common::trace::{Layer, Span};
use recore_common::{Result, require};

use crate::block::{BLOCK, find_block};
use crate::home::share;
use crate::init::Filler;
use crate::kernels::prefetch::prefetch_values;
use crate::kernels::store::Store;
use crate::piece::{Outputs, Piece};
use crate::rows::Rows;
use crate::tier::{Fetched, Purpose, read_all};
use crate::workers::cost;
use crate::{Engine, Keys, MatrixMut, Table};

/// The most output rows in one task of a call on several tables, and about the most keys in any.
const PIECE_ROWS: usize = 256;
const PIECE_KEYS: usize = 4096;

/// How much of the caches a prefetch may fill before it would push out its own rows.
const PREFETCH_BYTES: usize = 256 << 10;

/// The keys that a prefetch reads from disk at a time. A call that must make room waits for them.
const PREFETCH_KEYS: usize = 4096;

/// What a key without a row reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The row that the table's initializer gives it.
    Initial,
    /// Zeros.
    Zeros,
}

/// One table's part of a read. It borrows its keys for `'i`, and its outputs for `'o`.
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Lookup<'i, 'o> {
    pub table: Arc<Table>,
    pub keys: Keys<'i>,
    pub missing: Missing,
    pub out: Outputs<'o>,
    /// Whether another core will read the rows. Taking its lines from it costs more than writing past the caches.
    pub is_for_another_core: bool,
}

impl<'i, 'o> Lookup<'i, 'o> {
    /// Reads a row for each key, or pools one for each bag.
    pub fn new(table: Arc<Table>, keys: Keys<'i>, missing: Missing, rows: MatrixMut<'o>) -> Result<Self> {
        table.check_shape("out", rows.shape(), (keys.rows(), table.width()))?;
        Ok(Self {
            table,
            keys,
            missing,
            out: Outputs { rows, state: None, found: None },
            is_for_another_core: false,
        })
    }

    /// Also reads each key's optimizer state, from the same moment as its row.
    pub fn with_state(mut self, state: MatrixMut<'o>) -> Result<Self> {
        require!(self.keys.bags.is_none(), "a pooled read has no optimizer state");
        self.out.state = Some(state);
        self.check_state().map(|()| self)
    }

    /// It is checked again as it runs, since the table may have been configured meanwhile.
    fn check_state(&self) -> Result<()> {
        let Some(state) = &self.out.state else { return Ok(()) };
        self.table.check_shape("state", state.shape(), (self.keys.rows(), self.table.state_width()))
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
        let Self { table, keys, missing, out, is_for_another_core } = self;
        Ok(Lookup { table, keys: keys.into_owned()?, missing, out, is_for_another_core })
    }
}

impl Engine {
    /// Runs reads of any number of tables. It changes none of them.
    pub fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.lookup_for(Purpose::Read, parts)
    }

    pub(crate) fn lookup_for(&self, purpose: Purpose, mut parts: Vec<Lookup>) -> Result<()> {
        let _pass = self.enter();
        parts.iter().try_for_each(Lookup::check_state)?;
        let contents = parts.iter().map(|part| part.table.contents()).collect::<Result<Vec<_>>>()?;
        let result = share(&contents, |all| self.read_parts(purpose, &mut parts, all));
        // A read needs no room, so a full disk does not stop it.
        _ = self.make_room();
        result
    }

    fn read_parts(&self, purpose: Purpose, parts: &mut [Lookup], contents: &[&Rows]) -> Result<()> {
        let mut cold: Vec<(&Rows, Fetched)> = Vec::new();
        let cold_of =
            |cold: &[(&Rows, Fetched)], rows: &Rows| cold.iter().position(|it| std::ptr::eq(it.0, rows));
        for (part, &rows) in parts.iter().zip(contents).filter(|_| self.home.is_tiered()) {
            let at = cold_of(&cold, rows).unwrap_or(cold.len());
            cold.resize_with(cold.len().max(at + 1), || (rows, Fetched::default()));
            rows.locate(&part.keys.ids, purpose, &mut cold[at].1)?;
        }

        let total = parts.iter().map(|part| cost(part.keys.ids.len(), part.table.width())).sum();
        let floats = parts.iter().map(|part| part.keys.rows() * part.table.width()).sum();
        let bypasses =
            Store::is_too_large_to_cache(floats) || parts.iter().all(|part| part.is_for_another_core);
        // Each piece starts its prefetching anew, so a lone table's are as long as leaves every thread several.
        let piece_rows = match &*parts {
            [lone] => (lone.keys.rows() / (4 * self.workers.threads_for(total))).max(PIECE_ROWS),
            _ => PIECE_ROWS,
        };
        let mut pieces = Vec::new();
        for (Lookup { table, keys, missing, out, .. }, rows) in parts.iter_mut().zip(contents) {
            let filler = if *missing == Missing::Zeros { Filler::ZEROS } else { table.filler() };
            let mut found = out.found.as_deref_mut();
            for range in keys.pieces(piece_rows, PIECE_KEYS) {
                let out = Outputs {
                    rows: out.rows.take_rows(range.len()),
                    state: out.state.as_mut().map(|state| state.take_rows(range.len())),
                    found: found.as_mut().and_then(|found| found.split_off_mut(..range.len())),
                };
                pieces.push((Piece { table, rows, keys, range, filler, bypasses }, out));
            }
        }

        // The rows in memory are read while the disk works on the others.
        let (pieces, mut outputs): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
        read_all(&mut cold, || self.fill(&pieces, &mut outputs, total))?;
        cold.retain(|(_, cold)| !cold.is_empty());
        for (piece, out) in pieces.iter().zip(&mut outputs) {
            cold_of(&cold, piece.rows).inspect(|&at| piece.patch(&cold[at].1, out));
        }
        cold.iter().for_each(|(rows, cold)| rows.promote(cold, purpose));
        Ok(())
    }

    fn fill(&self, pieces: &[Piece], outputs: &mut [Outputs], cost: usize) {
        let _span = Span::part(Layer::Index, "gather");
        // All keys are found before any row is touched, which keeps the index's page tables in the cache.
        // Then all parts' first rows go first: they often lie side by side in one array.
        let heads: Vec<_> = pieces.iter().map(|_| Mutex::new(None)).collect();
        let mut fills: Vec<_> = outputs.iter_mut().map(Some).enumerate().collect();
        fills.sort_by_key(|&(at, _)| pieces[at].range.start);
        let tasks = (0..pieces.len()).map(|at| (at, None)).chain(fills).collect();
        self.workers.map(cost, tasks, |(at, out)| {
            let mut head_start = heads[at].lock().unwrap();
            match out {
                None => *head_start = pieces[at].find_all(self.kernels),
                Some(out) => pieces[at].fill(self.kernels, head_start.take(), out),
            }
        });
    }

    /// Sets `found` to 1 for the keys that have a row, and to 0 for the others.
    pub fn contains(&self, table: &Table, keys: &[u64], found: &mut [u8]) -> Result<()> {
        require!(found.len() == keys.len(), "found has {} entries for {} keys", found.len(), keys.len());
        let (_pass, contents) = (self.enter(), table.contents()?);
        let (rows, mut cold) = (contents.read().unwrap(), Fetched::default());
        rows.locate(keys, Purpose::Look, &mut cold)?;
        for (keys, found) in keys.chunks(BLOCK).zip(found.chunks_mut(BLOCK)) {
            found.iter_mut().zip(keys).for_each(|(found, &key)| *found = cold.entry(key).is_some().into());
            find_block(&rows.index, keys, |at, sighting| {
                found[at] = (sighting.is_current() || rows.lock(keys[at]).is_some()).into();
            });
        }
        Ok(())
    }

    /// Whether `prefetch` may wait for the disk.
    pub fn is_tiered(&self) -> bool {
        self.home.is_tiered()
    }

    /// Brings the keys' cold rows into memory. In a store that is not tiered, draws the first keys' rows into the
    /// processor's caches, as many as will stay there.
    pub fn prefetch(&self, table: &Table, keys: &[u64]) -> Result<()> {
        if self.is_tiered() {
            return keys.chunks(PREFETCH_KEYS).try_for_each(|keys| self.prefetch_cold(table, keys));
        }
        let contents = table.contents()?;
        let rows = contents.read().unwrap();
        let format = rows.shape.format;
        for keys in keys[..keys.len().min(PREFETCH_BYTES / format.bytes().max(64))].chunks(BLOCK) {
            find_block(&rows.index, keys, |_, row| prefetch_values(rows.values_at(row.slot), format));
        }
        Ok(())
    }

    fn prefetch_cold(&self, table: &Table, keys: &[u64]) -> Result<()> {
        let (_pass, contents) = (self.enter(), table.contents()?);
        share(&[contents], |all| {
            let mut cold = [(all[0], Fetched::default())];
            all[0].locate(keys, Purpose::Prefetch, &mut cold[0].1)?;
            read_all(&mut cold, || {}).map(|()| all[0].promote(&cold[0].1, Purpose::Prefetch))
        })?;
        self.make_room()
    }
}
