//! Embedding tables, in memory and on disk. Knows no socket and no GPU.
//!
//! An [`Engine`] is the [`Backend`] whose rows are in this process. Every call checks its arguments, reads its
//! cold rows and reserves its memory before it changes a row, so a refused call changes nothing.
//!
//! The modules are listed from the lowest layer up, and each imports only those before it.

#[macro_use]
mod util;

mod schema;

mod batch;
mod optim;

mod index;
mod storage;

mod backend;
mod memtable;
mod resources;

mod cold;
mod scan;
mod serving;

mod table;

mod ops;

mod db;

mod follower;

#[cfg(test)]
#[path = "../tests/interleavings/mod.rs"]
mod interleavings;

pub use backend::{
    Backend, ChangePosition, ChangedKeys, Changes, Checkpoints, Cursor, JsonObject, Shards, TableWriter,
};
pub use batch::{
    Applied, Bags, Batch, Dedup, Exec, Gradients, Import, Keys, Lookup, MAX_KEYS, Matrix, MatrixMut, Missing,
    Mutation, Outputs, Pooling, Step, TableHandle, TableMap, Term, Write, accumulate, check_fits, check_mask,
    check_norm_order, checked_stride, count_keys, discard_pending, pending_norm, read_pending, scale_pending,
    terms_of, use_pending,
};
pub use db::{
    Directory, DirectoryOptions, DirectoryStats, Engine, LogOptions, LogOwner, Options, SyncMode, parse_bytes,
};
pub use follower::{DirectorySource, Follower, FollowerOptions, LocalCopy, Source};
pub use ops::flat_rule;
pub use optim::FlatRule;
pub use scan::Scan;
pub use schema::{
    Adagrad, Adam, Description, DropCounts, Evict, Ftrl, Inherits, Init, Initializer, MAX_WIDTH, NonFinite,
    Offer, Optimizer, OptimizerStep, PARTITIONS, PartitionSet, RmsProp, Schema, SchemaEdit, Settings, Sgd,
    ShardId, TableStats, partition_of, shard_of, table_replaced,
};
pub use serving::{apply_to_copy, check_copy_writable, schema_of_copy};
pub use storage::{
    CLUSTER_SCHEME, Catalog, Checkpoint, CheckpointInfo, CheckpointReader, Disk, File, IoStats, Label, Lease,
    LocalDisk, Lock, OpenMode, ReadRequest, Reads, RecordKind, RemoteDirectory, RemoteDisk, Repair, Repaired,
    RepairedLog, Ring, SavedFile, SavedFiles, SavedImport, SavedRows, SavedTableReader, ShardEntry,
    SharedRecord, StoreBuilder, check_not_of_shards, export_partitions, is_url, key_of, names_servers,
};
pub use util::{
    AlignedBuffer, DType, Format, GuardedMap, Kernels, Rounding, add_scaled, is_default, key_of_text, mix,
    on_threads, prefetch, prefetch_near, prefetch_values, try_filled, try_with_capacity, unmix,
};
