//! A store's directory. It knows records as bytes, and nothing of what a table does with them.
//!
//! Records lie in segments, which never change once a checkpoint names them. A manifest says which records
//! of which segments make up one checkpoint, and the catalog lists the manifests. Replacing the catalog
//! is the only step that changes what the directory holds. `docs/format.md` gives the bytes.

mod appender;
mod catalog;
mod checksum;
mod disk;
mod envelope;
mod files;
mod garbage;
mod history;
mod layout;
mod local;
mod manifest;
mod reads;
mod reserve;
mod ring;
mod salvage;
mod segment;
mod shared;

pub use appender::{Appender, Run};
pub use catalog::{Catalog, Checkpoint, Label};
pub use disk::{Access, Disk, File, Lease, Lock};
pub use files::{Files, IoStats, random};
pub use garbage::Pinned;
pub use history::{History, Loaded};
pub use layout::{Address, Layout, Part};
pub use local::LocalDisk;
pub use manifest::{COUNTER_BYTES, Manifest, Records, SavedTable};
pub use reads::{Reads, Request};
pub use reserve::{Loan, Reserve, Use};
pub use ring::Ring;
pub use salvage::{Salvaged, key_of};
pub use segment::{CHECKSUM_BYTES, Segment, Selection, batch_records};
pub use shared::SharedAppender;

const _: () = assert!(cfg!(target_endian = "little"), "records are copied to files as they lie in memory");
