//! Embedding tables, in memory and on disk. Knows no socket and no GPU.
//!
//! An [`Engine`] holds [`Table`]s and runs calls on them. Every call checks its arguments, reads its cold
//! rows and reserves its memory before it changes a row, so a refused call changes nothing.

mod accumulate;
mod block;
mod change;
mod checkpoint;
mod configure;
mod description;
mod engine;
mod gradients;
mod groups;
mod home;
mod index;
mod init;
mod keras;
mod kernels;
mod keys;
mod lifetime;
mod lookup;
mod matrix;
mod memory;
mod merge;
mod norm;
mod optimizer;
mod piece;
mod reader;
mod rows;
mod rule;
mod scan;
mod schema;
mod settings;
mod shard;
mod storage;
mod store;
mod sync;
mod table;
mod threads;
mod tier;
mod tiles;
mod update;
mod write;

use recore_common::workers;

pub use checkpoint::{Assembly, Directory, DirectoryStats, Repair, Repaired, Saved, SavedRows, Snapshot};
pub use description::Description;
pub use engine::Engine;
pub use gradients::{Batch, Gradients, admit};
pub use index::mix;
pub use init::Init;
pub use kernels::Kernels;
pub use kernels::convert::{DType, Format, Rounding};
pub use kernels::math::{add_scaled, set_scaled};
pub use keys::{Bags, Keys, MAX_KEYS, Pooling};
pub use lifetime::Dropped;
pub use lookup::{Lookup, Missing};
pub use matrix::{Matrix, MatrixMut};
pub use memory::{Buffer, with_room};
pub use optimizer::{Adagrad, Adam, Ftrl, Optimizer, RmsProp, Sgd};
pub use piece::Outputs;
pub use scan::{Position, Scan, Scanned};
pub use schema::{Inherits, Offer, OptimizerStep, Schema, is_default};
pub use settings::{Evict, MAX_WIDTH, NonFinite, Settings};
pub use shard::{PARTITIONS, Place, Shard, check_not_of_shards, shard_of};
pub use storage::{
    Access, Catalog, Checkpoint, Disk, File, IoStats, Label, Lease, LocalDisk, Lock, Reads, Records, Request,
    Ring, random,
};
pub use store::{Backend, Embedded, Options, Writer, parse_bytes};
pub use table::{Table, TableStats};
pub use update::Step;
pub use write::Write;
