//! Counting the occurrences of keys that have no row yet, in bounded memory.
//!
//! Counts are exact, so no key is admitted early. Each partition keeps two generations of them. When a step
//! leaves the young one full, it becomes the old one, and keys that were only in the old one are forgotten.

use std::sync::Arc;

use foldhash::HashMap;
use recore_common::Result;

use crate::resources::Resources;
use crate::schema::{PARTITIONS, PartitionSet, Settings, partition_of};
use crate::storage::{Appender, COUNTER_BYTES, Files, SegmentSet, batch_records};
use crate::util::Charge;

/// In a stored count: the key is in the old generation.
const OLD: u32 = 1 << 31;

/// What the budget is charged for room for a count.
const COUNT_BYTES: usize = 20;

/// Shared with a checkpoint until it next changes.
type Generation = Arc<HashMap<u64, u32>>;

/// For each partition: the young generation, then the old. No key is in both.
#[derive(Clone)]
struct Counters(Vec<[Generation; 2]>);

impl Counters {
    fn new() -> Self {
        Self(vec![Default::default(); PARTITIONS])
    }

    /// Each key with its word, as stored.
    fn records(&self, partitions: PartitionSet) -> impl Iterator<Item = (u64, u32)> {
        let generations = partitions.iter().flat_map(|partition| self.0[partition].iter().zip([0, OLD]));
        generations.flat_map(|(counts, flag)| counts.iter().map(move |(&key, &count)| (key, count | flag)))
    }

    fn insert(&mut self, content: &[u8]) {
        let key = bytemuck::pod_read_unaligned(&content[..8]);
        let word: u32 = bytemuck::pod_read_unaligned(&content[8..]);
        let counts = &mut self.0[partition_of(key)][usize::from(word & OLD != 0)];
        Arc::make_mut(counts).insert(key, word & !OLD);
    }
}

/// The counters at a checkpoint's snapshot.
pub struct CounterSnapshot {
    version: u64,
    saved: Option<SegmentSet>,
    counters: Counters,
}

impl CounterSnapshot {
    /// Writes nothing if they are stored already.
    pub fn write(&self, files: &Arc<Files>) -> Result<SegmentSet> {
        let is_sound = |set: &&SegmentSet| !set.segments().any(|it| it.segment.needs_rewriting(it.records));
        if let Some(saved) = self.saved.as_ref().filter(is_sound) {
            return Ok(saved.clone());
        }
        let (mut set, mut appender, mut records) =
            (SegmentSet::default(), Appender::default(), self.counters.records(PartitionSet::ALL));
        loop {
            let batch: Vec<_> = records.by_ref().take(batch_records(COUNTER_BYTES)).collect();
            if batch.is_empty() {
                return Ok(set);
            }
            set.add(&appender.append(files, COUNTER_BYTES, u64::MAX, &batch, |(key, word), content| {
                content[..8].copy_from_slice(&key.to_le_bytes());
                content[8..].copy_from_slice(&word.to_le_bytes());
            })?);
        }
    }
}

pub struct Admission {
    needed: u32,
    /// The keys at which a young generation is full.
    full: usize,
    counters: Counters,
    /// Where the counters are stored, unless they have changed since.
    saved: Option<SegmentSet>,
    /// Rises with each change.
    version: u64,
    charges: [Charge; 2],
}

impl Admission {
    pub fn new(resources: &Resources) -> Self {
        Self {
            needed: 1,
            full: 0,
            counters: Counters::new(),
            saved: None,
            version: 0,
            charges: resources.counter_charges(),
        }
    }

    pub fn with_limits(mut self, settings: &Settings) -> Self {
        (self.needed, self.full) =
            (settings.admit_after, (settings.admit_keys as usize).div_ceil(PARTITIONS));
        // Now, since a partition's generations must not depend on when others get keys.
        if self.rotate() {
            self.note_change();
        }
        self
    }

    /// Says whether any young generation was full.
    fn rotate(&mut self) -> bool {
        let full = self.counters.0.iter_mut().filter(|[young, _]| young.len() >= self.full);
        full.map(|[young, old]| *old = std::mem::take(young)).count() > 0
    }

    pub fn snapshot(&self) -> CounterSnapshot {
        CounterSnapshot { version: self.version, saved: self.saved.clone(), counters: self.counters.clone() }
    }

    /// Unless they have changed since that snapshot.
    pub fn mark_saved(&mut self, snapshot: &CounterSnapshot, saved: SegmentSet) {
        if self.version == snapshot.version {
            self.saved = Some(saved);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.counters.0.iter().flatten().map(|counts| (counts.capacity() * COUNT_BYTES) as u64).sum()
    }

    fn note_change(&mut self) {
        (self.saved, self.version) = (None, self.version + 1);
        let bytes = self.bytes();
        self.charges.iter_mut().for_each(|charge| charge.set(bytes));
    }

    pub fn clear(&mut self) {
        self.counters = Counters::new();
        self.note_change();
    }

    pub fn load(&mut self, set: &SegmentSet) -> Result<()> {
        for meta in set.segments() {
            meta.live().read_all(|records| {
                records.iter().for_each(|(_, content)| self.counters.insert(content));
                Ok(())
            })?;
        }
        self.note_change();
        self.saved = Some(set.clone());
        Ok(())
    }

    /// The records of these partitions' counts.
    pub fn records(&self, partitions: PartitionSet) -> Vec<u8> {
        let bytes = |(key, word): (u64, u32)| key.to_le_bytes().into_iter().chain(word.to_le_bytes());
        self.counters.records(partitions).flat_map(bytes).collect()
    }

    pub fn replace(&mut self, partitions: PartitionSet, records: &[&[u8]]) {
        partitions.iter().for_each(|partition| self.counters.0[partition] = Default::default());
        records.iter().for_each(|content| self.counters.insert(content));
        self.note_change();
    }

    /// Whether this many more occurrences earn the key a row.
    pub fn admits(&self, key: u64, occurrences: u32) -> bool {
        let before = self.counters.0[partition_of(key)].iter().find_map(|counts| counts.get(&key));
        before.unwrap_or(&0).saturating_add(occurrences) >= self.needed
    }

    fn take(&mut self, key: u64) -> Option<u32> {
        let counts =
            self.counters.0[partition_of(key)].iter_mut().find(|counts| counts.contains_key(&key))?;
        Arc::make_mut(counts).remove(&key)
    }

    /// Adds one step's occurrences, and returns how many were of keys that still have no row.
    pub fn count(&mut self, occurrences: HashMap<u64, u32>) -> u64 {
        if occurrences.is_empty() {
            return 0;
        }
        let mut dropped = 0;
        for (key, more) in occurrences {
            let count = self.take(key).unwrap_or(0).saturating_add(more);
            if count < self.needed {
                Arc::make_mut(&mut self.counters.0[partition_of(key)][0]).insert(key, count);
                dropped += u64::from(more);
            }
        }
        self.rotate();
        self.note_change();
        dropped
    }

    /// For keys that have got a row by being written.
    pub fn forget(&mut self, keys: &[u64]) {
        if keys.iter().filter_map(|&key| self.take(key)).count() > 0 {
            self.note_change();
        }
    }
}
