//! When a table's dense keys change.

use std::sync::RwLock;

use recore_common::trace::{Layer, Span};

use super::TableData;

impl TableData {
    /// A budget counts on each deleted or evicted row making room for any other, which a dense key's slot does not.
    fn dense_limit(&self, dense_keys: u64) -> u64 {
        if self.resources.budget().limit().is_some() { 0 } else { dense_keys }
    }

    /// The bound that `dense_keys` and the rows now call for, if it is another. A checkpoint goes through the slots
    /// once, so no row moves while one is under way.
    fn better_dense(&self, dense_keys: u64) -> Option<u32> {
        self.mem.better_dense(self.dense_limit(dense_keys)).filter(|_| self.log.sets().snapshot.is_none())
    }

    /// As `MemTable::expect_rows`.
    pub fn expect_rows(&mut self, rows: u64, dense_keys: u64) {
        _ = self.mem.expect_rows(rows, self.dense_limit(dense_keys));
    }
}

/// Moves to the better bound, if there is one. Without the memory for that, the rows stay where they are.
pub fn adapt_dense(data: &RwLock<TableData>, dense_keys: u64) {
    if data.read().unwrap().better_dense(dense_keys).is_some() {
        let _span = Span::child(Layer::Index, "densify");
        let mut rows = data.write().unwrap();
        _ = rows.better_dense(dense_keys).map(|bound| rows.mem.set_dense(bound));
    }
}
