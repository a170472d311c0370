//! Getting requests to the shards, and their replies back: through broken connections, and each mutation once.

mod cluster;
mod consistency;
mod exchange;
mod maps;
mod membership;
mod pool;
mod progress;
mod repack;
mod requests;
mod retry_log;
mod sharded_mutation;
mod view;

pub use cluster::{Cluster, Servers};
pub use exchange::Exchange;
pub use maps::is_transient;
pub use pool::Session;
pub use progress::ClusterProgress;
pub use retry_log::RetryLog;
pub use sharded_mutation::{ShardResults, ShardedMutation};
pub use view::{Targets, View, lost_partitions};
