//! Every row of a table, from a checkpoint or from an open store.

use std::sync::Arc;

use recore_common::{Error, Result, error};
use recore_engine::{
    Backend, CheckpointInfo, CheckpointReader, Description, SavedRows, SavedTableReader, Scan, TableHandle,
};

/// About the most that a scan holds at a time.
const SCAN_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub enum RowSource<'a> {
    Checkpoint(&'a CheckpointReader),
    /// A row that changes while it is read comes as it was before the change, or after it.
    Store(&'a dyn Backend),
}

pub struct SourceTable<'a> {
    pub description: Description,
    /// As of when it was opened.
    pub row_count: u64,
    rows: Rows<'a>,
}

enum Rows<'a> {
    Saved(SavedTableReader<'a>),
    Open(&'a dyn Backend, Arc<TableHandle>),
}

impl<'a> RowSource<'a> {
    pub fn checkpoint(self) -> Option<CheckpointInfo> {
        let Self::Checkpoint(reader) = self else { return None };
        Some(reader.checkpoint().clone().into())
    }

    pub fn names(self) -> Result<Vec<String>> {
        Ok(match self {
            Self::Checkpoint(reader) => reader.tables().map(|it| it.description().name.clone()).collect(),
            Self::Store(store) => {
                let stats = store.stats()?;
                stats
                    .get("tables")
                    .and_then(|it| it.as_object())
                    .into_iter()
                    .flat_map(|it| it.keys())
                    .cloned()
                    .collect()
            }
        })
    }

    pub fn table(self, name: &str) -> Result<SourceTable<'a>> {
        let found = match self {
            Self::Checkpoint(reader) => {
                reader.tables().find(|it| it.description().name == name).map(Rows::Saved)
            }
            Self::Store(store) => store.open_table(name)?.map(|table| Rows::Open(store, table)),
        };
        let Some(rows) = found else {
            let whose = match self {
                Self::Checkpoint(reader) => format!("checkpoint {}", reader.checkpoint().id),
                Self::Store(_) => "the store".into(),
            };
            return Err(error!(NotFound, "{whose} has no table {name:?}; it has {:?}", self.names()?));
        };
        let (description, row_count) = match &rows {
            Rows::Saved(table) => (table.description().clone(), table.row_count()),
            Rows::Open(store, table) => (store.describe(table)?, store.table_stats(table)?.rows),
        };
        Ok(SourceTable { description, row_count, rows })
    }
}

impl SourceTable<'_> {
    /// Gives `take` all its rows, with their optimizer state, a few megabytes at a time.
    pub fn read<E: From<Error>>(&self, mut take: impl FnMut(SavedRows) -> Result<(), E>) -> Result<(), E> {
        let (store, table) = match &self.rows {
            Rows::Saved(table) => return table.read(take),
            Rows::Open(store, table) => (*store, table),
        };
        let (width, state_width) = (self.description.width, self.description.state_width());
        let most = (SCAN_BYTES / (8 + 4 * (width + state_width))).min(self.row_count as usize + 1024);
        let (mut keys, mut rows, mut state) =
            (vec![0; most], vec![0.0; most * width], vec![0.0; most * state_width]);
        let mut scan = Scan::new(table.clone());
        while let count @ 1.. =
            scan.next(store, &mut keys, &mut rows, Some(&mut state[..]).filter(|it| !it.is_empty()))?
        {
            take(SavedRows {
                keys: &keys[..count],
                rows: &rows[..count * width],
                state: &state[..count * state_width],
            })?;
        }
        Ok(())
    }
}
