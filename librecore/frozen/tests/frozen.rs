//! Frozen files against the engines that they were made from, whole and damaged.

#[path = "../../../tests/rust/rounds.rs"]
mod rounds;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use recore_common::{Result, Status, Workers};
use recore_engine::{
    Backend, Bags, Engine, Exec, Gradients, Kernels, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation,
    Pooling, Scan, Schema, Write,
};
use recore_frozen::{Contents, Freezer, FrozenStore, RowSource};
use serde_json::{Value, json};

fn exec(kernels: Kernels) -> Exec {
    Exec { workers: Arc::new(Workers::new(2).unwrap()), kernels }
}

/// Its table "t" has small keys and scattered ones.
fn filled(rng: &mut Rng, rows: usize, width: usize, settings: Value) -> (Engine, Vec<u64>) {
    let engine = Engine::new(exec(Kernels::best()), None, None).unwrap();
    let table = engine
        .create_table("t", width, Schema::parse(settings.as_object().unwrap()).unwrap(), false)
        .unwrap();
    let small = 1 + rng.u64(..4 * rows as u64 + 1);
    let mut keys = Vec::from_iter((0..rows).map(|_| if rng.bool() { rng.u64(..small) } else { rng.u64(..) }));
    keys.extend([0, u64::MAX].into_iter().take(rows));
    let values = Vec::from_iter((0..keys.len() * width).map(|_| 3.0 * rng.f32() - 1.0));
    let values = Matrix::new("rows", &values, None, (keys.len(), width)).unwrap();
    let write =
        Write::new(table.clone(), Keys::new(&keys, None, None).unwrap(), values.clone(), None).unwrap();
    engine.apply(Mutation::Write(vec![write])).unwrap();
    if let Ok(step) = Gradients::new(table, Keys::new(&keys, None, None).unwrap(), values) {
        engine.apply(Mutation::Update(vec![step])).unwrap();
    }
    (engine, keys)
}

fn freeze(engine: &Engine, path: &Path) {
    let mut freezer = Freezer::new(RowSource::Store(engine), None, None).unwrap();
    freezer.sort_memory = 16 << 10;
    freezer.write_file(path.to_str().unwrap()).unwrap();
}

fn open(path: &Path, kernels: Kernels) -> Result<FrozenStore> {
    FrozenStore::open(Contents::open(path.to_str().unwrap())?, exec(kernels))
}

fn read(store: &dyn Backend, keys: &Keys, missing: Missing) -> Result<Vec<u32>> {
    let Some(table) = store.open_table("t")? else { return Ok(Vec::new()) };
    let mut rows = vec![f32::NAN; keys.rows() * table.width()];
    let out = MatrixMut::new("out", &mut rows, (keys.rows(), table.width()))?;
    store.lookup(vec![Lookup::new(table, keys.clone(), missing, out)?])?;
    Ok(rows.into_iter().map(f32::to_bits).collect())
}

fn scanned(store: &dyn Backend) -> Result<Vec<u64>> {
    let Some(table) = store.open_table("t")? else { return Ok(Vec::new()) };
    let (mut keys, mut rows, mut all) = ([0; 100], vec![0.0; 100 * table.width()], Vec::new());
    let mut scan = Scan::new(table);
    while let count @ 1.. = scan.next(store, &mut keys, &mut rows, None)? {
        all.extend(&keys[..count]);
    }
    all.sort_unstable();
    Ok(all)
}

#[test]
fn every_read_has_the_bits_of_the_engines() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let path = directory.path().join("f");
    for round in 0..96 {
        let rows = [0, 1, 7, 253, 254, 255, 510, 3000, 20_000][round % 9];
        let (width, dtype) = ([1, 5, 16, 64, 130][round % 5], ["f32", "f16", "bf16", "int8"][round % 4]);
        let optimizer = (dtype != "int8" && rng.bool()).then(|| json!({"kind": "adam"}));
        let dense_keys = [0, 50, 4 * rows as u64, 1 << 60][rng.usize(..4)];
        let init = json!({"kind": "uniform", "low": -1, "high": 1});
        let settings =
            json!({"dtype": dtype, "optimizer": optimizer, "dense_keys": dense_keys, "init": init});
        let (engine, mut ids) = filled(&mut rng, rows, width, settings);
        freeze(&engine, &path);

        ids.extend((0..300).map(|at| if at % 2 == 0 { rng.u64(..) } else { at }));
        rng.shuffle(&mut ids);
        let mut offsets = Vec::from_iter((0..ids.len() / 5).map(|_| rng.i64(0..=ids.len() as i64)));
        offsets.extend([0, ids.len() as i64]);
        offsets.sort_unstable();
        let weights = rng.bool().then(|| ids.iter().map(|_| rng.f32()).collect::<Vec<_>>().into());
        let pooling = if rng.bool() { Pooling::Sum } else { Pooling::Mean };
        let (bags, padding) =
            (Bags { offsets: offsets.into(), weights, pooling }, rng.bool().then(|| ids[0]));
        let missing = if rng.bool() { Missing::Initial } else { Missing::Zeros };
        for kernels in Kernels::available() {
            let frozen = open(&path, kernels).unwrap();
            for keys in [None, Some(bags.clone())].map(|bags| Keys::new(&ids, bags, padding).unwrap()) {
                assert!(read(&frozen, &keys, missing) == read(&engine, &keys, missing), "round {round}");
            }
            assert!(scanned(&frozen) == scanned(&engine), "round {round}");
        }
    }
}

/// The footer's JSON, and where it starts.
fn footer(file: &[u8]) -> (Value, usize) {
    let (rest, trailer) = file.split_at(file.len() - 16);
    let start = rest.len() - u32::from_le_bytes(trailer[..4].try_into().unwrap()) as usize;
    (serde_json::from_slice(&rest[start..]).unwrap(), start)
}

/// Gives every block the checksum of what it now holds, as `docs/internals/frozen-format.md` lays them out.
fn reseal(file: &mut [u8], footer: &Value, width: u64) {
    let number = |field: &str| footer["tables"][0][field].as_u64().unwrap();
    let words =
        if number("dense_rows") < number("dense_keys") { number("dense_keys").div_ceil(32) } else { 0 };
    let mut end = 12usize;
    for (count, size, alignment) in
        [(number("rows"), 4 * width, 4096), (words, 8, 64), (number("buckets"), 64, 64)]
    {
        let (start, len) = (end.next_multiple_of(alignment), (count * size) as usize);
        let block = (4096u64.div_ceil(size).max(16).next_power_of_two() * size) as usize;
        end = start + len;
        for offset in (start..start + len).step_by(block) {
            let seed = (footer["salt"].as_u64().unwrap() ^ offset as u64).to_le_bytes();
            let checksum =
                crc32c::crc32c(&[&seed, &file[offset..(offset + block).min(start + len)]].concat());
            file[end..end + 4].copy_from_slice(&checksum.to_le_bytes());
            end += 4;
        }
    }
}

/// Damage is an error or changes nothing. A forged file, which has the right checksums, only must not panic.
#[test]
fn fuzzed_frozen_files() {
    const ROUNDS: u64 = 3000;
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(2));
    let (engine, ids) = filled(&mut rng, 900, 3, json!({"dense_keys": 1 << 20}));
    let (path, keys) = (directory.path().join("f"), Keys::new(&ids, None, None).unwrap());
    freeze(&engine, &path);
    let (whole, mut refused) = (fs::read(&path).unwrap(), 0);
    let ((json, footer_start), wanted) = (footer(&whole), read(&engine, &keys, Missing::Zeros));
    let mut resealed = whole.clone();
    reseal(&mut resealed, &json, 3);
    assert!(resealed == whole && json["tables"][0]["dense_rows"].as_u64() > Some(100));

    for round in rounds::rounds(ROUNDS) {
        let (mut file, at) = (whole.clone(), rng.usize(..whole.len()));
        let (span, is_forged) = (at..whole.len().min(at + (1 << rng.u8(..13))), round % 3 == 0);
        match rng.u8(..6) {
            0 | 1 => file[at] ^= 1 << rng.u8(..8),
            2 => file[span].fill([0, 0xff][rng.usize(..2)]),
            3 => rng.fill(&mut file[span]),
            4 => file.copy_within(span.clone(), rng.usize(..=whole.len() - span.len())),
            _ if is_forged => {
                let (mut json, field) =
                    (json.clone(), ["rows", "dense_keys", "dense_rows", "buckets"][rng.usize(..4)]);
                let old = json["tables"][0][field].as_u64().unwrap();
                json["tables"][0][field] =
                    [0, old - 1, old + 1, 1 << 32, 1 << 55, u64::MAX][rng.usize(..6)].into();
                let json = serde_json::to_vec(&json).unwrap();
                let trailer = [json.len() as u32, crc32c::crc32c(&json)].map(u32::to_le_bytes);
                file.splice(footer_start..whole.len() - 8, [&json, trailer.as_flattened()].concat());
            }
            _ => _ = file.drain(if rng.bool() { span } else { at..whole.len() }),
        }
        if is_forged {
            reseal(&mut file, &json, 3);
        }
        fs::remove_file(&path).and_then(|()| fs::write(&path, &file)).unwrap();
        let results = open(&path, Kernels::best())
            .and_then(|it| Ok((read(&it, &keys, Missing::Zeros)?, scanned(&it)?)));
        match results {
            Ok((rows, all)) => {
                assert!(is_forged || Ok(rows) == wanted && Ok(all) == scanned(&engine), "round {round}")
            }
            Err(cause) => {
                assert!(
                    matches!(cause.status, Status::Damaged | Status::NewerFormat),
                    "round {round}: {cause}"
                );
                refused += u64::from(round < ROUNDS);
            }
        }
    }
    assert!((ROUNDS / 3..ROUNDS * 9 / 10).contains(&refused), "{refused} files were refused");
}
