//! How another protocol uses a server: under its access rules and limits, and in order with its checkpoints.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use recore_common::{Result, require};
use recore_engine::Backend;
use recore_transfer::Endpoint;

use super::request::Charge;
use super::shared::Shared;
use crate::wire::Rollback;

/// The whole store of a server that is its only shard.
pub struct Frontend(Arc<Shared>);

/// Counts as one of the server's connections until it is dropped.
pub struct ConnectionPermit(Arc<Shared>);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.frontend_connections.fetch_sub(1, Relaxed);
    }
}

impl Frontend {
    pub(super) fn new(shared: &Arc<Shared>, recovers: bool) -> Result<Self> {
        let (shard, meta) = (&shared.shard, shared.shard.meta());
        require!(shared.member.is_none(), "a cluster's server takes only recore's own clients");
        let count = meta.members.len();
        require!(count < 2, "the directory is only one of a store's {count} shards");
        shard.join(vec![meta.id])?;
        if recovers && shard.check_consistent().is_err() {
            let _lock = shard.catalog_lock.lock().unwrap();
            shard.check_undamaged()?;
            let head = shard.catalog()?.head().cloned();
            let to = head.as_ref().map_or(0, |head| head.id);
            let record = Rollback { epoch: shard.epoch() + 1, to, by: String::new(), undid_nothing: false };
            shard.roll_back(head.as_ref().map(|head| head.uid.as_str()), Some(record))?;
        }
        shard.check_consistent().map(|()| Self(shared.clone()))
    }

    /// It has the tokens and certificates.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// How long a client may take to send a call, or to take its reply.
    pub fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// The only directory whose files a client may name.
    pub fn directory(&self) -> Option<&Path> {
        self.0.directory.as_deref().map(Path::new)
    }

    /// `None` if the server is at `max_connections`.
    pub fn try_connect(&self) -> Option<ConnectionPermit> {
        let others = self.0.frontend_connections.fetch_add(1, Relaxed);
        let permit = ConnectionPermit(self.0.clone());
        (others + self.0.connections.lock().unwrap().len() < self.0.max_connections).then_some(permit)
    }

    /// For the bytes of one request or reply. Readers have a budget of their own.
    pub fn charge(&self, is_read_only: bool) -> Charge {
        Charge::new(if is_read_only { &self.0.readers_budget } else { &self.0.budget })
    }

    /// Traces and counts a request. `serve` sets its number of keys.
    pub fn observe<T>(
        &self,
        operation: &'static str,
        serve: impl FnOnce(&mut usize) -> Result<T>,
    ) -> Result<T> {
        self.0.observe(operation, None, |_, keys| serve(keys))
    }

    /// For a call that changes nothing.
    pub fn read<T>(&self, read: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        let shard = &self.0.shard;
        let result = shard.check_consistent().and_then(|()| read(&shard.store));
        // A store that has closed meanwhile has no tables, which would pass for no rows.
        shard.sequencer.check_running().and(result)
    }

    /// A checkpoint, and the log after a crash, hold all that `change` does, or none of it.
    pub fn change(&self, change: impl FnOnce(&dyn Backend) -> Result<()>) -> Result<()> {
        let shard = &self.0.shard;
        shard.run_unsequenced(|| shard.begin_mutation().and_then(|()| change(&shard.store)))
    }
}
