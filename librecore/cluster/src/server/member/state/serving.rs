//! Whether a member may answer, and what it says of itself.

use std::sync::Arc;
use std::time::Duration;

use recore_common::{Result, bail, error};
use recore_replication::Map;
use serde_json::{Value, json};

use super::member::{Member, State};
use super::term::Term;
use crate::server::member::share::Share;

/// How long a request waits for the next epoch, or for a lease, before its client is sent to try again.
const PATIENCE: Duration = Duration::from_millis(500);

impl State {
    fn serving(&self) -> Option<&Arc<Map>> {
        self.map.as_ref().filter(|_| self.term.as_ref().is_some_and(Term::has_lease))
    }
}

impl Member {
    /// The map of the epoch that it is serving, or soon is.
    pub fn serving(&self, wait: Duration) -> Option<Arc<Map>> {
        self.wait(self.lock(), wait, |state| state.serving().is_some()).serving().cloned()
    }

    /// Whether it is in an epoch, with or without a lease.
    pub fn has_term(&self) -> bool {
        self.lock().term.is_some()
    }

    /// For a map that etcd no longer has.
    pub fn resign(&self) {
        self.end_term(&mut self.lock(), "etcd has another map");
    }

    pub fn check_serving(&self, epoch: Option<u64>) -> Result<()> {
        self.serving_in(epoch).map(drop)
    }

    fn serving_in(&self, epoch: Option<u64>) -> Result<Arc<Map>> {
        let Some(epoch) = epoch else {
            bail!(InvalidArgument, "the server is in a cluster; connect to {}", self.url());
        };
        let map = self.serving(PATIENCE).filter(|map| map.epoch == epoch);
        map.ok_or_else(|| error!(Disconnected, "the server is not serving that epoch"))
    }

    /// For a client that has that epoch's map. It fails unless the server is serving that, or a later one.
    pub fn later_map(&self, epoch: u64) -> Result<Option<Map>> {
        let state =
            self.wait(self.lock(), PATIENCE, |state| state.serving().is_some_and(|map| map.epoch >= epoch));
        match state.serving().filter(|map| map.epoch >= epoch) {
            Some(map) => Ok((map.epoch > epoch).then(|| Map::clone(map))),
            None => Err(error!(Disconnected, "the server is not serving that epoch")),
        }
    }

    pub fn share(&self, epoch: Option<u64>) -> Result<Share<'_>> {
        let map = self.serving_in(epoch)?;
        let position = map.position(self.id()).expect("it serves that map");
        Ok(Share { shard: &self.shard, primaries: map.primaries_of(position), held: map.held_by(position) })
    }

    pub fn position(&self) -> Option<usize> {
        self.lock().term.as_ref().map(|term| term.position)
    }

    pub fn applied(&self) -> u64 {
        self.lock().replica.applied()
    }

    pub fn check_health(&self) -> Result<()> {
        let why = || self.lock().problem.clone().unwrap_or_else(|| "it is not in a running epoch".into());
        self.serving(PATIENCE).map(drop).ok_or_else(|| error!(Unavailable, "{}", why()))
    }

    pub fn check_replicated(&self) -> Result<()> {
        if self.serving(PATIENCE).is_none_or(|map| map.least_copies() < map.replicas) {
            bail!(Unavailable, "some partitions have too few copies");
        }
        Ok(())
    }

    pub fn stats(&self) -> Value {
        let (problem, map) = (self.check_health().err().map(|it| it.message), self.serving(Duration::ZERO));
        let count = |is_it: fn(usize, usize) -> bool| {
            map.as_ref().map(|map| map.partitions_where(|it| is_it(it.len(), map.replicas)).len())
        };
        json!({
            "url": self.url(),
            "problem": problem,
            "epoch": map.as_ref().map(|it| it.epoch),
            "lsn": self.applied(),
            "partitions": map.as_ref().and_then(|map| Some(map.held_by(map.position(self.id())?).len())),
            "under_replicated_partitions": count(|copies, replicas| copies < replicas),
            "lost_partitions": count(|copies, _| copies == 0),
        })
    }
}
