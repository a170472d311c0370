//! What a server keeps in its directory's catalog. `docs/internals/format.md` specifies the fields.

use std::collections::BTreeMap;

use recore_common::{Result, error, random};
use recore_engine::{Catalog, CheckpointReader, Description, RecordKind, ShardEntry, ShardId, is_default};
use serde::{Deserialize, Serialize};

use crate::wire::{Outcome, Rollback};

/// For each table, its latest clients and the times of their last mutations, in order.
pub type LastWrites = BTreeMap<String, Vec<(u64, u64)>>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ShardMeta {
    /// The server's unique id.
    pub id: u64,
    /// The ids of the store's servers, in order. Empty until a first client has named them.
    pub members: Vec<u64>,
    /// Changes when the server loses updates.
    pub incarnation: u64,
    /// Whether it has applied a mutation that is in neither its head nor its shutdown save.
    pub has_unsaved_changes: bool,
    /// Whether its log has all those.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_logged: bool,
    /// Of the mutations that it has applied. While any is unsaved, it describes only `shutdown_save`.
    #[serde(rename = "tally")]
    pub digest: u64,
    /// The uid of the shutdown save, if that is newer than the head.
    #[serde(rename = "resume")]
    pub shutdown_save: Option<String>,
    /// Each session's last mutation, as of the last shutdown.
    pub sessions: BTreeMap<u64, Option<Outcome>>,
    /// As of the last shutdown.
    #[serde(default)]
    pub writers: LastWrites,
    /// The uid of the store's head, which shows if the catalog lost that while the server was down.
    pub head: Option<String>,
    /// The latest, oldest first.
    #[serde(default)]
    pub rollbacks: Vec<Rollback>,
}

impl ShardMeta {
    pub fn new() -> Self {
        Self { id: random(), incarnation: random(), ..Self::default() }
    }

    /// `None` for a store that no server has opened.
    pub fn of(catalog: &Catalog) -> Result<Option<Self>> {
        let parse = |entry: &ShardEntry| {
            let meta = Self::deserialize(&entry.metadata).ok().filter(|meta| meta.shard_id() == entry.id);
            meta.ok_or_else(|| error!(Damaged, "the catalog's shard metadata is malformed"))
        };
        catalog.shard.as_ref().map(parse).transpose()
    }

    /// Whether a server that stopped now would have lost updates.
    pub fn has_volatile_changes(&self) -> bool {
        self.has_unsaved_changes && !self.is_logged
    }

    pub fn has_logged_changes(&self) -> bool {
        self.has_unsaved_changes && self.is_logged
    }

    pub fn shard_id(&self) -> ShardId {
        let index = self.members.iter().position(|&id| id == self.id);
        index.map_or(ShardId::ALONE, |index| ShardId { index, count: self.members.len() })
    }

    pub fn to_entry(&self) -> ShardEntry {
        let metadata = serde_json::to_value(self).expect("its keys are text or numbers");
        ShardEntry { id: self.shard_id(), metadata }
    }
}

/// Reads and checks all of a checkpoint's records.
pub fn verify(reader: &CheckpointReader) -> Result<()> {
    let mut all = reader.tables().flat_map(|table| RecordKind::ALL.map(|kind| (table, kind)));
    all.try_for_each(|(table, kind)| table.records(kind, |_| Ok(())))
}

/// Merges the shards' descriptions of each table. Shard 0 says which tables there are.
pub fn merge_descriptions(mut shards: Vec<Vec<Description>>) -> Result<Vec<Description>> {
    let mut tables = shards.remove(0);
    for other in shards.iter().flatten() {
        let table = tables.iter_mut().find(|table| table.name == other.name);
        table.map_or(Ok(()), |table| table.merge(other))?;
    }
    Ok(tables)
}
