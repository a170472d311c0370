//! A power loss, a full disk or a failed write, at every write and sync of one life of a store.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status};
use recore_engine::*;

use crate::fake_disk::FakeDisk;
use crate::map::{Batch, INITIAL, Map, Sums};
use crate::{Contents, Fixture, checkpoint, keys, noise, scramble};

const WIDTH: usize = 16;

fn settings() -> Settings {
    Settings {
        optimizer: Optimizer::Adagrad(Adagrad { lr: 0.5, ..Adagrad::default() }),
        init: Init::Constant { value: INITIAL.into() },
        admit_after: 2,
        ..Settings::default()
    }
}

/// A budget, and whether the index is on SSD.
type Tier = (Option<u64>, bool);
const TIERS: [Tier; 3] = [(None, false), (Some(30_000), false), (Some(30_000), true)];

fn open(disk: &FakeDisk, (memory, index_on_ssd): Tier) -> Result<Fixture> {
    Fixture::open(
        DirectoryOptions { index_on_ssd, ..DirectoryOptions::new(disk.shared()) },
        memory,
        1,
        WIDTH,
        settings(),
    )
}

/// What the store may open as: the last checkpoint that succeeded, and any that were tried since.
type Allowed = Arc<Mutex<Vec<(u64, Contents)>>>;

fn assert_opens_at_a_checkpoint(disk: &FakeDisk, allowed: &Allowed) {
    let store = open(disk, (None, false)).unwrap();
    let found = (store.table.steps(), store.scan(1000));
    assert!(
        allowed.lock().unwrap().contains(&found),
        "it opened at step {} with {} rows",
        found.0,
        found.1.len()
    );
    for checkpoint in store.engine.directory().unwrap().catalog().unwrap().checkpoints {
        assert_eq!(
            store.engine.directory().unwrap().reader(Some(&checkpoint.uid)).unwrap().verify(|_| true, drop),
            []
        );
    }
}

/// A store that is trained, saved, compacted, rolled back and reopened. A call that the disk refuses must
/// change nothing, and is made again.
struct Life {
    store: Fixture,
    map: Map,
    allowed: Allowed,
    refusals: u64,
}

/// Repeats a call that the disk refuses.
pub fn again<T>(refusals: &mut u64, mut call: impl FnMut() -> Result<T>) -> T {
    loop {
        match call() {
            Ok(value) => return value,
            Err(Error { status: Status::Disk, message }) if message.contains("fake") && *refusals < 30 => {
                *refusals += 1
            }
            Err(cause) => panic!("{cause:?}"),
        }
    }
}

fn train(store: &Fixture, map: &mut Map, refusals: &mut u64) {
    let seed = map.steps;
    let ids = |count, salt| (0..count).map(|at| (scramble(at, seed + salt) >> 32) % 500).collect::<Vec<_>>();
    let batch =
        Batch { ids: ids(400, 0), offsets: None, weights: None, pooling: Pooling::Sum, padding: None, seed };
    let (grads, mut sums) = (noise(seed, 400 * WIDTH), Sums::new());
    again(refusals, || store.engine.apply(Mutation::Update(store.gradients(batch.keys(), &grads))).map(drop));
    map.gather(&mut sums, &batch, &grads);
    map.step(sums);
    again(refusals, || store.try_write(keys(&ids(50, 100)), &grads[..50 * WIDTH]));
    map.write(&ids(50, 100), &grads);
    assert_eq!(
        again(refusals, || store
            .engine
            .apply(Mutation::Delete(&store.table, &ids(20, 200)))
            .map(|it| it.count)),
        map.delete(&ids(20, 200))
    );
}

impl Life {
    /// Runs something that makes `map` the head.
    fn commit(&mut self, map: Map, mut call: impl FnMut(&Fixture) -> Result<()>) {
        self.allowed.lock().unwrap().push((map.steps, map.contents()));
        again(&mut self.refusals, || call(&self.store));
        *self.allowed.lock().unwrap() = vec![(map.steps, map.contents())];
    }

    fn checkpoint_while_training(&mut self) {
        loop {
            let at_instant = (self.map.steps, self.map.contents());
            self.allowed.lock().unwrap().push(at_instant.clone());
            let meanwhile = |_| train(&self.store, &mut self.map, &mut self.refusals);
            match self.store.engine.checkpoints().unwrap().take(Label::default(), &mut { meanwhile }) {
                Ok(_) => return *self.allowed.lock().unwrap() = vec![at_instant],
                Err(cause) => assert!(matches!(cause, Error { status: Status::Disk, .. }), "{cause:?}"),
            }
            self.refusals += 1;
        }
    }

    /// Returns how many calls were refused.
    fn live(disk: &FakeDisk, tier: Tier, allowed: &Allowed) -> u64 {
        let mut refusals = 0;
        let store = again(&mut refusals, || open(disk, tier));
        let mut life =
            Self { store, map: Map::new(WIDTH, settings(), 0.5), allowed: allowed.clone(), refusals };
        train(&life.store, &mut life.map, &mut life.refusals);
        let (first, label) = (life.map.clone(), Label::new(Some("first"), None).unwrap());
        life.commit(first.clone(), |store| checkpoint(&store.engine, label.clone()).map(drop));
        let mut compactions = 0;
        for _ in 0..4 {
            life.checkpoint_while_training();
            compactions += u64::from(again(&mut life.refusals, || {
                life.store.engine.directory().unwrap().compact_round()
            }));
        }
        assert!(compactions > 0 || life.refusals > 0);
        life.commit(life.map.clone(), |store| store.engine.directory().unwrap().compact());
        assert!(life.store.scan(1000) == life.map.contents());
        life.commit(first.clone(), |store| store.engine.directory().unwrap().roll_back("first"));
        life.map = first;
        train(&life.store, &mut life.map, &mut life.refusals);
        life.commit(life.map.clone(), |store| store.engine.close(true));
        assert!(again(&mut life.refusals, || open(disk, tier)).scan(1000) == life.map.contents());
        life.refusals
    }
}

fn nothing_yet() -> Allowed {
    Arc::new(Mutex::new(vec![(0, Contents::new())]))
}

#[test]
fn a_power_loss_at_any_moment_leaves_a_complete_checkpoint() {
    for tier in TIERS {
        let (disk, allowed, moments) = (FakeDisk::default(), nothing_yet(), Arc::new(AtomicU64::new(0)));
        let (states, count) = (allowed.clone(), moments.clone());
        disk.set_hook(move |disk| {
            let moment = count.fetch_add(1, Relaxed);
            for seed in [0, 1, 2, 3 + 2 * moment, 4 + 2 * moment] {
                assert_opens_at_a_checkpoint(&disk.after_power_loss(seed), &states);
            }
            Ok(())
        });
        assert_eq!(Life::live(&disk, tier, &allowed), 0);
        assert_opens_at_a_checkpoint(&disk.after_power_loss(0), &allowed);
        assert!(moments.load(Relaxed) > 100);
    }
}

#[test]
fn a_full_disk_or_failed_write_at_any_moment_loses_nothing() {
    for (tier, kind) in
        TIERS.into_iter().flat_map(|tier| [(tier, ErrorKind::StorageFull), (tier, ErrorKind::Other)])
    {
        let mut refusals = 0;
        for first in 0.. {
            let (disk, allowed, moments) = (FakeDisk::default(), nothing_yet(), Arc::new(AtomicU64::new(0)));
            // A fault that lasts for a few operations meets the retries and the clean-up too.
            let (failing, states, count) = (first..first + 1 + first % 3, allowed.clone(), moments.clone());
            disk.set_hook(move |disk| {
                let moment = count.fetch_add(1, Relaxed);
                if (failing.end..failing.end + 12).step_by(4).any(|after| after == moment) {
                    assert_opens_at_a_checkpoint(&disk.after_power_loss(moment % 4), &states);
                }
                if failing.contains(&moment) { Err(kind.into()) } else { Ok(()) }
            });
            refusals += Life::live(&disk, tier, &allowed);
            assert_opens_at_a_checkpoint(&disk.after_power_loss(0), &allowed);
            if moments.load(Relaxed) <= first {
                break;
            }
        }
        assert!(refusals > 100);
    }
}
