//! The commit point numbers the mutations that change a store, and no others.

use std::thread;

use recore_common::Status;
use recore_engine::*;
use serde_json::json;

use crate::fake_disk::FakeDisk;
use crate::{Fixture, keys};

fn fixture() -> Fixture {
    Fixture::new(1, Kernels::best(), 1, Optimizer::default(), Init::default())
}

#[test]
fn each_kind_of_mutation_takes_the_next_number() {
    let store = fixture();
    let (table, ttl) = (&store.table, json!({"ttl_steps": 5}));
    let mutations = [
        Mutation::Write(vec![
            Write::new(table.clone(), keys(&[1]), store.matrix(&keys(&[1]), &[1.0]), None).unwrap(),
        ]),
        Mutation::Update(store.gradients(keys(&[2]), &[1.0])),
        Mutation::Step { tables: std::slice::from_ref(table), keeps: false },
        Mutation::SkipStep(table),
        Mutation::Delete(table, &[1]),
        Mutation::SetSteps(table, 7),
        Mutation::SetRate(table, 0.25),
        Mutation::Configure(table, SchemaEdit::Set(ttl.as_object().unwrap())),
        Mutation::Clear(table),
        Mutation::CreateTable { name: "u", width: 1, schema: table.schema(), exist_ok: false },
        Mutation::DropTable("t"),
    ];
    // The fixture's table was the first.
    for (mutation, number) in mutations.into_iter().zip(2..) {
        assert_eq!(store.engine.apply(mutation).unwrap().sequence, Some(number));
    }
}

#[test]
fn a_mutation_that_changes_nothing_takes_no_number() {
    let store = fixture();
    let (engine, table, none) = (&store.engine, &store.table, JsonObject::new());
    for mutation in [
        Mutation::Delete(table, &[1]),
        Mutation::DropTable("other"),
        Mutation::SetRate(table, table.lr()),
        Mutation::Configure(table, SchemaEdit::Set(&none)),
        Mutation::CreateTable { name: "t", width: 1, schema: table.schema(), exist_ok: true },
    ] {
        assert_eq!(engine.apply(mutation).unwrap().sequence, None);
    }
    let refused = engine.apply(Mutation::Update(store.gradients(keys(&[1]), &[f32::NAN])));
    assert_eq!(refused.err().map(|cause| cause.status), Some(Status::NonFinite));
    assert_eq!(engine.apply(Mutation::Clear(table)).unwrap().sequence, Some(2));
}

#[test]
fn a_table_is_numbered_before_any_write_to_it_and_only_once() {
    let store = fixture();
    let create_and_clear = || {
        let numbers = |n: usize| {
            let (name, schema) = (&*n.to_string(), store.table.schema());
            let create = Mutation::CreateTable { name, width: 1, schema, exist_ok: true };
            let created = store.engine.apply(create).unwrap().sequence;
            let table = store.engine.tables().get(name).unwrap();
            (created, store.engine.apply(Mutation::Clear(&table)).unwrap().sequence)
        };
        Vec::from_iter((0..200).map(numbers))
    };
    let [ours, theirs] = thread::scope(|scope| {
        [scope.spawn(create_and_clear), scope.spawn(create_and_clear)].map(|it| it.join().unwrap())
    });
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        assert!(ours.0.xor(theirs.0).unwrap() < ours.1.min(theirs.1).unwrap());
    }
}

#[test]
fn a_refused_count_of_steps_leaves_the_store_unchanged() {
    let disk = FakeDisk::default().shared();
    let store = Fixture::open(DirectoryOptions::new(disk), None, 1, 1, Settings::default()).unwrap();
    store.checkpoint().unwrap();
    assert!(store.engine.apply(Mutation::SetSteps(&store.table, u64::MAX)).is_err());
    assert!(!store.engine.directory().unwrap().stats().changed);
}

#[test]
fn concurrent_mutations_get_rising_numbers_with_no_gap() {
    let store = fixture();
    let update = |_| {
        store.engine.apply(Mutation::Update(store.gradients(keys(&[1]), &[1.0]))).unwrap().sequence.unwrap()
    };
    let train = || Vec::from_iter((0..500).map(update));
    let threads =
        thread::scope(|scope| [scope.spawn(train), scope.spawn(train)].map(|it| it.join().unwrap()));
    assert!(threads.iter().all(|numbers| numbers.is_sorted()));
    let mut all = threads.concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(2..1002));
}
