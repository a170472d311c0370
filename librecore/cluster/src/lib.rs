//! A store spread over servers. `docs/protocol.md` gives the messages.
//!
//! Invariants:
//! - Shard 0's catalog says which checkpoints exist. The others follow it.
//! - A change goes to every shard, even one that it has no key for, under a session's next number. A shard
//!   applies a number once, and a checkpoint holds a number on all shards or on none.
//! - A shard whose rows may differ from the rest's, after a crash or half a rollback, serves none.

mod client;
mod notes;
mod options;
mod repair;
mod reshard;
mod server;
mod wire;

pub use client::Client;
pub use options::JsonObject;
pub use repair::{Findings, RepairOptions, repair};
pub use reshard::{has_unsaved_changes, reshard};
pub use server::{Charge, ConnectionPermit, Frontend, Served, Server};
