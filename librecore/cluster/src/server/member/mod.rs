//! A server as a member of a cluster. `recore_replication` makes the decisions, and this carries them out.
//!
//! From the lowest layer up: `state`, which clients' connections use; `migration` and `reset`, which copy from other
//! members; `service`, which answers them; and the `agent`'s threads, which register, coordinate and rebalance.

mod agent;
mod coordinator;
mod intents;
mod migration;
mod options;
mod peer;
mod rebalancer;
mod reset;
mod row_copier;
mod service;
mod share;
mod state;
mod watchdog;

pub use agent::Agent;
pub use options::MemberOptions;
pub use service::serve_peer;
pub use state::Member;
