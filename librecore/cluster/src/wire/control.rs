//! The messages that are JSON. A receiver ignores fields that it does not know.

use std::collections::BTreeMap;

use recore_engine::{
    Catalog, ChangePosition, Checkpoint, Cursor, Description, Inherits, PartitionSet, RecordKind, Schema,
    Settings, is_default,
};
use recore_replication::Map;
use serde::{Deserialize, Serialize};

use super::poll::Poll;
use super::session::Sequences;

/// A shard remembers this many of the latest.
pub const MAX_ROLLBACKS: usize = 32;

/// The most that one `ReadSaved` asks for.
pub const MAX_SAVED_BYTES: usize = 4 << 20;

/// All are idempotent: each can be repeated, also on a new connection.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    /// The first on a connection. Returns a `HelloReply`.
    Hello(Hello),
    /// In place of `Hello`, from another server of the cluster, to the one with that id. `PeerRequest`s follow.
    Peer {
        to: u64,
    },
    /// Has a cluster's server give up its partitions, and leave.
    Drain,
    /// The session has ended. It has no reply.
    Goodbye,
    /// Makes the server a shard of the store that has these servers.
    Join {
        members: Vec<u64>,
    },
    /// Returns the shard's stats.
    Stats,
    /// Returns the table's `Description`, if there is such a table.
    Describe {
        table: String,
        /// Has the server close the connection once any table is dropped, or the store is rolled back.
        #[serde(default, skip_serializing_if = "is_default")]
        watches: bool,
    },
    /// Returns the table's `TableStats`.
    TableStats {
        table: String,
    },
    /// Returns the table's `TableWriter`s.
    Writers {
        table: String,
    },
    /// Returns a `KeyPage`.
    List {
        table: String,
        from: Cursor,
        #[serde(default, skip_serializing_if = "is_default")]
        only: Option<PartitionSet>,
    },
    /// Returns each table's `Changes` since the one of its positions that is this shard's.
    Changes {
        tables: Vec<(String, Vec<ChangePosition>)>,
        lists_keys: bool,
    },
    /// Returns a `PollReply`.
    Poll(Poll),
    /// Sets these tables' base learning rates.
    SetRates {
        rates: BTreeMap<String, f64>,
    },
    /// Returns a `ShardStatus`.
    Status,
    /// Returns a `ShardProgress` without pausing mutations. It returns nothing while they are paused, or updates
    /// are lost, or, `if_just_started`, once the shard has had a mutation since it started.
    #[serde(rename = "glance")]
    Progress {
        if_just_started: bool,
    },
    /// Returns the descriptions of that checkpoint's tables.
    DescribeSaved {
        uid: String,
    },
    /// Streams a checkpoint's records. No record spans two frames.
    Export {
        uid: String,
        table: String,
        kind: RecordKind,
    },
    /// Returns that checkpoint's `SavedFile`s. The shard keeps them until the connection ends or names another.
    ListSaved {
        uid: String,
        #[serde(default, skip_serializing_if = "is_default")]
        only: Option<PartitionSet>,
    },
    /// Returns bytes of one of those files.
    ReadSaved {
        uid: String,
        name: String,
        offset: u64,
        len: usize,
    },

    /// Waits for the catalog lock, which the requests below need. Returns a `ShardStatus`.
    Lock,
    /// Releases the lock, and resumes mutations.
    Unlock,
    /// Adopts shard 0's list of checkpoints.
    Follow {
        leader: Catalog,
    },
    /// Pauses mutations, and returns a `ShardProgress`.
    #[serde(rename = "hold")]
    Pause,
    /// Accepts the rows as they are: forgets these sessions, whose clients have gone, and sets the digest.
    Accept {
        gone: Vec<u64>,
        #[serde(rename = "tally")]
        digest: u64,
    },
    /// Drops a table that shard 0 has dropped.
    DropLeftover {
        table: String,
    },
    /// Lets the sessions reach these sequence numbers, takes the checkpoint's snapshot, and resumes mutations.
    #[serde(rename = "cut")]
    Snapshot {
        checkpoint: Checkpoint,
        targets: Sequences,
        /// In a cluster, it takes their place.
        #[serde(default, skip_serializing_if = "is_default")]
        lsn: u64,
    },
    /// Waits until that checkpoint is prepared: on disk, but not yet listed. `time` tells its attempts apart.
    Await {
        uid: String,
        #[serde(default, skip_serializing_if = "is_default")]
        time: Option<f64>,
    },
    /// Makes a shutdown save of what only the log has. Mutations are paused.
    Save,
    /// Lists a prepared checkpoint. Returns the `Catalog`.
    Commit {
        uid: String,
    },
    /// Prepares a checkpoint with the rows of the one whose uid is `from`. It has `tables` too, if only empty.
    #[serde(rename = "restage")]
    PrepareCopy {
        from: Option<String>,
        checkpoint: Checkpoint,
        tables: Vec<Description>,
    },
    /// Adds the records that have come in `Kind::Restore` to that prepared checkpoint.
    FinishRestore {
        uid: String,
    },
    /// As `Commit`, but it drops no other checkpoint, and becomes the head only if there is none.
    Keep {
        uid: String,
    },
    /// Returns the `Catalog`.
    DropCheckpoint {
        uid: String,
    },
    /// Reads and checks all of that checkpoint's rows.
    Verify {
        uid: String,
    },
    /// If the lock is released before a `RollBack` has succeeded, the shard counts as having lost updates.
    PrepareRollBack,
    /// To that checkpoint, or else to an empty store. Mutations up to these sequence numbers count as undone.
    /// Without a `record` no epoch begins, because the client or one of the shards does not use epochs.
    RollBack {
        uid: Option<String>,
        undone: Sequences,
        record: Option<Rollback>,
    },
    Compact,
}

impl ControlRequest {
    pub fn describe(table: &str) -> Self {
        Self::Describe { table: table.into(), watches: false }
    }

    /// The requests that follow these would fail if a watch closed their connection.
    pub fn ends_watch(&self) -> bool {
        matches!(self, Self::Lock | Self::DescribeSaved { .. })
    }
}

/// A mutation without keys. Each is the engine's `Mutation` of the same name.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ddl {
    /// Shard 0 gets it first, and so resolves any race.
    CreateTable {
        name: String,
        width: usize,
        settings: Settings,
        #[serde(default, skip_serializing_if = "is_default")]
        inherits: Inherits,
        #[serde(default, skip_serializing_if = "is_default")]
        dense_keys: u64,
        exist_ok: bool,
    },
    /// Shard 0 gets it first, and accepts only the revision after its own. The others accept the latest.
    Configure { name: String, schema: Schema },
    /// Shard 0 gets it first. The result is 1 if the table existed.
    DropTable { name: String },
    /// All shards get it at once.
    Clear { name: String },
    /// All shards get it at once.
    SetSteps { name: String, steps: u64 },
    /// For a cluster, in place of the control request.
    SetRates { rates: BTreeMap<String, f64> },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub versions: Vec<u16>,
    pub session: u64,
    /// The same for all the sessions of one client. Without it, the session is a client of its own.
    pub client: Option<u64>,
    /// The sequence number of its last mutation that has finished on all the shards.
    #[serde(default)]
    pub finished: u64,
    /// How long the client waits for a reply.
    pub timeout_ms: u32,
    #[serde(rename = "seat")]
    pub rank: Option<RankId>,
    /// The epoch of the cluster's map that the connection is for. Without it, a cluster's server gives only its stats.
    #[serde(default, skip_serializing_if = "is_default")]
    pub map_epoch: Option<u64>,
}

impl Hello {
    pub fn client(&self) -> u64 {
        self.client.unwrap_or(self.session)
    }
}

/// A client's rank in a group that trains synchronously.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankId {
    pub group: String,
    pub rank: u32,
    pub size: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HelloReply {
    pub version: u16,
    pub id: u64,
    pub members: Vec<u64>,
    pub incarnation: u64,
    pub has_lost_updates: bool,
    /// The ids of its head, and of the latest checkpoint that it has taken part in; or zero.
    pub head: u64,
    pub latest: u64,
    pub knows_session: bool,
    pub is_read_only: bool,
    pub has_directory: bool,
    pub is_tiered: bool,
    pub max_call_bytes: u64,
    /// The latest, oldest first. The next closes the connection. `None` from a server without epochs.
    pub rollbacks: Option<Vec<Rollback>>,
    /// The sequence number of the session's last mutation, if that was applied or undone; or zero.
    #[serde(default)]
    pub applied: u64,
    /// If the lost updates are those of a save that cannot be read, why.
    pub damage: Option<String>,
    /// A random number that one of several shards reports from its restart until its first mutation.
    pub start: Option<u64>,
    /// The URL of its cluster, if it has one, and the map, if that is later than the client's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub map: Option<Map>,
}

/// Each rollback begins an epoch. A connection is valid for one epoch, so that no client misses a rollback.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rollback {
    /// The one that it began.
    pub epoch: u64,
    /// The first id of the checkpoint, or zero for an empty store.
    pub to: u64,
    /// The group of the client that made it, or else that client's id in hexadecimal.
    pub by: String,
    /// Whether the store already equalled that checkpoint.
    pub undid_nothing: bool,
}

/// The epoch that these rollbacks, oldest first, have led to.
pub fn epoch_after(rollbacks: &[Rollback]) -> u64 {
    rollbacks.last().map_or(0, |last| last.epoch)
}

#[derive(Serialize, Deserialize)]
pub struct ShardStatus {
    pub catalog: Option<Catalog>,
    pub incarnation: u64,
    pub has_lost_updates: bool,
    /// Whether it may differ from its head.
    pub is_changed: bool,
    /// Whether it has changes that are only in its log.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_logged_changes: bool,
    /// As in a `HelloReply`.
    pub damage: Option<String>,
    /// Only if it is newer than the head.
    #[serde(rename = "stop_save")]
    pub shutdown_save: Option<ShutdownSave>,
}

/// Saves with equal digests form a consistent snapshot.
#[derive(Serialize, Deserialize)]
pub struct ShutdownSave {
    pub uid: String,
    #[serde(rename = "tally")]
    pub digest: u64,
}

#[derive(Serialize, Deserialize)]
pub struct KeyPage {
    pub keys: Vec<u64>,
    pub next: Option<Cursor>,
}
