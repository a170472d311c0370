//! Calls go on while eviction writes to the disk, and while a prefetch reads from it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::sync::{Mutex, Once};
use std::thread;
use std::time::Duration;

use recore_engine::*;

use crate::fake_disk::FakeDisk;
use crate::{Fixture, keys};

const WIDTH: usize = 64;
const PATIENCE: Duration = Duration::from_secs(20);
const BUDGET: u64 = 1 << 20;

/// While eviction's first write is held up, another thread reads and steps every row, the victims included.
#[test]
fn rows_change_while_eviction_is_writing_them_and_no_change_is_lost() {
    for (ttl_steps, row_bytes) in [(None, 301), (Some(1000), 309)] {
        let optimizer = Optimizer::Sgd(Sgd { lr: 1.0, ..Sgd::default() });
        let (disk, settings) =
            (FakeDisk::default(), Settings { optimizer, ttl_steps, ..Settings::default() });
        let open =
            || Fixture::open(DirectoryOptions::new(disk.shared()), Some(BUDGET), 1, WIDTH, settings).unwrap();
        let add_one = |table: &Fixture, ids: &[u64]| table.update(keys(ids), &vec![-1.0; ids.len() * WIDTH]);
        let (table, ids) = (open(), Vec::from_iter(0..BUDGET / row_bytes - 10));
        add_one(&table, &ids);
        assert_eq!(table.stats().rows_in_memory, ids.len() as u64);
        // A table with a TTL takes its mutations one at a time, so another table goes over the budget.
        let other = table.engine.create_table("other", WIDTH, Settings::default().into(), false).unwrap();

        let ((reached, at_disk), (resume, resumed)) = (channel(), channel());
        let (resumed, once) = (Mutex::new(resumed), Once::new());
        disk.set_hook(move |_| {
            once.call_once(|| {
                reached.send(()).unwrap();
                resumed.lock().unwrap().recv_timeout(PATIENCE).expect("a call waited for the disk");
            });
            Ok(())
        });
        thread::scope(|scope| {
            scope.spawn(|| {
                let (more, rows) = (Vec::from_iter(0..40), [0.0; 40 * WIDTH]);
                let write = Write::new(other, keys(&more), table.matrix(&keys(&more), &rows), None).unwrap();
                table.engine.apply(Mutation::Write(vec![write])).unwrap();
            });
            at_disk.recv_timeout(PATIENCE).unwrap();
            assert!(table.lookup(keys(&ids)).iter().all(|&value| value == 1.0));
            add_one(&table, &ids);
            resume.send(()).unwrap();
        });
        assert!(table.lookup(keys(&ids)).iter().all(|&value| value == 2.0));
        table.engine.close(true).unwrap();
        assert!(open().lookup(keys(&ids)).iter().all(|&value| value == 2.0));
    }
}

/// Expiry goes by old stamps of rows that have been trained since, and must leave their cold entries alone.
#[test]
fn no_row_is_lost_to_a_deletion_that_spares_it_in_the_middle_of_an_eviction() {
    let settings = Settings { ttl_steps: Some(3), ..Settings::default() };
    let options = DirectoryOptions::new(FakeDisk::default().shared());
    let (table, ids) =
        (Fixture::open(options, Some(BUDGET), 1, WIDTH, settings).unwrap(), Vec::from_iter(0..2000));
    let other = table.engine.create_table("other", WIDTH, Settings::default().into(), false).unwrap();
    let (rows, done) = (vec![1.0; ids.len() * WIDTH], AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for first in (0..20_000).step_by(ids.len()).cycle().take_while(|_| !done.load(Relaxed)) {
                let more = Vec::from_iter(first..first + ids.len() as u64);
                let write = Write::new(other.clone(), keys(&more), table.matrix(&keys(&more), &rows), None);
                table.engine.apply(Mutation::Write(vec![write.unwrap()])).unwrap();
            }
        });
        let is_whole = |_| {
            table.write(keys(&ids), &rows);
            table.update(keys(&[]), &[]);
            table.lookup(keys(&ids)) == rows
        };
        let stayed_whole = (0..300).all(is_whole);
        done.store(true, Relaxed);
        assert!(stayed_whole);
    });
}

/// While its first read is held up, half of its rows are deleted, and the others are overwritten and evicted again.
#[test]
fn a_prefetch_brings_back_no_row_that_changed_while_it_was_reading() {
    let (disk, ids, others) = (FakeDisk::default(), Vec::from_iter(0..200), Vec::from_iter(1000..5000));
    let options = DirectoryOptions::new(disk.shared());
    let table = Fixture::open(options, Some(BUDGET), 1, WIDTH, Settings::default()).unwrap();
    let fill = |ids: &[u64], value| table.write(keys(ids), &vec![value; ids.len() * WIDTH]);
    let push_out = || (0..8).for_each(|_| fill(&others, 0.0));
    fill(&ids, 1.0);
    push_out();

    let ((reached, at_disk), (resume, resumed)) = (channel(), channel());
    disk.before_next_read(move || {
        reached.send(()).unwrap();
        resumed.recv_timeout(PATIENCE).expect("a call waited for the prefetch");
    });
    thread::scope(|scope| {
        scope.spawn(|| table.engine.prefetch(&table.table, &ids).unwrap());
        at_disk.recv_timeout(PATIENCE).unwrap();
        table.engine.apply(Mutation::Delete(&table.table, &ids[..100])).unwrap();
        fill(&ids[100..], 2.0);
        push_out();
        resume.send(()).unwrap();
    });
    assert_eq!(table.lookup(keys(&ids)), [[0.0; 100 * WIDTH], [2.0; 100 * WIDTH]].concat());
    assert_eq!(table.stats().rows, 100 + others.len() as u64);
}
