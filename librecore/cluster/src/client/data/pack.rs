//! Splits each shard's keys into frames.

use std::ops::Range;

use recore_common::Result;
use recore_engine::TableHandle;
use recore_transfer::Frame;

use super::routing::{ShardBags, ShardedKeys};
use crate::wire::{BatchHeader, Flags, Header, Kind, MAX_FRAME_BYTES, TableBatchMut};

/// The most that a table batch takes besides its arrays, in a request or in a reply.
const OVERHEAD: usize = 512;

type Frames = Result<Vec<Frame>>;

/// One part of a call: a table, the header for its batches, and its keys for all the shards.
pub struct Routed<'a>(pub &'a TableHandle, pub BatchHeader, pub Rows<'a>);

/// What the rows of a request or reply stand for.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// One key each. They are numbered by the keys' indices.
    Keys(&'a ShardedKeys),
    /// One bag each. They are numbered from 0 on each shard.
    Bags(&'a [ShardBags]),
}

/// One shard's keys of a part.
struct ShardPart<'a> {
    table: &'a str,
    header: BatchHeader,
    rows: Range<usize>,
    keys: &'a [u64],
    bags: Option<&'a ShardBags>,
}

impl<'a> ShardPart<'a> {
    fn new(&Routed(table, header, rows): &Routed<'a>, shard: usize) -> Self {
        let (rows, keys, bags) = match rows {
            Rows::Keys(all) => (all.indices(shard), all.keys(), None),
            Rows::Bags(all) => (0..all[shard].rows.len(), &all[shard].keys[..], Some(&all[shard])),
        };
        let has_weights = bags.is_some_and(|bags| bags.weights.iter().any(|&weight| weight != 1.0));
        let header = header.with(Flags::BAGS, bags.is_some()).with(Flags::WEIGHTS, has_weights);
        Self { table: table.name(), header, rows, keys, bags }
    }

    fn keys_of(&self, rows: Range<usize>) -> Range<usize> {
        let Some(bags) = self.bags else { return rows };
        bags.offsets[rows.start] as usize..bags.offsets[rows.end] as usize
    }

    /// An upper bound on what these rows take, in a request or in a reply.
    fn bytes(&self, kind: Kind, rows: Range<usize>) -> usize {
        let has_rows = kind == Kind::Read || kind.has_rows();
        let row = if has_rows { self.header.format().bytes() + self.header.state_bytes() } else { 0 };
        let (row, key) = if self.bags.is_some() { (row + 8, 12) } else { (row, 8) };
        OVERHEAD + rows.len() * row + self.keys_of(rows).len() * key
    }
}

/// A run of a part's rows, which is sent as one table batch.
pub struct Chunk {
    pub shard: usize,
    pub part: usize,
    pub rows: Range<usize>,
    pub header: BatchHeader,
}

/// One shard's frames of a call.
pub struct PackedRequest<'a> {
    kind: Kind,
    parts: Vec<ShardPart<'a>>,
    frames: Vec<Vec<Chunk>>,
}

impl<'a> PackedRequest<'a> {
    /// Given the total, `frame_bytes` says about how large a frame and its reply should be. A frame has at least
    /// one row. A part with no rows for the shard is sent only in a mutation.
    pub fn new(kind: Kind, parts: &[Routed<'a>], shard: usize, frame_bytes: impl Fn(usize) -> usize) -> Self {
        let parts = Vec::from_iter(parts.iter().map(|part| ShardPart::new(part, shard)));
        let sent = || parts.iter().enumerate().filter(|(_, it)| !(kind.is_read() && it.rows.is_empty()));
        let total = sent().map(|(_, part)| part.bytes(kind, part.rows.clone())).sum();
        let most = frame_bytes(total).min(MAX_FRAME_BYTES - Header::BYTES);
        let (mut frames, mut free) = (Vec::<Vec<Chunk>>::new(), 0);
        for (at, part) in sent() {
            let Range { mut start, end } = part.rows;
            loop {
                let least = end.min(start + 1);
                if frames.is_empty() || part.bytes(kind, start..least) > free {
                    frames.push(Vec::new());
                    free = most;
                }
                let stop = last_where(least..end, |stop| part.bytes(kind, start..stop) <= free);
                free = free.saturating_sub(part.bytes(kind, start..stop));
                let (rows, mut header) = (start..stop, part.header);
                (header.rows, header.keys) = (rows.len() as u32, part.keys_of(start..stop).len() as u32);
                frames.last_mut().expect("there is one").push(Chunk { shard, part: at, rows, header });
                start = stop;
                if start == end {
                    break;
                }
            }
        }
        Self { kind, parts, frames }
    }

    pub fn frames(&self) -> &[Vec<Chunk>] {
        &self.frames
    }

    pub fn frame_bytes(&self, frame: usize) -> usize {
        let mut end = Header::BYTES;
        self.frames[frame].iter().for_each(|chunk| _ = chunk.header.request_sections(self.kind, &mut end));
        end
    }

    /// Writes all but the frame's header. `fill` writes each chunk's rows and state.
    pub fn write(&self, frame: usize, bytes: &mut [u8], fill: impl Fn(&Chunk, TableBatchMut)) {
        let mut end = Header::BYTES;
        for chunk in &self.frames[frame] {
            let part = &self.parts[chunk.part];
            let keys = part.keys_of(chunk.rows.clone());
            let batch = TableBatchMut::new(self.kind, chunk.header, part.table, bytes, &mut end);
            batch.keys.copy_from_slice(&part.keys[keys.clone()]);
            if let Some(bags) = part.bags {
                let offsets = batch.offsets.iter_mut().zip(&bags.offsets[chunk.rows.start..]);
                offsets.for_each(|(own, all)| *own = all - keys.start as i64);
                let count = batch.weights.len();
                batch.weights.copy_from_slice(&bags.weights[keys.start..][..count]);
            }
            fill(chunk, batch);
        }
    }
}

/// For a mutation, whose frames are kept because they may have to be sent again.
pub fn to_frames(kind: Kind, parts: &[Routed], shard: usize, fill: impl Fn(&Chunk, TableBatchMut)) -> Frames {
    let packed = PackedRequest::new(kind, parts, shard, |_| MAX_FRAME_BYTES);
    let frame = |at| {
        let mut frame = Frame::new(packed.frame_bytes(at))?;
        packed.write(at, &mut frame, &fill);
        Ok(frame)
    };
    (0..packed.frames.len()).map(frame).collect()
}

/// The highest of `start..=end` that `fits`, or else `start`.
fn last_where(Range { mut start, mut end }: Range<usize>, fits: impl Fn(usize) -> bool) -> usize {
    while start < end && !fits(end) {
        let middle = start.midpoint(end + 1);
        (start, end) = if fits(middle) { (middle, end) } else { (start, middle - 1) };
    }
    end
}
