//! A store whose rows are on servers.
//!
//! Its table handles check calls, and keep the learning rates and the pending gradients. So wherever it can be, a
//! call is rejected here, before any shard gets it.
//!
//! From the lowest layer up: `connection`, `control`, `data`, and the `Client` that joins them.

mod backend;
mod connection;
mod control;
mod data;
mod follow;

use std::sync::Arc;

use recore_common::{Error, Result, Status, Workers, require};
use recore_engine::{
    CLUSTER_SCHEME, Checkpoint, CheckpointReader, DType, Exec, JsonObject, Label, PARTITIONS,
};
use serde::Deserialize;

use crate::metadata::check_fits_cluster;
use crate::options;
use crate::registry::Registry;
use crate::wire::RankId;
use connection::{Cluster, RetryLog, Servers};
use control::SchemaCache;
use data::DataPlane;

pub use control::health::{ClusterHealth, Health, ShardHealth};
pub use follow::ServerSource;

/// Any number of threads may use it at once. Each call has a connection to every shard to itself.
pub struct Client {
    cluster: Arc<Cluster>,
    retry_log: Arc<RetryLog>,
    schemas: Arc<SchemaCache>,
    data: DataPlane,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    servers: Vec<String>,
    wire: DType,
    ranks: Option<RankId>,
    gradient_scale: Option<f32>,
}

impl Client {
    /// As `recore_store_connect` describes. Servers that belong to no store yet become one, in this order.
    pub fn connect(mut options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        let recover = options::take(&mut options, "recover")?.unwrap_or(false);
        let client = Self::new(options, workers)?;
        client.cluster.establish(true)?;
        if recover {
            return control::recover(&client.cluster, &client.retry_log).map(|()| client);
        }
        match client.cluster.check_no_loss() {
            // Only a client that has connected can choose the checkpoint to roll back to.
            Ok(()) | Err(Error { status: Status::Damaged, .. }) => Ok(client),
            Err(cause) => Err(cause),
        }
    }

    /// For managing a store's checkpoints. It makes no store of new servers, and reaches one that has lost updates.
    pub fn attach(options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        Self::new(options, workers).and_then(|client| client.cluster.establish(false).map(|()| client))
    }

    /// Asks every server how it is. It fails only for bad options, or if etcd does not answer.
    pub fn health(options: JsonObject) -> Result<Health> {
        control::health::check(&Self::new(options, Arc::new(Workers::new(1)?))?.cluster)
    }

    /// Drains one of a cluster's servers. `progress` gets how many partitions it still holds.
    pub fn remove_server(options: JsonObject, address: &str, progress: &mut dyn FnMut(usize)) -> Result<()> {
        control::remove_server(&Self::new(options, Arc::new(Workers::new(1)?))?.cluster, address, progress)
    }

    /// Lists a checkpoint from elsewhere, and rolls back to it. `progress` gets the bytes that have been sent.
    pub fn restore(&self, reader: &CheckpointReader, progress: &mut dyn FnMut(u64)) -> Result<Checkpoint> {
        self.cluster.check_can_checkpoint()?;
        if self.cluster.registry().is_some() {
            reader
                .descriptions()
                .iter()
                .try_for_each(|it| check_fits_cluster(&it.name, &it.schema.settings))?;
        }
        let restored = control::restore(&self.cluster, &self.retry_log, reader, progress)?;
        self.schemas.reload().map(|()| restored)
    }

    fn new(mut options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        for name in ["insecure", "overlap"] {
            require!(!options.contains_key(name), "{name} is an option of servers");
        }
        let (endpoint, timeout) = options::endpoint(&mut options, &[("token", "RECORE_TOKEN")])?;
        let is_apart = options.get("ranks").is_some_and(|ranks| ranks["apart"] == true);
        let Options { servers, wire, ranks, gradient_scale } = options::rest(options)?;
        let (count, scale) = (servers.len(), gradient_scale.unwrap_or(1.0));
        require!((1..=PARTITIONS).contains(&count), "a store has 1 to {PARTITIONS} servers, not {count}");
        require!(wire != DType::Int8, "wire must be f32, f16 or bf16");
        require!(scale.is_finite(), "gradient_scale must be finite");

        // A URL has commas between etcd's members, at which it may have been split.
        let servers = match servers.iter().any(|it| it.starts_with(CLUSTER_SCHEME)) {
            true => Servers::Cluster(Registry::new(&servers.join(","))?.into()),
            false => Servers::Fixed(servers),
        };
        let cluster = Cluster::new(endpoint, timeout, servers, ranks, is_apart);
        let retry_log = Arc::new(RetryLog::new(cluster.clone()));
        let schemas = Arc::new(SchemaCache::new(cluster.clone(), retry_log.clone()));
        let data = DataPlane::new(&cluster, &retry_log, &schemas, Exec::new(workers)?, wire, scale);
        Ok(Self { cluster, retry_log, schemas, data })
    }

    /// Wraps one of the store's calls. If a rollback has undone the client's mutations, it reloads the tables and
    /// says so. That is done here, where no table is locked.
    fn call<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let consistency = self.cluster.consistency();
        if consistency.loss().is_some() {
            self.cluster.recheck_loss()?;
        }
        let result = body();
        if matches!(result, Err(Error { status: Status::LostUpdates, .. }))
            && consistency.loss().is_none()
            && let Err(notice) = consistency.check_not_undone()
        {
            self.schemas.reload()?;
            consistency.acknowledge_undone();
            return Err(notice);
        }
        result
    }

    fn take_checkpoint(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.cluster.check_can_checkpoint().and(self.cluster.check_consistent())?;
        self.retry_log.check_empty().and_then(|()| self.schemas.sync_rates())?;
        control::checkpoints::take(&self.cluster, label, begun)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.cluster.close();
    }
}
