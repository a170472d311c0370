//! What a server keeps in its directory's catalog. `docs/internals/format.md` specifies the fields.

use std::collections::BTreeMap;

use recore_common::{Result, error, random, require};
use recore_engine::{
    Catalog, CheckpointReader, Description, PARTITIONS, PartitionSet, RecordKind, Settings, ShardEntry,
    ShardId, is_default,
};
use serde::{Deserialize, Serialize};

use crate::wire::{LastWrites, Outcome, Rollback};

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
    /// Set once a cluster has taken the server. `members` then has only itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: Option<ClusterMeta>,
    /// In a cluster: that of its last mutation, as of the last shutdown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lsn: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterMeta {
    /// As in the map.
    pub store: u64,
    /// Of the map that last changed the rest, and the ids of its members.
    pub epoch: u64,
    pub members: Vec<u64>,
    /// The partitions that it has whole: their rows, and their part of each checkpoint.
    pub held: PartitionSet,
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

    /// Whether it is a whole store, which needs no other server's agreement.
    pub fn is_alone(&self) -> bool {
        self.members.len() < 2 && self.cluster.is_none()
    }

    pub fn held(&self) -> PartitionSet {
        let ShardId { index, count } = self.shard_id();
        let own = || (0..PARTITIONS).filter(|partition| partition * count / PARTITIONS == index).collect();
        self.cluster.as_ref().map_or_else(own, |cluster| cluster.held)
    }

    pub fn shard_id(&self) -> ShardId {
        let index = self.members.iter().position(|&id| id == self.id);
        index.map_or(ShardId::ALONE, |index| ShardId { index, count: self.members.len() })
    }

    pub fn to_entry(&self) -> ShardEntry {
        let metadata = serde_json::to_value(self).expect("its keys are text or numbers");
        ShardEntry { id: self.shard_id(), in_cluster: self.cluster.is_some(), metadata }
    }
}

pub fn check_fits_cluster(table: &str, settings: &Settings) -> Result<()> {
    require!(
        settings.max_rows.is_none_or(|rows| rows >= PARTITIONS as u64),
        "in a cluster, each of the {PARTITIONS} partitions has its own share of max_rows, so that of table {table:?} must be \
         at least {PARTITIONS}"
    );
    Ok(())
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
