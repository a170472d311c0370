//! Setting rows.

use std::sync::Arc;

use crate::block::{BLOCK, BURST};
use crate::groups::{Dealt, Grouping, PIECE_KEYS, count_new};
use crate::kernels::prefetch::Hint;
use crate::rows::Room;
use crate::table::by_table;
use crate::workers::cost;
use crate::{Engine, Keys, Matrix, Result, Table, require};

/// One table's part of a write.
pub struct Write<'a> {
    table: Arc<Table>,
    keys: Keys<'a>,
    rows: Matrix<'a>,
    state: Option<Matrix<'a>>,
}

impl<'a> Write<'a> {
    /// One row for each key. Its optimizer state starts afresh unless it is given.
    pub fn new(
        table: Arc<Table>,
        keys: Keys<'a>,
        rows: Matrix<'a>,
        state: Option<Matrix<'a>>,
    ) -> Result<Self> {
        require!(keys.bags.is_none(), "a write takes one row a key, not bags");
        table.check_shape("rows", rows.shape(), (keys.rows(), table.width()))?;
        if let Some(state) = &state {
            table.check_shape("state", state.shape(), (keys.rows(), table.state_width()))?;
        }
        Ok(Self { table, keys, rows, state })
    }

    /// Copies the inputs, so that the write can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Write<'static>> {
        let state = self.state.map(Matrix::into_owned).transpose()?;
        Ok(Write { table: self.table, keys: self.keys.into_owned()?, rows: self.rows.into_owned()?, state })
    }

    fn cost(&self) -> usize {
        cost(self.keys.rows(), self.table.width() + self.table.state_width())
    }
}

impl Engine {
    /// Sets rows in any number of tables. Of equal keys, the last wins.
    pub fn write(&self, parts: Vec<Write>) -> Result<()> {
        let mut tables = Vec::new();
        for parts in by_table(&parts, |part| &part.table) {
            let rows = parts[0].table.rows()?;
            let cost = parts.iter().map(|part| part.cost()).sum();
            let keys = parts.iter().map(|part| part.keys.rows()).sum();
            let grouping = Grouping::new(keys, self.workers.threads_for(cost));
            let ranges = (0..parts.len())
                .flat_map(|at| parts[at].keys.pieces(PIECE_KEYS, PIECE_KEYS).map(move |range| (at, range)));
            let deal = |(at, range): (usize, _)| grouping.deal(&rows, at, &parts[at].keys, range, 1.0);
            let pieces =
                self.workers.map(cost / 8, ranges.collect(), deal).into_iter().collect::<Result<Vec<_>>>()?;
            let room = rows.reserve(pieces.iter().map(Dealt::len).sum(), |rows| count_new(rows, &pieces))?;
            tables.push((parts, grouping, pieces, room));
        }

        // Nothing refuses the call from here on.
        let tasks = tables.iter().flat_map(|table| table.1.groups().map(move |group| (table, group)));
        let total = parts.iter().map(Write::cost).sum();
        let results = self.workers.map(total, tasks.collect(), |((parts, _, pieces, room), group)| {
            self.kernels.run_at(
                parts[0].table.width(),
                #[inline(always)]
                |width| put(parts, pieces, group, room, width),
            )
        });
        results.into_iter().collect()
    }
}

#[inline(always)]
fn put(parts: &[&Write], pieces: &[Dealt], group: usize, room: &Room, width: usize) -> Result<()> {
    let state_width = room.rows().state_width();
    let (mut writer, mut keys) = (room.writer(), Vec::new());
    let runs =
        pieces.iter().flat_map(|piece| piece.group(group).chunks(BLOCK).map(|run| (parts[piece.part], run)));
    for (part, mentions) in runs {
        keys.clear();
        keys.extend(mentions.iter().map(|mention| mention.key));
        writer.find(&keys);
        for (at, mention) in mentions.iter().enumerate() {
            if let Some(later) = mentions.get(at + BURST) {
                Hint::Keep.prefetch_floats(part.rows.row(later.row as usize, width).as_ptr(), width);
            }
            let mut row = writer.lock(at, mention.key, width)?;
            let (values, state) = row.parts();
            values.copy_from_slice(part.rows.row(mention.row as usize, width));
            match &part.state {
                Some(given) => state.copy_from_slice(given.row(mention.row as usize, state_width)),
                None => part.table.settings().optimizer.reset(state),
            }
        }
    }
    Ok(())
}
