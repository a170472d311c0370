//! The engine's own reads and steps, two threads at a time. Loom tries their interleavings and weak memory
//! orderings. Under Miri they run on real threads, and it looks for data races and other undefined behaviour.
//!
//! As unit tests, they get tiny buckets and segments. A row is two floats that must always be seen equal, and
//! that name their key.

use std::sync::Arc;
#[cfg(miri)]
use std::thread::spawn;

use recore_common::Workers;

use crate::util::Hash;
use crate::*;

/// A segment of one bucket grows at its second key, and one of two splits at its fourth.
const GROWS_AT: usize = 1;
const SPLITS_AT: usize = 3;

/// What key number `n` counts in. Not `powi`, to which Miri adds a random error.
fn unit(n: usize) -> f32 {
    (1 << (4 * n)) as f32
}

struct Fixture {
    engine: Engine,
    table: Arc<TableHandle>,
}

impl Fixture {
    fn new(momentum: f64) -> Self {
        let exec = Exec { workers: Arc::new(Workers::new(1).unwrap()), kernels: Kernels::BASELINE };
        let engine = Engine::new(exec, None, None).unwrap();
        let settings = Settings {
            optimizer: Optimizer::Sgd(Sgd { lr: 1.0, momentum, ..Sgd::default() }),
            ..Settings::default()
        };
        Self { table: engine.create_table("t", 2, settings.into(), false).unwrap(), engine }
    }

    /// Keys of the first stripe that all have the same home bucket, and alternate between a split's halves.
    fn key(&self, n: usize) -> u64 {
        let hash = |key| Hash::new(key, self.table.salt());
        (1..).filter(|&key| hash(key).prefix(2) == n % 2 && hash(key).home(2) == 0).nth(n / 2).unwrap()
    }

    fn add_one(&self, n: usize) {
        let (ids, grads) = ([self.key(n)], [-unit(n); 2]);
        let (keys, grads) =
            (Keys::new(&ids, None, None).unwrap(), Matrix::new("grads", &grads, None, (1, 2)).unwrap());
        self.engine
            .apply(Mutation::Update(vec![Gradients::new(self.table.clone(), keys, grads).unwrap()]))
            .unwrap();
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
        let count = row[0] / unit(n);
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

fn explore(keys: usize, one: fn(&Fixture), other: fn(&Fixture), after: fn(&Fixture)) {
    model(move || {
        let fixture = Arc::new(Fixture::new(0.0));
        (0..keys).for_each(|n| fixture.add_one(n));
        let shared = fixture.clone();
        let thread = spawn(move || one(&shared));
        other(&fixture);
        thread.join().unwrap();
        after(&fixture);
    });
}

#[cfg(miri)]
fn model(body: impl Fn()) {
    body();
}

#[cfg(not(miri))]
fn model(body: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS raises it.
    model.preemption_bound.get_or_insert(1);
    model.max_branches = 20_000;
    model.check(move || {
        crate::util::reset_racy_words();
        spawn(body).join().unwrap();
    });
}

/// Loom's own stacks are too small for the kernels.
#[cfg(not(miri))]
fn spawn(body: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

#[test]
fn a_reader_sees_a_row_before_or_after_an_update() {
    race(1, |t| t.add_one(0), |t| assert!(matches!(t.read(0), Some(1 | 2))), |_| ());
}

#[test]
fn a_row_is_read_with_the_optimizer_state_of_the_same_step() {
    model(|| {
        let fixture = Arc::new(Fixture::new(1.0));
        fixture.add_one(0);
        let shared = fixture.clone();
        let thread = spawn(move || shared.add_one(0));
        let (ids, mut row, mut state) = ([fixture.key(0)], [0.0; 2], [0.0; 2]);
        let (keys, out) = (Keys::new(&ids, None, None).unwrap(), MatrixMut::new("out", &mut row, (1, 2)));
        let lookup = Lookup::new(fixture.table.clone(), keys, Missing::Zeros, out.unwrap()).unwrap();
        let lookup = lookup.with_state(MatrixMut::new("state", &mut state, (1, 2)).unwrap()).unwrap();
        fixture.engine.lookup(vec![lookup]).unwrap();
        assert!([([1.0; 2], [-1.0; 2]), ([3.0; 2], [-2.0; 2])].contains(&(row, state)), "{row:?} {state:?}");
        thread.join().unwrap();
    });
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
fn a_key_stays_found_while_its_segment_grows() {
    race(GROWS_AT, |t| t.add_one(GROWS_AT), |t| assert_eq!(t.read(0), Some(1)), |_| ());
}

#[test]
#[cfg_attr(not(miri), ignore = "it takes minutes, so `make test-slow` runs it")]
fn keys_that_move_stay_found_while_their_segment_splits() {
    let split = |t: &Fixture| t.add_one(SPLITS_AT);
    race(SPLITS_AT, split, |t| assert_eq!(t.read(1), Some(1)), |_| ());
    race(SPLITS_AT, split, |t| assert_eq!(t.read(2), Some(1)), |_| ());
}

#[test]
fn a_new_row_is_not_seen_before_it_is_filled() {
    race(0, |t| t.add_one(0), |t| assert!(matches!(t.read(0), None | Some(1))), |_| ());
}

#[test]
fn an_update_is_not_lost_to_a_split() {
    let after = |t: &Fixture| assert_eq!((t.read(1), t.rows()), (Some(2), 4));
    race(SPLITS_AT, |t| t.add_one(SPLITS_AT), |t| t.add_one(1), after);
}

/// What only a store with a directory does to its rows: loading, copying for a checkpoint, and moving.
#[test]
#[cfg(miri)]
#[allow(unsafe_code)]
fn rows_are_loaded_copied_beside_a_writer_and_moved() {
    use crate::memtable::{MemTable, RowState, SlotState};
    use crate::schema::Address;
    use crate::util::{Budget, Charge};

    let layout = Description::new(
        "t",
        2,
        Settings { optimizer: Optimizer::Adam(Adam::default()), ..Settings::default() },
    )
    .layout();
    let mut table = MemTable::new(layout, 1, Charge::new(Arc::new(Budget::new(None))), true, true).unwrap();
    let content = |key: u64, byte: u8| [&key.to_le_bytes()[..], &[byte; 24]].concat();
    let contents = Vec::from_iter((0..20).map(|key| content(key, key as u8)));
    let records = Vec::from_iter(contents.iter().zip(0..).map(|(it, at)| (Address::new(1, at), &it[..])));
    // SAFETY: nothing else has the table.
    assert_eq!(unsafe { table.load(&records, false) }, Ok(None));
    let copy = |table: &MemTable, key| {
        let mut copy = vec![0; layout.content_bytes()];
        table.copy_record(table.slot_of(key).unwrap(), &mut copy);
        copy
    };
    std::thread::scope(|scope| {
        scope.spawn(|| table.lock(19).unwrap().set(Kernels::BASELINE, &[99; 8], &[99; 16]));
        assert!(copy(&table, 19)[8..].iter().all(|byte| [19, 99].contains(byte)));
    });

    assert_eq!(table.remove(&Vec::from_iter(0..15)), 15);
    table.shrink(&table.slots_to_move()).unwrap();
    assert_eq!(table.slot_count(), 5);
    for key in 15..20 {
        assert_eq!(copy(&table, key), content(key, if key == 19 { 99 } else { key as u8 }));
        assert!(
            table.meta(table.slot_of(key).unwrap()).state()
                == RowState::new(SlotState::Clean, Address::new(1, key as u32))
        );
    }
}
