//! Real threads that read, train, delete and scan while the index grows.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use recore_engine::*;

use crate::fake_disk::FakeDisk;
use crate::{Fixture, keys, noise, reader, scramble};

const WIDTH: usize = 64;
const HOT: u64 = 300;
const STEPS: u64 = 150;
const TRAINERS: u64 = 3;
const CHURNED: std::ops::Range<u64> = 1000..1300;

fn assert_whole(rows: &[f32]) {
    for row in rows.chunks(WIDTH) {
        assert!(row.iter().all(|&value| value == row[0]), "half a row: {row:?}");
    }
}

fn train(table: &Fixture, trainer: u64, new_a_step: u64) {
    for step in 0..STEPS {
        let new = (0..new_a_step).map(|n| scramble(n + 1, 1 + step * TRAINERS + trainer));
        let ids: Vec<u64> = (0..HOT).chain(new).collect();
        table.update(keys(&ids), &vec![-1.0; ids.len() * WIDTH]);
    }
}

const SGD: Optimizer = Optimizer::Sgd(Sgd {
    lr: 1.0,
    weight_decay: 0.0,
    momentum: 0.0,
    dampening: 0.0,
    nesterov: false,
    keras: false,
});

#[test]
fn no_row_is_torn_and_no_update_is_lost() {
    race(&Fixture::new(2, Kernels::best(), WIDTH, SGD, Init::default()), 1500, || {});
}

#[test]
fn rows_stay_whole_while_their_keys_turn_dense_and_back() {
    let table = Fixture::new(2, Kernels::best(), WIDTH, SGD, Init::default());
    let mut bounds = [HOT, 0, HOT / 2].into_iter().cycle();
    race(&table, 5, || table.set_dense_keys(bounds.next().unwrap()));
}

/// Each checkpoint holds some whole number of steps: all that they did, and nothing of any other.
#[test]
fn checkpoints_evictions_and_compaction_go_on_beside_calls() {
    for (memory, index_on_ssd, new_a_step) in
        [(None, false, 300), (Some(6 << 20), false, 300), (Some(200_000), true, 40)]
    {
        let (folder, settings) =
            (tempfile::tempdir().unwrap(), Settings { optimizer: SGD, ..Settings::default() });
        let disk = LocalDisk::new(folder.path());
        let open = |directory| {
            Fixture::open(DirectoryOptions { index_on_ssd, ..directory }, memory, 2, WIDTH, settings).unwrap()
        };
        let table = open(DirectoryOptions::new(disk.clone()));
        table.write(keys(&Vec::from_iter(0..HOT)), &[0.0; HOT as usize * WIDTH]);
        table.checkpoint().unwrap();
        let follower = Fixture::open(reader(disk.clone()), None, 1, WIDTH, settings).unwrap();
        race(&table, new_a_step, || {
            table.checkpoint().unwrap();
            table.engine.directory().unwrap().compact_round().unwrap();
            assert_eq!(follower.engine.directory().unwrap().refresh(), Ok(true));
            assert_steps(&follower, follower.table.steps(), new_a_step);
        });
        table.engine.close(true).unwrap();
        assert_steps(&open(DirectoryOptions::new(disk.clone())), TRAINERS * STEPS, new_a_step);
    }
}

fn assert_steps(table: &Fixture, steps: u64, new_a_step: u64) {
    let mut rows = table.scan(10_000);
    rows.retain(|key, _| !CHURNED.contains(key));
    assert_eq!(rows.len() as u64, HOT + steps * new_a_step);
    for (key, row) in rows {
        assert_eq!(row, [if key < HOT { steps as f32 } else { 1.0 }; WIDTH], "key {key}");
    }
}

fn race(table: &Fixture, new_a_step: u64, mut meanwhile: impl FnMut() + Send) {
    let hot: Vec<u64> = (0..HOT).collect();
    let churned: Vec<u64> = CHURNED.collect();
    let churned_rows: Vec<f32> = churned.iter().flat_map(|&key| [-(key as f32); WIDTH]).collect();
    table.write(keys(&hot), &[0.0; HOT as usize * WIDTH]);
    let trained = AtomicBool::new(false);
    let until_trained = |work: &mut dyn FnMut()| {
        while !trained.load(Relaxed) {
            work();
        }
    };

    thread::scope(|scope| {
        scope.spawn(|| {
            let mut before = table.lookup(keys(&hot));
            until_trained(&mut || {
                let now = table.lookup(keys(&hot));
                assert_whole(&now);
                assert!(now.iter().zip(&before).all(|(now, before)| now >= before), "a row went back");
                before = now;
                let bags =
                    Bags { offsets: vec![0, 0, 7, 290, 300].into(), weights: None, pooling: Pooling::Sum };
                assert_whole(&table.lookup(Keys::new(&hot, Some(bags), None).unwrap()));
                let rows = table.lookup(keys(&churned));
                assert_whole(&rows);
                assert!(
                    rows.iter().zip(&churned_rows).all(|(&got, &own)| got == own || got == 0.0),
                    "another's row"
                );
            });
        });
        scope.spawn(|| {
            until_trained(&mut || {
                table.write(keys(&churned), &churned_rows);
                assert_eq!(
                    table.engine.apply(Mutation::Delete(&table.table, &churned)).map(|it| it.count),
                    Ok(300)
                );
            });
        });
        scope.spawn(|| {
            until_trained(&mut || {
                let scanned = table.scan(500);
                assert!(hot.iter().all(|key| scanned.contains_key(key)), "a scan missed a row");
                scanned.values().for_each(|row| assert_whole(row));
            });
        });
        scope.spawn(|| until_trained(&mut meanwhile));
        let trainers: Vec<_> =
            (0..TRAINERS).map(|trainer| scope.spawn(move || train(table, trainer, new_a_step))).collect();
        let results: Vec<_> = trainers.into_iter().map(|trainer| trainer.join()).collect();
        trained.store(true, Relaxed);
        results.into_iter().for_each(|result| result.unwrap());
    });

    assert_steps(table, TRAINERS * STEPS, new_a_step);
    assert_eq!(table.stats().rows, HOT + TRAINERS * STEPS * new_a_step);
}

/// The checkpoint has written its first batch when eviction empties those slots, and moves the last rows there.
#[test]
fn a_checkpoint_misses_no_row_that_moves_behind_it() {
    let (disk, width, ids) = (FakeDisk::default(), 4096, Vec::from_iter(0..700));
    let open = |directory| Fixture::open(directory, Some(10 << 20), 1, width, Settings::default()).unwrap();
    let (store, rows) = (open(DirectoryOptions::new(disk.shared())), noise(1, 700 * width));
    store.write(keys(&ids[..600]), &rows[..600 * width]);
    store.lookup(keys(&ids[100..600]));
    let (writes, first_write) = channel();
    disk.set_hook(move |_| {
        if writes.send(()).is_ok() {
            thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| store.checkpoint().unwrap());
        first_write.recv().unwrap();
        drop(first_write);
        let other = store.engine.create_table("other", width, Settings::default().into(), false).unwrap();
        let new = store.matrix(&keys(&ids[600..]), &rows[600 * width..]);
        store
            .engine
            .apply(Mutation::Write(vec![Write::new(other, keys(&ids[600..]), new, None).unwrap()]))
            .unwrap();
    });
    assert!(store.stats().rows_in_memory < 590);
    assert!(open(reader(disk.shared())).lookup(keys(&ids[..600])) == rows[..600 * width]);
}

/// `make test-races` runs it to see that ThreadSanitizer is at work.
#[test]
#[cfg(thread_sanitizer)]
#[ignore = "it races on purpose"]
#[allow(unsafe_code)]
fn canary() {
    static mut COUNT: u64 = 0;
    // SAFETY: none.
    let race = || unsafe { COUNT += 1 };
    thread::scope(|scope| _ = [scope.spawn(race), scope.spawn(race)]);
}
