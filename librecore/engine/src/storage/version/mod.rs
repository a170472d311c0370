//! The catalog and the manifests, which say what each checkpoint holds.

mod catalog;
mod envelope;
mod garbage;
mod manifest;
mod set;

pub use catalog::{Catalog, Checkpoint, CheckpointInfo, Label, LogMeta, LogPosition, ShardEntry};
pub use envelope::encode_envelope;
pub use garbage::{Collector, PinnedSegments};
pub use manifest::{COUNTER_BYTES, Manifest, RecordKind, SavedTable, Summary};
pub use set::{CATALOG, OpenCheckpoint, VersionSet};
