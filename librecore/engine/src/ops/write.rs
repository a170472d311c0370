//! Setting and deleting rows.

use bytemuck::cast_slice;
use recore_common::{Error, Result};

use super::modify_rows;
use crate::batch::{Exec, Occurrence, Part, RadixPartitions, Write, by_table};
use crate::memtable::WRITES_AHEAD;
use crate::table::{Evictor, PreparedWrite, Table, adapt_dense, delete_rows};
use crate::util::{DType, Format, Rounding, prefetch_floats};

/// The most keys that one deletion takes while it holds a table's write lock.
const DELETED_AT_ONCE: usize = 16 * 1024;

pub fn write_rows(exec: &Exec, evictor: &Evictor, parts: &[Write]) -> Result<()> {
    parts.iter().try_for_each(Write::check_again)?;
    let parts = by_table(parts, |part| &part.table);
    let tables: Vec<_> = parts.iter().map(|parts| Table::of(&parts[0].table)).collect();
    let keys = |at: usize| {
        (
            &*tables[at],
            parts[at].iter().map(|part| Part { keys: &part.keys, scale: 1.0, slots: None }).collect(),
        )
    };
    let partition =
        |_: &[&_]| RadixPartitions::of_tables(exec, &(0..tables.len()).map(keys).collect::<Vec<_>>());
    modify_rows(evictor, false, &tables, partition, |partitions, writes| {
        let results = RadixPartitions::map(exec, partitions, |at, number| {
            inlined!(exec.kernels.run_at(writes[at].layout().format), |format| put(
                &parts[at],
                partitions[at].runs(number),
                &writes[at],
                format
            ))
        });
        results.into_iter().collect()
    })
}

#[inline(always)]
fn put<'a>(
    parts: &[&Write],
    runs: impl Iterator<Item = (usize, &'a [Occurrence])>,
    write: &PreparedWrite,
    format: Format,
) -> Result<()> {
    let (width, state_width, is_narrow) =
        (format.width, write.layout().state_width, format.dtype != DType::F32);
    let (mut writer, mut keys) = (write.writer(), Vec::new());
    let (mut cell, mut fresh_state) =
        (vec![0; if is_narrow { format.bytes() } else { 0 }], vec![0.0; state_width]);
    parts[0].table.settings().optimizer.reset(&mut fresh_state);
    for (part, occurrences) in runs.map(|(part, run)| (parts[part], run)) {
        keys.clear();
        keys.extend(occurrences.iter().map(|occurrence| occurrence.key));
        writer.find(format.kernels, &keys, std::iter::empty());
        for (at, &Occurrence { key, row, .. }) in occurrences.iter().enumerate() {
            if let Some(later) = occurrences.get(at + WRITES_AHEAD) {
                prefetch_floats(part.rows.row(later.row as usize, width).as_ptr(), width);
            }
            let values = part.rows.row(row as usize, width);
            if is_narrow {
                format.encode(values, &mut cell, Rounding::Nearest);
            }
            let values = if is_narrow { &cell[..format.bytes()] } else { cast_slice(values) };
            let state =
                part.state.as_ref().map_or(&fresh_state[..], |given| given.row(row as usize, state_width));
            writer.lock(at, key, format)?.0.set(format.kernels, values, cast_slice(state));
        }
    }
    Ok(())
}

/// Returns how many of the keys had a row.
pub fn delete_keys(table: Table, keys: &[u64]) -> Result<u64> {
    let (_retention, data, mut deleted) = (table.retention(), table.data()?, 0);
    let result = keys.chunks(DELETED_AT_ONCE).try_for_each(|keys| {
        delete_rows(&data, keys, |_, _| true, &mut deleted)
            .map(|()| data.read().unwrap().save_pre_images_if_many())
    });
    adapt_dense(&data, table.dense_keys());
    result.map(|()| deleted).map_err(|cause| if deleted > 0 { cause.part_way() } else { cause })
}

/// Expires the rows that so many steps would have.
pub fn set_steps(table: Table, steps: u64) -> Result<()> {
    let (mut retention, data) = (table.retention(), table.data()?);
    table.set_steps(steps)?;
    retention.as_mut().map_or(Ok(()), |it| it.enforce(&data, steps)).map_err(Error::part_way)
}
