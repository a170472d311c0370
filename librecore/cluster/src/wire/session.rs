//! What shards know of each client's changes.

use std::collections::BTreeMap;

use recore_common::{Error, Result, Status};
use recore_engine::mix;
use serde::{Deserialize, Serialize};

/// A change's number for each of some sessions.
pub type Numbers = BTreeMap<u64, u64>;

/// What a shard has applied, as it stands while changes are held.
#[derive(Serialize, Deserialize)]
pub struct Held {
    /// The wrapping sum of its changes' `mark`s. Shards that have applied the same changes have the same.
    pub tally: u64,
    pub sessions: BTreeMap<u64, Standing>,
}

pub fn mark(session: u64, number: u64) -> u64 {
    mix(mix(session) ^ number)
}

/// How far a session has got on one shard.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Standing {
    /// Its changes up to this number are over here.
    pub reached: u64,
    /// Whether that one took effect, and so must on every shard.
    pub is_applied: bool,
    pub presence: Presence,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Gone,
    /// It may be about to connect again.
    Away,
    Connected,
}

/// A session's last change that some shard has applied.
pub struct LastChange {
    pub session: u64,
    pub number: u64,
    pub presence: Presence,
    /// The shards that know the session, and have yet to have it.
    pub lagging: Vec<usize>,
}

pub fn last_changes(shards: &[Held]) -> Vec<LastChange> {
    let mut numbers = Numbers::new();
    for (&session, standing) in
        shards.iter().flat_map(|shard| &shard.sessions).filter(|(_, it)| it.is_applied)
    {
        numbers
            .entry(session)
            .and_modify(|number| *number = standing.reached.max(*number))
            .or_insert(standing.reached);
    }
    let last_change = |(session, number)| {
        let known = || (0..shards.len()).filter_map(|at| Some((at, shards[at].sessions.get(&session)?)));
        let presence = known().map(|(_, it)| it.presence).max().unwrap_or(Presence::Gone);
        let lagging = known().filter(|(_, it)| it.reached < number).map(|(at, _)| at).collect();
        LastChange { session, number, presence, lagging }
    };
    numbers.into_iter().map(last_change).collect()
}

/// A table that is being dropped may be found on only some shards, which does no harm.
pub fn is_tallied(result: &Result<u64>) -> bool {
    has_changed(result) || matches!(result, Err(Error { status: Status::NotFound, .. }))
}

pub fn has_changed(result: &Result<u64>) -> bool {
    matches!(result, Ok(_) | Err(Error { status: Status::Incomplete, .. }))
}

/// What became of a session's last change. A success has a number: a count, or the bits of a norm.
#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    pub number: u64,
    pub attempt: u32,
    pub result: Result<u64>,
}

/// Whether a change that ended so is over. After a want of memory or disk, it may be tried again.
pub fn is_final<T>(result: &Result<T>) -> bool {
    use Status::*;
    let finals = [InvalidArgument, NotFound, AlreadyExists, NonFinite, Incomplete, Internal];
    result.as_ref().err().is_none_or(|cause| finals.contains(&cause.status))
}
