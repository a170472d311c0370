//! The map from keys to slots, and the choice of rows to evict. It is on the host, and knows no GPU.
//!
//! Batches are numbered as they are planned, and each row remembers the last that used it. The caller says which
//! batches are still in flight, and no row that one of those, or a later one, has used is evicted.

mod entry;
mod shard;

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use recore_common::workers::cost;
use recore_common::{Result, Workers, random};

use entry::{Entries, Entry, Hasher, MAX_AGE, Usage};
pub use entry::{MAX_TABLES, Row};
use shard::{Assigned, Miss, Shard};

pub const NO_SLOT: u32 = u32::MAX;

/// Each shard has its own slots and entries, so that one thread can add to it without locks.
const MAX_SHARDS: usize = 64;
/// A batch is refused if any shard has no room for its share, so the shares must be about equal.
const LEAST_SLOTS_PER_SHARD: usize = 4096;
pub const MAX_SLOTS: usize = MAX_SHARDS * entry::MAX_SLOTS_PER_SHARD;

/// Keys are looked for a word's bits at a time. Most are hot, so it takes many to keep the memory busy.
const BLOCK: usize = 64;
const BLOCKS_AHEAD: usize = 2;

/// About what a run has, so that few lists must grow.
const MISSES_PER_SHARD: usize = 24;

#[inline(always)]
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || (bits != 0).then(|| (bits.trailing_zeros() as usize, bits &= bits - 1).0))
}

/// Some of a batch's keys, all of one table. One thread takes them.
pub struct KeyRun<'a> {
    pub table: usize,
    pub keys: &'a [u64],
    pub padding: Option<u64>,
    /// The number of the first in its batch.
    pub first: usize,
}

pub struct Directory {
    entries: Entries,
    shards: Vec<Shard>,
    hasher: Hasher,
    /// Each shard has 2^this entries.
    shard_bits: u32,
    slots_per_shard: usize,
    last_batch: u64,
}

/// A batch whose keys that were there have their slots.
pub struct Probed {
    pub number: u64,
    /// No fewer than the distinct rows that it found.
    pub distinct_hits: usize,
    /// For each run, and then for each shard.
    misses: Vec<Vec<Vec<Miss>>>,
}

impl Probed {
    /// Repeats included.
    pub fn miss_count(&self) -> usize {
        self.misses.iter().flatten().map(Vec::len).sum()
    }
}

/// The rows that a batch has added, and those whose slots they took.
#[derive(Default)]
pub struct Assignment(Vec<Assigned>);

impl Assignment {
    pub fn added(&self) -> impl Iterator<Item = Row> + Clone {
        self.0.iter().flat_map(|shard| shard.added.iter().copied())
    }

    pub fn added_count(&self) -> usize {
        self.0.iter().map(|shard| shard.added.len()).sum()
    }

    /// Each with how many batches ago it was last used.
    pub fn evicted(&self, now: u64) -> impl Iterator<Item = (Row, u64)> + Clone {
        self.0.iter().flat_map(|shard| &shard.evicted).map(move |&(row, usage)| (row, usage.age(now)))
    }
}

impl Directory {
    /// It uses about that many slots, and no more. Its batches are numbered after `last_batch`.
    pub fn new(slots: usize, last_batch: u64) -> Result<Self> {
        let shards = 1 << (slots / LEAST_SLOTS_PER_SHARD).clamp(1, MAX_SHARDS).ilog2();
        let slots_per_shard = slots.min(MAX_SLOTS) / shards;
        let shard_bits = (2 * slots_per_shard).max(shard::WINDOW).next_power_of_two().ilog2();
        let hasher = Hasher { salt: random() | 1, shift: u64::BITS - shard_bits - shards.ilog2() };
        let new_shard =
            |at: usize| Shard::new(at << shard_bits, shard_bits, at * slots_per_shard, slots_per_shard);
        let (entries, shards) = (Entries::new(shards << shard_bits)?, (0..shards).map(new_shard).collect());
        Ok(Self { entries, shards, hasher, shard_bits, slots_per_shard, last_batch })
    }

    pub fn slots(&self) -> usize {
        self.shards.len() * self.slots_per_shard
    }

    pub fn rows(&self) -> usize {
        self.shards.iter().map(Shard::rows).sum()
    }

    pub fn last_batch(&self) -> u64 {
        self.last_batch
    }

    /// Calls `visit` with the number of each block's first key, and the place and usage of each of its keys' entries,
    /// which are empty for those that have none.
    ///
    /// Whether a key is at its home cannot be predicted, so that is no branch: the others are found afterwards.
    #[inline(always)]
    fn find_blocks(&self, table: usize, keys: &[u64], mut visit: impl FnMut(usize, &[u32], &[Usage])) {
        let (entries, hasher, mask) = (self.entries.get(), self.hasher, (1 << self.shard_bits) - 1);
        let home = |key: u64| {
            let home = hasher.home(table, key);
            entry::prefetch(entries, home);
            home as u32
        };
        let (mut homes, mut usages) = ([[0; BLOCK]; BLOCKS_AHEAD], [Usage(0); BLOCK]);
        homes.as_flattened_mut().iter_mut().zip(keys).for_each(|(own, &key)| *own = home(key));
        for (number, block) in keys.chunks(BLOCK).enumerate() {
            let (homes, later) = (&mut homes[number % BLOCKS_AHEAD], (number + BLOCKS_AHEAD) * BLOCK);
            let later = keys.get(later..).unwrap_or(&[]);
            let (mut places, mut elsewhere) = (*homes, 0u64);
            for (at, &key) in block.iter().enumerate().take(BLOCK) {
                homes[at] = home(later.get(at).copied().unwrap_or(key));
                let entry = &entries[places[at] as usize];
                usages[at] = entry.load();
                elsewhere |= u64::from(!entry.ends_search(usages[at], table, key)) << at;
            }
            for at in set_bits(elsewhere) {
                let (place, usage) =
                    entry::find(entries, mask, entry::next(places[at] as usize, mask), table, block[at]);
                (places[at], usages[at]) = (place as u32, usage);
            }
            visit(number * BLOCK, &places[..block.len()], &usages[..block.len()]);
        }
    }

    #[inline(always)]
    fn slot(&self, place: usize, usage: Usage) -> u32 {
        ((place >> self.shard_bits) * self.slots_per_shard) as u32 + usage.slot()
    }

    /// Gives each key's slot, or `NO_SLOT`, and changes nothing.
    pub fn find(&self, table: usize, keys: &[u64], slots: &mut [u32]) {
        self.find_blocks(table, keys, |first, places, usages| {
            for ((slot, &place), &usage) in slots[first..].iter_mut().zip(places).zip(usages) {
                *slot = select_unpredictable(usage.is_empty(), NO_SLOT, self.slot(place as usize, usage));
            }
        });
    }

    /// Begins a batch. It sets the slots of the keys that are there, and `NO_SLOT` for padding.
    ///
    /// The thread that takes a run also calls `also` with it, while its keys are in the processor's cache.
    pub fn probe<R: Send>(
        &mut self,
        workers: &Workers,
        runs: &[KeyRun],
        slots: &[AtomicU32],
        also: impl Fn(&KeyRun) -> R + Sync,
    ) -> (Probed, Vec<R>) {
        self.last_batch += 1;
        if self.last_batch.is_multiple_of(MAX_AGE) {
            self.entries.get().iter().for_each(|entry| entry.limit_age(self.last_batch));
        }
        let total = cost(runs.iter().map(|run| run.keys.len()).sum::<usize>() / 8, 0);
        let found = workers.map(total, runs.iter().collect(), |run| (self.probe_run(run, slots), also(run)));
        let distinct_hits = found.iter().map(|((distinct, _), _)| distinct).sum();
        let (misses, results) = found.into_iter().map(|((_, misses), result)| (misses, result)).unzip();
        (Probed { number: self.last_batch, distinct_hits, misses }, results)
    }

    fn probe_run(&self, run: &KeyRun, slots: &[AtomicU32]) -> (usize, Vec<Vec<Miss>>) {
        let (&KeyRun { table, keys, padding, first }, now) = (run, self.last_batch);
        let (entries, mut distinct, mut misses) = (self.entries.get(), 0, Vec::new());
        self.find_blocks(table, keys, |start, places, usages| {
            let (keys, slots) = (&keys[start..][..places.len()], &slots[first + start..][..places.len()]);
            let (mut absent, mut unmarked, mut padded) = (0u64, 0u64, 0u64);
            for (at, ((slot, &place), &usage)) in slots.iter().zip(places).zip(usages).enumerate() {
                slot.store(self.slot(place as usize, usage), Relaxed);
                absent |= u64::from(usage.is_empty()) << at;
                unmarked |= u64::from(!usage.is_from(now)) << at;
            }
            if let Some(padding) = padding {
                padded =
                    keys.iter().enumerate().fold(0, |all, (at, &key)| all | u64::from(key == padding) << at);
                set_bits(padded).for_each(|at| slots[at].store(NO_SLOT, Relaxed));
            }
            // Only a key's first occurrences write, or the cores would fight over the hottest entries.
            for at in set_bits(unmarked & !absent & !padded) {
                entries[places[at] as usize].usage.store(usages[at].used(now).0, Relaxed);
                distinct += 1;
            }
            for at in set_bits(absent & !padded) {
                misses.resize_with(self.shards.len(), || Vec::with_capacity(MISSES_PER_SHARD));
                let miss = Miss { key: keys[at], number: (first + start + at) as u32, table: table as u32 };
                misses[places[at] as usize >> self.shard_bits].push(miss);
            }
        });
        (distinct, misses)
    }

    /// Gives slots to the batch's other keys. It evicts only rows that were last used before batch `oldest`.
    /// If there are too few of those, it changes nothing.
    pub fn assign(
        &mut self,
        workers: &Workers,
        probed: &Probed,
        oldest: u64,
        slots: &[AtomicU32],
    ) -> Option<Assignment> {
        let (entries, hasher, count) = (self.entries.get(), self.hasher, probed.miss_count());
        if count == 0 {
            return Some(Assignment::default());
        }
        let shards = self.shards.iter_mut().enumerate().collect();
        let assignment = Assignment(workers.map(cost(count, 0), shards, |(at, shard)| {
            let misses = probed.misses.iter().filter_map(|run| run.get(at)).flatten();
            shard.assign(entries, hasher, misses, oldest..=probed.number, slots)
        }));
        if assignment.0.iter().all(|shard| shard.is_whole) {
            return Some(assignment);
        }
        self.undo(&assignment);
        None
    }

    /// For an assignment whose rows never came, and whose slots still hold the evicted ones.
    pub fn undo(&mut self, assignment: &Assignment) {
        for (shard, assigned) in self.shards.iter_mut().zip(&assignment.0) {
            shard.undo(self.entries.get(), self.hasher, assigned);
        }
    }

    /// Frees the row's slot, if it has one.
    pub fn remove(&mut self, table: usize, key: u64) {
        let shard = self.hasher.home(table, key) >> self.shard_bits;
        self.shards[shard].remove(self.entries.get(), self.hasher, table, key);
    }

    /// Removes those of the keys' rows that were last used before batch `oldest`, and gives the others, once each.
    pub fn remove_unless_used(&mut self, table: usize, keys: &[u64], oldest: u64) -> Vec<Row> {
        let (mut used, mut unused, now) = (Vec::new(), Vec::new(), self.last_batch);
        self.find_blocks(table, keys, |first, places, usages| {
            for ((&key, &place), &usage) in
                keys[first..].iter().zip(places).zip(usages).filter(|(_, it)| !it.is_empty())
            {
                match usage.is_used_since(oldest, now) {
                    true => {
                        used.push(Row { key, table: table as u32, slot: self.slot(place as usize, usage) })
                    }
                    false => unused.push(key),
                }
            }
        });
        unused.into_iter().for_each(|key| self.remove(table, key));
        used.sort_unstable_by_key(|row| row.slot);
        used.dedup_by_key(|row| row.slot);
        used
    }

    /// The rows that batch `oldest`, or a later one, has used.
    pub fn used_since(&self, workers: &Workers, oldest: u64) -> Vec<Row> {
        let shards = self.entries.get().chunks(1 << self.shard_bits).enumerate().collect();
        let of_shard = |(shard, entries): (usize, &[Entry])| -> Vec<Row> {
            (shard << self.shard_bits..)
                .zip(entries)
                .map(|(place, entry)| (place, entry, entry.load()))
                .filter(|(.., usage)| !usage.is_empty() && usage.is_used_since(oldest, self.last_batch))
                .map(|(place, entry, usage)| entry.row(usage, self.slot(place, usage)))
                .collect()
        };
        workers.map(self.entries.get().len() / 16, shards, of_shard).concat()
    }
}
