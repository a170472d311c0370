//! Writes and deletions. Equal keys are all sent, in order: the last must win, and some tables count them.

use bytemuck::cast_slice;
use recore_common::Result;
use recore_common::trace::{Layer, Span};
use recore_engine::{DType, Keys, TableHandle, Write};

use super::DataPlane;
use super::pack::{Chunk, Routed, Rows, to_frames};
use super::routing::ShardedKeys;
use crate::client::connection::ShardedMutation;
use crate::wire::{BatchHeader, Kind, TableBatchMut};

impl DataPlane {
    pub fn write(&self, parts: &[Write]) -> Result<()> {
        let (view, span) = (self.retry_log.view()?, Span::child(Layer::Client, "pack"));
        let sort = |part: &Write| part.table.check_alive().and(ShardedKeys::new(&part.keys, &view.holders));
        let sorted = parts.iter().map(sort).collect::<Result<Vec<_>>>()?;
        let routed = Vec::from_iter(parts.iter().zip(&sorted).map(|(Write { table, state, .. }, keys)| {
            let state_width = state.as_ref().map(|state| state.shape().1);
            Routed(table, BatchHeader::new(table, DType::F32).with_state(state_width), Rows::Keys(keys))
        }));
        let fill = |chunk: &Chunk, batch: TableBatchMut| {
            let (Write { table, rows, state, .. }, keys) = (&parts[chunk.part], &sorted[chunk.part]);
            for (index, cell) in chunk.rows.clone().zip(batch.rows.chunks_exact_mut(4 * table.width())) {
                cell.copy_from_slice(cast_slice(rows.row(keys.first(index), table.width())));
            }
            if let Some(state) = state.as_ref().filter(|state| state.shape().1 > 0) {
                for (index, cell) in chunk.rows.clone().zip(batch.state.chunks_exact_mut(state.shape().1)) {
                    cell.copy_from_slice(state.row(keys.first(index), cell.len()));
                }
            }
        };
        let frames = |shard| to_frames(Kind::Write, &routed, shard, fill);
        let mutation = span.around(|| ShardedMutation::new(&view, Kind::Write, frames))?;
        self.retry_log.submit_all(mutation).map(drop)
    }

    pub fn delete(&self, table: &TableHandle, keys: &[u64]) -> Result<u64> {
        table.check_alive()?;
        let view = self.retry_log.view()?;
        let keys = ShardedKeys::new(&Keys::new(keys, None, None)?, &view.holders)?;
        let routed = [Routed(table, BatchHeader::new(table, DType::F32), Rows::Keys(&keys))];
        let frames = |shard| to_frames(Kind::Delete, &routed, shard, |_, _| {});
        let counts = self.retry_log.submit_all(ShardedMutation::new(&view, Kind::Delete, frames)?)?;
        Ok(counts.into_iter().fold(0, u64::saturating_add))
    }
}
