//! The decisions of a cluster, with no I/O and no clock, so that a model checker can run them.
//! `docs/internals/replication.md` gives the protocol.
//!
//! Invariants:
//! - Every member applies every mutation, in the order of their LSNs, to the partitions that it holds.
//! - None applies a mutation until all have its request and its LSN. So any that survive can finish it.
//! - The map changes only between two LSNs, which its `Cut` names, and only by a compare-and-swap in etcd.

mod map;
mod order;
mod placement;
mod reconfigure;

pub use map::{Absent, Cut, Map, Node};
pub use order::{Id, Leader, Recipient, Replica, ToLeader, ToMember};
pub use placement::{Move, Plan};
pub use reconfigure::Report;
