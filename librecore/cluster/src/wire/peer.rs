//! What a cluster's servers say to each other. `docs/internals/replication.md` gives the order.

use std::collections::BTreeMap;

use recore_common::Error;
use recore_engine::{Catalog, Cursor, Description, PartitionSet};
use recore_replication::{Map, Node, Report, ToLeader, ToMember};
use serde::{Deserialize, Serialize};

use super::control::Rollback;
use super::poll::Poll;
use super::session::{LastWrites, Outcome};

/// The requests on a connection that began with `ControlRequest::Peer`. Until its reply, each gets heartbeats.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerRequest {
    /// Returns a `MemberReport`.
    Probe,
    /// Adopts etcd's map, if it has one, and ends that epoch for good. Returns a `MemberReport`. The next four are
    /// taken only from the connection that sealed the server last.
    Seal(Option<Map>),
    /// Finishes the mutations up to the map's cut. Returns a `MemberReport`.
    Adopt(Map),
    /// Saves what it has, and records that it has lost updates.
    MarkLost,
    /// Adopts the store's list of checkpoints.
    Follow(Catalog),
    /// Begins the adopted map's epoch, after it has done as for `AwaitLeases`.
    Start { sealed: Vec<u64> },
    /// Returns once the leases have ended of any earlier members that are not `sealed`.
    AwaitLeases { sealed: Vec<u64> },

    /// Gives up all its rows, and takes the rest of `source`'s state. It refuses if it is a member as of that epoch.
    Reset { store: u64, epoch: u64, source: Node },
    /// Copies these partitions, and their part of these checkpoints, and returns once it is nearly up to date. It then
    /// follows them for as long as the connection lasts.
    Copy { sources: Vec<(Node, PartitionSet)>, checkpoints: Vec<String> },
    /// Takes the last changes. It and its sources are sealed in that epoch.
    FinishCopy { epoch: u64, checkpoints: Vec<String> },

    /// Returns a `StoreState`, with the tables of the checkpoints that are not `known`.
    State { known: Vec<String> },
    /// Returns any number of `Records`, and then an empty reply.
    Saved { checkpoints: Vec<String>, partitions: PartitionSet },
    /// Returns a `PollReply` with these partitions' keys.
    Poll { follower: u64, poll: Poll, partitions: PartitionSet },
    /// Returns a `KeyPage`.
    List { table: String, from: Cursor, partitions: PartitionSet },
    /// Returns the size of a record, and the records of those keys that have a row, in order.
    Rows { table: String, keys: Vec<u64> },
    /// Returns how many rows the partitions have, and the records of their admission counts.
    Counters { table: String, partitions: PartitionSet },

    /// From now on the connection carries that member's `LinkMessage`s, with no replies.
    Link { epoch: u64, member: usize },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MemberReport {
    pub report: Report,
    /// Its list of checkpoints, unless it is damaged.
    pub catalog: Option<Catalog>,
}

/// All that every member has besides rows.
#[derive(Serialize, Deserialize)]
pub struct StoreState {
    pub lsn: u64,
    pub digest: u64,
    pub sessions: BTreeMap<u64, Option<Outcome>>,
    pub writers: LastWrites,
    pub rollbacks: Vec<Rollback>,
    pub tables: Vec<Description>,
    pub catalog: Catalog,
    /// By a checkpoint's uid.
    pub saved_tables: BTreeMap<String, Vec<Description>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkMessage {
    ToLeader(ToLeader<Error>),
    ToMember(ToMember<Error>),
    /// The leader sends the next only once all have answered.
    Ping,
    Pong,
    /// The member may serve reads until this long after it got the last `Ping`.
    Lease {
        microseconds: u32,
    },
}
