//! The CPU's copier, against plain slices.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use recore_common::{Error, Result, Status, Workers};
use recore_copy::{AddressRange, Block, Copier, CopyRequest, Options, Stream};

const MIB: usize = 1 << 20;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        bytes.chunks_mut(8).for_each(|word| word.copy_from_slice(&self.next().to_le_bytes()[..word.len()]));
        bytes
    }
}

fn open(device: &str, threads: usize) -> Result<Box<dyn Copier>> {
    let options = Options { device: Some(device.into()), threads: Some(threads) };
    recore_copy::open(&options, |threads| Workers::new(threads).map(Arc::new))
}

fn range(bytes: &mut [u8]) -> AddressRange {
    AddressRange { address: bytes.as_mut_ptr() as usize, bytes: bytes.len() }
}

fn run(threads: usize, work: Result<CopyRequest>) {
    let copier = open("cpu", threads).unwrap();
    copier.submit(work.unwrap(), Stream::default()).unwrap().wait(Duration::MAX).unwrap();
}

/// Sizes that stay on the caller's thread, spread over threads, and bypass the cache.
const TOTALS: [usize; 4] = [0, 50_000, 5 * MIB, 17 * MIB];

#[test]
fn copies_of_any_length_and_alignment_write_their_bytes_and_no_others() {
    let mut random = Random(1);
    let mut source = random.bytes(8 * MIB);
    for (total, threads) in TOTALS.into_iter().flat_map(|total| [(total, 1), (total, 3)]) {
        for longest in [300, 10_000, 3 * MIB] {
            let (mut expected, mut places, mut moved) = (Vec::new(), Vec::new(), 0);
            while moved < total {
                let limit = [2, 130, longest][random.below(3)].min(total);
                let (from, bytes) = (random.below(4 * MIB), random.below(limit));
                expected.resize(expected.len() + random.below(3), 0);
                places.push((expected.len(), from, bytes));
                expected.extend_from_slice(&source[from..][..bytes]);
                moved += bytes;
            }
            expected.extend([0; 64]);
            let mut out = vec![0; expected.len()];
            let (target, origin) = (range(&mut out).address, range(&mut source).address);
            let (to, from, bytes): (Vec<_>, Vec<_>, Vec<_>) =
                places.iter().map(|&(to, from, bytes)| (target + to, origin + from, bytes)).collect();
            // SAFETY: the destinations are apart, and both buffers outlive the run.
            run(threads, unsafe { CopyRequest::copies(&to, &from, &bytes) });
            assert!(out == expected, "{total} bytes in blocks of up to {longest}, on {threads} threads");
        }
    }
}

#[test]
fn gathers_and_scatters_match_a_loop_in_which_the_last_index_wins() {
    let mut random = Random(2);
    for (total, threads) in TOTALS.into_iter().flat_map(|total| [(total, 1), (total, 3)]) {
        for row_bytes in [37, 64, 1100, 4096, 700_001] {
            let table_rows = 3 + MIB / row_bytes;
            let indices: Vec<_> = (0..total / row_bytes).map(|_| random.below(table_rows) as i64).collect();
            let row = |index: i64| index as usize * row_bytes..(index as usize + 1) * row_bytes;
            let (mut table, mut rows) =
                (random.bytes(table_rows * row_bytes), random.bytes(indices.len() * row_bytes));
            let case = format!("{} rows of {row_bytes} bytes, on {threads} threads", indices.len());

            let mut expected = table.clone();
            for (&index, new) in indices.iter().zip(rows.chunks(row_bytes)) {
                expected[row(index)].copy_from_slice(new);
            }
            // SAFETY: both buffers outlive the run.
            run(threads, unsafe {
                CopyRequest::scatter(range(&mut table), row_bytes, &indices, range(&mut rows))
            });
            assert!(table == expected, "scattering {case}");

            rows.fill(0);
            // SAFETY: likewise.
            run(threads, unsafe {
                CopyRequest::gather(range(&mut table), row_bytes, &indices, range(&mut rows))
            });
            let is_right =
                indices.iter().zip(rows.chunks(row_bytes)).all(|(&index, got)| *got == table[row(index)]);
            assert!(is_right, "gathering {case}");
        }
    }
}

#[test]
fn batches_of_any_size_run_in_order_and_dropping_the_engine_finishes_them() {
    let (mut random, copier) = (Random(3), open("cpu", 2).unwrap());
    let mut buffers = [(); 3].map(|()| random.bytes(4 * MIB));
    let (mut expected, addresses) = (buffers.clone(), buffers.each_mut().map(|buffer| range(buffer).address));
    let mut futures = Vec::new();
    for _ in 0..200 {
        let (to, bytes) = (random.below(3), [100, 4 * MIB - random.below(MIB)][random.below(2)]);
        let from = (to + 1 + random.below(2)) % 3;
        let [target, origin] = expected.get_disjoint_mut([to, from]).unwrap();
        // From one byte on, so that each copy shifts what the earlier ones left.
        target[..bytes - 1].copy_from_slice(&origin[1..bytes]);
        let (to, from, bytes) = ([addresses[to]], [addresses[from] + 1], [bytes - 1]);
        // SAFETY: only the copier touches the buffers until it is dropped.
        let work = unsafe { CopyRequest::copies(&to, &from, &bytes) }.unwrap();
        futures.push(copier.submit(work, Stream::default()).unwrap());
    }
    drop(copier);
    assert!(futures.iter().all(|future| future.is_done()) && buffers == expected);
}

fn refusal<T>(result: Result<T>) -> String {
    match result {
        Err(Error { status: Status::InvalidArgument, message }) => message,
        _ => panic!("it was not refused as invalid"),
    }
}

#[test]
fn bad_batches_are_refused() {
    let good = Block { to: 100, from: 110, bytes: 10 };
    for (bad, words) in [
        (Block { to: 0, ..good }, "the destination of copy 1 is null"),
        (Block { from: 0, ..good }, "the source of copy 1 is null"),
        (Block { from: usize::MAX - 5, ..good }, "the source of copy 1 is impossible"),
        (Block { bytes: usize::MAX, ..good }, "is impossible"),
        (Block { bytes: 11, ..good }, "the destination of copy 1 overlaps its source"),
        (Block { to: 119, ..good }, "the destination of copy 1 overlaps its source"),
        (Block { to: 110, ..good }, "the destination of copy 1 overlaps its source"),
    ] {
        let (to, from, bytes) = ([good.to, bad.to], [good.from, bad.from], [good.bytes, bad.bytes]);
        // SAFETY: it is never submitted.
        assert!(refusal(unsafe { CopyRequest::copies(&to, &from, &bytes) }).contains(words), "{words}");
    }
    let (table, out) = (AddressRange { address: 100, bytes: 40 }, AddressRange { address: 140, bytes: 16 });
    for (row_bytes, indices, out, words) in [
        (8, [0, 5], out, "indices[1] is 5, but the table has 5 rows"),
        (8, [-1, 0], out, "indices[0] is -1"),
        (0, [0, 0], out, "at least one byte"),
        (16, [0, 0], out, "not whole rows"),
        (4, [0, 0], out, "must hold 2 rows of 4 bytes"),
        (8, [0, 0], AddressRange { address: 139, ..out }, "overlaps the table"),
        (8, [0, 0], AddressRange { address: 0, ..out }, "is null"),
    ] {
        for make in [CopyRequest::gather, CopyRequest::scatter] {
            // SAFETY: it is never submitted.
            assert!(refusal(unsafe { make(table, row_bytes, &indices, out) }).contains(words), "{words}");
        }
    }
}

#[test]
fn bad_options_are_refused() {
    for device in ["", "CPU", "cpu:0", "cuda:", "cuda:-1", "hip:x", "tpu:0"] {
        assert!(refusal(open(device, 1)).contains("device must be"), "{device}");
    }
    assert!(refusal(open("cpu", 0)).contains("threads must be"));
}
