//! Each rollback begins an epoch. A connection lasts for one, so that no client misses a rollback.

use serde::{Deserialize, Serialize};

/// A shard remembers this many of the latest.
pub const MAX_ROLLBACKS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Rollback {
    /// The one that it began.
    pub epoch: u64,
    /// The first id of the checkpoint, or zero for no tables.
    pub to: u64,
    /// The group of the client that made it, or else that client's number in hexadecimal.
    pub by: String,
    /// Whether the store held just that checkpoint already.
    pub undid_nothing: bool,
}

/// The one that these rollbacks, oldest first, have led to.
pub fn epoch_after(rollbacks: &[Rollback]) -> u64 {
    rollbacks.last().map_or(0, |last| last.epoch)
}
