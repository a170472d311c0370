//! Memory's latency: each load gives the address of the next, in an order that no prefetcher can guess.

use std::hint::black_box;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use recore_common::Result;

use crate::plan::Plan;
use crate::system::{self, Affinity};
use crate::timing::{Latencies, together};

/// A cache line, whose first word is the number of another.
type Line = [usize; 8];

const LOADS_A_TIMING: usize = 10_000;

/// In nanoseconds.
pub fn measure(plan: &Plan, thread: Affinity, bytes: usize) -> Result<f64> {
    // It has a thread of its own so that the caller's stays unpinned.
    let chase = |thread: Affinity| {
        system::pin(thread.first_touch)?;
        let mut buffer = system::touched(bytes.next_multiple_of(size_of::<Line>()))?;
        system::pin(thread.cpu)?;
        let lines: &mut [Line] = bytemuck::cast_slice_mut(buffer.bytes());
        link(lines);
        let (mut at, mut latencies) = (0, Latencies::new());
        plan.repeat(1, || {
            latencies.time(|| {
                at = black_box((0..LOADS_A_TIMING).fold(at, |at, _| lines[at][0]));
                Ok(())
            })
        })?;
        Ok(latencies.microseconds(0.5) * 1e3 / LOADS_A_TIMING as f64)
    };
    Ok(together([thread], chase)?[0])
}

/// Sattolo's shuffle, which makes one cycle. A shorter one might fit in a cache.
fn link(lines: &mut [Line]) {
    let mut random = SmallRng::seed_from_u64(0);
    lines.iter_mut().enumerate().for_each(|(at, line)| line[0] = at);
    (1..lines.len()).rev().for_each(|at| lines.swap(at, random.random_range(0..at)));
}

#[test]
fn the_chase_visits_every_line() {
    let mut lines = [Line::default(); 1000];
    link(&mut lines);
    let mut walk = std::iter::successors(Some(lines[0][0]), |&at| Some(lines[at][0]));
    assert_eq!(walk.position(|at| at == 0), Some(999));
}
