//! Visiting every row while others read and write.

use std::sync::Arc;

use recore_common::{Result, bail, require};
use serde::{Deserialize, Serialize};

use crate::index::Hash;
use crate::rows::Rows;
use crate::tier::Purpose;
use crate::{Engine, Keys, Lookup, MatrixMut, Missing, Table};

/// Where a scan goes on from. The default is the beginning.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The shards before this one are done.
    pub shard: usize,
    /// In the index. It keeps its meaning when segments split.
    at: u32,
    /// Part of the index's salt, without which `at` means nothing.
    order: Option<u16>,
}

impl Position {
    /// The beginning of a shard.
    pub fn of_shard(shard: usize) -> Self {
        Self { shard, ..Self::default() }
    }
}

/// Where a scan finds a table's rows.
pub trait Scanned {
    /// Appends some thousands of keys at most, and returns the position after them unless it is the end.
    fn list_keys(&self, table: &Table, from: Position, keys: &mut Vec<u64>) -> Result<Option<Position>>;

    /// A lookup that counts as no use of its rows, so that cold ones stay cold.
    fn look(&self, parts: Vec<Lookup>) -> Result<()>;
}

/// A walk through a table, in no particular order.
///
/// It gives once every key that has a row throughout, and at most once those that come or go meanwhile.
pub struct Scan {
    table: Arc<Table>,
    position: Option<Position>,
    listed: Vec<u64>,
}

impl Scan {
    /// Starts at the beginning.
    pub fn new(table: Arc<Table>) -> Self {
        Self { table, position: Some(Position::default()), listed: Vec::new() }
    }

    /// Fills the buffers from the front, and returns how many rows that was: zero only at the end.
    pub fn next(
        &mut self,
        store: &(impl Scanned + ?Sized),
        keys: &mut [u64],
        rows: &mut [f32],
        mut state: Option<&mut [f32]>,
    ) -> Result<usize> {
        require!(!keys.is_empty(), "a scan needs room for at least one key");
        let (width, state_width) = (self.table.width(), self.table.state_width());
        loop {
            while let Some(position) = self.position.filter(|_| self.listed.len() < keys.len()) {
                self.position = store.list_keys(&self.table, position, &mut self.listed)?;
            }
            let count = self.listed.len().min(keys.len());
            let batch = &self.listed[self.listed.len() - count..];
            let mut found = vec![0; count];
            let out = MatrixMut::new("rows", rows, (keys.len(), width))?.take_rows(count);
            let mut lookup =
                Lookup::new(self.table.clone(), Keys::new(batch, None, None)?, Missing::Zeros, out)?;
            if let Some(state) = &mut state {
                lookup = lookup.with_state(
                    MatrixMut::new("state", state, (keys.len(), state_width))?.take_rows(count),
                )?;
            }
            store.look(vec![lookup.with_found(&mut found)?])?;

            // Close the gaps of rows that were deleted after they were listed.
            let mut kept = 0;
            for at in (0..count).filter(|&at| found[at] != 0) {
                keys[kept] = batch[at];
                if kept != at {
                    rows.copy_within(at * width..(at + 1) * width, kept * width);
                    if let Some(state) = &mut state {
                        state.copy_within(at * state_width..(at + 1) * state_width, kept * state_width);
                    }
                }
                kept += 1;
            }
            self.listed.truncate(self.listed.len() - count);
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}

impl Scanned for Engine {
    fn look(&self, parts: Vec<Lookup>) -> Result<()> {
        self.lookup_for(Purpose::Look, parts)
    }

    fn list_keys(&self, table: &Table, from: Position, keys: &mut Vec<u64>) -> Result<Option<Position>> {
        let order = Some(table.salt as u16);
        if from.order.is_some() && from.order != order {
            let name = table.name();
            bail!(Unavailable, "table {name:?} was reopened during the scan; start again");
        }
        let (_pass, contents) = (self.enter(), table.contents()?);
        let end = contents.read().unwrap().keys_from(from.at, keys)?;
        Ok(end.map(|at| Position { at, order, ..from }))
    }
}

impl Rows {
    /// Appends the keys of some positions from `start` on, once each, and returns the position after them.
    pub(crate) fn keys_from(&self, start: u32, listed: &mut Vec<u64>) -> Result<Option<u32>> {
        let mut keys = Vec::new();
        let mut end = self.index.keys_from(start, &mut keys);
        if !self.cold.is_unused() {
            end = self.cold.keys_from(start, end, &mut keys)?;
            keys.retain(|&key| end.is_none_or(|end| Hash::new(key, self.index.salt()).position() < end));
            keys.sort_unstable();
            keys.dedup();
        }
        listed.append(&mut keys);
        Ok(end)
    }
}
