//! The hit rate that other budgets would give, from a simulation of eviction on a sample of the keys.
//!
//! Keys are sampled by hash, so a sampled key is seen at each of its uses, and stands for `2^shift` rows. Only misses
//! are estimated. Uses are counted exactly, so it does not matter whether the few hottest keys were sampled.

use std::array::from_fn;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::Serialize;

use super::simulated_memory::{BUDGETS, FACTORS, Row, SampledKey, SimulatedMemory, Weight};
use crate::memtable::Frequency;
use crate::util::{Budget, Charge, mix};

/// A table's sample is at most a sixteenth of its keys, and is halved before it would pass this many.
const LEAST_SHIFT: u32 = 4;
const MAX_KEYS: usize = 16 << 10;

/// What a store's tables share. Its lock comes after a table's `HitCurve`, and before a key's.
pub struct Simulation {
    memories: Mutex<[SimulatedMemory; BUDGETS]>,
    /// Of the tables that were used: what all their rows would take in memory, and their index if all were cold.
    rows: Arc<Budget>,
    index: Arc<Budget>,
}

impl Default for Simulation {
    fn default() -> Self {
        let [rows, index] = [None; 2].map(|limit| Arc::new(Budget::new(limit)));
        Self { memories: Mutex::default(), rows, index }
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
    pub rows_in_memory: u64,
    pub row_bytes: u64,
    pub index_bytes: u64,
}

/// A table's counts, as a trace has them.
#[derive(Serialize)]
pub struct HitCounts {
    uses: u64,
    /// The uses of rows that another budget may have held since before the simulation.
    unknown: u64,
    /// For each factor of the budget that surely has room for the index.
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
    /// Whether some rows were in memory, and some cold, when it began.
    began_warm: Option<bool>,
    uses: u64,
    unknown: u64,
    misses: [u64; BUDGETS],
    has_room: [bool; BUDGETS],
}

impl HitCurve {
    pub fn new(simulation: Arc<Simulation>, salt: u64) -> Self {
        let [rows, index] = [&simulation.rows, &simulation.index].map(|sum| Charge::new(sum.clone()));
        let (sample, began_warm, uses, unknown, misses, has_room) = Default::default();
        Self {
            simulation,
            salt,
            shift: LEAST_SHIFT,
            sample,
            rows,
            index,
            began_warm,
            uses,
            unknown,
            misses,
            has_room,
        }
    }

    /// Those of the keys that are in the sample, sorted, once that has room for them.
    fn sampled(&mut self, keys: &[u64]) -> Vec<u64> {
        let level = |key: u64| mix(key ^ !self.salt).leading_zeros();
        let mut keys = Vec::from_iter(keys.iter().copied().filter(|&key| level(key) >= self.shift));
        keys.sort_unstable();
        while self.sample.len() + keys.len() > MAX_KEYS
            && self.sample.len()
                + keys.chunk_by(u64::eq).filter(|it| !self.sample.contains_key(&it[0])).count()
                > MAX_KEYS
        {
            self.shift += 1;
            keys.retain(|&key| level(key) >= self.shift);
            self.sample.retain(|&key, _| level(key) >= self.shift);
            for mut key in self.sample.values().map(|key| key.lock().unwrap()) {
                key.weight = key.weight + key.weight;
            }
        }
        keys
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
        let keys = self.sampled(call.keys);
        let budgets = FACTORS.map(|it| ((it * call.budget as f64) as u64).saturating_sub(call.counter_bytes));
        let all_fit = budgets.map(|budget| self.simulation.rows.used() <= budget);
        let capacity = |at: usize| {
            budgets[at].saturating_sub(if all_fit[at] { 0 } else { self.simulation.index.used() })
        };
        let capacities: [u64; BUDGETS] = from_fn(capacity);
        // The size of an index that has yet to grow is known only roughly.
        self.has_room = from_fn(|at| capacities[at] > if FACTORS[at] < 1.0 { budgets[at] / 5 } else { 0 });
        let began_warm = *self.began_warm.get_or_insert((1..call.rows).contains(&call.rows_in_memory));
        let weight = Weight { rows: 1 << self.shift, bytes: call.row_bytes << self.shift };
        let mut memories = self.simulation.memories.lock().unwrap();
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
                let rows = [Row { frequency: Frequency::UNUSED, epoch: 0, is_resident: false }; BUDGETS];
                Arc::new(SampledKey { weight, rows }.into())
            });
            if is_first_sight && began_warm && place != Place::Nowhere {
                self.unknown += weight.rows * repeats.len() as u64;
            }
            let mut key = shared.lock().unwrap();
            for (at, (memory, row)) in memories.iter_mut().zip(&mut key.rows).enumerate() {
                // What the store has in memory, a larger one would have had too.
                let was_there =
                    is_first_sight && (all_fit[at] || place == Place::Memory && FACTORS[at] >= 1.0);
                let is_miss = !row.is_resident && !was_there && place != Place::Nowhere;
                if !row.is_resident && (was_there || call.stored.is_some()) {
                    row.is_resident = true;
                    memory.load(shared, weight);
                }
                if call.stored.is_some() {
                    row.decay_to(memory.epoch);
                    let counted = if is_miss { 1 } else { repeats.len().min(1 << Frequency::COUNT_BITS) };
                    row.frequency =
                        (0..counted).fold(row.frequency, |frequency, _| after(frequency, is_miss));
                    self.misses[at] += u64::from(is_miss) * weight.rows * repeats.len() as u64;
                }
            }
        }
        for (at, memory) in memories.iter_mut().enumerate() {
            memory.uses += call.stored.unwrap_or(0);
            memory.prune_if_due();
            if !all_fit[at] {
                memory.evict_to(at, capacities[at]);
            }
        }
    }

    pub fn forget(&mut self, deleted: impl IntoIterator<Item = u64>) {
        if !self.sample.is_empty() {
            deleted.into_iter().for_each(|key| _ = self.sample.remove(&key));
        }
    }

    /// `None` until it has seen a use.
    pub fn counts(&self) -> Option<HitCounts> {
        let misses = (0..BUDGETS).filter(|&at| self.has_room[at]).map(|at| (FACTORS[at], self.misses[at]));
        (self.uses > 0).then(|| HitCounts {
            uses: self.uses,
            unknown: self.unknown,
            misses: misses.collect(),
        })
    }
}
