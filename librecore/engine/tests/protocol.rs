//! The index's locking protocol under loom, which tries the interleavings and the weak memory orderings.
//!
//! This compiles the real index against loom's atomics, with tiny buckets and segments. A row is two atomics
//! that must always be seen equal, and that name their key.

#[allow(dead_code, unused_imports)]
#[path = "../src/index/mod.rs"]
mod index;
#[allow(dead_code, unused_imports)]
#[path = "../src/memory/mod.rs"]
mod memory;

mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, fence};

    pub fn back_off(_attempt: u32) {
        loom::thread::yield_now();
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sync::{AtomicU64, Mutex};

use index::{Activity, Hash, Index};

const SALT: u64 = 1;
/// A segment of one bucket grows at its second key, and one of two splits at its fourth.
const GROWS_AT: usize = 1;
const SPLITS_AT: usize = 3;

struct Table {
    index: Index,
    activity: Activity,
    rows: Vec<[AtomicU64; 2]>,
    free: Mutex<Vec<u32>>,
}

/// Keys of the first stripe that all have the same home bucket, and alternate between a split's halves.
fn key(n: usize) -> u64 {
    let fits = |&key: &u64| Hash::new(key, SALT).prefix(2) == n % 2 && Hash::new(key, SALT).home(2) == 0;
    (1..).filter(fits).nth(n / 2).unwrap()
}

impl Table {
    fn add_one(&self, key: u64) {
        let _writing = self.activity.begin();
        let refill = |hand: &mut Vec<u32>| hand.extend(self.free.lock().unwrap().pop());
        let existing = self.index.lock(key).map(|held| (held, false));
        let (held, is_new) = existing.unwrap_or_else(|| self.index.lock_or_insert(key, refill).unwrap());
        for half in &self.rows[held.slot() as usize] {
            half.store(if is_new { key << 8 } else { half.load(Relaxed) } + 1, Relaxed);
        }
    }

    fn delete(&self, key: u64) {
        let _writing = self.activity.begin();
        let slot = self.index.remove(key);
        self.free.lock().unwrap().extend(slot);
    }

    fn halves(&self, slot: u32) -> [u64; 2] {
        self.rows[slot as usize].each_ref().map(|half| half.load(Relaxed))
    }

    fn count_in(key: u64, halves: [u64; 2]) -> u64 {
        assert_eq!(halves[0], halves[1], "half a row");
        assert_eq!(halves[0] >> 8, key, "another key's row");
        halves[0] & 0xff
    }

    fn read(&self, key: u64) -> Option<u64> {
        let sighting = self.index.find(key)?;
        let mut halves = self.halves(sighting.slot);
        if !sighting.is_current() {
            let held = self.index.lock(key)?;
            halves = self.halves(held.slot());
        }
        Some(Self::count_in(key, halves))
    }

    /// The outer `None` means that a writer was at work.
    fn read_if_quiet(&self, key: u64) -> Option<Option<u64>> {
        let quiet = self.activity.quiet()?;
        let halves = self.index.find(key).map(|sighting| self.halves(sighting.slot));
        self.activity.is_still(quiet).then(|| halves.map(|halves| Self::count_in(key, halves)))
    }
}

/// Runs `one` and `other` at once on a table that holds `keys` keys, then `after`.
fn race(keys: usize, one: fn(&Table), other: fn(&Table), after: fn(&Table)) {
    // Both ways round: loom misses a load that races with a later thread's load and then store.
    explore(keys, one, other, after);
    explore(keys, other, one, after);
}

fn explore(keys: usize, one: fn(&Table), other: fn(&Table), after: fn(&Table)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 20_000;
    model.check(move || {
        let rows = (0..10).map(|_| Default::default()).collect();
        let (index, free) = (Index::new(SALT).unwrap(), Mutex::new((0..10).collect()));
        let table = Arc::new(Table { index, activity: Activity::default(), rows, free });
        (0..keys).for_each(|n| table.add_one(key(n)));
        let shared = table.clone();
        let thread = loom::thread::spawn(move || one(&shared));
        other(&table);
        thread.join().unwrap();
        after(&table);
    });
}

#[test]
fn a_reader_sees_a_row_before_or_after_an_update() {
    race(1, |t| t.add_one(key(0)), |t| assert!(matches!(t.read(key(0)), Some(1 | 2))), |_| ());
}

#[test]
fn a_read_of_a_quiet_table_is_whole() {
    let read = |t: &Table| assert!(matches!(t.read_if_quiet(key(0)), None | Some(Some(1 | 2))));
    race(1, |t| t.add_one(key(0)), read, |t| assert_eq!(t.read_if_quiet(key(0)), Some(Some(2))));
}

#[test]
fn two_writers_of_a_new_key_share_one_row() {
    let after = |t: &Table| assert_eq!((t.read(key(0)), t.index.len()), (Some(2), 1));
    race(0, |t| t.add_one(key(0)), |t| t.add_one(key(0)), after);
}

#[test]
fn a_reused_slot_is_not_taken_for_its_old_key() {
    let replace = |t: &Table| {
        t.delete(key(0));
        t.add_one(key(1));
    };
    race(1, replace, |t| assert!(matches!(t.read(key(0)), None | Some(1))), |_| ());
}

#[test]
fn a_key_stays_found_while_its_segment_grows() {
    race(GROWS_AT, |t| t.add_one(key(GROWS_AT)), |t| assert_eq!(t.read(key(0)), Some(1)), |_| ());
}

#[test]
fn keys_that_move_stay_found_while_their_segment_splits() {
    let split = |t: &Table| t.add_one(key(SPLITS_AT));
    race(SPLITS_AT, split, |t| assert_eq!(t.read(key(1)), Some(1)), |_| ());
    race(SPLITS_AT, split, |t| assert_eq!(t.read(key(2)), Some(1)), |_| ());
}

#[test]
fn a_key_away_from_home_stays_found_while_its_neighbour_goes() {
    race(SPLITS_AT, |t| t.delete(key(1)), |t| assert_eq!(t.read(key(2)), Some(1)), |_| ());
}

#[test]
fn an_update_is_not_lost_to_a_split() {
    let after = |t: &Table| assert_eq!((t.read(key(1)), t.index.len()), (Some(2), 4));
    race(SPLITS_AT, |t| t.add_one(key(SPLITS_AT)), |t| t.add_one(key(1)), after);
}
