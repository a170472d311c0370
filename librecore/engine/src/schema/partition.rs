//! How keys are divided among shards.

use serde::{Deserialize, Serialize};

use crate::util::mix;

/// Keys fall into this many partitions, by a hash that never changes. Shards get whole partitions.
pub const PARTITIONS: usize = 1024;

pub fn partition_of(key: u64) -> usize {
    (mix(key) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// Which of `count` shards has the key. It never changes.
#[inline]
pub fn shard_of(key: u64, count: usize) -> usize {
    partition_of(key) * count / PARTITIONS
}

/// Which of how many shards a store is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardId {
    /// From 0.
    pub index: usize,
    /// At most `PARTITIONS`.
    pub count: usize,
}

impl ShardId {
    /// Of a store that has all the keys.
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// This shard's part of a limit on the whole.
    pub(crate) fn part_of(self, total: u64) -> u64 {
        (total + (self.count - 1 - self.index) as u64) / self.count as u64
    }
}
