//! What every store does, whether its rows are in this process or on servers.

use std::sync::Arc;

use recore_common::Result;
use serde::{Deserialize, Serialize};

use crate::batch::{Applied, Exec, Lookup, Mutation, TableHandle, TableMap};
use crate::schema::{Description, Schema, TableStats};
use crate::storage::{Catalog, Checkpoint, CheckpointReader, Disk, Label};

/// Where a store's rows are. The tables that it is given must be its own.
pub trait Backend: Send + Sync {
    /// The tables that this process has handles of.
    fn tables(&self) -> &TableMap;
    /// What its calls run on in this process.
    fn exec(&self) -> &Exec;
    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>>;
    /// Its schema and counts as they are now. The handle then has that schema too.
    fn describe(&self, table: &TableHandle) -> Result<Description>;
    /// The table's counters.
    fn table_stats(&self, table: &TableHandle) -> Result<TableStats>;
    /// The store's counters.
    fn stats(&self) -> Result<JsonObject>;

    /// Runs reads of any number of tables. It changes none of them.
    fn lookup(&self, parts: Vec<Lookup>) -> Result<()>;
    /// Sets `found` to 1 for the keys that have a row, and to 0 for the others.
    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()>;
    /// Hints that the keys will soon be read. It never waits for a disk.
    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()>;
    /// Appends some thousands of keys at most, and returns the cursor after them unless it is the end.
    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>>;
    /// What has changed in each table since its positions, which are the `end` of an earlier answer.
    fn changes(&self, tables: &[(&TableHandle, &[ChangePosition])], lists_keys: bool)
    -> Result<Vec<Changes>>;

    /// Fails if the store may only be read.
    fn check_writable(&self) -> Result<()>;
    /// The only way to change the store.
    fn apply(&self, mutation: Mutation) -> Result<Applied>;
    /// Frees the tables. If it `saves`, it first makes its changes last, and stays open if that fails.
    fn close(&self, saves: bool) -> Result<()>;

    /// Fails, saying why, if the store cannot have any.
    fn checkpoints(&self) -> Result<&dyn Checkpoints>;

    /// `None` unless the store is on recore's servers.
    fn shards(&self) -> Option<&dyn Shards> {
        None
    }

    /// Applies `Mutation::CreateTable`.
    fn create_table(
        &self,
        name: &str,
        width: usize,
        schema: Schema,
        exist_ok: bool,
    ) -> Result<Arc<TableHandle>> {
        let applied = self.apply(Mutation::CreateTable { name, width, schema, exist_ok })?;
        Ok(applied.table.expect("the table was made or found"))
    }
}

/// A store's checkpoints. `which` is an id, a name or a uid.
pub trait Checkpoints {
    /// Fails unless one can be taken.
    fn check_can_take(&self) -> Result<()>;
    /// Writes the store as it is between two calls, and returns once that will outlast a crash. `begun` is called
    /// at the snapshot, and calls go on from then.
    fn take(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()>;
    /// Those that are complete now.
    fn catalog(&self) -> Result<Catalog>;
    /// The one that the store was last equal to.
    fn current(&self) -> Result<Option<Checkpoint>>;
    /// Puts the store at that one, between two calls. A writer loses the changes since its last checkpoint, and
    /// makes this one the head; later ones stay, until `keep` needs their place. A reader stops following.
    fn roll_back(&self, which: &str) -> Result<()>;
    /// Moves a reader to the head, and says whether that was another checkpoint. It then follows again.
    fn refresh(&self) -> Result<bool>;
    /// The head goes only if a new one has no room beside it, and then that is taken.
    fn remove(&self, which: &str) -> Result<()>;
    /// Opens that one, or else the current one. Its files stay for as long as the reader does.
    fn open(&self, which: Option<&str>) -> Result<CheckpointReader>;
    /// Makes a store of its own from that one, or else the current one.
    fn copy(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()>;
    /// Checkpoints any changes, then frees all the space that it can without dropping a checkpoint.
    fn compact(&self) -> Result<()>;
}

/// What only a client of servers has.
pub trait Shards {
    /// Tells this client from the others.
    fn client_id(&self) -> u64;
    /// The latest clients to change the table.
    fn writers(&self, table: &TableHandle) -> Result<Vec<TableWriter>>;
    /// The stats of each shard that answers, for a trace.
    fn poll_stats(&self) -> Vec<JsonObject>;
    /// Whether it takes its steps together with other ranks.
    fn is_rank(&self) -> bool;
    /// Changes with each rollback of the store that it has heard of.
    fn epoch(&self) -> u64;
    /// What its gradients are multiplied by.
    fn gradient_scale(&self) -> f32;
    /// As `pending_norm`, of what the shards would get from all ranks.
    fn gradient_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64>;
    /// Fails if a call that has returned is unfinished.
    fn check_finished(&self) -> Result<()>;
    /// Finishes what calls that have returned left to do.
    fn flush(&self) -> Result<()>;
}

/// Options or stats, by name.
pub type JsonObject = serde_json::Map<String, serde_json::Value>;

/// A client that has changed a table on one shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableWriter {
    /// As `Shards::client_id`.
    pub client: u64,
    pub shard: usize,
    /// Of its last change, in microseconds by that shard's clock.
    pub time: u64,
    /// Whether it has a connection to the shard now.
    pub is_connected: bool,
}

/// A point in the changes to one shard of a table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangePosition {
    /// Random, and new whenever any row may have changed.
    pub(crate) epoch: u64,
    /// The keys that writes, steps and deletions have named in that epoch, repeats included.
    pub(crate) keys: u64,
}

impl ChangePosition {
    /// One that no shard has. It lets a client see whether something else has stayed the same.
    pub fn marker(epoch: u64) -> Self {
        Self { epoch, keys: 0 }
    }
}

/// What has changed in a table since some positions.
#[derive(Serialize, Deserialize)]
pub struct Changes {
    /// One for each shard.
    pub end: Vec<ChangePosition>,
    /// How many keys were named. `None` if any row may have changed.
    pub count: Option<u64>,
    /// Those keys, unless they are too many, or too long ago.
    pub keys: Option<Vec<u64>>,
}

impl Changes {
    /// With those of another shard.
    pub fn merge(self, other: Self) -> Self {
        Self {
            end: [self.end, other.end].concat(),
            count: self.count.zip(other.count).map(|(own, more)| own.saturating_add(more)),
            keys: self.keys.zip(other.keys).map(|(own, more)| [own, more].concat()),
        }
    }
}

/// Part of what has changed in one shard of a table, for a follower.
pub struct ChangedKeys {
    /// `None` if any row may have changed.
    pub keys: Option<Vec<u64>>,
    /// After those keys.
    pub end: ChangePosition,
    pub has_more: bool,
}

/// Where a scan goes on from. The default is the beginning.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The shards before this one are done.
    pub shard: usize,
    /// In the index. It keeps its meaning when segments split.
    pub at: u32,
    /// Part of the index's salt, without which `at` means nothing.
    pub(crate) order: Option<u16>,
}

impl Cursor {
    pub fn of_shard(shard: usize) -> Self {
        Self { shard, ..Self::default() }
    }
}
