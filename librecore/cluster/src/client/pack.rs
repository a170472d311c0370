//! Cuts one shard's keys into frames.

use std::ops::Range;

use recore_common::Result;
use recore_engine::TableHandle;
use recore_transfer::Frame;

use super::routing::{Bagged, Routing};
use crate::wire::{Flags, Head, Header, Kind, MAX_FRAME_BYTES, PieceMut};

/// The most that a piece takes besides its arrays, in a request or in a reply.
const OVERHEAD: usize = 512;

/// One shard's keys of one part of a call.
pub struct Share<'a> {
    /// Which part.
    pub part: usize,
    table: &'a TableHandle,
    head: Head,
    /// Its rows are these slots of the part's routing, or else bags, from 0.
    pub rows: Range<usize>,
    keys: &'a [u64],
    bags: Option<&'a Bagged>,
}

/// A run of a share's rows: one piece.
pub struct Slice {
    pub share: usize,
    pub rows: Range<usize>,
}

impl<'a> Share<'a> {
    pub fn of_slots(
        part: usize,
        table: &'a TableHandle,
        head: Head,
        routing: &'a Routing,
        shard: usize,
    ) -> Self {
        Self { part, table, head, rows: routing.slots(shard), keys: &routing.keys, bags: None }
    }

    pub fn of_bags(part: usize, table: &'a TableHandle, mut head: Head, bags: &'a Bagged) -> Self {
        let has_weights = bags.weights.iter().any(|&weight| weight != 1.0);
        head.flags = head.flags.with(Flags::BAGS, true).with(Flags::WEIGHTS, has_weights);
        Self { part, table, head, rows: 0..bags.rows.len(), keys: &bags.keys, bags: Some(bags) }
    }

    fn keys_of(&self, rows: Range<usize>) -> Range<usize> {
        self.bags
            .map_or(rows.clone(), |bags| bags.offsets[rows.start] as usize..bags.offsets[rows.end] as usize)
    }

    /// At least what these rows take in a request, and at least what they take in a reply.
    pub fn bytes(&self, kind: Kind, rows: Range<usize>) -> usize {
        let has_rows = kind == Kind::Read || kind.has_rows();
        let row = if has_rows { self.head.format().bytes() + self.head.state_bytes() } else { 0 };
        let (row, key) = if self.bags.is_some() { (row + 8, 12) } else { (row, 8) };
        OVERHEAD + rows.len() * row + self.keys_of(rows).len() * key
    }

    pub fn head(&self, rows: Range<usize>) -> Head {
        let mut head = self.head;
        (head.rows, head.keys) = (rows.len() as u32, self.keys_of(rows).len() as u32);
        head
    }

    /// Fills in all but the rows and state.
    fn write<'f>(
        &self,
        kind: Kind,
        rows: Range<usize>,
        frame: &'f mut [u8],
        end: &mut usize,
    ) -> PieceMut<'f> {
        let piece = PieceMut::new(kind, self.head(rows.clone()), self.table.name(), frame, end);
        let keys = self.keys_of(rows.clone());
        piece.keys.copy_from_slice(&self.keys[keys.clone()]);
        if let Some(bags) = self.bags {
            piece
                .offsets
                .iter_mut()
                .zip(&bags.offsets[rows.start..])
                .for_each(|(own, all)| *own = all - keys.start as i64);
            let count = piece.weights.len();
            piece.weights.copy_from_slice(&bags.weights[keys.start..][..count]);
        }
        piece
    }
}

/// One shard's part of a call.
pub struct Packed<'a> {
    kind: Kind,
    pub shares: Vec<Share<'a>>,
    pub frames: Vec<Vec<Slice>>,
}

impl<'a> Packed<'a> {
    /// A frame and its reply have about `most` bytes, or else one row. A share with no rows still gets a piece.
    pub fn new(kind: Kind, shares: Vec<Share<'a>>, most: usize) -> Self {
        let most = most.min(MAX_FRAME_BYTES - Header::BYTES);
        let (mut frames, mut room) = (Vec::<Vec<Slice>>::new(), 0);
        for (at, share) in shares.iter().enumerate() {
            let Range { mut start, end } = share.rows;
            loop {
                let least = end.min(start + 1);
                if frames.is_empty() || share.bytes(kind, start..least) > room {
                    frames.push(Vec::new());
                    room = most;
                }
                let stop = last_where(least..end, |stop| share.bytes(kind, start..stop) <= room);
                room = room.saturating_sub(share.bytes(kind, start..stop));
                frames.last_mut().expect("there is one").push(Slice { share: at, rows: start..stop });
                start = stop;
                if start == end {
                    break;
                }
            }
        }
        Self { kind, shares, frames }
    }

    pub fn frame_bytes(&self, frame: usize) -> usize {
        self.frames[frame].iter().fold(Header::BYTES, |mut end, slice| {
            self.shares[slice.share].head(slice.rows.clone()).place_request(self.kind, &mut end);
            end
        })
    }

    /// All but the header. `fill` gives each piece its rows and state.
    pub fn write(
        &self,
        frame: usize,
        bytes: &mut [u8],
        mut fill: impl FnMut(&Share, Range<usize>, PieceMut),
    ) {
        let mut end = Header::BYTES;
        for Slice { share, rows } in &self.frames[frame] {
            let share = &self.shares[*share];
            fill(share, rows.clone(), share.write(self.kind, rows.clone(), bytes, &mut end));
        }
    }

    /// For a change, which may have to be sent again.
    pub fn to_frames(&self, mut fill: impl FnMut(&Share, Range<usize>, PieceMut)) -> Result<Vec<Frame>> {
        let frame = |at| {
            let mut frame = Frame::new(self.frame_bytes(at))?;
            self.write(at, &mut frame, &mut fill);
            Ok(frame)
        };
        (0..self.frames.len()).map(frame).collect()
    }
}

/// The highest of `start..=end` that `fits`, or else `start`.
fn last_where(Range { mut start, mut end }: Range<usize>, fits: impl Fn(usize) -> bool) -> usize {
    while start < end && !fits(end) {
        let middle = start.midpoint(end + 1);
        (start, end) = if fits(middle) { (middle, end) } else { (start, middle - 1) };
    }
    end
}
