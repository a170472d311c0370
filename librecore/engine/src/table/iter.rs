//! Going over all of a table's rows, without their values.

use recore_common::Result;

use super::TableData;
use crate::memtable::SlotState;
use crate::schema::{Address, Stamps};
use crate::util::Hash;

impl TableData {
    /// Calls `visit` with every row that `is_wanted`. A cold row is clean.
    /// One that comes into memory meanwhile may be visited twice.
    pub fn for_each(
        &self,
        is_wanted: impl Fn(&RowInfo) -> bool + Sync,
        mut visit: impl FnMut(RowInfo) + Send,
    ) -> Result<()> {
        self.cold().for_each(|entry| {
            let (key, address, stamps) = (entry.key, entry.address, entry.stamps);
            let row = RowInfo { key, address, stamps, state: SlotState::Clean };
            if is_wanted(&row) && self.mem.slot_of(row.key).is_none() {
                visit(row);
            }
        })?;
        for slot in 0..self.mem.slot_count() {
            let meta = self.mem.meta(slot);
            let (key, state, stamps) = (meta.key(), meta.state(), meta.stamps());
            let row = RowInfo { key, address: state.address(), stamps, state: state.slot_state() };
            if row.state != SlotState::Vacant && is_wanted(&row) {
                visit(row);
            }
        }
        Ok(())
    }

    /// Appends the keys of some positions from `start` on, once each, and returns the position after them.
    pub fn keys_from(&self, start: u32, listed: &mut Vec<u64>) -> Result<Option<u32>> {
        let list_cold = |start, end, keys: &mut Vec<u64>| -> Result<Option<u32>> {
            if self.cold().is_unused() {
                return Ok(end);
            }
            let end = self.cold().keys_from(start, end, keys)?;
            keys.retain(|&key| end.is_none_or(|end| Hash::new(key, self.salt).position() < end));
            keys.sort_unstable();
            keys.dedup();
            Ok(end)
        };
        Ok(self.mem.keys_from(start.into(), listed, list_cold)?.map(u32::from))
    }
}

/// A row, as `TableData::for_each` meets it.
pub struct RowInfo {
    pub key: u64,
    pub address: Address,
    pub stamps: Stamps,
    pub state: SlotState,
}
