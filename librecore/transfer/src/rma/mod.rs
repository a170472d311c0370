//! Remote memory access: one-sided reads and writes of a peer's regions, and messages.
//!
//! A connection's socket can carry all of these. Shared memory and RDMA are fast paths beside it.

mod connection;
mod frame;
mod multiplexer;
mod outbox;
mod reader;
mod vectored;

pub use connection::Connection;
pub use multiplexer::Multiplexer;
