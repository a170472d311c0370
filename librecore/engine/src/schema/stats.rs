//! A table's counters.

use serde::{Deserialize, Serialize};

/// What a table has dropped, and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DropCounts {
    /// Rows deleted by `ttl_steps`.
    pub expired_rows: u64,
    /// Rows deleted by `max_rows`.
    pub evicted_rows: u64,
    /// Occurrences whose gradients were dropped, because `admit_after` had yet to give their key a row.
    pub unadmitted_keys: u64,
}

impl DropCounts {
    pub(crate) fn merge(&mut self, other: Self) {
        self.expired_rows = self.expired_rows.saturating_add(other.expired_rows);
        self.evicted_rows = self.evicted_rows.saturating_add(other.evicted_rows);
        self.unadmitted_keys = self.unadmitted_keys.saturating_add(other.unadmitted_keys);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableStats {
    /// Keys that have a row.
    pub rows: u64,
    /// Those of them that are in memory.
    pub rows_in_memory: u64,
    /// Memory taken by values, optimizer state, indexes and counters, with the space of deleted rows.
    pub bytes: u64,
    /// What the other rows take on disk.
    pub cold_bytes: u64,
    pub steps: u64,
    /// Steps left out for a NaN or infinite gradient.
    pub skipped_steps: u64,
    /// Keys, repeats included, whose gradients await a step.
    pub pending_keys: u64,
    #[serde(flatten)]
    pub dropped: DropCounts,
}

impl TableStats {
    /// Adds those of another shard of the same table.
    pub fn merge(&mut self, other: &Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.rows_in_memory = self.rows_in_memory.saturating_add(other.rows_in_memory);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.cold_bytes = self.cold_bytes.saturating_add(other.cold_bytes);
        self.steps = self.steps.max(other.steps);
        self.skipped_steps = self.skipped_steps.max(other.skipped_steps);
        self.dropped.merge(other.dropped);
    }
}
