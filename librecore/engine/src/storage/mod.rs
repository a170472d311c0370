//! A store's directory. It knows records as bytes, and nothing of what a table does with them.
//!
//! Records lie in segments, which never change once a checkpoint names them. A manifest says which records
//! of which segments make up one checkpoint, and the catalog lists the manifests. Replacing the catalog
//! is the only step that changes which checkpoints the directory holds. A log may hold the changes since the last
//! save. `docs/internals/format.md` gives the bytes.

mod builder;
mod checksum;
mod fs;
mod join;
mod log;
mod reader;
mod repair;
mod saved_files;
mod saved_partitions;
mod segment;
mod shard_sets;
mod version;

pub use builder::{StoreBuilder, streams_of};
pub use checksum::{Flip, find_flip, leading_change};
pub use fs::*;
pub use log::*;
pub use reader::{CheckpointReader, SavedRows, SavedTableReader};
pub use repair::{Repair, Repaired};
pub use saved_files::{SavedFile, SavedFiles};
pub use saved_partitions::{PartitionFilter, SavedImport, SharedRecord, export_partitions};
pub use segment::*;
pub use shard_sets::check_not_of_shards;
pub use version::*;

const _: () = assert!(cfg!(target_endian = "little"), "records are copied to files as they lie in memory");
