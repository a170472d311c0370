//! The control plane: tables and their settings, checkpoints, rollbacks, stats and health.

pub mod checkpoints;
pub mod health;
pub mod listing;
mod lock;
mod recovery;
mod removal;
mod restore;
mod saved_files;
mod schema_cache;
pub mod stats;

pub use lock::ClusterLock;
pub use recovery::recover;
pub use removal::remove_server;
pub use restore::restore;
pub use schema_cache::SchemaCache;
