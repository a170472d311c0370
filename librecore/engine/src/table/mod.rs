//! One table across memory and disk.

mod changes;
mod compact;
mod convert;
mod data;
mod delete;
mod dense;
mod diff;
mod evict;
mod evictor;
mod fetch;
mod flush;
mod hit_curve;
mod iter;
mod local;
mod partition_rows;
mod record_log;
mod retention;
mod simulated_memory;
mod writer;

pub use changes::{MAX_CHANGED_KEYS, RecentChanges};
pub use compact::{ROUND_BYTES, rewrite_segments, rewrite_where, take_moved};
pub use convert::Conversion;
pub use data::{SharedData, TableData, with_read_locks};
pub use delete::delete_rows;
pub use dense::adapt_dense;
pub use diff::{COLD_BATCH, RowDiff};
pub use evict::evict_rows;
pub use evictor::Evictor;
pub use fetch::{Access, ColdRows, read_cold, read_held};
pub use flush::flush_snapshot;
pub use iter::RowInfo;
pub use local::Table;
pub use partition_rows::PartitionRows;
pub use record_log::{PreImages, RecordLog};
pub use retention::{Admission, CounterSnapshot, Retention, carry_stamps};
pub use writer::PreparedWrite;
