//! The one value for every change to a store.

use std::sync::Arc;

use super::{Gradients, TableHandle, Write};
use crate::schema::{Description, PartitionSet, Schema, SchemaEdit};

/// A backend applies it whole, or refuses it and changes nothing, unless the error is `Incomplete`.
pub enum Mutation<'a> {
    /// Sets rows in any number of tables. Of equal keys, the last wins.
    Write(Vec<Write<'a>>),
    /// Takes one step on each table named. Their pending gradients stay as they are.
    Update(Vec<Gradients<'a>>),
    /// Takes one step on each table with its pending gradients, which stay if it `keeps` them, or is refused.
    Step { tables: &'a [Arc<TableHandle>], keeps: bool },
    /// Counts a step that was left out for a gradient that is not finite.
    SkipStep(&'a TableHandle),
    /// Deletes the keys' rows and state. New rows reuse their space.
    Delete(&'a TableHandle, &'a [u64]),
    /// Deletes every row, admission count and pending gradient, and frees their memory. The step count stays.
    Clear(&'a TableHandle),
    /// Sets the step count, as before rows are restored. Moving it on expires rows, as steps would.
    SetSteps(&'a TableHandle, u64),
    /// Sets the base rate, and ends any schedule. Even a read-only store takes it.
    SetRate(&'a TableHandle, f64),
    /// With `exist_ok`, a table of that name will do if it has this schema, or was made with it.
    CreateTable { name: &'a str, width: usize, schema: Schema, exist_ok: bool },
    /// Changes the settings of a table in use.
    Configure(&'a TableHandle, SchemaEdit<'a>),
    /// Later calls on the table fail.
    DropTable(&'a str),
    /// Takes in part of another replica of the table, bit for bit. It drops no row.
    Import(&'a TableHandle, Import<'a>),
}

/// Records are as a segment has them, without their checksums.
#[derive(Clone, Copy)]
pub enum Import<'a> {
    /// Of distinct keys. They replace those keys' rows.
    Rows(&'a [u8]),
    /// They replace all the admission counts of those partitions.
    Counters(PartitionSet, &'a [u8]),
    /// The numbers of steps and calls.
    Counts(&'a Description),
}

/// What a mutation did.
#[derive(Default)]
pub struct Applied {
    /// Its sequence number, if it changed an engine. A client has none: each shard numbers its own part.
    pub sequence: Option<u64>,
    /// The rows that it deleted, or the tables that it dropped.
    pub count: u64,
    /// The table that it made or found.
    pub table: Option<Arc<TableHandle>>,
}

impl From<()> for Applied {
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl From<u64> for Applied {
    fn from(count: u64) -> Self {
        Self { count, ..Self::default() }
    }
}

impl From<Arc<TableHandle>> for Applied {
    fn from(table: Arc<TableHandle>) -> Self {
        Self { table: Some(table), ..Self::default() }
    }
}
