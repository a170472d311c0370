//! Polls for a moment before a sleep, for as long as that saves more time than it wastes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// Covers a large frame over TCP, or the waking of a peer that slept: otherwise two sides that
/// sleep once always will.
const LONGEST: Duration = Duration::from_micros(200);

/// In microseconds: what a sleep that was avoided is worth, and what each wait may waste on trying again.
const GAIN: i64 = 50;
const ALLOWANCE: i64 = 4;
/// A full balance outlasts two stalls, since a sleep would not have avoided those.
const MAX_LOSS: i64 = 2000;
const MAX_BALANCE: i64 = 5000;

static POLLERS: AtomicUsize = AtomicUsize::new(0);

pub struct Spinner {
    /// Microseconds saved, less those wasted. It polls only while this is not negative.
    balance: i64,
    cores: usize,
}

impl Spinner {
    pub fn new() -> Self {
        Self { balance: MAX_LOSS / 2, cores: recore_common::cores() }
    }

    /// Returns whether it became ready, and the caller need not sleep.
    pub fn spin(&mut self, time: Duration, mut is_ready: impl FnMut() -> bool) -> bool {
        if self.balance < 0 {
            self.balance += ALLOWANCE;
            return false;
        }
        let (begun, mut has_come) = (Instant::now(), false);
        if POLLERS.fetch_add(1, Relaxed) < self.cores {
            while !has_come && begun.elapsed() < time.min(LONGEST) {
                thread::yield_now();
                has_come = is_ready();
            }
        }
        POLLERS.fetch_sub(1, Relaxed);
        // A late success means that a yield gave the core away, where a sleeper would have been woken.
        let spent = begun.elapsed();
        let change = if has_come && spent <= LONGEST { GAIN } else { -(spent.as_micros() as i64) };
        self.balance = (self.balance + change.max(-MAX_LOSS)).min(MAX_BALANCE);
        has_come
    }
}
