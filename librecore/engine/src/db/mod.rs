//! The engine: the table map, the commit point, checkpoints, and background work.

mod background;
mod checkpointer;
mod commit;
mod compactor;
mod directory;
mod engine;
mod options;
mod prefetcher;
mod reclaim;
mod restore;
mod state;

pub use background::Background;
pub use checkpointer::Checkpointer;
pub use commit::Committer;
pub use compactor::Compactor;
pub use directory::{Directory, DirectoryStats};
pub use engine::Engine;
pub use options::{DirectoryOptions, Options, parse_bytes};
pub use prefetcher::{Hint, Hints, prefetch_now, run_hints};
pub use reclaim::{ReclaimGoal, bytes_to_save, candidates, reclaim};
pub use restore::Restorer;
pub use state::Db;
