//! Passes over all the gradients of a call.
//!
//! The parts of a call are often blocks of columns in one wide array. Going through one part at a time
//! would touch a new page for every row, so these passes take the same few rows of all parts together.

use std::ops::Range;

use recore_common::Result;
use recore_common::streaming::exceeds_cache;
use recore_common::workers::cost;

use super::{Batch, Exec};
use crate::util::Kernels;

/// A tile is at least about this large, in both ways.
const TILE_FLOATS: usize = 32 * 1024;
const TILE_ROWS: usize = 16;

fn floats(batch: &Batch) -> usize {
    batch.grads.shape().0 * batch.grads.shape().1
}

/// Each batch's `Batch::bound`.
pub fn bounds_of(exec: &Exec, batches: &[&Batch]) -> Vec<f64> {
    for_tiles(exec, batches, |_, _| None)
}

/// As `bounds_of`, also packing each batch's gradients into its buffer.
pub fn bounds_and_copies(exec: &Exec, batches: &[&Batch], buffers: &mut [Vec<f32>]) -> Result<Vec<f64>> {
    for (buffer, batch) in buffers.iter_mut().zip(batches) {
        buffer.try_reserve_exact(floats(batch).saturating_sub(buffer.len()))?;
        buffer.resize(floats(batch), 0.0);
    }
    let mut rest: Vec<&mut [f32]> = buffers.iter_mut().map(Vec::as_mut_slice).collect();
    Ok(for_tiles(exec, batches, |part, floats| rest[part].split_off_mut(..floats)))
}

fn for_tiles<'a>(
    exec: &Exec,
    batches: &[&Batch],
    mut target: impl FnMut(usize, usize) -> Option<&'a mut [f32]>,
) -> Vec<f64> {
    let total: usize = batches.iter().map(|batch| floats(batch)).sum();
    let most_rows = batches.iter().map(|batch| batch.keys.rows()).max().unwrap_or(0);
    let count = total.div_ceil(TILE_FLOATS).min(most_rows.div_ceil(TILE_ROWS));
    let tile = |at: usize| {
        let share = |(part, batch): (usize, &&Batch)| {
            let (rows, width) = batch.grads.shape();
            let range = rows * at / count..rows * (at + 1) / count;
            (target(part, range.len() * width), range)
        };
        batches.iter().enumerate().map(share).collect::<Vec<(_, Range<usize>)>>()
    };
    // A copy shares the cache with its source.
    let bypasses = exceeds_cache(2 * total * size_of::<f32>());
    let tiles = exec.workers.map(cost(1, total / 8), (0..count).map(tile).collect(), |tile| {
        // SAFETY: each run of the targets is written once, and read only after this task.
        #[allow(unsafe_code)]
        let writer = unsafe { Kernels::BASELINE.streaming_writer(bypasses) };
        let mut bounds = Vec::with_capacity(batches.len());
        for (part, (target, range)) in tile.into_iter().enumerate() {
            let batch = batches[part];
            bounds.push(batch.bound(range.clone(), exec.kernels));
            if let Some(mut target) = target {
                for run in batch.grads.runs(range) {
                    writer.copy_row(
                        target.split_off_mut(..run.len()).expect("the buffer was sized for it"),
                        run,
                    );
                }
            }
        }
        bounds
    });
    (0..batches.len()).map(|part| tiles.iter().map(|bounds| bounds[part]).sum()).collect()
}
