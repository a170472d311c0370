//! Setting rows.

use std::sync::Arc;

use recore_common::{Result, require};

use crate::block::{BLOCK, BURST};
use crate::change::Kind;
use crate::groups::Groups;
use crate::kernels::convert::{DType, Format, Rounding};
use crate::kernels::math::largest_bits;
use crate::kernels::prefetch::prefetch_floats;
use crate::rows::Room;
use crate::table::by_table;
use crate::{Engine, Keys, Matrix, Table};

/// One table's part of a write.
#[allow(missing_docs)]
pub struct Write<'a> {
    pub table: Arc<Table>,
    pub keys: Keys<'a>,
    pub rows: Matrix<'a>,
    pub state: Option<Matrix<'a>>,
    /// The settings that it was checked against.
    checked: u32,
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
        let write = Self { checked: table.tag(), table, keys, rows, state };
        write.check_settings().map(|()| write)
    }

    fn check_settings(&self) -> Result<()> {
        let (table, count) = (&self.table, self.keys.rows());
        if let Some(state) = &self.state {
            table.check_shape("state", state.shape(), (count, table.state_width()))?;
        }
        check_fits(table.name(), table.settings().dtype, self.rows.runs(0..count))
    }

    /// Copies the inputs, so that the write can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Write<'static>> {
        let state = self.state.map(Matrix::into_owned).transpose()?;
        let (keys, rows) = (self.keys.into_owned()?, self.rows.into_owned()?);
        Ok(Write { table: self.table, keys, rows, state, checked: self.checked })
    }
}

/// Fails if rows of that type cannot hold these values.
pub fn check_fits<'a>(table: &str, dtype: DType, values: impl IntoIterator<Item = &'a [f32]>) -> Result<()> {
    require!(
        dtype != DType::Int8 || values.into_iter().all(|run| largest_bits(run) <= (f32::MAX / 4.0).to_bits()),
        "table {table:?} would hold int8 rows, which have no NaN, infinity or value near it"
    );
    Ok(())
}

impl Engine {
    /// Sets rows in any number of tables. Of equal keys, the last wins.
    pub fn write(&self, parts: Vec<Write>) -> Result<()> {
        let _pass = self.enter_to_change()?;
        parts.iter().filter(|part| part.checked != part.table.tag()).try_for_each(Write::check_settings)?;
        let parts = by_table(&parts, |part| &part.table);
        let tables: Vec<&Table> = parts.iter().map(|parts| &*parts[0].table).collect();
        let keys = |at: usize| (tables[at], parts[at].iter().map(|part| (&part.keys, 1.0)).collect());
        let groups = self.deal(&(0..tables.len()).map(keys).collect::<Vec<_>>())?;
        self.change(Kind::Write, &tables, groups, |groups, rooms| {
            let tasks = (0..tables.len()).flat_map(|at| groups[at].numbers().map(move |group| (at, group)));
            let total = groups.iter().map(|groups| groups.cost).sum();
            let results = self.workers.map(total, tasks.collect(), |(at, group)| {
                self.kernels.run_at(
                    rooms[at].rows.shape.format,
                    #[inline(always)]
                    |format| put(&parts[at], &groups[at], group, &rooms[at], format),
                )
            });
            results.into_iter().collect()
        })
    }
}

#[inline(always)]
fn put(parts: &[&Write], groups: &Groups, group: usize, room: &Room, format: Format) -> Result<()> {
    let (width, state_width) = (format.width, room.rows.shape.state_width);
    let (mut writer, mut keys, optimizer) = (room.writer(), Vec::new(), parts[0].table.settings().optimizer);
    let runs =
        groups.group(group).flat_map(|(part, run)| run.chunks(BLOCK).map(move |run| (parts[part], run)));
    for (part, mentions) in runs {
        keys.clear();
        keys.extend(mentions.iter().map(|mention| mention.key));
        writer.find(&keys, format);
        for (at, mention) in mentions.iter().enumerate() {
            if let Some(later) = mentions.get(at + BURST) {
                prefetch_floats(part.rows.row(later.row as usize, width).as_ptr(), width);
            }
            let mut row = writer.lock(at, mention.key, format)?;
            let (values, state) = row.parts();
            format.encode(part.rows.row(mention.row as usize, width), values, Rounding::Nearest);
            match &part.state {
                Some(given) => state.copy_from_slice(given.row(mention.row as usize, state_width)),
                None => optimizer.reset(state),
            }
        }
    }
    Ok(())
}
