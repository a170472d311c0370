//! The messages that are JSON. A reader ignores fields that it does not know.

use std::collections::BTreeMap;

use recore_engine::{
    Catalog, Checkpoint, Description, Inherits, RecordKind, ScanCursor, Schema, Settings, is_default,
};
use serde::{Deserialize, Serialize};

use super::{Numbers, Rollback};

/// Each can be asked again, or on a new connection, with no harm.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// The first on a connection. Gives a `Greeting`.
    Hello(Hello),
    /// The session has ended. It has no reply.
    Goodbye,
    /// Makes the server one of these.
    Join {
        members: Vec<u64>,
    },
    Stats,
    /// Gives the `Description` of that table, if there is one.
    Describe {
        table: String,
        /// Has the server end the connection once any table is dropped, or the store is rolled back.
        #[serde(default, skip_serializing_if = "is_default")]
        watches: bool,
    },
    TableStats {
        table: String,
    },
    /// Gives its `Writer`s.
    Writers {
        table: String,
    },
    /// Gives a `Listing`.
    List {
        table: String,
        from: ScanCursor,
    },
    SetRates {
        rates: BTreeMap<String, f64>,
    },
    /// Gives a `ShardStatus`.
    Status,
    /// Gives what is `Held`, without stopping changes. It gives nothing while they are stopped, or updates are
    /// lost, or, `if_just_started`, once the shard has had a change since it started.
    Glance {
        if_just_started: bool,
    },
    /// Gives the descriptions of the tables of the checkpoint with that uid.
    DescribeSaved {
        uid: String,
    },
    /// Gives whole records in each frame of its reply.
    Export {
        uid: String,
        table: String,
        kind: RecordKind,
    },

    /// Waits for the connection's turn at the requests below. Gives a `ShardStatus`.
    Lock,
    Unlock,
    /// Takes shard 0's list of checkpoints.
    Follow {
        leader: Catalog,
    },
    /// Stops changes, and gives what is `Held`.
    Hold,
    /// Takes the rows as they are: ends these sessions, whose clients have gone, and sets the tally.
    Accept {
        gone: Vec<u64>,
        tally: u64,
    },
    /// Drops a table that shard 0 has dropped.
    DropLeftover {
        table: String,
    },
    /// Lets the sessions reach these numbers, begins a checkpoint, and ends the hold.
    Cut {
        checkpoint: Checkpoint,
        targets: Numbers,
    },
    /// Waits until the checkpoint with that uid is on disk.
    Await {
        uid: String,
    },
    /// Lists it. Gives the `Catalog`.
    Commit {
        uid: String,
    },
    /// Sets aside a checkpoint with the rows of the one whose uid is `from`. It has `tables` too, if only empty.
    Restage {
        from: Option<String>,
        checkpoint: Checkpoint,
        tables: Vec<Description>,
    },
    /// As `Commit`, but it ends no other checkpoint, and becomes the head only if there is none.
    Keep {
        uid: String,
    },
    /// Gives the `Catalog`.
    DropCheckpoint {
        uid: String,
    },
    /// Reads and checks all of that checkpoint's rows.
    Verify {
        uid: String,
    },
    /// If the lock goes before a `RollBack` has succeeded, the shard counts as having lost updates.
    PrepareRollBack,
    /// To the checkpoint with that uid, or else to no tables. Changes up to these numbers count as undone.
    RollBack {
        uid: Option<String>,
        undone: Numbers,
        /// Without it, no epoch begins: the client, or one of the shards, knows none.
        #[serde(default)]
        record: Option<Rollback>,
    },
    Compact,
}

impl Ask {
    pub fn describe(table: &str) -> Self {
        Self::Describe { table: table.into(), watches: false }
    }

    /// What follows these on their connection would fail if it ended.
    pub fn ends_watch(&self) -> bool {
        matches!(self, Self::Lock | Self::DescribeSaved { .. })
    }
}

/// Changes with no keys.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alter {
    CreateTable {
        name: String,
        width: usize,
        settings: Settings,
        #[serde(default, skip_serializing_if = "is_default")]
        inherits: Inherits,
        exist_ok: bool,
    },
    Configure {
        name: String,
        schema: Schema,
    },
    DropTable {
        name: String,
    },
    Clear {
        name: String,
    },
    SetSteps {
        name: String,
        steps: u64,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub versions: Vec<u16>,
    pub session: u64,
    /// The same for all the sessions of one client. Without it, the session is a client of its own.
    #[serde(default)]
    pub client: Option<u64>,
    /// The number of its last change that is over on all the shards.
    #[serde(default)]
    pub finished: u64,
    /// How long the client waits for a reply.
    pub timeout_ms: u32,
    pub seat: Option<Seat>,
}

impl Hello {
    pub fn client(&self) -> u64 {
        self.client.unwrap_or(self.session)
    }
}

/// A client's place among those that take their steps together.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    pub group: String,
    pub rank: u32,
    pub size: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u16,
    pub id: u64,
    pub members: Vec<u64>,
    pub incarnation: u64,
    pub has_lost_updates: bool,
    /// The ids of its head, and of the latest checkpoint that it has had a part in; or zero.
    pub head: u64,
    pub latest: u64,
    pub knows_session: bool,
    pub is_read_only: bool,
    pub has_directory: bool,
    pub is_tiered: bool,
    pub max_call_bytes: u64,
    /// The latest, oldest first. The connection ends at the next. `None` from a server that knows no epochs.
    #[serde(default)]
    pub rollbacks: Option<Vec<Rollback>>,
    /// The number of the session's last change, if that was applied or undone; or zero.
    #[serde(default)]
    pub applied: u64,
    /// If the lost updates are those of a save that cannot be read, why.
    #[serde(default)]
    pub damage: Option<String>,
    /// Drawn as one of several shards starts again, and given until its first change.
    #[serde(default)]
    pub start: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct ShardStatus {
    pub catalog: Option<Catalog>,
    pub incarnation: u64,
    pub has_lost_updates: bool,
    /// Whether it may differ from its head.
    pub is_changed: bool,
    /// As in a `Greeting`.
    #[serde(default)]
    pub damage: Option<String>,
    #[serde(default)]
    pub stop_save: Option<StopSave>,
}

/// What a shard saved as it last stopped, if that is newer than the head.
#[derive(Serialize, Deserialize)]
pub struct StopSave {
    pub uid: String,
    /// Saves with equal tallies are one cut.
    pub tally: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub keys: Vec<u64>,
    pub next: Option<ScanCursor>,
}
