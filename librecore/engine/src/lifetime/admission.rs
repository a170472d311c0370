//! Counting the occurrences of keys that have no row yet, in bounded memory.
//!
//! Counts are exact, so no key is admitted early. Each partition keeps two generations of them. When a step
//! leaves the young one full, it becomes the old one, and keys that were only in the old one are forgotten.

use std::sync::Arc;

use foldhash::HashMap;
use recore_common::Result;

use crate::Settings;
use crate::home::Home;
use crate::memory::Charge;
use crate::shard::{PARTITIONS, partition};
use crate::storage::Layout;

/// In a stored count: the key is in the old generation.
const OLD: u32 = 1 << 31;

/// What the budget is charged for room for a count.
const COUNT_BYTES: usize = 20;

/// Shared with a checkpoint until it next changes.
type Generation = Arc<HashMap<u64, u32>>;

/// For each partition: the young generation, then the old. No key is in both.
#[derive(Clone)]
pub struct Counters(Vec<[Generation; 2]>);

impl Counters {
    fn new() -> Self {
        Self(vec![Default::default(); PARTITIONS])
    }

    /// Each key with its word, as stored.
    pub fn records(&self) -> impl Iterator<Item = (u64, u32)> {
        let generations = self.0.iter().flat_map(|both| both.iter().zip([0, OLD]));
        generations.flat_map(|(counts, flag)| counts.iter().map(move |(&key, &count)| (key, count | flag)))
    }
}

pub struct Admission {
    needed: u32,
    /// The keys at which a young generation is full.
    full: usize,
    counters: Counters,
    /// Where the counters are stored, unless they have changed since.
    pub saved: Option<Layout>,
    /// Rises with each change.
    pub version: u64,
    charges: [Charge; 2],
}

impl Admission {
    pub fn new(home: &Home) -> Self {
        Self {
            needed: 1,
            full: 0,
            counters: Counters::new(),
            saved: None,
            version: 0,
            charges: [&home.budget, &home.counters].map(|budget| Charge::new(budget.clone())),
        }
    }

    pub fn with_limits(self, settings: &Settings) -> Self {
        Self {
            needed: settings.admit_after,
            full: (settings.admit_keys as usize).div_ceil(PARTITIONS),
            ..self
        }
    }

    pub fn counters(&self) -> Counters {
        self.counters.clone()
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

    pub fn load(&mut self, layout: &Layout) -> Result<()> {
        for part in layout.parts() {
            part.live().read_all(|records| {
                for (_, content) in records {
                    let key = bytemuck::pod_read_unaligned(&content[..8]);
                    let word: u32 = bytemuck::pod_read_unaligned(&content[8..]);
                    let counts = &mut self.counters.0[partition(key)][usize::from(word & OLD != 0)];
                    Arc::make_mut(counts).insert(key, word & !OLD);
                }
                Ok(())
            })?;
        }
        self.note_change();
        self.saved = Some(layout.clone());
        Ok(())
    }

    /// Whether this many more occurrences earn the key a row.
    pub fn admits(&self, key: u64, occurrences: u32) -> bool {
        let before = self.counters.0[partition(key)].iter().find_map(|counts| counts.get(&key));
        before.unwrap_or(&0).saturating_add(occurrences) >= self.needed
    }

    fn take(&mut self, key: u64) -> Option<u32> {
        let counts = self.counters.0[partition(key)].iter_mut().find(|counts| counts.contains_key(&key))?;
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
                Arc::make_mut(&mut self.counters.0[partition(key)][0]).insert(key, count);
                dropped += u64::from(more);
            }
        }
        for [young, old] in self.counters.0.iter_mut().filter(|[young, _]| young.len() >= self.full) {
            *old = std::mem::take(young);
        }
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
