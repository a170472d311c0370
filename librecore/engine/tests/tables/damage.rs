//! Files that were damaged, or written by something else: an error that names the file, never a wrong row.

use std::collections::BTreeMap;

use recore_common::{Error, Result, Status};
use recore_engine::*;
use serde_json::{Value, json};

use crate::fake_disk::FakeDisk;
use crate::{Contents, Fixture, checkpoint, exec, keys, noise, scramble};

const WIDTH: usize = 3;
const HEADER: usize = 32;

type Files = BTreeMap<String, Vec<u8>>;

fn settings() -> Settings {
    Settings {
        optimizer: Optimizer::Adam(Adam::default()),
        admit_after: 2,
        max_rows: Some(99),
        ..Settings::default()
    }
}

/// A store with one checkpoint, which has dead records and admission counters.
fn sample() -> (Files, Contents) {
    let disk = FakeDisk::default();
    let store = Fixture::open(
        DirectoryOptions { keep: Some(1), ..DirectoryOptions::new(disk.shared()) },
        None,
        1,
        WIDTH,
        settings(),
    );
    let store = store.unwrap();
    store.write(keys(&[1, 2, 3, 4, 5, 6]), &noise(1, 6 * WIDTH));
    store.checkpoint().unwrap();
    store.update(keys(&[2, 7, 8, 8]), &noise(2, 4 * WIDTH));
    checkpoint(&store.engine, Label::new(Some("name"), Some("{\"step\": 1}")).unwrap()).unwrap();
    let mut files = disk.files();
    files.retain(|name, _| name != "lock" && name != "reserve");
    (files, store.scan(10))
}

/// Opens the files, and uses all that was read from them.
fn read(files: Files, memory: Option<u64>) -> Result<Vec<Contents>> {
    let disk = FakeDisk::holding(files);
    let engine = Engine::new(exec(1, Kernels::best()), memory, Some(DirectoryOptions::new(disk.shared())))?;
    let (mut store, mut all) =
        (Fixture { table: engine.create_table("\u{1}", 1, settings().into(), true)?, engine }, vec![]);
    for table in store.engine.tables().all().into_iter().skip(1) {
        store.table = table;
        all.push(store.try_scan(10)?);
        store.engine.apply(Mutation::Step { tables: std::slice::from_ref(&store.table), keeps: false })?;
    }
    store.engine.close(true).map(|()| all)
}

fn verify(files: Files) -> Vec<Error> {
    CheckpointReader::open(FakeDisk::holding(files).shared(), None)
        .map_or_else(|cause| vec![cause], |it| it.verify(|_| true, drop))
}

fn assert_caught(files: &Files, name: &str, bytes: Option<Vec<u8>>, rows: &Contents) {
    let flips =
        |new: &Vec<u8>| files[name].iter().zip(new).map(|(old, new)| (old ^ new).count_ones()).sum::<u32>();
    let is_one_bit = bytes.as_ref().is_some_and(|new| new.len() == files[name].len() && flips(new) == 1);
    let mut files = files.clone();
    files.remove(name);
    files.extend(bytes.map(|bytes| (name.into(), bytes)));
    let names_it = |cause: &Error| matches!(cause, Error { status: Status::Damaged, message: it } | Error { status: Status::NewerFormat, message: it } if it.contains(name));
    assert!(verify(files.clone()).iter().any(names_it), "verify passed a damaged {name}");
    for memory in [None, Some(1)] {
        match read(files.clone(), memory) {
            Ok(read) => assert!(
                read == [rows.clone()] && (name.ends_with("segment") || is_one_bit),
                "only a dead record may be damaged"
            ),
            Err(cause) => {
                assert!(names_it(&cause) && (name.ends_with("segment") || !is_one_bit), "{cause:?}")
            }
        }
    }
}

#[test]
fn every_changed_byte_and_length_is_caught() {
    let ((files, rows), (foreign, _)) = (sample(), sample());
    assert!(
        files.len() == 5
            && verify(files.clone()).is_empty()
            && read(files.clone(), None) == Ok(vec![rows.clone()])
    );
    for (name, bytes) in &files {
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (scramble(at as u64, 0) >> 61);
            assert_caught(&files, name, Some(changed.clone()), &rows);
            changed[(at + 1 + scramble(at as u64, 1) as usize % 50) % bytes.len()] ^= 4;
            assert_caught(&files, name, Some(changed), &rows);
            assert_caught(&files, name, Some(bytes[..at].into()), &rows);
        }
        assert_caught(&files, name, Some([bytes, &[0][..]].concat()), &rows);
        assert_caught(&files, name, Some(vec![0; bytes.len()]), &rows);
        assert_caught(&files, name, None, &rows);
        if name != "catalog" {
            assert_caught(&files, name, Some(foreign[name].clone()), &rows);
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let mut files = sample().0;
    let catalog = files.get_mut("catalog").unwrap();
    catalog[8] += 1;
    catalog[12..16].fill(0);
    let checksum = crc32c::crc32c(catalog);
    catalog[12..16].copy_from_slice(&checksum.to_le_bytes());
    let Err(Error { status: Status::NewerFormat, message }) = read(files, None) else { panic!("it opened") };
    assert!(message.contains("format version 3"), "{message}");
}

fn unwrap(bytes: &[u8]) -> (Value, Vec<u8>) {
    let (json, attached) =
        bytes[HEADER..].split_at(u64::from_le_bytes(bytes[16..24].try_into().unwrap()) as usize);
    (serde_json::from_slice(json).unwrap(), attached.into())
}

/// The file, and its checksum.
fn wrap(body: &Value, attached: &[u8]) -> (Vec<u8>, u32) {
    let json = body.to_string().into_bytes();
    let lengths = [json.len(), attached.len()].map(|length| (length as u64).to_le_bytes());
    let mut bytes =
        [&b"\x89recore\n\x01\0\0\0\0\0\0\0"[..], lengths.as_flattened(), &json, attached].concat();
    let checksum = crc32c::crc32c(&bytes);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    (bytes, checksum)
}

fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            let escaped = |name: &str| name.replace('~', "~0").replace('/', "~1");
            fields.iter().for_each(|(name, it)| pointers(it, format!("{at}/{}", escaped(name)), all))
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(n, it)| pointers(it, format!("{at}/{n}"), all))
        }
        _ => {}
    }
    all.push(at);
}

pub fn mutate(body: &mut Value, draw: &mut impl FnMut(usize) -> usize) {
    let mut all = Vec::new();
    pointers(body, String::new(), &mut all);
    let other = body.pointer(&all[draw(all.len())]).unwrap().clone();
    let target = body.pointer_mut(&all[draw(all.len())]).unwrap();
    let near = target.as_u64().map(|number| number.wrapping_add(draw(5) as u64).wrapping_sub(2));
    let twice = target.as_array().map(|items| [&items[..], items].concat());
    let odd = json!([
        0,
        -1,
        1e300,
        u64::MAX,
        u32::MAX,
        1u64 << 63,
        1 << 22,
        65_536,
        "",
        "\0",
        "int8",
        null,
        [],
        {}
    ]);
    *target = match draw(4) {
        0 => near.map_or(json!(twice), Value::from),
        1 => other,
        _ => odd[draw(14)].clone(),
    };
}

/// The checksums are right, so only the parsers stand between these files and the tables.
#[test]
fn fuzzed_catalogs_and_manifests_never_panic() {
    let (files, _) = sample();
    let manifest = files.keys().find(|name| name.ends_with("manifest")).unwrap();
    let (mut opened, mut refused) = (0, 0);
    for seed in crate::rounds::rounds(6000) {
        let mut count = 0..;
        let mut draw = |below: usize| (scramble(count.next().unwrap(), seed + 1) >> 33) as usize % below;
        let ((mut listing, _), (mut body, mut attached)) =
            (unwrap(&files["catalog"]), unwrap(&files[manifest]));
        for _ in 0..=draw(2) {
            match (seed % 3, draw(attached.len())) {
                (0, _) => mutate(&mut body, &mut draw),
                (1, at) => attached[at] = [0, 1, 255, draw(256) as u8][draw(4)],
                _ => {}
            }
        }
        let (bytes, checksum) = wrap(&body, &attached);
        listing["checkpoints"][0]["checksum"] = checksum.into();
        if seed % 3 == 2 {
            mutate(&mut listing, &mut draw);
        }
        let mut files = files.clone();
        files.extend([(manifest.clone(), bytes), ("catalog".into(), wrap(&listing, &[]).0)]);
        verify(files.clone());
        let repair = Repair::open(FakeDisk::holding(files.clone()).shared());
        _ = repair.and_then(|it| it.copy_to(FakeDisk::default().shared(), true));
        match read(files, (seed % 2 == 0).then_some(1)) {
            Ok(_) => opened += 1,
            Err(Error { status: Status::Damaged, .. } | Error { status: Status::Disk, .. }) => refused += 1,
            Err(cause) => panic!("seed {seed}: {cause:?}"),
        }
    }
    assert!(opened > 300 && refused > 3000, "{opened} and {refused}");
}
