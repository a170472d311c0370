//! How many rows each partition has, for a server that holds only some partitions, or must cap each on its own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::schema::{PARTITIONS, partition_of};

/// It counts nothing outside a cluster.
pub struct PartitionRows(Box<[AtomicU64]>);

impl PartitionRows {
    pub fn new(in_cluster: bool) -> Self {
        Self((0..if in_cluster { PARTITIONS } else { 0 }).map(|_| 0.into()).collect())
    }

    pub fn of(&self, partition: usize) -> u64 {
        self.0[partition].load(Relaxed)
    }

    #[inline]
    pub fn add(&self, keys: impl IntoIterator<Item = u64>) {
        self.count(keys, 1);
    }

    pub fn remove(&self, keys: impl IntoIterator<Item = u64>) {
        self.count(keys, 1u64.wrapping_neg());
    }

    #[inline]
    fn count(&self, keys: impl IntoIterator<Item = u64>, change: u64) {
        if !self.0.is_empty() {
            keys.into_iter().for_each(|key| _ = self.0[partition_of(key)].fetch_add(change, Relaxed));
        }
    }
}
