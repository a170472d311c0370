//! Visiting every row while others read and write.

use std::sync::Arc;

use recore_common::{Result, require};

use crate::backend::{Backend, Cursor};
use crate::batch::{Keys, Lookup, MatrixMut, Missing, TableHandle};

/// A walk through a table, in no particular order.
///
/// It gives once every key that has a row throughout, and at most once those that come or go meanwhile.
pub struct Scan {
    table: Arc<TableHandle>,
    cursor: Option<Cursor>,
    listed: Vec<u64>,
}

impl Scan {
    pub fn new(table: Arc<TableHandle>) -> Self {
        Self { table, cursor: Some(Cursor::default()), listed: Vec::new() }
    }

    /// Fills the buffers from the front, and returns how many rows that was: zero only at the end.
    pub fn next(
        &mut self,
        store: &dyn Backend,
        keys: &mut [u64],
        rows: &mut [f32],
        mut state: Option<&mut [f32]>,
    ) -> Result<usize> {
        require!(!keys.is_empty(), "a scan needs room for at least one key");
        let (width, state_width) = (self.table.width(), self.table.state_width());
        loop {
            while let Some(cursor) = self.cursor.filter(|_| self.listed.len() < keys.len()) {
                self.cursor = store.list_keys(&self.table, cursor, &mut self.listed)?;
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
            lookup.is_scan = true;
            store.lookup(vec![lookup.with_found(&mut found)?])?;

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
