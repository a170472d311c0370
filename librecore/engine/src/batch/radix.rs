//! Radix partitioning of a call's keys by hash, which keeps their order.
//!
//! Equal keys land in one partition, so partitions can be coalesced and applied on different threads with the
//! same result.

use std::ops::Range;
use std::sync::Mutex;

use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_common::workers::cost;

use super::{Exec, Keys, TableHandle, count_keys};
use crate::util::{Hash, try_filled};

/// The keys that one thread partitions at a time.
const CHUNK_KEYS: usize = 16 * 1024;

/// Occurrences in a partition: few enough to coalesce within the nearest cache.
const PARTITION_KEYS: usize = 1536;

/// In place of the slot of a key that has no row in memory, or whose slot is not known.
pub const NO_SLOT: u32 = u32::MAX;

/// One occurrence of a key.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct Occurrence {
    pub key: u64,
    pub slot: u32,
    /// The caller's row that goes with it.
    pub row: u32,
    /// What that row is multiplied by.
    pub weight: f32,
}

/// One table's keys in a call.
pub struct RadixPartitions {
    salt: u64,
    cost: usize,
    /// There are 2^bits partitions.
    bits: u32,
    chunks: Vec<SortedChunk>,
}

/// A run of one part's keys, sorted by partition.
struct SortedChunk {
    part: usize,
    occurrences: Vec<Occurrence>,
    ends: Vec<u32>,
}

/// Earlier calls' large vectors. Freed together, they would go back to the system, and the next call would spend a
/// sixth of its time in page faults. No one waits for the lock, which a forked child may find held.
static SPARE: Mutex<Vec<Vec<Occurrence>>> = Mutex::new(Vec::new());
const MOST_SPARE: usize = 32;
const SPARE_SIZES: Range<usize> = CHUNK_KEYS / 8..CHUNK_KEYS * 2;

/// An empty vector with room for that many.
fn occurrences_for(keys: usize) -> Result<Vec<Occurrence>> {
    let spare = SPARE_SIZES.contains(&keys).then(|| SPARE.try_lock().ok()?.pop());
    let mut occurrences = spare.flatten().unwrap_or_default();
    occurrences.clear();
    occurrences.try_reserve_exact(keys)?;
    Ok(occurrences)
}

impl Drop for SortedChunk {
    fn drop(&mut self) {
        if SPARE_SIZES.contains(&self.occurrences.capacity())
            && let Ok(mut spare) = SPARE.try_lock()
            && spare.len() < MOST_SPARE
        {
            spare.push(std::mem::take(&mut self.occurrences));
        }
    }
}

/// Keys that a call names for one table.
pub struct Part<'a> {
    pub keys: &'a Keys<'a>,
    /// A factor for their weights.
    pub scale: f32,
    /// Their slots, if a read has found them.
    pub slots: Option<&'a [u32]>,
}

impl RadixPartitions {
    pub fn of_tables(exec: &Exec, tables: &[(&TableHandle, Vec<Part>)]) -> Result<Vec<Self>> {
        let _span = Span::child(Layer::Index, "deal");
        let (mut all, mut tasks) = (Vec::new(), Vec::new());
        for (at, (table, parts)) in tables.iter().enumerate() {
            let keys = count_keys(parts.iter().map(|part| part.keys))?;
            let cost = cost(keys, table.width() + table.state_width());
            let threads = exec.workers.threads_for(cost);
            let count = (keys / PARTITION_KEYS).max(if threads > 1 { 2 * threads } else { 1 });
            let bits = count.next_power_of_two().ilog2().min(u8::BITS);
            all.push(Self { salt: table.salt(), cost, bits, chunks: Vec::new() });
            for (part, Part { keys, .. }) in parts.iter().enumerate() {
                tasks.extend(
                    keys.split(0..keys.rows(), CHUNK_KEYS, CHUNK_KEYS).map(|range| (at, part, range)),
                );
            }
        }
        let chunks = exec.workers.map(all.iter().map(|it| it.cost / 8).sum(), tasks, |(at, part, range)| {
            (at, all[at].sort(part, &tables[at].1[part], range))
        });
        for (at, chunk) in chunks {
            all[at].chunks.push(chunk?);
        }
        Ok(all)
    }

    /// Runs `task` on the pool with the numbers of each table and each of its partitions.
    pub fn map<R: Send>(exec: &Exec, tables: &[Self], task: impl Fn(usize, usize) -> R + Sync) -> Vec<R> {
        let tasks =
            tables.iter().enumerate().flat_map(|(at, it)| it.numbers().map(move |number| (at, number)));
        exec.workers
            .map(tables.iter().map(|it| it.cost).sum(), tasks.collect(), |(at, number)| task(at, number))
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    /// The number of occurrences.
    pub fn len(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.occurrences.len()).sum()
    }

    /// With repeats, in no useful order.
    pub fn keys(&self) -> Vec<u64> {
        self.chunks.iter().flat_map(|chunk| &chunk.occurrences).map(|it| it.key).collect()
    }

    pub fn retain(&mut self, keeps: impl Fn(u64) -> bool) {
        for SortedChunk { occurrences, ends, .. } in &mut self.chunks {
            let (mut next, mut kept) = (0, 0);
            for end in ends {
                for at in std::mem::replace(&mut next, *end as usize)..next {
                    occurrences[kept] = occurrences[at];
                    kept += usize::from(keeps(occurrences[at].key));
                }
                *end = kept as u32;
            }
            occurrences.truncate(kept);
        }
    }

    pub fn numbers(&self) -> Range<usize> {
        0..1 << self.bits
    }

    /// The partition's occurrences in input order, in runs, each with the number of the part that it came from.
    pub fn runs(&self, partition: usize) -> impl Iterator<Item = (usize, &[Occurrence])> {
        self.chunks.iter().map(move |chunk| {
            let start = partition.checked_sub(1).map_or(0, |before| chunk.ends[before]);
            (chunk.part, &chunk.occurrences[start as usize..chunk.ends[partition] as usize])
        })
    }

    /// The partition's keys, with repeats.
    pub fn keys_of(&self, partition: usize) -> impl Iterator<Item = u64> {
        self.runs(partition).flat_map(|(_, run)| run).map(|it| it.key)
    }

    /// Sorts the keys of the caller's rows in `range`, leaving out padding. `part` is only passed on.
    fn sort(
        &self,
        part: usize,
        &Part { keys, scale, slots }: &Part,
        range: Range<usize>,
    ) -> Result<SortedChunk> {
        let span = keys.keys_of(range.clone());
        let (ids, padding) = (&*keys.ids, keys.padding);
        let is_real = move |key: u64| padding != Some(key);
        let occurrence = move |at: usize, row: usize, weight| Occurrence {
            key: ids[at],
            slot: slots.map_or(NO_SLOT, |slots| slots[at]),
            row: row as u32,
            weight,
        };
        if self.bits == 0 {
            let mut occurrences = occurrences_for(span.len())?;
            inlined!(keys.for_each_term(range, scale), |at, row, weight| {
                if is_real(ids[at]) {
                    occurrences.push(occurrence(at, row, weight));
                }
            });
            return Ok(SortedChunk { part, ends: vec![occurrences.len() as u32], occurrences });
        }
        let (mut partitions, mut next, &Self { salt, bits, .. }) =
            (try_filled(0, span.len())?, [0; 256], self);
        for (partition, &key) in partitions.iter_mut().zip(&ids[span.clone()]) {
            // As the index hashes, so that a partition's keys share its stripes.
            *partition = Hash::new(key, salt).prefix(bits) as u8;
            next[usize::from(*partition)] += u32::from(is_real(key));
        }
        // Each entry becomes its partition's start, and then moves to its end as the partition fills.
        let total =
            next[self.numbers()].iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));

        let mut occurrences = occurrences_for(total as usize)?;
        occurrences.resize(total as usize, Occurrence::default());
        let (partitions, ends, sorted) = (&*partitions, &mut next, &mut *occurrences);
        inlined!(keys.for_each_term(range, scale), move |at, row, weight| {
            if is_real(ids[at]) {
                let end = &mut ends[usize::from(partitions[at - span.start])];
                sorted[*end as usize] = occurrence(at, row, weight);
                *end += 1;
            }
        });
        Ok(SortedChunk { part, occurrences, ends: next[self.numbers()].to_vec() })
    }
}
