//! Going over all of a table's rows, without their values.
#![deny(unsafe_code)]

use recore_common::Result;

use super::{Ages, Rows, State};
use crate::storage::Address;

impl Rows {
    /// Calls `visit` with every row that `is_wanted`. A cold row is clean.
    /// One that comes into memory meanwhile may be visited twice.
    pub fn for_each(
        &self,
        is_wanted: impl Fn(&Sighted) -> bool + Sync,
        mut visit: impl FnMut(Sighted) + Send,
    ) -> Result<()> {
        self.cold.for_each(|entry| {
            let row =
                Sighted { key: entry.key, address: entry.address, ages: entry.ages, state: State::Clean };
            if is_wanted(&row) && self.index.find(row.key).is_none() {
                visit(row);
            }
        })?;
        for slot in 0..self.slot_count() {
            let note = self.note(slot);
            let mark = note.mark();
            let row =
                Sighted { key: note.key(), address: mark.address(), ages: note.ages(), state: mark.state() };
            if row.state != State::Vacant && is_wanted(&row) {
                visit(row);
            }
        }
        Ok(())
    }
}

/// A row, as `Rows::for_each` meets it.
pub struct Sighted {
    pub key: u64,
    pub address: Address,
    pub ages: Ages,
    pub state: State,
}
