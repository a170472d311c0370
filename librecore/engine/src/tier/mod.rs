//! The SSD tier: rows go to segments when memory is short, and come back when a call names them.

mod cold;
mod compact;
mod evict;
mod fetch;
mod heat;
mod log;
mod pages;
mod reclaim;

pub use cold::{Cold, Entry};
pub use compact::Standing;
pub use fetch::{Fetched, Purpose, read_all};
pub use heat::{Heat, Traffic};
pub use log::{Copies, Log};
pub use reclaim::{Goal, read_manifests};
