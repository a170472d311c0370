//! How another protocol uses a server: under its access rules and limits, and in order with its checkpoints.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use recore_common::{Result, require};
use recore_engine::Backend;
use recore_transfer::Endpoint;

use super::staging::Charge;
use super::{Server, Shared};
use crate::wire::Rollback;

/// The whole store of a server that is its only shard.
pub struct Frontend(Arc<Shared>);

/// One of the server's places for connections.
pub struct ConnectionPermit(Arc<Shared>);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.guests.fetch_sub(1, Relaxed);
    }
}

impl Server {
    /// Makes it a store of one shard, unless it is a store already. If it has lost updates, `recovers` puts
    /// it at its head, which for a lone shard is the last that it saved.
    pub fn frontend(&self, recovers: bool) -> Result<Frontend> {
        let (shard, notes) = (&self.shared.shard, self.shared.shard.notes());
        require!(
            notes.members.len() < 2,
            "the directory is only one of a store's {} shards",
            notes.members.len()
        );
        shard.join(vec![notes.id])?;
        if recovers && shard.check_consistent().is_err() {
            let _turn = shard.turn.lock().unwrap();
            shard.check_undamaged()?;
            let head = shard.catalog()?.head().cloned();
            let to = head.as_ref().map_or(0, |head| head.id);
            let record = Rollback { epoch: shard.epoch() + 1, to, by: String::new(), undid_nothing: false };
            shard.roll_back(head.as_ref().map(|head| head.uid.as_str()), Some(record))?;
        }
        shard.check_consistent().map(|()| Frontend(self.shared.clone()))
    }
}

impl Frontend {
    /// It has the tokens and certificates.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// How long a client may take to send a call, or to take its reply.
    pub fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// The only place whose files a client may name.
    pub fn directory(&self) -> Option<&Path> {
        self.0.directory.as_deref().map(Path::new)
    }

    /// `None` if it has all the connections that it takes.
    pub fn try_connect(&self) -> Option<ConnectionPermit> {
        let (others, admitted) = (self.0.guests.fetch_add(1, Relaxed), ConnectionPermit(self.0.clone()));
        (others + self.0.connections.lock().unwrap().len() < self.0.max_connections).then_some(admitted)
    }

    /// For the bytes of one request or reply. A reader's take nothing from what writers share.
    pub fn charge(&self, is_read_only: bool) -> Charge {
        Charge::new(if is_read_only { &self.0.readers_staging } else { &self.0.staging })
    }

    /// Has a request traced and counted. `serve` sets its number of keys.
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
        shard.ledger.check_running().and(result)
    }

    /// A checkpoint holds all of the change, or none.
    pub fn change(&self, change: impl FnOnce(&dyn Backend) -> Result<()>) -> Result<()> {
        let shard = &self.0.shard;
        shard.ledger.run_unnumbered(|| shard.begin_change().and_then(|()| change(&shard.store)))
    }
}
