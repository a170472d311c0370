//! The engine: the table map, the commit point, the log, checkpoints, and background work.

mod background;
mod checkpointer;
mod commit;
mod compactor;
mod directory;
mod engine;
mod log;
mod options;
mod prefetcher;
mod reclaim;
mod replay;
mod restore;
mod state;

pub use background::Background;
pub use checkpointer::Checkpointer;
pub use commit::Committer;
pub use compactor::Compactor;
pub use directory::{Directory, DirectoryStats};
pub use engine::Engine;
pub use log::{
    Arrays, Base, Cut, Entry, Log, LogLength, LogOptions, LogOwner, LogStats, Operation, Recorder, SyncMode,
    TableStep,
};
pub use options::{DirectoryOptions, IndexPlace, Options, parse_bytes};
pub use prefetcher::{Hint, Hints, prefetch_now, run_hints};
pub use reclaim::{ReclaimGoal, bytes_to_save, candidates, reclaim};
pub use replay::replay;
pub use restore::Restorer;
pub use state::Db;
