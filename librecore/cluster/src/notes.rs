//! What a server keeps in its directory's catalog. `docs/format.md` gives the fields.

use std::collections::BTreeMap;

use recore_common::{Result, error, random};
use recore_engine::{Catalog, ShardEntry, ShardId};
use serde::{Deserialize, Serialize};

use crate::wire::{Outcome, Rollback};

/// For each table, its latest clients and the times of their last changes, in order.
pub type LastChanges = BTreeMap<String, Vec<(u64, u64)>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Notes {
    /// Tells this server from every other.
    pub id: u64,
    /// The ids of the store's servers, in order. Empty until a first client has named them.
    pub members: Vec<u64>,
    /// Changes when the server loses updates.
    pub incarnation: u64,
    /// Whether it has taken a change that none of its files holds.
    pub has_unsaved_changes: bool,
    /// Of the changes that it has applied. While any is unsaved, it counts only for `resume`.
    pub tally: u64,
    /// The uid of what it saved as it last stopped, if that is newer than the head.
    pub resume: Option<String>,
    /// Each session's last change, as it last stopped.
    pub sessions: BTreeMap<u64, Option<Outcome>>,
    /// As it last stopped.
    #[serde(default)]
    pub writers: LastChanges,
    /// The uid of the store's head, which tells if the catalog has lost that while the server was away.
    #[serde(default)]
    pub head: Option<String>,
    /// The latest, oldest first.
    #[serde(default)]
    pub rollbacks: Vec<Rollback>,
}

impl Notes {
    pub fn new() -> Self {
        Self {
            id: random(),
            members: Vec::new(),
            incarnation: random(),
            has_unsaved_changes: false,
            tally: 0,
            resume: None,
            sessions: BTreeMap::new(),
            writers: BTreeMap::new(),
            head: None,
            rollbacks: Vec::new(),
        }
    }

    /// `None` for a store that no server has had.
    pub fn of(catalog: &Catalog) -> Result<Option<Self>> {
        let parse = |shard: &ShardEntry| {
            let notes = Self::deserialize(&shard.metadata).ok().filter(|notes| notes.place() == shard.id);
            notes.ok_or_else(|| error!(Damaged, "the catalog's notes on its shard are malformed"))
        };
        catalog.shard.as_ref().map(parse).transpose()
    }

    pub fn place(&self) -> ShardId {
        let index = self.members.iter().position(|&id| id == self.id);
        index.map_or(ShardId::ALONE, |index| ShardId { index, count: self.members.len() })
    }

    pub fn to_shard(&self) -> ShardEntry {
        ShardEntry {
            id: self.place(),
            metadata: serde_json::to_value(self).expect("its keys are text or numbers"),
        }
    }
}
