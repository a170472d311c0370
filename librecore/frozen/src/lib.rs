//! Frozen files: read-only tables in one file, laid out as they are read. `docs/internals/frozen-format.md` gives
//! the bytes.
//!
//! Invariants:
//! - No byte of a section is used before its block has passed its checksum.
//! - Nothing that a file says is trusted as an address: a file with the right checksums may still be malformed.
//! - A call succeeds only if the file is then as it was when it was opened.
//!
//! The modules are listed from the lowest layer up, and each imports only those before it.

mod contents;
mod sorter;

mod buckets;
mod dense;
mod lanes;
mod layout;
mod section;

mod table;

mod gather;

mod source;
mod store;
mod writer;

pub use contents::Contents;
pub use layout::MARK;
pub use source::{RowSource, SourceTable};
pub use store::FrozenStore;
pub use writer::Freezer;
