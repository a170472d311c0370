//! Getting requests to the shards, and their replies back: through broken connections, and each mutation once.

mod cluster;
mod consistency;
mod exchange;
mod membership;
mod pool;
mod progress;
mod requests;
mod retry_log;

pub use cluster::Cluster;
pub use exchange::Exchange;
pub use pool::Session;
pub use progress::ClusterProgress;
pub use retry_log::{RetryLog, ShardResults, ShardedMutation};
