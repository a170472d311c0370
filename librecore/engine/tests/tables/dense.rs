//! Keys that are their own slots, and slots that a step takes from the read before it.

use std::ops::Range;

use recore_engine::*;

use crate::fake_disk::FakeDisk;
use crate::{Fixture, keys, reader, scramble};

const WIDTH: usize = 16;
const ROW_BYTES: u64 = 4 * WIDTH as u64;

fn table(dense_keys: u64) -> Fixture {
    let sgd = Optimizer::Sgd(Sgd { lr: 1.0, ..Sgd::default() });
    let table = Fixture::new(2, Kernels::best(), WIDTH, sgd, Init::default());
    table.set_dense_keys(dense_keys);
    table
}

fn rows_of(ids: &[u64]) -> Vec<f32> {
    ids.iter().flat_map(|&key| [(scramble(key, 1) >> 40) as f32; WIDTH]).collect()
}

fn fill(table: &Fixture, ids: &[u64]) {
    ids.chunks(5000).for_each(|ids| table.write(keys(ids), &rows_of(ids)));
}

fn shuffled(ids: Range<u64>) -> Vec<u64> {
    let mut ids = Vec::from_iter(ids);
    ids.sort_by_key(|&key| scramble(key, 2));
    ids
}

fn assert_holds(table: &Fixture, ids: &[u64]) {
    assert!(table.lookup(keys(ids)) == rows_of(ids));
    assert!(table.scan(1000) == ids.iter().map(|&key| (key, rows_of(&[key]))).collect());
    assert_eq!(table.stats().rows, ids.len() as u64);
}

fn overhead(table: &Fixture) -> u64 {
    table.stats().bytes / table.stats().rows - ROW_BYTES
}

#[test]
fn dense_keys_take_under_two_bytes_a_row_in_any_order() {
    for (hint, ids) in [(100_000, shuffled(0..100_000)), (1 << 40, Vec::from_iter(0..100_000))] {
        let (table, ids) = (table(hint), [&[u64::MAX, 1 << 41][..], &ids].concat());
        fill(&table, &ids);
        assert_holds(&table, &ids);
        assert!(overhead(&table) < 2, "{}", overhead(&table));
    }
}

#[test]
fn sparse_keys_take_no_more_than_without_the_hint() {
    for stride in [2, 1000, 1 << 24] {
        let ids = Vec::from_iter((0..60_000).map(|n| n * stride));
        let [hinted, plain] = [1 << 40, 0].map(table);
        [&hinted, &plain].into_iter().for_each(|table| fill(table, &ids));
        assert_holds(&hinted, &ids);
        // The two have different salts.
        assert!(hinted.stats().bytes < plain.stats().bytes / 20 * 21, "{stride}");
    }
}

#[test]
fn deleting_most_dense_rows_gives_their_memory_back() {
    let (table, ids) = (table(100_000), shuffled(0..100_000));
    fill(&table, &ids);
    table.engine.apply(Mutation::Delete(&table.table, &ids[20_000..])).unwrap();
    assert_holds(&table, &ids[..20_000]);
    assert!(table.stats().bytes < 100_000 * ROW_BYTES / 2);
}

#[test]
fn a_scan_gives_each_key_once_while_the_dense_keys_change() {
    let ids = Vec::from_iter((0..40_000).chain((1..20_000).map(|n| scramble(n, 3))));
    for (before, after) in [(0, 40_000), (40_000, 0), (5000, 40_000), (40_000, 5000)] {
        for switch_at in [1, 10, 45] {
            let table = table(0);
            fill(&table, &ids);
            table.set_dense_keys(before);
            let (mut scan, mut seen) = (Scan::new(table.table.clone()), Vec::new());
            let (mut page, mut rows) = ([0; 1000], vec![0.0; 1000 * WIDTH]);
            for number in 0.. {
                if number == switch_at {
                    table.set_dense_keys(after);
                }
                match scan.next(&table.engine, &mut page, &mut rows, None).unwrap() {
                    0 => break,
                    count => seen.extend_from_slice(&page[..count]),
                }
            }
            let mut expected = ids.clone();
            [&mut seen, &mut expected].into_iter().for_each(|keys| keys.sort_unstable());
            assert!(seen == expected, "{before} to {after} at {switch_at}");
        }
    }
}

#[test]
fn no_row_moves_behind_a_checkpoint_and_a_reader_is_dense_too() {
    let (disk, ids) = (FakeDisk::default(), shuffled(0..50_000));
    let open = |options| Fixture::open(options, None, 2, WIDTH, Settings::default()).unwrap();
    let table = open(DirectoryOptions::new(disk.shared()));
    table.set_dense_keys(50_000);
    fill(&table, &ids[..25_000]);
    let meanwhile = |_| fill(&table, &ids[25_000..]);
    table.engine.checkpoints().unwrap().take(Label::default(), &mut { meanwhile }).unwrap();
    assert_holds(&open(reader(disk.shared())), &ids[..25_000]);

    fill(&table, &ids[..1]);
    table.checkpoint().unwrap();
    for table in [table, open(reader(disk.shared()))] {
        assert_holds(&table, &ids);
        // A row of a store with a directory also has its key and its record's address.
        assert!(overhead(&table) < 16 + 2, "{}", overhead(&table));
    }
}

#[test]
fn a_step_does_not_use_the_slots_of_a_read_whose_rows_have_since_moved() {
    let (ids, others) = (shuffled(0..1000), Vec::from_iter(5000..5500));
    let replace_half = |table: &Fixture| {
        table.engine.apply(Mutation::Delete(&table.table, &ids[..500])).unwrap();
        fill(table, &others);
        fill(table, &ids[..500]);
    };
    let make_dense = |table: &Fixture| table.set_dense_keys(1000);
    for change in [&replace_half as &dyn Fn(&Fixture), &make_dense] {
        let table = table(0);
        fill(&table, &ids);
        table.update(keys(&ids), &vec![0.0; ids.len() * WIDTH]);
        table.lookup(keys(&ids));
        change(&table);
        table.update(keys(&ids), &rows_of(&ids));
        assert!(table.lookup(keys(&ids)).iter().all(|&value| value == 0.0));
    }
}
