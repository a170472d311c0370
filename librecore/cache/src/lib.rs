//! Hot rows in a GPU's memory, in front of any backend.
//!
//! The host plans a batch: it turns keys into slots, evicts rows, and fetches those that are missing. The GPU then
//! runs only kernels on slots. A table that this process alone writes is *write-back*: it takes its steps on the GPU,
//! and its dirty rows go to the backend later. Any other is *write-through*: the backend takes its steps, and the
//! cache fetches again the rows that the backend says have changed.
//!
//! The modules are listed from the lowest layer up, and each imports only those before it.

mod buffers;
mod directory;
mod int8;
mod kernels;
mod order;
mod stats;

mod context;
mod layout;

mod plan;
mod transfer;

mod gradients;
mod steps;

mod queue;

mod planner;

mod cache;

mod backend;

pub use backend::CachedBackend;
pub use cache::Cache;
pub use context::Options;
pub use directory::{Directory, KeyRun};
pub use plan::{Buffers, Part};
pub use stats::Stats;
