//! A front end of a recore server, for RecStore's clients.

mod brpc;
mod gateway;
mod grpc;
mod peer;
mod service;

pub use gateway::Gateway;
pub use service::{OpenRows, RowFile};
