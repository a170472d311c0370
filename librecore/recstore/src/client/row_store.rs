//! RecStore's operations on a key space, in this process or on servers.

use std::sync::Arc;

use recore_common::{Error, Result, error};
use recore_engine::{Backend, Cursor, Optimizer, TableHandle};
use serde_json::Value;

use crate::protocol::extension::{ExtRequest, KeyPage, ShardInfo};
use crate::protocol::payload::Item;

pub type LocalTable = (Arc<dyn Backend>, Arc<TableHandle>);

pub trait RowStore: Send + Sync {
    /// An object, for the store's stats.
    fn describe(&self) -> Value;
    fn has_servers(&self) -> bool;
    /// Whether a row may come back wider than it was written, as from RecStore's own server.
    fn pads_rows(&self) -> bool;
    fn optimizer(&self) -> Result<Optimizer>;

    /// Gives `take` each key's number and row, which is empty if it has none. Most rows will be `width` wide.
    fn get(&self, keys: &[u64], width: usize, take: &mut dyn FnMut(usize, &[u8])) -> Result<()>;
    fn put(&self, items: &[Item]) -> Result<()>;
    fn update(&self, name: &str, items: &[Item], lr: f64) -> Result<()>;
    fn register(&self, name: &str, width: usize) -> Result<()>;
    fn clear(&self) -> Result<()>;

    fn metadata(&self, ask: ExtRequest) -> Result<u64>;
    /// One for each shard.
    fn info(&self) -> Result<Vec<ShardInfo>>;
    fn list(&self, width: Option<usize>, from: Cursor) -> Result<KeyPage>;

    /// The ordinary table that holds all the rows, if they all have that width and it is in this process.
    fn only_table(&self, _width: usize) -> Result<Option<LocalTable>> {
        Ok(None)
    }
}

pub fn cannot(what: &str) -> Error {
    error!(Unavailable, "RecStore's protocol cannot {what}")
}

pub fn refused_update(name: &str) -> Error {
    error!(
        InvalidArgument,
        "the update was refused: either table {name:?} was never initialized, or a gradient is not of its row's width"
    )
}
