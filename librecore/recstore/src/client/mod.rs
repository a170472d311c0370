//! RecStore's one key space, as a store.
//!
//! Its tables are views: handles, which check calls and keep pending gradients. All show the same keys, each at
//! its own width.

mod backend;
mod channel;
mod local;
mod remote;
mod row_store;
mod rows;
mod session;
mod sharding;
mod target;
mod upstream;

pub use backend::Client;
pub use local::GetStore;
