//! Spreads copies within host memory over threads, and waits for them.
#![allow(unsafe_code)]

use std::ops::Range;

use recore_common::Workers;
use recore_common::trace::{Layer, Span};

use super::strategy::Strategy;
use crate::request::{Block, CopyKind, CopyRequest, IndexedRows};

/// What a thread takes at a time: enough to hide the taking, and little enough that threads end together.
const TASK_COST: usize = 2048;

/// The bytes that take as long to move as one more block takes to reach.
const BYTES_PER_COST: usize = 256;

/// The time that `count` blocks of `bytes` in all take, in the units of [`Workers`].
pub(super) fn cost(count: usize, bytes: usize) -> usize {
    count + bytes / BYTES_PER_COST
}

/// For a request whose memory is all the host's.
pub(super) fn run(workers: &Workers, request: &CopyRequest) {
    let mut span = Span::call(Layer::Copy, "copy");
    // SAFETY: the request was checked, and its caller vouched for the rest.
    unsafe {
        match request.kind() {
            CopyKind::CopyList(copies) => {
                copy_numbered(workers, request.count(), request.bytes(), |run| copies.slice(run))
            }
            CopyKind::Gather(rows, indices) => gather(workers, *rows, indices),
            CopyKind::Scatter(rows, indices) => scatter(workers, *rows, indices),
        }
    }
    span.describe(|it| it.bytes = Some(request.bytes()));
}

/// # Safety
/// All the blocks are valid host memory, and nothing else writes to a source or touches a destination.
pub unsafe fn copy(workers: &Workers, blocks: &[Block]) {
    // SAFETY: the caller's promise.
    unsafe {
        copy_numbered(workers, blocks.len(), blocks.iter().map(|block| block.bytes).sum(), |run| {
            blocks[run].iter().copied()
        })
    }
}

/// # Safety
/// As for [`copy`], of blocks `0..count`.
unsafe fn copy_numbered<Run: Iterator<Item = Block> + Clone>(
    workers: &Workers,
    count: usize,
    bytes: usize,
    blocks: impl Fn(Range<usize>) -> Run + Sync,
) {
    let (cost, strategy) = (cost(count, bytes), Strategy::for_blocks(count, bytes));
    if workers.threads_for(cost) == 1 {
        // SAFETY: the caller's promise.
        return unsafe { strategy.copy(blocks(0..count)) };
    }
    // SAFETY: the caller's promise; each byte is in one task.
    workers.map(cost, tasks(blocks(0..count), count), |task| unsafe {
        match task {
            Task::Blocks(run) => strategy.copy(blocks(run)),
            Task::Slice(slice) => strategy.copy([slice].into_iter()),
        }
    });
}

enum Task {
    /// The numbers of small blocks.
    Blocks(Range<usize>),
    /// Part of a large block.
    Slice(Block),
}

fn tasks(blocks: impl Iterator<Item = Block>, count: usize) -> Vec<Task> {
    const SLICE_BYTES: usize = TASK_COST * BYTES_PER_COST;
    let (mut tasks, mut start, mut run_cost) = (Vec::new(), 0, 0);
    for (at, block) in blocks.enumerate() {
        if block.bytes > SLICE_BYTES {
            let slices = (0..block.bytes).step_by(SLICE_BYTES).map(|offset| block.slice(offset, SLICE_BYTES));
            tasks.push(Task::Blocks(start..at));
            tasks.extend(slices.map(Task::Slice));
            (start, run_cost) = (at + 1, 0);
            continue;
        }
        if run_cost >= TASK_COST {
            tasks.push(Task::Blocks(start..at));
            (start, run_cost) = (at, 0);
        }
        run_cost += cost(1, block.bytes);
    }
    tasks.push(Task::Blocks(start..count));
    tasks
}

/// # Safety
/// As for [`copy`], of the indexed rows of the table and one packed row for each index.
pub unsafe fn gather(workers: &Workers, rows: IndexedRows, indices: &[usize]) {
    let (count, bytes) = (indices.len(), indices.len() * rows.row_bytes);
    let (strategy, task_rows) =
        (Strategy::for_blocks(count, bytes), TASK_COST.div_ceil(cost(1, rows.row_bytes)));
    workers.map(cost(count, bytes), indices.chunks(task_rows).enumerate().collect(), |(number, task)| {
        let block = move |(at, &index)| rows.gathered(number * task_rows + at, index);
        // SAFETY: the caller's promise; each packed row is in one task.
        unsafe { strategy.copy(task.iter().enumerate().map(block)) }
    });
}

/// Of equal indices, the last wins: each row of the table has one owner, which goes through them in order.
///
/// # Safety
/// As for [`gather`].
pub unsafe fn scatter(workers: &Workers, rows: IndexedRows, indices: &[usize]) {
    const CHUNK: usize = 1024;
    let cost = cost(indices.len(), indices.len() * rows.row_bytes);
    // A row may be written twice, which stores that bypass the cache do not allow without a fence between.
    let (strategy, owners) = (Strategy::cached(rows.row_bytes), workers.threads_for(cost));
    // By page, so that owners seldom share a cache line, and hashed, so that strides spread evenly.
    let owner_of = |index: usize| {
        let page = (index * rows.row_bytes / 4096) as u32;
        (page.wrapping_mul(0x9e37_79b9) as usize * owners) >> 32
    };
    workers.map(cost, (0..owners).collect(), |owner| {
        let mut owned = [0u16; CHUNK];
        for (number, chunk) in indices.chunks(CHUNK).enumerate() {
            let mut count = 0;
            for (at, &index) in chunk.iter().enumerate() {
                owned[count] = at as u16;
                count += usize::from(owner_of(index) == owner);
            }
            let block = move |at: usize| rows.scattered(number * CHUNK + at, chunk[at]);
            // SAFETY: the caller's promise; no other thread writes these rows.
            unsafe { strategy.copy(owned[..count].iter().map(|&at| block(at.into()))) }
        }
    });
}
