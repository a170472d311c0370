//! The log, through a crash, a power loss or a failed write at every moment of a store's life.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use recore_common::{Error, Result, Status};
use recore_engine::*;
use serde_json::json;

use crate::fake_disk::FakeDisk;
use crate::faults::again;
use crate::{checkpoint, exec, keys, noise, scramble};

const WIDTH: usize = 5;

/// Each table's description, and each key's row and state.
pub type Whole = Vec<(Description, BTreeMap<u64, Vec<u32>>)>;

pub fn options(disk: &FakeDisk, sync: SyncMode) -> DirectoryOptions {
    let log = Some(LogOptions { sync, max_bytes: Some(100_000) });
    DirectoryOptions { log, ..DirectoryOptions::new(disk.shared()) }
}

pub fn open(options: DirectoryOptions) -> Result<Engine> {
    Engine::new(exec(1, Kernels::best()), None, Some(options))
}

pub fn whole(engine: &Engine) -> Whole {
    let of_table = |table: Arc<TableHandle>| {
        let (width, state_width) = (table.width(), table.state_width());
        let (mut ids, mut rows, mut state) =
            (vec![0; 999], vec![0.0; 999 * width], vec![0.0; 999 * state_width]);
        let count = Scan::new(table.clone()).next(engine, &mut ids, &mut rows, Some(&mut state)).unwrap();
        let row =
            |at: usize| rows[at * width..][..width].iter().chain(&state[at * state_width..][..state_width]);
        let rows = (0..count).map(|at| (ids[at], row(at).map(|it| it.to_bits()).collect()));
        (engine.describe(&table).unwrap(), rows.collect())
    };
    engine.tables().all().into_iter().map(of_table).collect()
}

fn settings(name: &str) -> Settings {
    let (optimizer, nonfinite) = (Optimizer::Adam(Adam::default()), NonFinite::Skip);
    match name {
        "plain" => Settings { optimizer, nonfinite, ..Settings::default() },
        _ => Settings {
            admit_after: 2,
            ttl_steps: Some(4),
            max_rows: Some(20),
            dtype: DType::Bf16,
            ..Settings::default()
        },
    }
}

/// One call that depends only on `number` and the store. Every 16 have each kind of mutation.
pub fn mutate(engine: &Engine, number: u64, count: usize) -> Result<()> {
    let name = ["plain", "aging"][(scramble(number, 1) >> 63) as usize];
    let Some(table) = engine.tables().get(name) else {
        return engine.create_table(name, WIDTH, settings(name).into(), false).map(drop);
    };
    let ids = Vec::from_iter((0..count as u64).map(|at| (scramble(at, number) >> 32) % 60));
    let values = noise(number, count * (3 * WIDTH + 1));
    let matrix = |rows: usize, width: usize| {
        Matrix::new("rows", &values[..rows * (width + 1)], Some(width + 1), (rows, width)).unwrap()
    };
    let offsets = [0, 1, 1, count as i64];
    let bags =
        Bags { offsets: offsets[..].into(), weights: Some(values[..count].into()), pooling: Pooling::Mean };
    let bagged = Gradients::new(table.clone(), Keys::new(&ids, Some(bags), Some(ids[1]))?, matrix(3, WIDTH))?;
    let plain = Gradients::new(table.clone(), keys(&ids), matrix(count, WIDTH))?;
    let (tables, fields) =
        ([table.clone()], json!({"dtype": if number % 32 < 16 { "f16" } else { "f32" }, "lr": 0.25}));
    let mutation = match number % 16 {
        0..=2 => Mutation::Update(vec![plain]),
        3 | 4 => Mutation::Update(vec![bagged.at_rate(0.125)?, plain]),
        5 | 6 => {
            let state = (number % 16 == 5).then(|| matrix(count, table.state_width()));
            Mutation::Write(vec![Write::new(table.clone(), keys(&ids), matrix(count, WIDTH), state)?])
        }
        7 | 8 => {
            let scale = if name == "plain" && number % 16 == 8 { f32::NAN } else { 0.5 };
            discard_pending(&tables)?;
            accumulate(engine.exec(), vec![bagged.scaled(scale), plain], true)?;
            Mutation::Step { tables: &tables, keeps: false }
        }
        9 => Mutation::Delete(&table, &ids[..count / 2]),
        10 => Mutation::SetRate(&table, 1.0 / number as f64),
        11 => Mutation::SetSteps(&table, table.steps() + 2),
        12 => Mutation::SkipStep(&table),
        13 => Mutation::Configure(&table, SchemaEdit::Set(fields.as_object().unwrap())),
        14 if number % 32 == 14 => Mutation::Clear(&table),
        14 => Mutation::DropTable(name),
        _ => Mutation::Update(vec![bagged]),
    };
    engine.apply(mutation).map(drop)
}

/// What a store may open as, oldest first. A crash of its process may lose nothing before `acknowledged`.
#[derive(Default)]
struct Allowed {
    states: Vec<Whole>,
    acknowledged: usize,
}

type Shared = Arc<Mutex<Allowed>>;

fn assert_reopens(disk: &FakeDisk, seed: u64, allowed: &Shared) {
    let after = disk.after_power_loss(seed);
    let store =
        open(options(&after, SyncMode::Second)).unwrap_or_else(|cause| panic!("seed {seed}: {cause}"));
    let (found, allowed) = (whole(&store), allowed.lock().unwrap());
    // Seed 2 keeps all that was written.
    let first = if seed == 2 { allowed.acknowledged } else { 0 };
    assert!(allowed.states[first..].contains(&found), "seed {seed}: it is none of {}", allowed.states.len());
    // What was dropped must not come back after later frames.
    if seed > 2 {
        mutate(&store, 6, 4).unwrap();
        assert!(
            whole(&open(options(&after.after_power_loss(2), SyncMode::Second)).unwrap()) == whole(&store)
        );
    }
}

/// A store that is changed, saved, checkpointed, rolled back, killed and closed, beside a twin without a disk.
struct Life {
    disk: FakeDisk,
    sync: SyncMode,
    store: Engine,
    twin: Engine,
    allowed: Shared,
    refusals: u64,
}

fn in_memory(calls: std::ops::Range<u64>) -> Engine {
    let twin = Engine::new(exec(1, Kernels::best()), None, None).unwrap();
    calls.for_each(|number| mutate(&twin, number, size(number)).unwrap());
    twin
}

/// Some are large enough to end a file.
fn size(number: u64) -> usize {
    if number % 16 == 6 { 2500 } else { 30 }
}

impl Life {
    fn acknowledge(&self, is_synced: bool) {
        let allowed = &mut *self.allowed.lock().unwrap();
        let lost = if is_synced { allowed.states.len() - 1 } else { 0 };
        allowed.states.drain(..lost);
        allowed.acknowledged = allowed.states.len() - 1;
    }

    fn change(&mut self, number: u64) {
        mutate(&self.twin, number, size(number)).unwrap();
        self.allowed.lock().unwrap().states.push(whole(&self.twin));
        let (directory, before) = (self.store.directory().unwrap(), whole(&self.store));
        let save = |refusals: &mut u64| again(refusals, || directory.save_if_due());
        loop {
            match mutate(&self.store, number, size(number)) {
                Ok(()) => break,
                Err(Error { status: Status::Incomplete, .. }) => break save(&mut self.refusals),
                Err(Error { status: Status::Disk, .. }) if self.refusals < 30 => self.refusals += 1,
                Err(cause) => panic!("{cause:?}"),
            }
            assert!(whole(&self.store) == before, "a refused call changed the store");
            save(&mut self.refusals);
        }
        self.acknowledge(self.sync == SyncMode::Always);
        if number.is_multiple_of(7) && directory.log().sync().is_ok() {
            self.acknowledge(true);
        }
        save(&mut self.refusals);
        assert!(whole(&self.store) == whole(&self.twin));
    }

    fn reopen(&mut self) {
        self.store = again(&mut self.refusals, || open(options(&self.disk, self.sync)));
        assert!(whole(&self.store) == whole(&self.twin));
    }

    /// Returns how many calls were refused.
    fn live(disk: &FakeDisk, sync: SyncMode, allowed: &Shared) -> u64 {
        let (mut refusals, twin) = (0, in_memory(0..0));
        let store = again(&mut refusals, || open(options(disk, sync)));
        let mut life = Self { disk: disk.clone(), sync, store, twin, allowed: allowed.clone(), refusals };
        (0..12).for_each(|number| life.change(number));
        let label = Label::new(Some("first"), None).unwrap();
        again(&mut life.refusals, || checkpoint(&life.store, label.clone()));
        life.acknowledge(true);
        (12..42).for_each(|number| life.change(number));
        let directory = life.store.directory().unwrap();
        assert!(directory.stats().log.unwrap().saves > 0);
        assert_eq!(directory.catalog().unwrap().checkpoints.len(), 1);
        life.store.close(false).unwrap();
        life.reopen();
        (42..48).for_each(|number| life.change(number));

        life.twin = in_memory(0..12);
        allowed.lock().unwrap().states.push(whole(&life.twin));
        again(&mut life.refusals, || life.store.directory().unwrap().roll_back("first"));
        life.acknowledge(true);
        (48..52).for_each(|number| life.change(number));
        again(&mut life.refusals, || life.store.close(true));
        life.acknowledge(true);
        life.reopen();
        life.refusals
    }
}

fn nothing_yet() -> Shared {
    Arc::new(Mutex::new(Allowed { states: vec![Whole::new()], acknowledged: 0 }))
}

#[test]
fn a_power_loss_at_any_write_loses_only_what_was_not_synced() {
    for sync in [SyncMode::Always, SyncMode::Second] {
        let (disk, allowed, moments) = (FakeDisk::default(), nothing_yet(), Arc::new(AtomicU64::new(0)));
        let (states, count) = (allowed.clone(), moments.clone());
        disk.set_hook(move |disk| {
            let moment = count.fetch_add(1, Relaxed);
            [0, 1, 2, 3 + 2 * moment, 4 + 2 * moment]
                .into_iter()
                .for_each(|seed| assert_reopens(disk, seed, &states));
            Ok(())
        });
        assert_eq!(Life::live(&disk, sync, &allowed), 0);
        assert!(moments.load(Relaxed) > 200);
        assert!(
            disk.files().keys().all(|name| !name.ends_with(".log")),
            "a store that was closed has no log"
        );
    }
}

#[test]
fn a_failed_write_or_sync_at_any_moment_loses_nothing() {
    let mut refusals = 0;
    for first in 0.. {
        let (disk, allowed, moments) = (FakeDisk::default(), nothing_yet(), Arc::new(AtomicU64::new(0)));
        let (failing, states, count) = (first..first + 1 + first % 3, allowed.clone(), moments.clone());
        disk.set_hook(move |disk| {
            let moment = count.fetch_add(1, Relaxed);
            if (failing.end..failing.end + 24).step_by(6).any(|after| after == moment) {
                assert_reopens(disk, moment % 4, &states);
            }
            let kind = if first % 2 == 0 { ErrorKind::StorageFull } else { ErrorKind::Other };
            if failing.contains(&moment) { Err(kind.into()) } else { Ok(()) }
        });
        refusals += Life::live(&disk, SyncMode::Always, &allowed);
        if moments.load(Relaxed) <= first {
            break;
        }
    }
    assert!(refusals > 100);
}

#[test]
fn a_full_disk_refuses_a_change_but_lets_rows_be_deleted() {
    let disk = FakeDisk::default().with_capacity(4 << 20);
    let store = open(options(&disk, SyncMode::Second)).unwrap();
    (0..8).for_each(|number| mutate(&store, number, 2500).unwrap());
    checkpoint(&store, Label::default()).unwrap();
    disk.fill_with("ballast");
    let mut before = whole(&store);
    let cause = (0..).find_map(|_| mutate(&store, 6, 2500).map(|()| before = whole(&store)).err()).unwrap();
    assert!(cause.status == Status::Disk && cause.message.contains("free some space"), "{cause:?}");
    assert!(whole(&store) == before);
    store.apply(Mutation::DropTable("plain")).unwrap();
    disk.remove("ballast").unwrap();
    (0..8).for_each(|number| mutate(&store, number, 2500).unwrap());
    assert!(whole(&open(options(&disk.after_power_loss(2), SyncMode::Second)).unwrap()) == whole(&store));
}

#[test]
fn calls_that_overlap_replay_to_the_same_rows_and_share_their_syncs() {
    let (disk, operations) = (FakeDisk::default(), Arc::new(AtomicU64::new(0)));
    let store = open(options(&disk, SyncMode::Always)).unwrap();
    for name in ["plain", "aging"] {
        store.create_table(name, WIDTH, settings(name).into(), false).unwrap();
    }
    let count = operations.clone();
    disk.set_sync_hook(move || {
        count.fetch_add(1, Relaxed);
        std::thread::sleep(Duration::from_millis(3));
    });
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let store = &store;
            scope.spawn(move || {
                (0..30).for_each(|at| mutate(store, 16 * (30 * thread + at) + at % 7, 30).unwrap())
            });
        }
    });
    assert!(operations.load(Relaxed) < 8 * 30 * 3 / 4, "{operations:?} syncs");
    assert!(whole(&open(options(&disk.after_power_loss(0), SyncMode::Second)).unwrap()) == whole(&store));
}

#[test]
fn a_call_waits_once_a_change_has_been_unsynced_for_a_second() {
    let disk = FakeDisk::default();
    let store = open(options(&disk, SyncMode::Second)).unwrap();
    let after_power_loss = || whole(&open(options(&disk.after_power_loss(0), SyncMode::Second)).unwrap());
    mutate(&store, 0, 30).unwrap();
    assert!(after_power_loss() != whole(&store));
    std::thread::sleep(Duration::from_millis(1010));
    mutate(&store, 1, 30).unwrap();
    assert!(after_power_loss() == whole(&store));
}

#[derive(Default)]
struct Notes(Mutex<Vec<u8>>);

impl LogOwner for Notes {
    fn snapshot(&self) -> Vec<u8> {
        Vec::new()
    }

    fn replay(&self, note: &[u8]) -> Result<()> {
        self.0.lock().unwrap().extend(note);
        Ok(())
    }

    fn between_transactions(&self, _: &mut dyn FnMut(&dyn Fn()) -> Result<()>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_transaction_is_replayed_with_its_note_or_not_at_all() {
    let reopen = |disk: &FakeDisk| {
        let notes = Arc::new(Notes::default());
        let store = open(DirectoryOptions { server: Some(notes.clone()), ..options(disk, SyncMode::Second) });
        (store.unwrap(), notes.0.lock().unwrap().clone())
    };
    let (disk, crashes) = (FakeDisk::default(), Arc::new(Mutex::new(Vec::new())));
    let (store, copies) = (reopen(&disk).0, crashes.clone());
    disk.set_hook(move |disk| {
        copies.lock().unwrap().push(disk.after_power_loss(2));
        Ok(())
    });
    let transact = |store: &Engine, at: u64| {
        let run = || (3 * at..3 * at + 3).try_for_each(|number| mutate(store, number, size(number)));
        store.transact(run, |_| vec![at as u8]).unwrap()
    };
    (0..4).for_each(|at| transact(&store, at));
    for disk in crashes.lock().unwrap().iter() {
        let (store, notes) = reopen(disk);
        let count = notes.len() as u64;
        assert!(whole(&store) == whole(&in_memory(0..3 * count)));
        // A commit of nothing must not take in what the crash left open.
        store.transact(|| Ok(()), |_| vec![9]).unwrap();
        transact(&store, count);
        assert!(whole(&reopen(&disk.after_power_loss(2)).0) == whole(&in_memory(0..3 * count + 3)));
    }
}

#[test]
fn once_a_sync_has_failed_a_transaction_is_refused_and_does_not_pass_for_applied() {
    let disk = FakeDisk::default();
    let owner: Arc<dyn LogOwner> = Arc::new(Notes::default());
    let store = open(DirectoryOptions { server: Some(owner), ..options(&disk, SyncMode::Always) }).unwrap();
    let status =
        |number| store.transact(|| mutate(&store, number, 30), |_| Vec::new()).err().map(|it| it.status);
    assert_eq!(status(0), None);
    disk.set_hook(|_| Err(ErrorKind::Other.into()));
    assert_eq!([status(1), status(2)], [Some(Status::Incomplete), Some(Status::Disk)]);
}

#[test]
fn a_log_is_replayed_by_any_writer_and_ends_only_when_the_store_goes_on_without_it() {
    let disk = FakeDisk::default();
    let store = open(options(&disk, SyncMode::Second)).unwrap();
    (0..4).for_each(|number| mutate(&store, number, 30).unwrap());
    let (first, saved) = (checkpoint(&store, Label::default()).unwrap(), whole(&store));
    (4..9).for_each(|number| {
        mutate(&store, number, 2500).and(store.directory().unwrap().save_if_due()).unwrap()
    });
    let (logged, disk) = (whole(&store), disk.after_power_loss(2));
    let plain = |disk: &FakeDisk| open(DirectoryOptions::new(disk.shared())).unwrap();
    let at_first = |disk: &FakeDisk| {
        open(DirectoryOptions { checkpoint: Some(first.id.to_string()), ..options(disk, SyncMode::Second) })
            .unwrap()
    };
    assert!(CheckpointReader::has_logged_changes(disk.shared()));
    assert!(whole(&open(crate::reader(disk.shared())).unwrap()) == saved);
    at_first(&disk).close(true).unwrap();
    plain(&disk).close(false).unwrap();

    let other = disk.after_power_loss(2);
    let store = plain(&disk);
    assert!(whole(&store) == logged);
    assert_eq!(store.directory().unwrap().current().unwrap().map(|it| it.uid), Some(first.uid.clone()));
    store.close(true).unwrap();
    assert!(whole(&open(crate::reader(disk.shared())).unwrap()) == logged);
    assert!(!CheckpointReader::has_logged_changes(disk.shared()));

    let store = at_first(&other);
    mutate(&store, 6, 30).unwrap();
    assert!(whole(&plain(&other.after_power_loss(2))) == whole(&store));
}
