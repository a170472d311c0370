//! Dealing a mutation's frames out again, for a map that has changed since they were packed.

use recore_common::Result;
use recore_engine::partition_of;
use recore_transfer::Frame;

use super::view::View;
use crate::wire::{BatchHeader, Flags, Header, Kind, TableBatch, TableBatchMut};

/// One shard's frames under the `new` view, from all the shards' under the `old`. Each key's rows keep their order.
pub fn repack(kind: Kind, old: &View, frames: &[Vec<Frame>], new: &View, shard: usize) -> Result<Vec<Frame>> {
    let mut repacked = Vec::new();
    for (source, frame) in frames.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |it| (at, it)))
    {
        let is_kept = |key: u64| {
            let partition = partition_of(key);
            old.primaries.of(partition) == [source as u16]
                && new.holders.of(partition).contains(&(shard as u16))
        };
        let batches = if kind == Kind::Ddl {
            Vec::new()
        } else {
            TableBatch::all(kind, frame).collect::<Result<_>>()?
        };
        // Every shard must hear of every table, and the first had them all.
        let parts = batches.into_iter().map(|it| Selection::new(it, is_kept));
        let parts = Vec::from_iter(parts.filter(|it| source == 0 || !it.keys.is_empty()));
        if !parts.is_empty() {
            repacked.push(to_frame(kind, &parts)?);
        } else if source == 0 {
            let mut copy = Frame::new(frame.len())?;
            copy.copy_from_slice(frame);
            repacked.push(copy);
        }
    }
    Ok(repacked)
}

/// Some of a batch's keys and rows, by their positions.
struct Selection<'a> {
    batch: TableBatch<'a>,
    header: BatchHeader,
    keys: Vec<usize>,
    rows: Vec<usize>,
    offsets: Vec<i64>,
}

impl<'a> Selection<'a> {
    fn new(batch: TableBatch<'a>, is_kept: impl Fn(u64) -> bool) -> Self {
        let (mut header, mut keys, mut rows, mut offsets) = (batch.header, Vec::new(), Vec::new(), vec![0]);
        for row in 0..header.rows as usize {
            let bag = || batch.offsets[row] as usize..batch.offsets[row + 1] as usize;
            let (before, own) = (keys.len(), if header.has(Flags::BAGS) { bag() } else { row..row + 1 });
            keys.extend(own.filter(|&at| is_kept(batch.keys[at])));
            if keys.len() > before {
                rows.push(row);
                offsets.push(keys.len() as i64);
            }
        }
        (header.keys, header.rows) = (keys.len() as u32, rows.len() as u32);
        Self { batch, header, keys, rows, offsets }
    }
}

fn to_frame(kind: Kind, parts: &[Selection]) -> Result<Frame> {
    let mut bytes = Header::BYTES;
    parts.iter().for_each(|part| _ = part.header.request_sections(kind, &mut bytes));
    let (mut frame, mut end) = (Frame::new(bytes)?, Header::BYTES);
    for Selection { batch, header, keys, rows, offsets } in parts {
        let new = TableBatchMut::new(kind, *header, batch.table, &mut frame, &mut end);
        gather(batch.keys, keys, new.keys);
        gather(batch.weights, keys, new.weights);
        gather(batch.rows, rows, new.rows);
        gather(batch.state, rows, new.state);
        new.offsets.iter_mut().zip(offsets).for_each(|(new, offset)| *new = *offset);
    }
    Ok(frame)
}

/// Fills `to`, which may be empty, with equally long items.
fn gather<T: Copy>(from: &[T], positions: &[usize], to: &mut [T]) {
    let size = to.len() / positions.len().max(1);
    for (item, at) in to.chunks_exact_mut(size.max(1)).zip(positions) {
        item.copy_from_slice(&from[at * size..][..size]);
    }
}
