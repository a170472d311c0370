//! `recstore_config.json`.

pub mod file;
mod servers;

pub use file::find as find_config;
pub use servers::{Config, Shard};
