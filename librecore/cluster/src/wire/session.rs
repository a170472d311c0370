//! What shards know of each session's mutations.

use std::collections::BTreeMap;

use recore_common::{Result, Status};
use recore_engine::{is_default, mix};
use serde::{Deserialize, Serialize};

/// A sequence number for each of some sessions.
pub type Sequences = BTreeMap<u64, u64>;

/// For each table, its latest clients and the times of their last mutations, in order.
pub type LastWrites = BTreeMap<String, Vec<(u64, u64)>>;

/// In a cluster: each partition's count of deleted rows, or the bits of its norm, unless that is zero.
pub type PartitionResults = Vec<(u64, u64)>;

/// Which mutations a shard has applied.
#[derive(Serialize, Deserialize)]
pub struct ShardProgress {
    /// The wrapping sum of their `digest_term`s. Shards that have applied the same mutations have the same.
    #[serde(rename = "tally")]
    pub digest: u64,
    pub sessions: BTreeMap<u64, SessionState>,
    /// In a cluster: that of the last.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lsn: u64,
}

pub fn digest_term(session: u64, sequence: u64) -> u64 {
    mix(mix(session) ^ sequence)
}

/// A session's high-water mark on one shard.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SessionState {
    /// Its mutations up to this sequence number have finished here.
    pub reached: u64,
    /// Whether that one took effect, and so must on every shard.
    pub is_applied: bool,
    pub presence: Presence,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Gone,
    /// It may be about to reconnect.
    #[serde(rename = "away")]
    Disconnected,
    Connected,
}

/// What became of a session's last mutation. A success has a count, or the bits of a norm.
#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(rename = "number")]
    pub sequence: u64,
    pub attempt: u32,
    pub result: Result<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partitions: PartitionResults,
}

/// What a mutation's result implies. Clients and servers must agree on it.
pub trait MutationResult {
    fn status(&self) -> Status;

    fn is_applied(&self) -> bool {
        matches!(self.status(), Status::Ok | Status::Incomplete)
    }

    /// A table that is being dropped may be found on only some shards, which does no harm.
    fn counts_in_digest(&self) -> bool {
        self.is_applied() || self.status() == Status::NotFound
    }

    /// Whether the mutation was invalid, and so is sure to have changed nothing.
    fn is_rejected(&self) -> bool {
        use Status::*;
        matches!(self.status(), InvalidArgument | NotFound | AlreadyExists | NonFinite)
    }

    /// If not, as when the server was out of memory or disk space, the mutation may be retried.
    fn is_final(&self) -> bool {
        self.is_applied() || self.is_rejected() || self.status() == Status::Internal
    }
}

impl<T> MutationResult for Result<T> {
    fn status(&self) -> Status {
        self.as_ref().map_or_else(|cause| cause.status, |_| Status::Ok)
    }
}
