//! The engine's own reads and steps under loom, which tries the interleavings and the weak memory orderings.
//!
//! As unit tests, they get loom's atomics in the index and in the rows, and tiny buckets and segments. A row is
//! two floats that must always be seen equal, and that name their key.

use std::sync::Arc;

use recore_common::Workers;

use crate::util::Hash;
use crate::*;

/// A segment of one bucket grows at its second key, and one of two splits at its fourth.
const GROWS_AT: usize = 1;
const SPLITS_AT: usize = 3;

struct Fixture {
    engine: Engine,
    table: Arc<TableHandle>,
}

impl Fixture {
    fn new() -> Self {
        let exec = Exec { workers: Arc::new(Workers::new(1).unwrap()), kernels: Kernels::BASELINE };
        let engine = Engine::new(exec, None, None).unwrap();
        let settings =
            Settings { optimizer: Optimizer::Sgd(Sgd { lr: 1.0, ..Sgd::default() }), ..Settings::default() };
        Self { table: engine.create_table("t", 2, settings.into(), false).unwrap(), engine }
    }

    /// Keys of the first stripe that all have the same home bucket, and alternate between a split's halves.
    fn key(&self, n: usize) -> u64 {
        let hash = |key| Hash::new(key, self.table.salt());
        (1..).filter(|&key| hash(key).prefix(2) == n % 2 && hash(key).home(2) == 0).nth(n / 2).unwrap()
    }

    /// Key number `n` counts in units of 16^n.
    fn add_one(&self, n: usize) {
        let (ids, grads) = ([self.key(n)], [-(16f32.powi(n as i32)); 2]);
        let (keys, grads) =
            (Keys::new(&ids, None, None).unwrap(), Matrix::new("grads", &grads, None, (1, 2)).unwrap());
        self.engine
            .apply(Mutation::Update(vec![Gradients::new(self.table.clone(), keys, grads).unwrap()]))
            .unwrap();
    }

    fn delete(&self, n: usize) {
        self.engine.apply(Mutation::Delete(&self.table, &[self.key(n)])).unwrap();
    }

    fn rows(&self) -> u64 {
        self.engine.table_stats(&self.table).unwrap().rows
    }

    fn lookup(&self, numbers: &[usize], pools: bool) -> ([f32; 2], bool) {
        let (ids, mut row, mut found) = (Vec::from_iter(numbers.iter().map(|&n| self.key(n))), [0.0; 2], [0]);
        let bags = Bags { offsets: vec![0, ids.len() as i64].into(), weights: None, pooling: Pooling::Sum };
        let (keys, out) = (
            Keys::new(&ids, pools.then_some(bags), None).unwrap(),
            MatrixMut::new("out", &mut row, (1, 2)).unwrap(),
        );
        let lookup = Lookup::new(self.table.clone(), keys, Missing::Zeros, out).unwrap();
        self.engine
            .lookup(vec![if pools { lookup } else { lookup.with_found(&mut found).unwrap() }])
            .unwrap();
        (row, found == [1])
    }

    fn read(&self, n: usize) -> Option<u64> {
        let (row, found) = self.lookup(&[n], false);
        assert_eq!(row[0], row[1], "half a row");
        let count = row[0] / 16f32.powi(n as i32);
        assert!(if found { [1.0, 2.0].contains(&count) } else { count == 0.0 }, "another key's row");
        found.then_some(count as u64)
    }
}

/// Runs `one` and `other` at once on a table that holds `keys` keys, then `after`.
fn race(keys: usize, one: fn(&Fixture), other: fn(&Fixture), after: fn(&Fixture)) {
    // Both ways round: loom misses a load that races with a later thread's load and then store.
    explore(keys, one, other, after);
    explore(keys, other, one, after);
}

/// Loom's own stacks are too small for the kernels.
fn spawn(body: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

fn explore(keys: usize, one: fn(&Fixture), other: fn(&Fixture), after: fn(&Fixture)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 20_000;
    let run = move || {
        crate::util::reset_racy_words();
        let fixture = Arc::new(Fixture::new());
        (0..keys).for_each(|n| fixture.add_one(n));
        let shared = fixture.clone();
        let thread = spawn(move || one(&shared));
        other(&fixture);
        thread.join().unwrap();
        after(&fixture);
    };
    model.check(move || spawn(run).join().unwrap());
}

#[test]
fn a_reader_sees_a_row_before_or_after_an_update() {
    race(1, |t| t.add_one(0), |t| assert!(matches!(t.read(0), Some(1 | 2))), |_| ());
}

#[test]
fn a_bag_is_pooled_from_rows_that_are_not_torn() {
    let pool = |t: &Fixture| assert!([[17.0; 2], [18.0; 2]].contains(&t.lookup(&[0, 1], true).0));
    race(2, |t| t.add_one(0), pool, |_| ());
}

#[test]
fn two_writers_of_a_new_key_share_one_row() {
    let after = |t: &Fixture| assert_eq!((t.read(0), t.rows()), (Some(2), 1));
    race(0, |t| t.add_one(0), |t| t.add_one(0), after);
}

#[test]
fn a_reused_slot_is_not_taken_for_its_old_key() {
    let replace = |t: &Fixture| {
        t.delete(0);
        t.add_one(1);
    };
    race(1, replace, |t| assert!(matches!(t.read(0), None | Some(1))), |_| ());
}

#[test]
fn a_key_stays_found_while_its_segment_grows() {
    race(GROWS_AT, |t| t.add_one(GROWS_AT), |t| assert_eq!(t.read(0), Some(1)), |_| ());
}

#[test]
fn keys_that_move_stay_found_while_their_segment_splits() {
    let split = |t: &Fixture| t.add_one(SPLITS_AT);
    race(SPLITS_AT, split, |t| assert_eq!(t.read(1), Some(1)), |_| ());
    race(SPLITS_AT, split, |t| assert_eq!(t.read(2), Some(1)), |_| ());
}

#[test]
fn a_key_away_from_home_stays_found_while_its_neighbour_goes() {
    race(SPLITS_AT, |t| t.delete(1), |t| assert_eq!(t.read(2), Some(1)), |_| ());
}

#[test]
fn an_update_is_not_lost_to_a_split() {
    let after = |t: &Fixture| assert_eq!((t.read(1), t.rows()), (Some(2), 4));
    race(SPLITS_AT, |t| t.add_one(SPLITS_AT), |t| t.add_one(1), after);
}
