//! Ids, and the cheap random numbers that they and the sampler use.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use serde::{Serialize, Serializer};

/// Of a process, a trace or a span. Never zero.
#[derive(Clone, Copy)]
pub struct Id(pub u64);

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("{:016x}", self.0))
    }
}

static PROCESS: AtomicU64 = AtomicU64::new(0);

pub fn process() -> Id {
    Id(PROCESS.load(Relaxed))
}

/// Each recording has its own id for the process.
pub fn renew_process() {
    PROCESS.store(crate::random().max(1), Relaxed);
}

/// Never zero. A thread seeds itself once for each recording, so a forked child does not repeat its parent.
pub fn fast_random() -> u64 {
    thread_local!(static RNG: RefCell<(u64, Rng)> = const { RefCell::new((0, Rng::with_seed(0))) });
    RNG.with_borrow_mut(|(seeded_for, rng)| {
        if *seeded_for != process().0 {
            (*seeded_for, *rng) = (process().0, Rng::with_seed(crate::random()));
        }
        rng.u64(..).max(1)
    })
}
