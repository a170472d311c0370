//! Writes and deletions. Equal keys all travel, in order: the last must win, and some tables count them.

use bytemuck::cast_slice;
use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_engine::{DType, Keys, TableHandle, Write};

use super::Client;
use super::change::Change;
use super::pack::{Packed, Share};
use super::routing::Routing;
use crate::wire::{Flags, Head, Kind, MAX_FRAME_BYTES};

impl Client {
    pub(super) fn write_rows(&self, parts: &[Write]) -> Result<()> {
        let span = Span::child(Layer::Client, "pack");
        let route = |part: &Write| {
            part.table.check_alive().and(Routing::new(&[&part.keys], self.shards().len(), None))
        };
        let routings = parts.iter().map(route).collect::<Result<Vec<_>>>()?;
        let frames = |shard| {
            let share = |(at, Write { table, state, .. }): (usize, &'_ Write)| {
                let head = Head::new(table, Flags::default(), DType::F32);
                let head = state.as_ref().map_or(head, |state| head.with_state(state.shape().1));
                Share::of_slots(at, &parts[at].table, head, &routings[at], shard)
            };
            let packed =
                Packed::new(Kind::Write, parts.iter().enumerate().map(share).collect(), MAX_FRAME_BYTES);
            packed.to_frames(|share, slots, piece| {
                let (Write { table, rows, state, .. }, routing) = (&parts[share.part], &routings[share.part]);
                for (slot, cell) in slots.clone().zip(piece.rows.chunks_exact_mut(4 * table.width())) {
                    cell.copy_from_slice(cast_slice(rows.row(routing.first(slot), table.width())));
                }
                if let Some(state) = state.as_ref().filter(|state| state.shape().1 > 0) {
                    for (slot, cell) in slots.zip(piece.state.chunks_exact_mut(state.shape().1)) {
                        cell.copy_from_slice(state.row(routing.first(slot), cell.len()));
                    }
                }
            })
        };
        let frames = span.around(|| self.shards().map(frames).collect())?;
        self.change(Change::new(Kind::Write, frames)).map(drop)
    }

    pub(super) fn delete_rows(&self, table: &TableHandle, keys: &[u64]) -> Result<u64> {
        table.check_alive()?;
        let routing = Routing::new(&[&Keys::new(keys, None, None)?], self.shards().len(), None)?;
        let frames = |shard| {
            let share =
                Share::of_slots(0, table, Head::new(table, Flags::default(), DType::F32), &routing, shard);
            Packed::new(Kind::Delete, vec![share], MAX_FRAME_BYTES).to_frames(|_, _, _| {})
        };
        let counts =
            self.change(Change::new(Kind::Delete, self.shards().map(frames).collect::<Result<_>>()?))?;
        Ok(counts.into_iter().fold(0, u64::saturating_add))
    }
}
