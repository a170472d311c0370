//! Random sequences of calls, against a plain map: in memory, with checkpoints, and with cold rows.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use recore_engine::*;

use crate::map::{Batch, INITIAL, Map, Sums};
use crate::{Fixture, exec, keys, noise, reader, scramble};

const KEEP: usize = 3;

#[derive(Clone, Debug)]
enum Op {
    Read(Batch),
    Write(Batch),
    Update(Batch),
    Accumulate(Batch),
    Delete(Batch),
    Prefetch(Batch),
    Step,
    Discard,
    SetLr(f32),
    Scan(usize),
    Clear,
    /// A read, and then a step with the same keys.
    Train(Batch),
    DenseKeys(u64),
}

#[derive(Clone, Debug)]
enum Event {
    Call(Op),
    /// The calls come after its instant, and before it has written anything.
    Checkpoint(Vec<Op>),
    Reopen {
        saves: bool,
    },
    RollBack(usize),
    CompactALittle,
    Compact,
    Follow,
}

fn batch() -> impl Strategy<Value = Batch> {
    let size = prop_oneof![6 => 0..40usize, 1 => 200..600usize, 2 => 4000..7000usize];
    let keys = prop::sample::select(vec![3u64, 60, 3000, 3000]);
    (size, keys, 0..700usize, any::<[bool; 4]>(), any::<u64>()).prop_map(|(size, keys, bags, flags, seed)| {
        // Around zero, so that 0 and the largest keys come up.
        let ids =
            (0..size as u64).map(|at| ((scramble(at, seed) >> 32) % keys).wrapping_sub(keys / 2)).collect();
        let cuts =
            (0..(bags % (size + 3)) as u64).map(|at| (scramble(at, !seed) >> 32) as i64 % (size as i64 + 1));
        let mut offsets: Vec<i64> = cuts.chain([0, size as i64]).collect();
        offsets.sort_unstable();
        Batch {
            ids,
            offsets: flags[0].then_some(offsets),
            weights: flags[1].then(|| noise(seed + 1, size)),
            pooling: if flags[2] { Pooling::Mean } else { Pooling::Sum },
            padding: flags[3].then_some(0),
            seed,
        }
    })
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        12 => batch().prop_map(Op::Read),
        8 => batch().prop_map(Op::Write),
        10 => batch().prop_map(Op::Update),
        6 => batch().prop_map(Op::Accumulate),
        6 => batch().prop_map(Op::Delete),
        2 => batch().prop_map(Op::Prefetch),
        5 => Just(Op::Step),
        1 => Just(Op::Discard),
        2 => (0.0..1.0f32).prop_map(Op::SetLr),
        2 => (1..300usize).prop_map(Op::Scan),
        1 => Just(Op::Clear),
        8 => batch().prop_map(Op::Train),
        6 => prop::sample::select(vec![0, 20, 1000, 1500, 1 << 40]).prop_map(Op::DenseKeys),
    ]
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        24 => op().prop_map(Event::Call),
        5 => prop::collection::vec(op(), 0..5).prop_map(Event::Checkpoint),
        2 => any::<bool>().prop_map(|saves| Event::Reopen { saves }),
        1 => (0..KEEP).prop_map(Event::RollBack),
        2 => Just(Event::CompactALittle),
        1 => Just(Event::Compact),
        2 => Just(Event::Follow),
    ]
}

fn settings() -> impl Strategy<Value = Settings> {
    let dtype = prop::sample::select(vec![DType::F32, DType::F32, DType::F16, DType::Bf16, DType::Int8]);
    let max_rows = prop::option::weighted(0.35, prop::sample::select(vec![5, 100, 2500]));
    let choices = (
        dtype,
        prop::sample::select(vec![1, 1, 3]),
        prop::option::weighted(0.35, 1..8u64),
        max_rows,
        any::<bool>(),
    );
    choices.prop_map(|(dtype, admit_after, ttl_steps, max_rows, is_lfu)| Settings {
        optimizer: match dtype {
            DType::Int8 => Optimizer::Sgd(Sgd { lr: 0.5, ..Sgd::default() }),
            _ => Optimizer::Adagrad(Adagrad { lr: 0.5, ..Adagrad::default() }),
        },
        init: Init::Constant { value: INITIAL.into() },
        dtype,
        admit_after,
        ttl_steps,
        max_rows,
        evict: if is_lfu { Evict::Lfu } else { Evict::Lru },
        ..Settings::default()
    })
}

fn apply(op: &Op, real: &Fixture, map: &mut Map) {
    let (width, tables) = (map.width, [real.table.clone()]);
    let grads_for = |batch: &Batch| noise(batch.seed, batch.keys().rows() * width);
    match op {
        Op::Update(_) | Op::Accumulate(_) if map.settings.dtype == DType::Int8 => {}
        Op::Train(batch) => {
            [Op::Read(batch.clone()), Op::Update(batch.clone())].iter().for_each(|op| apply(op, real, map))
        }
        &Op::DenseKeys(bound) => real.set_dense_keys(bound),
        Op::Read(batch) => assert!(real.lookup(batch.keys()) == map.read(batch)),
        Op::Write(batch) => {
            let rows = noise(batch.seed, batch.ids.len() * width);
            real.write(keys(&batch.ids), &rows);
            map.write(&batch.ids, &rows);
        }
        Op::Update(batch) => {
            real.update(batch.keys(), &grads_for(batch));
            let mut sums = Sums::new();
            map.gather(&mut sums, batch, &grads_for(batch));
            map.step(sums);
        }
        Op::Accumulate(batch) => {
            accumulate(real.engine.exec(), real.gradients(batch.keys(), &grads_for(batch)), false).unwrap();
            let mut sums = std::mem::take(&mut map.gathered);
            map.gather(&mut sums, batch, &grads_for(batch));
            let largest =
                sums.values().flat_map(|it| &it.0).fold(0.0, |largest, value| value.abs().max(largest));
            assert_eq!(pending_norm(real.engine.exec(), &tables, f64::INFINITY), Ok(largest.into()));
            map.gathered = sums;
        }
        Op::Delete(batch) => {
            let mut found = vec![9; batch.ids.len()];
            real.engine.contains(&real.table, &batch.ids, &mut found).unwrap();
            assert!(batch.ids.iter().zip(found).all(|(&key, found)| u8::from(map.contains(key)) == found));
            assert_eq!(
                real.engine.apply(Mutation::Delete(&real.table, &batch.ids)).map(|it| it.count),
                Ok(map.delete(&batch.ids))
            );
        }
        Op::Prefetch(batch) => real.engine.prefetch(&real.table, &batch.ids).unwrap(),
        Op::Step => {
            real.engine.apply(Mutation::Step { tables: &tables, keeps: false }).unwrap();
            let sums = std::mem::take(&mut map.gathered);
            map.step(sums);
        }
        Op::Discard => {
            discard_pending(&tables).unwrap();
            map.gathered.clear();
        }
        &Op::SetLr(lr) => {
            _ = real.engine.apply(Mutation::SetRate(&real.table, lr.into())).unwrap();
            map.lr = lr;
        }
        &Op::Scan(size) => assert!(real.scan(size) == map.contents()),
        Op::Clear => {
            real.engine.apply(Mutation::Clear(&real.table)).unwrap();
            map.clear();
        }
    }
    let stats = real.stats();
    assert_eq!((stats.rows, stats.steps, stats.dropped), (map.len(), map.steps, map.dropped));
    assert_eq!(real.table.lr(), f64::from(map.lr));
}

/// A store on a real disk, a reader that follows it, and what each of its checkpoints should hold.
struct Stored {
    open: Box<dyn Fn(bool) -> Fixture>,
    real: Fixture,
    follower: Option<Fixture>,
    map: Map,
    saved: Vec<(u64, Map)>,
    misses: u64,
}

impl Stored {
    fn note_checkpoint(&mut self, map: Map) {
        let id = self.real.engine.directory().unwrap().current().unwrap().unwrap().id;
        self.saved.push((id, Map::without_gradients(map)));
    }

    fn at_head(&self) -> Map {
        let head = self.real.engine.directory().unwrap().catalog().unwrap().head;
        self.saved.iter().rfind(|(id, _)| Some(*id) == head).unwrap().1.clone()
    }

    fn apply(&mut self, event: &Event) {
        let engine = &self.real.engine;
        match event {
            Event::Call(op) => return apply(op, &self.real, &mut self.map),
            Event::Checkpoint(ops) => {
                let at_instant = self.map.clone();
                let meanwhile = |_| ops.iter().for_each(|op| apply(op, &self.real, &mut self.map));
                engine.checkpoints().unwrap().take(Label::default(), &mut { meanwhile }).unwrap();
                return self.note_checkpoint(at_instant);
            }
            &Event::Reopen { saves } => {
                self.misses += engine.directory().unwrap().stats().misses;
                engine.close(saves).unwrap();
                self.real = (self.open)(false);
                if saves {
                    self.note_checkpoint(self.map.clone());
                }
                self.map = self.at_head();
            }
            Event::RollBack(back) => {
                let kept = engine.directory().unwrap().catalog().unwrap().checkpoints;
                engine.directory().unwrap().roll_back(&kept[back % kept.len()].id.to_string()).unwrap();
                self.map = self.at_head();
            }
            Event::CompactALittle => _ = engine.directory().unwrap().compact_round().unwrap(),
            Event::Compact => {
                engine.directory().unwrap().compact().unwrap();
                self.note_checkpoint(self.map.clone());
            }
            Event::Follow => {
                let mut head = self.at_head();
                let follower = self.follower.get_or_insert_with(|| (self.open)(true));
                follower.engine.directory().unwrap().refresh().unwrap();
                let ids = head.contents().into_keys().step_by(3).collect();
                let some = Batch {
                    ids,
                    offsets: None,
                    weights: None,
                    pooling: Pooling::Sum,
                    padding: None,
                    seed: 0,
                };
                return [Op::Scan(500), Op::Read(some)].iter().for_each(|op| apply(op, follower, &mut head));
            }
        }
        apply(&Op::Scan(1000), &self.real, &mut self.map);
    }
}

fn for_cases(cases: u32, check: impl Fn(usize, usize, Settings, Vec<Event>)) {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    };
    let width = prop::sample::select(vec![1usize, 3, 16, 21, 64, 130]);
    let inputs = (width, 1..4usize, settings(), prop::collection::vec(event(), 1..50));
    let result = TestRunner::new(config).run(&inputs, |(width, threads, settings, events)| {
        check(width, threads, settings, events);
        Ok(())
    });
    assert!(result.is_ok(), "{:.600}", result.unwrap_err().to_string());
}

#[test]
fn a_table_in_memory_behaves_as_a_map() {
    for_cases(150, |width, threads, settings, events| {
        let engine = Engine::new(exec(threads, Kernels::best()), None, None).unwrap();
        let real =
            Fixture { table: engine.create_table("t", width, settings.into(), false).unwrap(), engine };
        let mut map = Map::new(width, settings, 0.5);
        let ops = events.iter().filter_map(|event| if let Event::Call(op) = event { Some(op) } else { None });
        ops.chain([&Op::Scan(64)]).for_each(|op| apply(op, &real, &mut map));
    });
}

/// `room` is about the rows that fit in memory beside the index. Returns how many cold rows calls named.
fn check_stored(room: Option<u64>, index_on_ssd: bool) -> u64 {
    let misses = std::cell::Cell::new(0);
    for_cases(100, |width, threads, settings, events| {
        let folder = tempfile::tempdir().unwrap();
        let disk = LocalDisk::new(folder.path());
        // About the most that the model's keys take in the cold index, of which a checkpoint may hold a second.
        let ages = u64::from(settings.ttl_steps.is_some()) + u64::from(settings.max_rows.is_some());
        let memory = room
            .map(|rows| rows * (8 * width as u64 + 50) + if index_on_ssd { 0 } else { 80_000 * (1 + ages) });
        let open = Box::new(move |read_only| {
            let directory = if read_only {
                reader(disk.clone())
            } else {
                DirectoryOptions { keep: Some(KEEP as u32), ..DirectoryOptions::new(disk.clone()) }
            };
            Fixture::open(DirectoryOptions { index_on_ssd, ..directory }, memory, threads, width, settings)
                .unwrap()
        });
        let (real, map) = (open(false), Map::new(width, settings, 0.5));
        let mut stored = Stored { open, real, follower: None, map, saved: Vec::new(), misses: 0 };
        let (first, last) = ([Event::Checkpoint(vec![])], [Event::Reopen { saves: true }, Event::Follow]);
        first.iter().chain(&events).chain(&last).for_each(|event| stored.apply(event));
        misses.set(misses.get() + stored.misses);
    });
    misses.get()
}

#[test]
fn a_table_with_checkpoints_behaves_as_a_map() {
    assert_eq!(check_stored(None, false), 0);
}

#[test]
fn a_table_with_cold_rows_behaves_as_a_map() {
    assert!(check_stored(Some(1), false) > 10_000);
}

#[test]
fn a_table_with_its_index_on_ssd_behaves_as_a_map() {
    assert!(check_stored(Some(200), true) > 50_000);
}

#[test]
fn rows_survive_splits_and_deleted_space_is_reused() {
    let real = Fixture::new(2, Kernels::best(), 2, Optimizer::default(), Init::default());
    let row_of = |key: &u64| [(scramble(*key, 1) >> 40) as f32, (scramble(*key, 2) >> 40) as f32];
    let mut bytes = Vec::new();
    for round in 0..3 {
        // Multiples of 1,024 in the first round: they must spread like any others.
        let ids: Vec<u64> =
            (0..700_000).map(|n| if round == 0 { n * 1024 } else { scramble(n, round) }).collect();
        let rows: Vec<f32> = ids.iter().flat_map(row_of).collect();
        real.write(keys(&ids), &rows);
        assert!(real.lookup(keys(&ids)) == rows);
        let scanned = real.scan(10_000);
        assert!(scanned.len() == ids.len() && scanned.iter().all(|(key, row)| *row == row_of(key)));
        bytes.push(real.stats().bytes);
        assert_eq!(
            real.engine.apply(Mutation::Delete(&real.table, &ids)).map(|it| it.count),
            Ok(ids.len() as u64)
        );
    }
    assert!(bytes[0] < 700_000 * (8 + 40) && bytes[2] < bytes[0] * 11 / 10, "{bytes:?}");
}
