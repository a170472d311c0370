//! A store spread over servers. `docs/internals/protocol.md` specifies the messages.
//!
//! Invariants:
//! - Shard 0's catalog says which checkpoints exist. The others follow it.
//! - A mutation goes to every shard, even one that it has no key for, under its session's next sequence number.
//!   A shard applies each number once, and a checkpoint contains a number on all shards or on none.
//! - A shard that may be inconsistent with the others, after a crash or a partial rollback, serves no rows.
//! - A cluster's shards are the members of its map. They also apply mutations in one order, as `recore_replication` says.

mod client;
mod metadata;
mod options;
mod registry;
mod repair;
mod reshard;
mod server;
mod threads;
mod wire;

pub use client::{Client, ClusterHealth, Health, ServerSource, ShardHealth};
pub use registry::Registry;
pub use repair::{Findings, RepairOptions, repair};
pub use reshard::{has_unsaved_changes, reshard};
pub use server::{Charge, ConnectionPermit, Frontend, Served, Server};
