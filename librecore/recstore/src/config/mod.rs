//! `recstore_config.json`.

pub mod file;
mod ps_type;
mod servers;

pub use file::find as find_config;
pub use ps_type::PsType;
pub use servers::{Config, Shard};
