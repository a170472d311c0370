//! What a table should do, over a plain map: Adagrad in the same order of operations, so that results are
//! equal to the bit, with rounding and lifetimes as the manual gives them.

use std::collections::HashMap;

use half::{bf16, f16};
use recore_engine::*;

use crate::Contents;

pub const INITIAL: f32 = 0.3;
const EPS: f32 = 1e-10;
/// The FNV-1a hash of the table's name, "t".
const SEED: u64 = (0xcbf2_9ce4_8422_2325 ^ b't' as u64).wrapping_mul(0x100_0000_01b3);

#[derive(Clone, Debug)]
pub struct Batch {
    pub ids: Vec<u64>,
    pub offsets: Option<Vec<i64>>,
    pub weights: Option<Vec<f32>>,
    pub pooling: Pooling,
    pub padding: Option<u64>,
    pub seed: u64,
}

impl Batch {
    pub fn keys(&self) -> Keys<'_> {
        let bags = self.offsets.as_deref().map(|offsets| Bags {
            offsets: offsets.into(),
            weights: self.weights.as_deref().map(Into::into),
            pooling: self.pooling,
        });
        Keys::new(&self.ids, bags, self.padding).unwrap()
    }

    /// For each row of the caller's: its keys with their weights, and what their sum is divided by.
    fn rows(&self) -> Vec<(Vec<(u64, f32)>, f32)> {
        let singles: Vec<i64> = (0..=self.ids.len() as i64).collect();
        let weight =
            |at: usize| self.weights.as_ref().filter(|_| self.offsets.is_some()).map_or(1.0, |all| all[at]);
        let row = |bounds: &[i64]| {
            let members = (bounds[0] as usize..bounds[1] as usize).map(|at| (self.ids[at], weight(at)));
            let members: Vec<_> = members.filter(|&(key, _)| Some(key) != self.padding).collect();
            let divisor = if self.pooling == Pooling::Mean { members.len().max(1) as f32 } else { 1.0 };
            (members, divisor)
        };
        self.offsets.as_ref().unwrap_or(&singles).windows(2).map(row).collect()
    }
}

#[derive(Clone)]
struct Row {
    /// Values, then sums of squares.
    floats: Vec<f32>,
    last_step: u64,
    last_call: u64,
    uses: u64,
}

/// For each key: the sum of its gradients, and its occurrences.
pub type Sums = HashMap<u64, (Vec<f32>, u64)>;

#[derive(Clone, Default)]
pub struct Map {
    pub width: usize,
    pub settings: Settings,
    pub lr: f32,
    pub steps: u64,
    pub gathered: Sums,
    pub dropped: DropCounts,
    rows: HashMap<u64, Row>,
    waiting: HashMap<u64, u64>,
    calls: u64,
}

fn mix64(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

fn mix32(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

/// Goes away from zero if the draw is within the value's share of the way from one neighbour to the next.
fn round_by_chance(dtype: DType, value: f32, key: u64, step: u64, column: u32) -> f32 {
    let stream = mix64(key ^ mix64(mix64(SEED).wrapping_add(step)));
    let draw =
        mix32(mix32((stream as u32).wrapping_add(column.wrapping_mul(0x9e37_79b9))) ^ (stream >> 32) as u32);
    let exponent = (value.to_bits() >> 23 & 0xff) as i32 - 127;
    let (gap, odds) = match dtype {
        DType::F16 => (2f64.powi(exponent.max(-14) - 10), 13),
        DType::Bf16 => (2f64.powi(exponent - 7), 16),
        _ => return value,
    };
    let parts = (f64::from(value.abs()) / gap * f64::from(1 << odds)).round_ties_even() as u64;
    ((((parts + u64::from(draw >> (32 - odds))) >> odds) as f64 * gap) as f32).copysign(value)
}

impl Map {
    pub fn new(width: usize, settings: Settings, lr: f32) -> Self {
        Self { width, settings, lr, ..Self::default() }
    }

    /// As a checkpoint holds it.
    pub fn without_gradients(self) -> Self {
        Self { gathered: Sums::new(), ..self }
    }

    pub fn len(&self) -> u64 {
        self.rows.len() as u64
    }

    pub fn contains(&self, key: u64) -> bool {
        self.rows.contains_key(&key)
    }

    pub fn contents(&self) -> Contents {
        self.rows.iter().map(|(&key, row)| (key, row.floats.clone())).collect()
    }

    fn nearest(&self, row: &[f32]) -> Vec<f32> {
        let least = row.iter().copied().fold(f32::MAX, f32::min);
        let gap = (row.iter().copied().fold(f32::MIN, f32::max) - least) / 255.0;
        let round = |&value: &f32| match self.settings.dtype {
            DType::F32 => value,
            DType::F16 => f16::from_f32(value).into(),
            DType::Bf16 => bf16::from_f32(value).into(),
            DType::Int8 if gap == 0.0 => value,
            DType::Int8 => least + gap * ((value - least) / gap).round_ties_even(),
        };
        row.iter().map(round).collect()
    }

    fn with_fresh_state(&self, row: &[f32]) -> Vec<f32> {
        let state_width = if self.settings.dtype == DType::Int8 { 0 } else { self.width };
        [self.nearest(row), vec![0.0; state_width]].concat()
    }

    pub fn read(&self, batch: &Batch) -> Vec<f32> {
        let (initial, mut out) = (self.nearest(&vec![INITIAL; self.width]), Vec::new());
        for (members, divisor) in batch.rows() {
            let mut sum = vec![0.0; self.width];
            for (key, weight) in members {
                let row = self.rows.get(&key).map_or(&initial, |row| &row.floats);
                sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
            out.extend(sum.into_iter().map(|sum| sum / divisor));
        }
        out
    }

    fn set(&mut self, key: u64, floats: Vec<f32>, occurrences: u64) {
        let uses = self.rows.get(&key).map_or(0, |row| row.uses) + occurrences;
        self.rows.insert(key, Row { floats, last_step: self.steps, last_call: self.calls, uses });
        self.waiting.remove(&key);
    }

    pub fn write(&mut self, ids: &[u64], rows: &[f32]) {
        self.calls += 1;
        for (&key, row) in ids.iter().zip(rows.chunks(self.width)) {
            self.set(key, self.with_fresh_state(row), 1);
        }
        self.retire();
    }

    pub fn gather(&self, sums: &mut Sums, batch: &Batch, grads: &[f32]) {
        for ((members, divisor), grad) in batch.rows().into_iter().zip(grads.chunks(self.width)) {
            for (key, weight) in members {
                let (sum, occurrences) = sums.entry(key).or_insert_with(|| (vec![0.0; self.width], 0));
                sum.iter_mut().zip(grad).for_each(|(sum, grad)| *sum += 1.0 / divisor * weight * grad);
                *occurrences += 1;
            }
        }
    }

    pub fn step(&mut self, sums: Sums) {
        (self.steps, self.calls) = (self.steps + 1, self.calls + 1);
        for (key, (sum, occurrences)) in sums {
            let seen = self.waiting.get(&key).unwrap_or(&0) + occurrences;
            if !self.contains(key) && seen < self.settings.admit_after.into() {
                self.waiting.insert(key, seen);
                self.dropped.unadmitted_keys += occurrences;
                continue;
            }
            let fresh = || self.with_fresh_state(&vec![INITIAL; self.width]);
            let mut row = self.rows.get(&key).map_or_else(fresh, |row| row.floats.clone());
            for (column, grad) in sum.into_iter().enumerate() {
                row[self.width + column] += grad * grad;
                let moved = row[column] - self.lr * (grad / (row[self.width + column].sqrt() + EPS));
                row[column] = round_by_chance(self.settings.dtype, moved, key, self.steps, column as u32);
            }
            self.set(key, row, occurrences);
        }
        self.retire();
    }

    fn retire(&mut self) {
        let (before, ttl_steps) = (self.len(), self.settings.ttl_steps.unwrap_or(u64::MAX));
        self.rows.retain(|_, row| self.steps - row.last_step < ttl_steps);
        self.dropped.expired_rows += before - self.len();

        let excess = self.len().saturating_sub(self.settings.max_rows.unwrap_or(u64::MAX));
        let place = |(&key, row): (&u64, &Row)| {
            let uses = if self.settings.evict == Evict::Lfu { row.uses } else { 0 };
            (row.last_call == self.calls, uses, row.last_call, key)
        };
        let mut order: Vec<_> = self.rows.iter().filter(|_| excess > 0).map(place).collect();
        order.sort_unstable();
        order[..excess as usize].iter().for_each(|(.., key)| _ = self.rows.remove(key));
        self.dropped.evicted_rows += excess;
    }

    pub fn delete(&mut self, ids: &[u64]) -> u64 {
        ids.iter().filter_map(|key| self.rows.remove(key)).count() as u64
    }

    pub fn clear(&mut self) {
        (self.rows, self.waiting, self.gathered) = Default::default();
    }
}
