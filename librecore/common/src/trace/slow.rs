//! Which calls are slow. They are all kept, with less detail than a sampled one, so they must stay rare.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// In seconds: the floor at very low rates.
const HIGHEST_FLOOR: f64 = 0.1;
/// The threshold rises while more than one sampled call in so many is slow.
const RARITY: u64 = 20;

pub static THRESHOLD: Threshold = Threshold::new();

/// Times are in nanoseconds, and counts are of the calls that were sampled since the last tick.
pub struct Threshold {
    floor: AtomicU64,
    current: AtomicU64,
    calls: AtomicU64,
    over: AtomicU64,
    over_half: AtomicU64,
}

impl Threshold {
    const fn new() -> Self {
        let [floor, current, calls, over, over_half] = [const { AtomicU64::new(0) }; 5];
        Self { floor, current, calls, over, over_half }
    }

    /// At the floor, a thread can make no more slow calls than the rate.
    pub fn reset(&self, calls_a_second: f64) {
        let floor = ((calls_a_second.recip().min(HIGHEST_FLOOR) * 1e9) as u64).max(1);
        self.take_counts();
        self.floor.store(floor, Relaxed);
        self.current.store(floor, Relaxed);
    }

    pub fn is_slow(&self, time: Duration) -> bool {
        time.as_nanos() as u64 >= self.current.load(Relaxed)
    }

    pub fn count(&self, time: Duration) {
        self.calls.fetch_add(1, Relaxed);
        self.over.fetch_add(self.is_slow(time).into(), Relaxed);
        self.over_half.fetch_add(self.is_slow(2 * time).into(), Relaxed);
    }

    fn take_counts(&self) -> [u64; 3] {
        [&self.calls, &self.over, &self.over_half].map(|count| count.swap(0, Relaxed))
    }

    pub fn tick(&self) {
        let ([calls, over, over_half], current) = (self.take_counts(), self.current.load(Relaxed));
        // One slow call among a few says nothing.
        let are_common = |count: u64| count > (calls / RARITY).max(1);
        if are_common(over) {
            self.current.store(current.saturating_mul(2), Relaxed);
        } else if calls > 0 && !are_common(over_half) {
            self.current.store((current / 2).max(self.floor.load(Relaxed)), Relaxed);
        }
    }
}

#[test]
fn the_threshold_stays_above_the_usual_call_and_returns_to_its_floor() {
    let threshold = Threshold::new();
    threshold.reset(500.0);
    let after_a_tick_of = |millis| {
        (0..50).for_each(|call| threshold.count(Duration::from_millis(if call == 0 { 900 } else { millis })));
        threshold.tick();
        threshold.current.load(Relaxed) / 1_000_000
    };
    assert_eq!([0, 5, 5, 5, 5, 0, 0, 0].map(after_a_tick_of), [2, 4, 8, 8, 8, 4, 2, 2]);
}
