//! RecStore's protocols and configuration. Its oddities end here: below, there are only ordinary tables.

mod brpc;
mod client;
mod config;
mod extension;
mod file;
mod gateway;
mod grpc;
mod layout;
mod messages;
mod payload;
mod reports;
#[cfg(test)]
#[path = "../../../tests/rust/rounds.rs"]
mod rounds;
mod service;
mod space;

pub use client::{Client, HomeStore};
pub use config::{Config, Shard};
pub use file::find as find_config;
pub use gateway::Gateway;
pub use reports::{finish_reports, report, start_reports};
pub use service::{OpenRows, RowFile};
pub use space::DEFAULT_OPTIMIZER;
