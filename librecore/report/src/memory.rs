//! Memory and hit rate over time, summed over stores and shards.

use std::collections::BTreeMap;

use serde::Serialize;
use ustr::Ustr;

use crate::stats::{Period, group_by};
use crate::trace::{GpuCache, Memory, Trace};

const MAX_POINTS: usize = 100;
/// The least microseconds between points: a little more than between the writer's samples.
const INTERVAL: f64 = 250e3;
/// A store that has not reported for this long after its last sample is gone.
const LINGER: f64 = 4.0 * INTERVAL;

/// Each list has a value for each of `times`.
#[derive(Serialize, Default)]
pub struct MemoryHistory {
    pub times: Vec<f32>,
    pub tables: BTreeMap<Ustr, Tiers>,
    pub budget: Vec<f32>,
    pub disk: Vec<f32>,
    /// Of all traced processes.
    pub resident: Vec<f32>,
    /// Since the point before.
    pub hits: Vec<f32>,
    pub misses: Vec<f32>,
    pub gpu_cache: GpuCache<Vec<f32>>,
}

#[derive(Serialize)]
pub struct Tiers {
    pub memory: Vec<f32>,
    pub ssd: Vec<f32>,
}

impl MemoryHistory {
    pub fn of(trace: &Trace, origin: f64) -> Self {
        if trace.memory.is_empty() {
            return Self::default();
        }
        let period = Period::over(trace.memory.iter().map(|sample| sample.time));
        let count = ((period.length / INTERVAL).round() as usize).clamp(1, MAX_POINTS) + 1;
        let (grid, zeros) = (Grid { period, count }, || vec![0.0; count]);
        let mut history = Self {
            times: (0..count).map(|point| (grid.time(point) - origin) as f32).collect(),
            tables: BTreeMap::new(),
            budget: zeros(),
            disk: zeros(),
            resident: zeros(),
            hits: zeros(),
            misses: zeros(),
            gpu_cache: GpuCache {
                hits: zeros(),
                misses: zeros(),
                fetched_bytes: zeros(),
                written_bytes: zeros(),
                wait: zeros(),
            },
        };
        // A shard's server and its clients all report it, and it must count once. Any other store is its
        // process's own, whatever its name.
        for samples in group_by(&trace.memory, |it| (it.store, it.shard.ok_or(it.process))) {
            for (point, sample) in grid.highest(&samples, |it| (it.time, it.bytes())) {
                history.budget[point] += sample.budget.unwrap_or(0) as f32;
                history.disk[point] += sample.disk_bytes.unwrap_or(0) as f32;
                for (name, table) in &sample.tables {
                    let tiers = history.tables.entry(*name);
                    let tiers = tiers.or_insert_with(|| Tiers { memory: zeros(), ssd: zeros() });
                    tiers.memory[point] += table.bytes as f32;
                    tiers.ssd[point] += table.cold_bytes as f32;
                }
            }
            grid.add_growth(&samples, |sample| sample.hits, &mut history.hits);
            grid.add_growth(&samples, |sample| sample.misses, &mut history.misses);
            let GpuCache { hits, misses, fetched_bytes, written_bytes, wait } = &mut history.gpu_cache;
            for (at, growth) in [hits, misses, fetched_bytes, written_bytes, wait].into_iter().enumerate() {
                let counters =
                    |it: GpuCache<u64>| [it.hits, it.misses, it.fetched_bytes, it.written_bytes, it.wait];
                grid.add_growth(&samples, |sample| sample.gpu_cache.map(|it| counters(it)[at]), growth);
            }
        }
        for samples in group_by(&trace.usage, |sample| sample.process) {
            for (point, sample) in grid.highest(&samples, |it| (it.time, it.resident as f64)) {
                history.resident[point] += sample.resident as f32;
            }
        }
        history
    }
}

/// Two or more evenly spaced moments, from the start of a period to its end.
#[derive(Clone, Copy)]
struct Grid {
    period: Period,
    count: usize,
}

impl Grid {
    fn time(self, point: usize) -> f64 {
        self.period.start + self.period.length * point as f64 / (self.count - 1) as f64
    }

    /// The nearest to a moment.
    fn point(self, time: f64) -> usize {
        self.period.bin(time, 2 * (self.count - 1)).div_ceil(2)
    }

    /// For each point, the largest sample around it, so that no peak is lost, or else the last before it.
    /// `measure` gives a sample's time and size, and they are in the order of time.
    fn highest<'a, T>(self, samples: &[&'a T], measure: impl Fn(&T) -> (f64, f64)) -> Vec<(usize, &'a T)> {
        let pick = |point: usize| {
            let [from, to] = [point, point + 1]
                .map(|point| samples.partition_point(|sample| self.point(measure(sample).0) < point));
            let latest = samples[..to].last();
            let is_alive = |last: &&&T| to < samples.len() || self.time(point) - measure(last).0 < LINGER;
            let largest = samples[from..to].iter().max_by(|a, b| measure(a).1.total_cmp(&measure(b).1));
            Some((point, *largest.or(latest.filter(is_alive))?))
        };
        (0..self.count).filter_map(pick).collect()
    }

    /// Between processes a counter may seem to fall, as clocks differ, so only what passes its highest
    /// counts. Within one, a fall means that the store was opened again.
    fn add_growth(self, samples: &[&Memory], counter: impl Fn(&Memory) -> Option<u64>, growth: &mut [f32]) {
        let (mut highest, mut latest) = (None, BTreeMap::new());
        for sample in samples {
            let Some(count) = counter(sample) else { continue };
            if latest.insert(sample.process, count) > Some(count) {
                (highest, latest) = (Some(0), BTreeMap::from([(sample.process, count)]));
            }
            growth[self.point(sample.time)] += count.saturating_sub(highest.unwrap_or(count)) as f32;
            highest = highest.max(Some(count));
        }
    }
}
