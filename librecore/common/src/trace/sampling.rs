//! Samples calls at random, about so many a second. They come in runs, so a trace shows their order.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::id::fast_random;
use super::slow::THRESHOLD;
use crate::sink::TICK;

const RUN_LENGTH: u64 = 16;

/// One run in this many is sampled. Zero while nothing is recorded.
static ONE_IN: AtomicU32 = AtomicU32::new(0);
static TICKS: AtomicU32 = AtomicU32::new(0);
/// The calls made since the last tick.
static CALLS: AtomicU64 = AtomicU64::new(0);
/// The calls sampled since `ONE_IN` was last set.
static SAMPLED: AtomicU64 = AtomicU64::new(0);
static TARGET_PER_TICK: AtomicU64 = AtomicU64::new(1);

/// A tick ends a run, so a thread that slows down is not left out for long.
#[derive(Clone, Copy)]
struct Run {
    calls: u32,
    tick: u32,
    /// Zero if it was not sampled.
    weight: u32,
}

thread_local!(static THIS_RUN: Cell<Run> = const { Cell::new(Run { calls: 0, tick: 0, weight: 0 }) });

/// A build with RECORE_UNTRACED has no spans at all. It is the peer in the benchmark of their cost.
#[inline(always)]
pub fn is_on() -> bool {
    option_env!("RECORE_UNTRACED").is_none() && ONE_IN.load(Relaxed) != 0
}

pub fn switch_on(calls_a_second: f64) {
    TARGET_PER_TICK.store((calls_a_second * TICK.as_secs_f64()).ceil() as u64, Relaxed);
    THRESHOLD.reset(calls_a_second);
    TICKS.fetch_add(1, Relaxed);
    CALLS.store(0, Relaxed);
    SAMPLED.store(0, Relaxed);
    ONE_IN.store(1, Relaxed);
}

pub fn switch_off() {
    ONE_IN.store(0, Relaxed);
}

fn adjust(new: impl Fn(u32) -> u32) {
    _ = ONE_IN.fetch_update(Relaxed, Relaxed, |old| (old != 0).then(|| new(old).max(1)));
    SAMPLED.store(0, Relaxed);
}

pub fn tick() {
    THRESHOLD.tick();
    let needed = CALLS.swap(0, Relaxed).div_ceil(TARGET_PER_TICK.load(Relaxed));
    adjust(|old| u32::try_from(needed).unwrap_or(u32::MAX).max(old / 4));
    TICKS.fetch_add(1, Relaxed);
}

/// How many calls this one stands for, or zero if it is not sampled.
pub fn sample() -> u32 {
    let (mut run, tick) = (THIS_RUN.get(), TICKS.load(Relaxed));
    if u64::from(run.calls) >= RUN_LENGTH.min(TARGET_PER_TICK.load(Relaxed)) || run.tick != tick {
        CALLS.fetch_add(run.calls.into(), Relaxed);
        let one_in = ONE_IN.load(Relaxed).max(1);
        run = Run {
            calls: 0,
            tick,
            weight: if fast_random().is_multiple_of(one_in.into()) { one_in } else { 0 },
        };
        // A burst must not wait for the next tick. Each doubling gets a full share of samples before the
        // next, or else one or two runs would stand for most of the burst.
        if run.weight > 0 && SAMPLED.load(Relaxed) > 2 * TARGET_PER_TICK.load(Relaxed).min(u64::MAX / 2) {
            adjust(|old| old.saturating_mul(2));
        }
    }
    if run.weight > 0 {
        SAMPLED.fetch_add(1, Relaxed);
    }
    THIS_RUN.set(Run { calls: run.calls + 1, ..run });
    run.weight
}
