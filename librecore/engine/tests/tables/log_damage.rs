//! Logs that were torn, damaged or forged: the calls up to some point, or an error, and never a wrong row.

use std::collections::BTreeMap;

use recore_common::{Error, Result, Status};
use recore_engine::*;
use serde_json::Value;

use crate::fake_disk::FakeDisk;
use crate::log::{Whole, mutate, open, options, whole};
use crate::{checkpoint, scramble};

const HEADER: usize = 40;
const CALLS: u64 = 16;

/// A store that was killed.
struct Sample {
    files: BTreeMap<String, Vec<u8>>,
    name: String,
    /// Its log's, each as its bytes.
    frames: Vec<Vec<u8>>,
    /// After each call.
    states: Vec<Whole>,
}

fn sample(is_synced: bool) -> Sample {
    let disk = FakeDisk::default();
    let store = open(options(&disk, SyncMode::Second)).unwrap();
    let mut states = vec![whole(&store)];
    for number in 0..CALLS {
        mutate(&store, number, 4).unwrap();
        states.push(whole(&store));
    }
    // The second says that the first has happened.
    (0..2 * u8::from(is_synced)).for_each(|_| store.directory().unwrap().log().sync().unwrap());
    let mut files = disk.files();
    files.remove("reserve");
    let name = files.keys().find(|name| name.ends_with(".log")).unwrap().clone();
    let (mut rest, mut frames) = (&files[&name][..], Vec::new());
    while rest[..HEADER] != [0; HEADER] {
        let length = u64::from_le_bytes(rest[24..32].try_into().unwrap()) as usize;
        frames.push(rest.split_off(..HEADER + length.next_multiple_of(8)).unwrap().to_vec());
    }
    Sample { files, name, frames, states }
}

impl Sample {
    fn with(&self, log: Vec<u8>) -> FakeDisk {
        FakeDisk::holding(self.files.clone().into_iter().chain([(self.name.clone(), log)]).collect())
    }

    /// Says how many calls the store has.
    fn read(&self, disk: &FakeDisk) -> Result<usize> {
        let found = whole(&open(options(disk, SyncMode::Second))?);
        Ok(self.states.iter().rposition(|it| *it == found).expect("it has rows that it never had"))
    }

    fn repair(&self, disk: &FakeDisk) -> (usize, RepairedLog) {
        let copy = FakeDisk::default();
        let (_, log) = Repair::open(disk.shared()).unwrap().copy_to(copy.shared(), false).unwrap();
        (self.read(&copy).unwrap(), log.unwrap())
    }
}

#[test]
fn a_torn_tail_is_dropped() {
    let sample = sample(false);
    let (log, mut last) = (sample.frames.concat(), 0);
    for end in (HEADER..=log.len()).step_by(3) {
        let tails = [vec![], vec![0; 600], vec![0xa5; 100]];
        let counts = tails.map(|tail| sample.read(&sample.with([&log[..end], &tail].concat())).unwrap());
        assert!(counts.iter().all(|&count| count >= last), "{counts:?} after {last}");
        last = counts[0];
    }
    assert_eq!(sample.read(&sample.with(log)), Ok(CALLS as usize));
}

#[test]
fn any_changed_byte_before_the_last_frame_is_an_error_that_a_repair_handles() {
    for sample in [sample(false), sample(true)] {
        let (log, mut start) = (sample.frames.concat(), 0);
        for frame in &sample.frames[..sample.frames.len() - 1] {
            let length = HEADER + u64::from_le_bytes(frame[24..32].try_into().unwrap()) as usize;
            for at in (start..start + length).step_by(3) {
                let mut changed = log.clone();
                changed[at] ^= 1 << (scramble(at as u64, 0) >> 61);
                let disk = sample.with(changed);
                let cause = sample.read(&disk).expect_err("the damage went unseen");
                assert!(cause.status == Status::Damaged && cause.message.contains(&sample.name), "{cause:?}");
                assert!(CheckpointReader::verify_log(disk.shared()).is_err());
                if at == start {
                    let (calls, RepairedLog { is_cut, kept_calls, lost_calls }) = sample.repair(&disk);
                    assert!(is_cut && calls as u64 + 1 >= kept_calls && kept_calls + lost_calls + 2 >= CALLS);
                }
            }
            start += frame.len();
        }
    }
}

#[test]
fn a_sector_that_is_zero_is_damage_only_if_it_had_been_synced() {
    for is_synced in [false, true] {
        let sample = sample(is_synced);
        let mut log = sample.frames.concat();
        log[1024..1536].fill(0);
        assert_eq!(sample.read(&sample.with(log)).is_err(), is_synced);
    }
}

#[test]
fn a_missing_or_foreign_log_is_damage_and_a_lost_catalog_loses_none_of_it() {
    let (sample, foreign) = (sample(true), sample(true));
    let (missing, replaced) = (sample.with(vec![]), sample.with(foreign.frames.concat()));
    missing.remove(&sample.name).unwrap();
    for disk in [missing, replaced, sample.with(vec![])] {
        assert!(matches!(sample.read(&disk), Err(Error { status: Status::Damaged, .. })));
        assert!(sample.repair(&disk).1.is_cut);
    }
    for checkpoints in 0..2 {
        let disk = sample.with(sample.frames.concat());
        let store = open(options(&disk, SyncMode::Second)).unwrap();
        (0..checkpoints).for_each(|_| _ = checkpoint(&store, Label::default()).unwrap());
        mutate(&store, 6, 4).unwrap();
        let (disk, copy) = (disk.after_power_loss(2), FakeDisk::default());
        disk.remove("catalog").unwrap();
        Repair::open(disk.shared()).unwrap().copy_to(copy.shared(), false).unwrap();
        assert!(whole(&open(options(&copy, SyncMode::Second)).unwrap()) == whole(&store));
    }
}

/// Gives the frame this body, and checksums that are right.
fn reseal(frame: &[u8], body: &[u8]) -> Vec<u8> {
    let mut header =
        [&frame[..24], &(body.len() as u64).to_le_bytes(), &crc32c::crc32c(body).to_le_bytes()].concat();
    header.extend(crc32c::crc32c(&header).to_le_bytes());
    [&header, body, &[0; 8][..body.len().wrapping_neg() % 8]].concat()
}

fn forge(frame: &[u8], draw: &mut impl FnMut(usize) -> usize) -> Vec<u8> {
    let (mut header, mut body) = (frame[..HEADER].to_vec(), frame[HEADER..].to_vec());
    let length = body.first_chunk().map_or(0, |it| u64::from_le_bytes(*it) as usize);
    let json = body.get(8..length.saturating_add(8)).and_then(|it| serde_json::from_slice::<Value>(it).ok());
    match (draw(5), json) {
        (0..=2, Some(mut json)) => {
            crate::damage::mutate(&mut json, draw);
            let (json, arrays) = (json.to_string().into_bytes(), &body[8 + length.next_multiple_of(8)..]);
            let padding = &[0; 8][..json.len().wrapping_neg() % 8];
            body = [&(json.len() as u64).to_le_bytes()[..], &json, padding, arrays].concat();
        }
        (3, _) if !body.is_empty() => {
            let at = draw(body.len());
            body[at] = [0, 1, 0x7f, 0xff, draw(256) as u8][draw(5)];
        }
        (4, _) => body.resize(draw(body.len() + 20), 0),
        _ => header[4 + draw(20)] = draw(8) as u8,
    }
    reseal(&header, &body)
}

/// Half of the logs have checksums that are right, so only the parsers stand between them and the tables.
#[test]
fn fuzzed_logs_never_panic() {
    let (samples, mut opened, mut refused) = ([sample(false), sample(true)], 0, 0);
    for seed in crate::rounds::rounds(3000) {
        let mut count = 0..;
        let mut draw = |below: usize| (scramble(count.next().unwrap(), seed + 1) >> 33) as usize % below;
        let (sample, is_forged) = (&samples[draw(2)], seed % 2 == 0);
        let mut frames = sample.frames.clone();
        for _ in 0..=draw(2) {
            let (at, other) = (draw(frames.len()), draw(frames.len()));
            let (length, byte) = (frames[at].len(), draw(256) as u8);
            match draw(5) {
                _ if is_forged => frames[at] = forge(&frames[at], &mut draw),
                0 => frames.swap(at, other),
                1 => frames.insert(at, frames[other].clone()),
                2 => frames[at].truncate(draw(length + 1)),
                3 => frames[at][draw(length + 1)..].fill(if byte < 128 { 0 } else { byte }),
                _ => frames[at].iter_mut().skip(draw(length + 1)).take(1).for_each(|it| *it = byte),
            }
        }
        let disk = sample.with(frames.concat());
        _ = Repair::open(disk.shared()).and_then(|it| it.copy_to(FakeDisk::default().shared(), false));
        let result = if is_forged {
            open(options(&disk, SyncMode::Second)).map(drop)
        } else {
            sample.read(&disk).map(drop)
        };
        match result {
            Ok(()) => opened += 1,
            Err(Error { status: Status::Damaged, .. }) => refused += 1,
            Err(cause) => panic!("seed {seed}: {cause:?}"),
        }
    }
    assert!(opened > 200 && refused > 1500, "{opened} and {refused}");
}
