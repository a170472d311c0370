//! An external merge sort, of records that have one size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use recore_common::{Error, Result, error};

const RANK_BYTES: usize = size_of::<u64>();

/// While runs are merged, each reads at least about this much at a time.
const LEAST_READ_BYTES: usize = 16 << 10;

pub struct Sorter<'a> {
    /// With its rank before it.
    record_bytes: usize,
    memory: usize,
    records: Vec<u8>,
    scratch: &'a Path,
    file: Option<BufWriter<File>>,
    /// Where each sorted run is in the file.
    runs: Vec<Range<u64>>,
}

impl<'a> Sorter<'a> {
    /// Past `memory` bytes, it uses a file without a name in the directory `scratch`.
    pub fn new(value_bytes: usize, memory: usize, scratch: &'a Path) -> Self {
        let (record_bytes, records) = (RANK_BYTES + value_bytes, Vec::new());
        Self { record_bytes, memory, records, scratch, file: None, runs: Vec::new() }
    }

    pub fn push(&mut self, rank: u64, value: &[u8]) -> Result<()> {
        if self.records.len() + self.record_bytes > self.memory {
            self.spill().map_err(|cause| self.failed(cause))?;
        }
        self.records.extend_from_slice(&rank.to_le_bytes());
        self.records.extend_from_slice(value);
        Ok(())
    }

    fn failed(&self, cause: io::Error) -> Error {
        error!(Disk, "cannot use a temporary file in {}: {cause}", self.scratch.display())
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(BufWriter::with_capacity(1 << 20, tempfile::tempfile_in(self.scratch)?)),
        };
        in_order(&self.records, self.record_bytes).try_for_each(|record| file.write_all(record))?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.records.len() as u64);
        self.records.clear();
        file.flush()
    }

    /// Gives `take` the records by rank, and those of equal rank as they came.
    pub fn drain(mut self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut take = |record: &[u8]| take(rank_of(record), &record[RANK_BYTES..]);
        if self.file.is_none() {
            return in_order(&self.records, self.record_bytes).try_for_each(take);
        }
        self.spill().map_err(|cause| self.failed(cause))?;
        self.records = Vec::new();

        let (file, size) = (self.file.as_ref().expect("it has spilled").get_ref(), self.record_bytes);
        let at_once = (self.memory / self.runs.len()).max(LEAST_READ_BYTES).next_multiple_of(size);
        let advance = |run: &mut Run| run.next_rank(file, at_once).map_err(|cause| self.failed(cause));
        let mut runs =
            Vec::from_iter(self.runs.iter().map(|it| Run { unread: it.clone(), ..Run::default() }));
        let mut heap = BinaryHeap::new();
        for (at, run) in runs.iter_mut().enumerate() {
            heap.extend(advance(run)?.map(|rank| Reverse((rank, at))));
        }
        while let Some(mut least) = heap.peek_mut() {
            let run = &mut runs[least.0.1];
            take(&run.buffer[run.at..][..size])?;
            run.at += size;
            match advance(run)? {
                Some(rank) => least.0.0 = rank,
                None => _ = PeekMut::pop(least),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Run {
    unread: Range<u64>,
    buffer: Vec<u8>,
    at: usize,
}

impl Run {
    fn next_rank(&mut self, file: &File, at_once: usize) -> io::Result<Option<u64>> {
        if self.at == self.buffer.len() {
            self.buffer.resize((self.unread.end - self.unread.start).min(at_once as u64) as usize, 0);
            file.read_exact_at(&mut self.buffer, self.unread.start)?;
            (self.unread.start, self.at) = (self.unread.start + self.buffer.len() as u64, 0);
        }
        Ok((!self.buffer.is_empty()).then(|| rank_of(&self.buffer[self.at..])))
    }
}

fn rank_of(record: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&record[..RANK_BYTES])
}

fn in_order(records: &[u8], size: usize) -> impl Iterator<Item = &[u8]> {
    let mut order = Vec::from_iter(records.chunks(size).map(rank_of).zip((0..).step_by(size)));
    order.sort_unstable();
    order.into_iter().map(move |(_, offset): (u64, usize)| &records[offset..][..size])
}
