//! The control plane: tables and their settings, checkpoints, rollbacks, stats and health.

pub mod checkpoints;
pub mod health;
mod lock;
mod recovery;
mod saved_files;
mod schema_cache;
pub mod stats;

pub use lock::ClusterLock;
pub use recovery::recover;
pub use schema_cache::SchemaCache;
