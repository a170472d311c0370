//! The slots that a table's latest reads found, for the step that follows with the same keys.
//!
//! Whatever moves or removes a row clears them. A key that had no slot is looked up again.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::batch::NO_SLOT;
use crate::util::{try_to_vec, try_with_capacity};

/// Fewer keys are found again sooner than they are copied.
const FEWEST_KEYS: usize = 64;
const MOST_READS: usize = 64;

/// Reads are kept for this many steps: the next, and those that a prefetcher has read ahead for.
const STEPS_AHEAD: usize = 3;

#[derive(Default)]
pub struct ResolvedReads {
    /// How many more keys may be kept before the next step. A table that only serves keeps none.
    allowance: AtomicUsize,
    reads: Mutex<VecDeque<(Vec<u64>, Vec<u32>)>>,
}

impl ResolvedReads {
    /// `slots` has the keys' slots, in runs.
    pub fn keep<'a>(&self, keys: &[u64], slots: impl Iterator<Item = &'a [u32]>) {
        let spend = |allowance: usize| allowance.checked_sub(keys.len());
        if keys.len() < FEWEST_KEYS || self.allowance.fetch_update(Relaxed, Relaxed, spend).is_err() {
            return;
        }
        if let (Ok(keys), Ok(mut all)) = (try_to_vec(keys), try_with_capacity(keys.len())) {
            slots.for_each(|run| all.extend_from_slice(run));
            assert_eq!(all.len(), keys.len());
            let mut reads = self.reads.lock().unwrap();
            reads.push_front((keys, all));
            reads.truncate(MOST_READS);
        }
    }

    /// For each of a step's batches of keys: their slots, if reads have found them. A server reads a batch in pieces.
    pub fn take<'a>(&self, batches: impl Iterator<Item = &'a [u64]>) -> Vec<Option<Vec<u32>>> {
        let (mut reads, mut allowance) = (self.reads.lock().unwrap(), 0);
        let mut take_start = |keys: &[u64]| {
            let at = reads.iter().position(|read| keys.starts_with(&read.0))?;
            reads.remove(at).map(|read| read.1)
        };
        let mut take = |keys: &[u64]| {
            allowance += STEPS_AHEAD * keys.len();
            let mut slots = take_start(keys)?;
            slots.try_reserve_exact(keys.len() - slots.len()).ok()?;
            while let Some(more) = take_start(&keys[slots.len()..]) {
                slots.extend(more);
            }
            slots.resize(keys.len(), NO_SLOT);
            Some(slots)
        };
        let slots = batches.map(&mut take).collect();
        self.allowance.store(allowance, Relaxed);
        reads.retain(|read| allowance.checked_sub(read.0.len()).inspect(|&left| allowance = left).is_some());
        slots
    }

    pub fn clear(&mut self) {
        self.reads.get_mut().unwrap().clear();
    }
}

#[test]
fn a_step_gets_the_slots_of_the_reads_that_make_up_its_start() {
    let (resolved, keys, slots) =
        (ResolvedReads::default(), Vec::from_iter(0..400), Vec::from_iter(1000..1400));
    let step = || resolved.take([&keys[..]].into_iter()).remove(0);
    assert_eq!(step(), None);
    for piece in [0..100, 100..250, 251..400] {
        resolved.keep(&keys[piece.clone()], [&slots[piece]].into_iter());
    }
    assert_eq!(step(), Some([&slots[..250], &[NO_SLOT; 150]].concat()));
    assert_eq!(step(), None);
}
