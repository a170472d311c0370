//! A cache's counters.

use std::sync::Mutex;
use std::time::Instant;

use serde::Serialize;

/// As `recore_cache_stats` describes them.
#[derive(Clone, Default, Serialize)]
pub struct Stats {
    pub device: String,
    pub size: u64,
    pub slots: u64,
    pub rows: u64,
    pub write_back: Vec<String>,
    pub write_through: Vec<String>,
    pub hits: u64,
    pub misses: u64,
    pub hit_rate: f64,
    pub reads: u64,
    pub prefetched_reads: u64,
    pub oversized_reads: u64,
    pub fetched_bytes: u64,
    pub written_bytes: u64,
    pub wait_seconds: f64,
    pub plan_seconds: f64,
    pub fetch_seconds: f64,
    pub write_seconds: f64,
}

/// No other lock is taken while it is held, so reading it never waits for long.
#[derive(Default)]
pub struct Counters(Mutex<Stats>);

impl Counters {
    pub fn update(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut self.0.lock().unwrap());
    }

    /// Adds the time that `body` takes to one of the counters.
    pub fn time<R>(&self, counter: fn(&mut Stats) -> &mut f64, body: impl FnOnce() -> R) -> R {
        let (start, result) = (Instant::now(), body());
        self.update(|stats| *counter(stats) += start.elapsed().as_secs_f64());
        result
    }

    pub fn get(&self) -> Stats {
        let stats = self.0.lock().unwrap().clone();
        Stats { hit_rate: stats.hits as f64 / (stats.hits + stats.misses).max(1) as f64, ..stats }
    }
}
