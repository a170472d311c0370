//! The rows that a store with another budget would have in memory, among a sample of its keys.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use derive_more::{Add, AddAssign, SubAssign, Sum};

use crate::memtable::Frequency;
use crate::resources::{EPOCH_USES, SLACK_SHARE};

/// The budgets that are simulated, as multiples of the store's.
pub const FACTORS: [f64; 10] = [0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 8.0, 16.0];
pub const BUDGETS: usize = FACTORS.len();

/// The most keys that one round of eviction looks at, which bounds its pause.
const WINDOW: usize = 2048;

/// A sampled key under one budget.
#[derive(Clone, Copy)]
pub struct Row {
    /// As of `epoch`.
    pub frequency: Frequency,
    pub epoch: u32,
    pub is_resident: bool,
}

impl Row {
    pub fn decay_to(&mut self, epoch: u32) {
        (self.frequency, self.epoch) = (self.frequency.after_epochs(epoch - self.epoch), epoch);
    }
}

/// The rows that a sampled key stands for, and their memory.
#[derive(Clone, Copy, Default, Add, AddAssign, SubAssign, Sum)]
pub struct Weight {
    pub rows: u64,
    pub bytes: u64,
}

pub struct SampledKey {
    pub weight: Weight,
    pub rows: [Row; BUDGETS],
}

#[derive(Default)]
pub struct SimulatedMemory {
    /// In the order that eviction comes to them. Until it does, each counts as it did, though it may have been
    /// deleted, or its sample halved.
    resident: VecDeque<(Weak<Mutex<SampledKey>>, Weight)>,
    total: Weight,
    /// How many keys it had when those that are gone were last dropped.
    pruned: usize,
    pub epoch: u32,
    /// In this epoch.
    pub uses: u64,
}

impl SimulatedMemory {
    pub fn load(&mut self, key: &Arc<Mutex<SampledKey>>, weight: Weight) {
        self.resident.push_back((Arc::downgrade(key), weight));
        self.total += weight;
    }

    /// Drops the keys that are gone, which a budget that never evicts would keep for ever. No key is locked.
    pub fn prune_if_due(&mut self) {
        if self.resident.len() > self.pruned + self.pruned / 2 {
            let update = |(key, weight): &mut (Weak<Mutex<SampledKey>>, Weight)| {
                key.upgrade().map(|key| *weight = key.lock().unwrap().weight).is_some()
            };
            self.resident.retain_mut(update);
            (self.total, self.pruned) = (self.resident.iter().map(|it| it.1).sum(), self.resident.len());
        }
    }

    /// It is the memory of budget number `at`. No key is locked.
    pub fn evict_to(&mut self, at: usize, capacity: u64) {
        while self.total.bytes > capacity {
            if self.uses > EPOCH_USES * self.total.rows {
                (self.epoch, self.uses) = (self.epoch + 1, 0);
            }
            self.evict_share(at, 1.0 - capacity as f64 / self.total.bytes as f64 + 1.0 / SLACK_SHARE as f64);
        }
    }

    /// Of the next window. As in the store, the least used go, and of those the first.
    fn evict_share(&mut self, at: usize, share: f64) {
        let window = self.resident.drain(..self.resident.len().min(WINDOW));
        let keys = Vec::from_iter(window.inspect(|it| self.total -= it.1).filter_map(|it| it.0.upgrade()));
        let mut locked = Vec::from_iter(keys.iter().map(|key| key.lock().unwrap()));
        let bytes: u64 = locked.iter().map(|key| key.weight.bytes).sum();
        let pinned =
            locked.iter().filter(|key| key.rows[at].frequency.is_pinned()).map(|key| key.weight.bytes);
        let unpins = pinned.sum::<u64>() * Frequency::PINNED_SHARE > bytes;
        let mut by_frequency = [0u64; 256];
        for key in &mut locked {
            let SampledKey { weight, rows } = &mut **key;
            rows[at].decay_to(self.epoch);
            rows[at].frequency = rows[at].frequency.pinned(rows[at].frequency.is_pinned() && !unpins);
            by_frequency[usize::from(rows[at].frequency.byte())] += weight.bytes;
        }
        // Each frequency's bytes become those of it that go.
        let mut wanted = (bytes as f64 * share).ceil() as u64;
        for bytes in &mut by_frequency {
            *bytes = wanted.min(*bytes);
            wanted -= *bytes;
        }
        for (shared, key) in keys.iter().zip(&mut locked) {
            let SampledKey { weight, rows } = &mut **key;
            match &mut by_frequency[usize::from(rows[at].frequency.byte())] {
                0 => self.load(shared, *weight),
                to_go => {
                    *to_go = to_go.saturating_sub(weight.bytes);
                    (rows[at].is_resident, rows[at].frequency) = (false, rows[at].frequency.pinned(false));
                }
            }
        }
    }
}
