//! Which shard has each of a call's keys, and which of them are equal.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use recore_common::Result;
use recore_engine::{Dedup, Keys, count_keys, inlined, mix, partition_of, try_filled, try_with_capacity};

use crate::client::connection::Targets;

const PADDING: u16 = u16::MAX;

/// A bag with more keys than this for one shard travels as several.
const BAG_KEYS: usize = 8192;

const SAMPLED_KEYS_A_ROW: usize = 2;

/// The cache keeps at most this many routings, with this many occurrences in all.
const CACHED_ROUTINGS: usize = 1024;
const CACHED_OCCURRENCES: usize = 4 << 20;

/// A call's keys, sorted by shard. An *occurrence* is a position in the call, and an *index* a position here.
pub struct ShardedKeys {
    /// Each shard's, in the order of their first occurrences. Padding is left out. A key may go to several shards.
    keys: Vec<u64>,
    /// Where each shard's keys begin, and then where the last end.
    starts: Vec<usize>,
    /// For each index.
    first: Vec<u32>,
    /// For each occurrence.
    partitions: Vec<u16>,
}

impl ShardedKeys {
    /// Equal keys stay apart.
    pub fn new(keys: &Keys, targets: &Targets) -> Result<Self> {
        let all = || keys.without_padding().enumerate().filter_map(|(at, key)| Some((at, key?)));
        Self::sort(&[keys], targets, all)
    }

    /// A counting sort of the occurrences that get an index, with their keys.
    fn sort<I>(parts: &[&Keys], targets: &Targets, firsts: impl Fn() -> I) -> Result<Self>
    where
        I: Iterator<Item = (usize, u64)>,
    {
        let mut partitions = try_with_capacity(count_keys(parts.iter().copied())?)?;
        let partition = |key: Option<u64>| key.map_or(PADDING, |key| partition_of(key) as u16);
        parts.iter().for_each(|part| partitions.extend(part.without_padding().map(partition)));
        let shards = |at: usize| targets.of(partitions[at].into()).iter().map(|&shard| usize::from(shard));
        let mut starts = vec![0; targets.count() + 2];
        firsts().for_each(|(at, _)| shards(at).for_each(|shard| starts[shard + 2] += 1));
        (2..starts.len()).for_each(|shard| starts[shard] += starts[shard - 1]);
        let count = starts.pop().unwrap_or_default();
        let (mut keys, mut first) = (try_filled(0, count)?, try_filled(0, count)?);
        firsts().for_each(|(at, key)| {
            for shard in shards(at) {
                let index = &mut starts[shard + 1];
                (keys[*index], first[*index]) = (key, at as u32);
                *index += 1;
            }
        });
        Ok(Self { keys, starts, first, partitions })
    }

    /// Each of the parts' distinct keys once for each of its shards.
    pub fn distinct(parts: &[&Keys], targets: &Targets, dedup: &Dedup) -> Result<Self> {
        Self::sort(parts, targets, || {
            dedup.keys().iter().enumerate().map(|(at, &key)| (dedup.first(at), key))
        })
    }

    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    pub fn indices(&self, shard: usize) -> Range<usize> {
        self.starts[shard]..self.starts[shard + 1]
    }

    #[inline(always)]
    pub fn first(&self, index: usize) -> usize {
        self.first[index] as usize
    }
}

/// A call's distinct keys, and where each occurs.
pub struct Routing {
    pub(super) distinct: ShardedKeys,
    pub(super) dedup: Dedup,
}

impl Routing {
    /// Of several parts' keys, one after another. `salt` is for hashing them.
    pub fn new(parts: &[&Keys], targets: &Targets, salt: u64) -> Result<Self> {
        let dedup = Dedup::of_parts(parts, salt)?;
        Ok(Self { distinct: ShardedKeys::distinct(parts, targets, &dedup)?, dedup })
    }

    /// In input order.
    #[inline(always)]
    pub fn occurrences(&self, index: usize) -> impl Iterator<Item = usize> {
        self.dedup.starting_at(self.distinct.first(index))
    }

    fn is_of(&self, Keys { ids, padding, .. }: &Keys) -> bool {
        let ShardedKeys { keys, partitions, .. } = &self.distinct;
        partitions.len() == ids.len()
            && (0..keys.len()).all(|index| self.occurrences(index).all(|at| ids[at] == keys[index]))
            && (0..ids.len()).all(|at| (partitions[at] == PADDING) == (*padding == Some(ids[at])))
    }
}

/// Whether the first few of the keys already show that more than `rows` are distinct. They usually do for keys in
/// bags, which then need no `Routing`.
pub fn begins_with_more_than(rows: usize, keys: &Keys, salt: u64) -> Result<bool> {
    let Some(first) = keys.ids.get(..SAMPLED_KEYS_A_ROW * rows) else { return Ok(false) };
    Ok(Dedup::of_parts(&[&Keys::new(first, None, keys.padding)?], salt)?.keys().len() > rows)
}

/// The routings of the latest reads, for the backward pass.
#[derive(Default)]
pub struct RoutingCache(Mutex<Cached>);

#[derive(Default)]
struct Cached {
    /// Each with its `fingerprint`, oldest first.
    routings: VecDeque<(u64, Arc<Routing>)>,
    occurrences: usize,
    /// A client that has never taken a step keeps none.
    is_training: bool,
}

impl RoutingCache {
    /// Tells most calls apart from a few of their keys.
    fn fingerprint(ids: &[u64]) -> u64 {
        ids.iter().step_by(ids.len() / 8 + 1).fold(ids.len() as u64, |hash, &key| mix(hash ^ key))
    }

    pub fn keep(&self, keys: &Keys, routing: &Arc<Routing>) {
        let mut cached = self.0.lock().unwrap();
        let Cached { routings, occurrences, is_training: true } = &mut *cached else { return };
        routings.push_back((Self::fingerprint(&keys.ids), routing.clone()));
        *occurrences += routing.distinct.partitions.len();
        while *occurrences > CACHED_OCCURRENCES || routings.len() > CACHED_ROUTINGS {
            *occurrences -= routings.pop_front().map_or(0, |(_, oldest)| oldest.distinct.partitions.len());
        }
    }

    pub fn take(&self, keys: &Keys) -> Option<Arc<Routing>> {
        let (fingerprint, mut cached) = (Self::fingerprint(&keys.ids), self.0.lock().unwrap());
        cached.is_training = true;
        let at = cached.routings.iter().rposition(|it| it.0 == fingerprint)?;
        let (_, routing) = cached.routings.remove(at)?;
        cached.occurrences -= routing.distinct.partitions.len();
        drop(cached);
        routing.is_of(keys).then_some(routing)
    }
}

/// One shard's keys, still in their bags. Bags that have none of them are left out.
#[derive(Clone)]
pub struct ShardBags {
    pub keys: Vec<u64>,
    pub offsets: Vec<i64>,
    pub weights: Vec<f32>,
    /// For each bag: the caller's row that it stands for.
    pub rows: Vec<usize>,
}

impl ShardBags {
    pub fn for_shards(count: usize) -> Vec<Self> {
        vec![Self { keys: Vec::new(), offsets: vec![0], weights: Vec::new(), rows: Vec::new() }; count]
    }

    /// Adds each key but the padding to its shard, with its weight in a step of that `scale`, or else in its bag.
    /// The caller's rows are numbered from `first_row`, which follows all that were added before.
    pub fn deal(
        shards: &mut [Self],
        targets: &Targets,
        keys: &Keys,
        scale: Option<f32>,
        first_row: usize,
    ) -> Result<()> {
        let (count, ids) = (shards.len(), &*keys.ids);
        for shard in &mut *shards {
            shard.keys.try_reserve(ids.len() / count)?;
            shard.weights.try_reserve(ids.len() / count)?;
        }
        inlined!(keys.for_each_term(0..keys.rows(), scale.unwrap_or(1.0)), |at, row, weight| {
            let weight =
                keys.bags.as_ref().filter(|_| scale.is_none()).map_or(weight, |bags| bags.weight(at));
            if keys.padding != Some(ids[at]) {
                for &shard in if count == 1 { &[0] } else { targets.of(partition_of(ids[at])) } {
                    shards[usize::from(shard)].push(ids[at], first_row + row, weight);
                }
            }
        });
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, key: u64, row: usize, weight: f32) {
        let start = self.offsets[self.rows.len().saturating_sub(1)] as usize;
        if self.rows.last() != Some(&row) || self.keys.len() - start == BAG_KEYS {
            self.rows.push(row);
            self.offsets.push(0);
        }
        self.keys.push(key);
        self.weights.push(weight);
        self.offsets[self.rows.len()] = self.keys.len() as i64;
    }

    /// The most rows that would travel, if the keys stayed in their bags over that many shards.
    pub fn rows_of(keys: &Keys, shards: usize) -> usize {
        let spread = |pair: &[i64]| shards.min((pair[1] - pair[0]) as usize);
        keys.bags.as_ref().map_or(keys.ids.len(), |bags| bags.offsets.windows(2).map(spread).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_gets_the_routing_of_its_read_and_no_other() {
        let (routings, ids): (_, Vec<u64>) = (RoutingCache::default(), (0..100).map(|at| at % 30).collect());
        let keys = Keys::new(&ids, None, None).unwrap();
        let read = Arc::new(Routing::new(&[&keys], &Targets::fixed(3), 1).unwrap());
        assert_eq!(read.distinct.keys.len(), 30);
        assert!(routings.take(&keys).is_none());

        let mut other = ids.clone();
        other[1] = 2;
        for step in [Keys::new(&other, None, None).unwrap(), Keys::new(&ids, None, Some(7)).unwrap()] {
            routings.keep(&keys, &read);
            assert!(routings.take(&step).is_none());
        }
        routings.keep(&keys, &read);
        assert!(Arc::ptr_eq(&routings.take(&keys).unwrap(), &read));
    }
}
