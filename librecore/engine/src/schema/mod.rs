//! All that describes a table, and is saved or sent: no locks, and no I/O.

mod address;
mod description;
mod init;
mod optimizer;
mod partition;
mod row_layout;
mod settings;
mod stats;
mod table_schema;

pub use address::{Address, MAX_RECORDS};
pub use description::Description;
pub use init::{Init, Initializer};
pub use optimizer::{Adagrad, Adam, Ftrl, Optimizer, RmsProp, Sgd, check_rate};
pub use partition::{PARTITIONS, PartitionSet, ShardId, partition_of, shard_of};
pub use row_layout::{CHECKSUM_BYTES, Record, RowLayout, Stamps};
pub use settings::{Evict, MAX_WIDTH, NonFinite, Settings};
pub use stats::{DropCounts, TableStats};
pub use table_schema::{Inherits, Offer, OptimizerStep, Schema, SchemaEdit, table_replaced};
