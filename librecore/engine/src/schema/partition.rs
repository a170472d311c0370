//! How keys are divided among shards.

use serde::{Deserialize, Serialize};

use crate::util::mix;

/// Keys fall into this many partitions, by a hash that never changes. Shards get whole partitions.
pub const PARTITIONS: usize = 1024;

#[inline]
pub fn partition_of(key: u64) -> usize {
    (mix(key) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// Which of `count` shards has the key. It never changes.
#[inline]
pub fn shard_of(key: u64, count: usize) -> usize {
    partition_of(key) * count / PARTITIONS
}

/// Some of the partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PartitionSet([u64; PARTITIONS / 64]);

impl PartitionSet {
    pub const ALL: Self = Self([u64::MAX; PARTITIONS / 64]);

    #[inline]
    pub fn contains(&self, partition: usize) -> bool {
        self.0[partition / 64] >> (partition % 64) & 1 != 0
    }

    #[inline]
    pub fn has_key(&self, key: u64) -> bool {
        self.contains(partition_of(key))
    }

    #[inline]
    pub fn insert(&mut self, partition: usize) {
        self.0[partition / 64] |= 1 << (partition % 64);
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..PARTITIONS).filter(move |&partition| self.contains(partition))
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & other.0[at]))
    }

    pub fn without(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & !other.0[at]))
    }
}

impl FromIterator<usize> for PartitionSet {
    fn from_iter<I: IntoIterator<Item = usize>>(partitions: I) -> Self {
        let mut set = Self::default();
        partitions.into_iter().for_each(|partition| set.insert(partition));
        set
    }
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
