//! The hit rate that other budgets would give, from a simulation of eviction on a sample of the keys.
//!
//! Keys are sampled by hash, so a sampled key is seen at each of its uses, and stands for `2^shift` rows. Only misses
//! are estimated. Uses are counted exactly, so it does not matter whether the few hottest keys were sampled.

use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;
use serde::Serialize;

use crate::memtable::Frequency;
use crate::resources::{EPOCH_USES, SLACK_SHARE};
use crate::util::{Budget, Charge};

/// The budgets that are simulated, as multiples of the store's.
const FACTORS: [f64; 10] = [0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 8.0, 16.0];
const BUDGETS: usize = FACTORS.len();

/// A table's sample is at most a sixteenth of its keys, and is halved when it reaches this many.
const LEAST_SHIFT: u32 = 4;
const MAX_KEYS: usize = 16 << 10;

/// A sampled key under one budget.
#[derive(Clone, Copy)]
struct Row {
    /// As of `epoch`.
    frequency: Frequency,
    epoch: u32,
    is_resident: bool,
}

impl Row {
    fn decay_to(&mut self, epoch: u32) {
        (self.frequency, self.epoch) = (self.frequency.after_epochs(epoch - self.epoch), epoch);
    }
}

struct SampledKey {
    /// The rows that it stands for, and the memory of each.
    weight: u64,
    row_bytes: u64,
    rows: [Row; BUDGETS],
}

/// One budget's memory.
#[derive(Default)]
struct Tier {
    /// In the order of loading. Keys that were deleted, or have left the sample, count until the next eviction.
    resident: Vec<Weak<Mutex<SampledKey>>>,
    bytes: u64,
    /// How many it had when such keys were last dropped.
    pruned: usize,
    epoch: u32,
    uses: u64,
}

impl Tier {
    fn load(&mut self, key: &Arc<Mutex<SampledKey>>, bytes: u64) {
        // A budget that never evicts would keep them for ever.
        if self.resident.len() > 2 * self.pruned {
            self.resident.retain(|key| key.strong_count() > 0);
            self.pruned = self.resident.len();
        }
        self.resident.push(Arc::downgrade(key));
        self.bytes += bytes;
    }

    /// As the store does: the least used go first, and of those the oldest.
    fn evict(&mut self, at: usize, capacity: u64) {
        let keys = Vec::from_iter(self.resident.drain(..).filter_map(|key| key.upgrade()));
        let mut locked = Vec::from_iter(keys.iter().map(|key| key.lock().unwrap()));
        let bytes = |key: &SampledKey| key.weight * key.row_bytes;
        if self.uses > EPOCH_USES * locked.iter().map(|key| key.weight).sum::<u64>() {
            (self.epoch, self.uses) = (self.epoch + 1, 0);
        }
        self.bytes = locked.iter().map(|key| bytes(key)).sum();
        let pinned = locked.iter().filter(|key| key.rows[at].frequency.is_pinned()).map(|key| bytes(key));
        let unpins = pinned.sum::<u64>() * Frequency::PINNED_SHARE > self.bytes;
        for row in locked.iter_mut().map(|key| &mut key.rows[at]) {
            row.decay_to(self.epoch);
            row.frequency = row.frequency.pinned(row.frequency.is_pinned() && !unpins);
        }
        let mut order = Vec::from_iter(locked.iter_mut());
        order.sort_by_key(|key| key.rows[at].frequency);
        for key in order {
            if self.bytes <= capacity - capacity / SLACK_SHARE {
                break;
            }
            self.bytes -= bytes(key);
            key.rows[at].is_resident = false;
            key.rows[at].frequency = key.rows[at].frequency.pinned(false);
        }
        let kept = keys.iter().zip(&locked).filter(|(_, key)| key.rows[at].is_resident);
        self.resident.extend(kept.map(|(key, _)| Arc::downgrade(key)));
    }
}

/// What a store's tables share. Its lock comes after a table's `HitCurve`, and before a key's.
pub struct Simulation {
    tiers: Mutex<[Tier; BUDGETS]>,
    /// Of the tables that were used: what all their rows would take in memory, and their index if all were cold.
    rows: Arc<Budget>,
    index: Arc<Budget>,
}

impl Default for Simulation {
    fn default() -> Self {
        let [rows, index] = [None; 2].map(|limit| Arc::new(Budget::new(limit)));
        Self { tiers: Mutex::default(), rows, index }
    }
}

/// Where the store really has a key's row.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Memory,
    Disk,
    Nowhere,
}

/// One call's keys in one table.
pub struct Uses<'a> {
    pub keys: &'a [u64],
    /// How many have a row. It is `None` for a prefetch, which is no use.
    pub stored: Option<u64>,
    pub makes_rows: bool,
    /// The budget, and what admission counters take of it.
    pub budget: u64,
    pub counter_bytes: u64,
    /// The table's.
    pub rows: u64,
    pub row_bytes: u64,
    pub index_bytes: u64,
}

/// A table's counts, as a trace has them.
#[derive(Serialize)]
pub struct HitCounts {
    uses: u64,
    /// For each factor of the budget that has room for the index.
    misses: Vec<(f64, u64)>,
}

/// A table's part of the simulation.
pub struct HitCurve {
    simulation: Arc<Simulation>,
    salt: u64,
    shift: u32,
    sample: HashMap<u64, Arc<Mutex<SampledKey>>>,
    rows: Charge,
    index: Charge,
    uses: u64,
    misses: [u64; BUDGETS],
    capacities: [u64; BUDGETS],
}

impl HitCurve {
    pub fn new(simulation: Arc<Simulation>, salt: u64) -> Self {
        let [rows, index] = [&simulation.rows, &simulation.index].map(|sum| Charge::new(sum.clone()));
        let (sample, uses, misses, capacities) = Default::default();
        Self { simulation, salt, shift: LEAST_SHIFT, sample, rows, index, uses, misses, capacities }
    }

    fn is_sampled(key: u64, salt: u64, shift: u32) -> bool {
        crate::util::mix(key ^ !salt).leading_zeros() >= shift
    }

    /// `after` gives a row's frequency after one use, from whether it was cold.
    pub fn observe(
        &mut self,
        call: Uses,
        place_of: impl Fn(u64) -> Place,
        after: impl Fn(Frequency, bool) -> Frequency,
    ) {
        self.rows.set(call.rows * call.row_bytes);
        self.index.set(call.index_bytes);
        self.uses += call.stored.unwrap_or(0);
        let is_sampled = |key: &u64| Self::is_sampled(*key, self.salt, self.shift);
        let mut keys = Vec::from_iter(call.keys.iter().copied().filter(is_sampled));
        keys.sort_unstable();

        let budgets = FACTORS.map(|it| ((it * call.budget as f64) as u64).saturating_sub(call.counter_bytes));
        let all_fit = budgets.map(|budget| self.simulation.rows.used() <= budget);
        let capacity = |at: usize| {
            budgets[at].saturating_sub(if all_fit[at] { 0 } else { self.simulation.index.used() })
        };
        self.capacities = std::array::from_fn(capacity);
        let (mut tiers, weight) = (self.simulation.tiers.lock().unwrap(), 1 << self.shift);
        for repeats in keys.chunk_by(u64::eq) {
            let place = place_of(repeats[0]);
            if place == Place::Nowhere {
                self.sample.remove(&repeats[0]);
                if !call.makes_rows {
                    continue;
                }
            }
            let mut is_first_sight = false;
            let shared = self.sample.entry(repeats[0]).or_insert_with(|| {
                is_first_sight = true;
                let row =
                    |tier: &Tier| Row { frequency: Frequency::UNUSED, epoch: tier.epoch, is_resident: false };
                Arc::new(
                    SampledKey { weight, row_bytes: call.row_bytes, rows: tiers.each_ref().map(row) }.into(),
                )
            });
            let mut key = shared.lock().unwrap();
            for (at, (tier, row)) in tiers.iter_mut().zip(&mut key.rows).enumerate() {
                // What the store has in memory, a larger one would have had too.
                let was_there =
                    is_first_sight && (all_fit[at] || place == Place::Memory && FACTORS[at] >= 1.0);
                let is_miss = !row.is_resident && !was_there && place != Place::Nowhere;
                if !row.is_resident && (was_there || call.stored.is_some()) {
                    row.is_resident = true;
                    tier.load(shared, weight * call.row_bytes);
                }
                if call.stored.is_some() {
                    row.decay_to(tier.epoch);
                    let counted = if is_miss { 1 } else { repeats.len().min(1 << Frequency::COUNT_BITS) };
                    row.frequency =
                        (0..counted).fold(row.frequency, |frequency, _| after(frequency, is_miss));
                    self.misses[at] += u64::from(is_miss) * weight * repeats.len() as u64;
                }
            }
        }
        for (at, (tier, capacity)) in tiers.iter_mut().zip(self.capacities).enumerate() {
            tier.uses += call.stored.unwrap_or(0);
            if !all_fit[at] && tier.bytes > capacity {
                tier.evict(at, capacity);
            }
        }
        while self.sample.len() >= MAX_KEYS {
            self.shift += 1;
            self.sample.retain(|&key, _| Self::is_sampled(key, self.salt, self.shift));
            self.sample.values().for_each(|key| key.lock().unwrap().weight *= 2);
        }
    }

    pub fn forget(&mut self, deleted: impl IntoIterator<Item = u64>) {
        if !self.sample.is_empty() {
            deleted.into_iter().for_each(|key| _ = self.sample.remove(&key));
        }
    }

    /// `None` until it has seen a use.
    pub fn counts(&self) -> Option<HitCounts> {
        let misses =
            (0..BUDGETS).filter(|&at| self.capacities[at] > 0).map(|at| (FACTORS[at], self.misses[at]));
        (self.uses > 0).then(|| HitCounts { uses: self.uses, misses: misses.collect() })
    }
}
