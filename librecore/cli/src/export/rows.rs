//! Going through a table, with a progress bar.

use anyhow::Result;
use recore_engine::SavedRows;
use recore_frozen::SourceTable;

use crate::terminal::progress;

pub fn read(
    table: &SourceTable,
    verb: &'static str,
    mut take: impl FnMut(SavedRows) -> Result<()>,
) -> Result<()> {
    let bar = progress(verb, table.row_count);
    table.read(|batch| {
        bar.inc(batch.keys.len() as u64);
        take(batch)
    })
}
