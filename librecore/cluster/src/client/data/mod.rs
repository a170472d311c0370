//! The data plane: calls with keys. It routes them to their shards, packs them into frames, and merges the replies.

mod gradients;
mod pack;
mod read;
mod routing;
mod write;

use std::sync::Arc;

use recore_engine::{DType, Exec};

use super::connection::{Cluster, RetryLog};
use super::control::SchemaCache;
use routing::RoutingCache;

pub struct DataPlane {
    cluster: Arc<Cluster>,
    retry_log: Arc<RetryLog>,
    schemas: Arc<SchemaCache>,
    routings: RoutingCache,
    exec: Exec,
    /// The type in which the rows that are read travel.
    wire: DType,
    gradient_scale: f32,
}

impl DataPlane {
    pub fn new(
        cluster: &Arc<Cluster>,
        retry_log: &Arc<RetryLog>,
        schemas: &Arc<SchemaCache>,
        exec: Exec,
        wire: DType,
        gradient_scale: f32,
    ) -> Self {
        let (cluster, retry_log, schemas) = (cluster.clone(), retry_log.clone(), schemas.clone());
        Self { cluster, retry_log, schemas, routings: RoutingCache::default(), exec, wire, gradient_scale }
    }

    pub fn gradient_scale(&self) -> f32 {
        self.gradient_scale
    }

    pub fn exec(&self) -> &Exec {
        &self.exec
    }
}
