//! What a store does, whether its rows are in this process or on servers.

mod background;
mod embedded;
mod options;

use std::sync::Arc;

use recore_common::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    Checkpoint, Description, Disk, Engine, Gradients, Label, Lookup, Scanned, Schema, Table, TableStats,
    Write,
};

pub use embedded::Embedded;
pub use options::{Options, parse_bytes};

/// A client that has changed a table on one shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Writer {
    /// As `Backend::client`.
    pub client: u64,
    /// The shard's number.
    pub shard: usize,
    /// Of its last change, in microseconds by that shard's clock.
    pub time: u64,
    /// Whether it has a connection to the shard now.
    pub is_connected: bool,
}

/// Each method does what [`Engine`]'s of that name does, wherever the rows are.
#[allow(missing_docs)]
pub trait Backend: Scanned + Send + Sync {
    /// It has the tables' settings, learning rates and gathered gradients, but perhaps not their rows.
    fn engine(&self) -> &Engine;
    fn stats(&self) -> Result<Map<String, Value>>;
    /// The stats of each shard, or of the whole store, for a trace.
    fn memory(&self) -> Result<Vec<Map<String, Value>>> {
        Ok(vec![self.stats()?])
    }
    fn check_writable(&self) -> Result<()>;
    /// Fails if a call that has returned is unfinished.
    fn check_finished(&self) -> Result<()>;
    /// Finishes what calls that have returned left to do.
    fn flush(&self) -> Result<()>;
    fn close(&self, saves: bool) -> Result<()>;

    fn create_table(&self, name: &str, width: usize, schema: Schema, exist_ok: bool) -> Result<Arc<Table>>;
    fn table(&self, name: &str) -> Result<Option<Arc<Table>>>;
    fn drop_table(&self, name: &str) -> Result<bool>;
    fn configure(&self, table: &Table, edit: &dyn Fn(Schema) -> Result<Schema>) -> Result<()>;
    /// Its schema and steps as they are now, which `table` then has too.
    fn describe(&self, table: &Table) -> Result<Description>;
    fn table_stats(&self, table: &Table) -> Result<TableStats>;
    /// On servers, what tells this client from the others.
    fn client(&self) -> Option<u64> {
        None
    }
    /// On servers, the latest clients to change the table.
    fn writers(&self, _: &Table) -> Result<Vec<Writer>> {
        Ok(Vec::new())
    }
    fn row_count(&self, table: &Table) -> Result<u64>;
    fn steps(&self, table: &Table) -> Result<u64>;
    fn set_steps(&self, table: &Table, steps: u64) -> Result<()>;

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()>;
    fn contains(&self, table: &Table, keys: &[u64], found: &mut [u8]) -> Result<()>;
    /// It never waits for a disk.
    fn prefetch(&self, table: &Arc<Table>, keys: &[u64]) -> Result<()>;

    fn write(&self, parts: Vec<Write>) -> Result<()>;
    fn update(&self, parts: Vec<Gradients>) -> Result<()>;
    fn accumulate(&self, parts: Vec<Gradients>) -> Result<()>;
    fn step(&self, tables: &[Arc<Table>], keeps: bool) -> Result<()>;
    fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64>;
    fn delete(&self, table: &Table, keys: &[u64]) -> Result<u64>;
    fn clear(&self, table: &Table) -> Result<()>;

    fn check_can_checkpoint(&self) -> Result<()>;
    fn checkpoint(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()>;
    /// Those that are complete, oldest first.
    fn checkpoints(&self) -> Result<Vec<Checkpoint>>;
    fn current_checkpoint(&self) -> Result<Option<Checkpoint>>;
    fn roll_back(&self, which: &str) -> Result<()>;
    fn refresh(&self) -> Result<bool>;
    fn drop_checkpoint(&self, which: &str) -> Result<()>;
    /// Makes a store of its own from that checkpoint, or else the current one.
    fn copy_checkpoint(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()>;
    fn compact(&self) -> Result<()>;
}
