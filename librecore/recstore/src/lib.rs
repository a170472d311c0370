//! RecStore's protocols and configuration. Its oddities end here: below, there are only ordinary tables.
//!
//! The modules are listed from the lowest layer up. "Upstream" means RecStore's own server, as against recore's.

mod config;
mod protocol;

mod keyspace;
mod reports;

mod client;
mod server;

#[cfg(test)]
#[path = "../../../tests/rust/rounds.rs"]
mod rounds;

pub use client::{Client, GetStore};
pub use config::{Config, PsType, Shard, find_config};
pub use keyspace::DEFAULT_OPTIMIZER;
pub use reports::{finish_reports, report, start_reports};
pub use server::{Gateway, OpenRows, RowFile};
