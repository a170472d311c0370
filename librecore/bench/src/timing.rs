//! Timing calls, and running threads side by side.

use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use recore_common::{Error, Result, error};

/// How long each of many calls took, to three digits.
pub struct Latencies {
    nanoseconds: Histogram<u64>,
    total: Duration,
}

impl Latencies {
    pub fn new() -> Self {
        let nanoseconds = Histogram::new_with_max(u64::MAX, 3).expect("the bounds are valid");
        Self { nanoseconds, total: Duration::ZERO }
    }

    pub fn time(&mut self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let begun = Instant::now();
        call()?;
        self.record(begun.elapsed());
        Ok(())
    }

    fn record(&mut self, time: Duration) {
        self.nanoseconds.saturating_record(time.as_nanos() as u64);
        self.total += time;
    }

    pub fn microseconds(&self, quantile: f64) -> f64 {
        self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3
    }

    /// The time between calls does not count.
    pub fn calls_a_second(&self) -> f64 {
        self.nanoseconds.len() as f64 / self.total.as_secs_f64()
    }
}

/// In GB/s.
pub fn bandwidth(bytes: usize, seconds: f64) -> f64 {
    bytes as f64 / seconds / 1e9
}

/// Gives each task a thread. None starts unless all can, so they may wait for one another.
pub fn together<T: Send, R: Send>(
    tasks: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let gate = OnceLock::<Result<()>>::new();
    thread::scope(|scope| {
        let start = |task| {
            thread::Builder::new().spawn_scoped(scope, || gate.wait().clone().and_then(|()| work(task)))
        };
        let threads: Result<Vec<_>, _> = tasks.into_iter().map(start).collect();
        let threads = threads.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"));
        gate.get_or_init(|| threads.as_ref().map(drop).map_err(Error::clone));
        threads?
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

#[test]
fn latencies_give_percentiles_and_a_rate() {
    let mut latencies = Latencies::new();
    (1..=1000).for_each(|micros| latencies.record(Duration::from_micros(micros)));
    for (quantile, micros) in [(0.5, 500.0), (0.99, 990.0), (0.999, 999.0)] {
        assert!((latencies.microseconds(quantile) / micros - 1.0).abs() < 0.002);
    }
    assert!((latencies.calls_a_second() - 1e6 / 500.5).abs() < 1e-6);
}
