//! The catalog locks of all the shards, and what a client can do while it holds them.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, interrupt};
use recore_engine::{Catalog, Checkpoint};
use serde::de::DeserializeOwned;

use crate::client::connection::{Cluster, ClusterProgress, RetryLog, Session, View, is_transient};
use crate::wire::{ControlRequest, ShardStatus, malformed};

/// The wait before a retry: after a broken connection, and after a pause of all mutations that was in vain.
const SHORT_BACKOFF: Duration = Duration::from_millis(20);
const LONG_BACKOFF: Duration = Duration::from_millis(1500);

pub struct ClusterLock<'a> {
    cluster: &'a Cluster,
    session: &'a mut Session,
    /// As of the locking, or the last `refresh`.
    pub(super) statuses: Vec<ShardStatus>,
}

impl ClusterLock<'_> {
    /// Runs `body` once every shard is locked and has shard 0's list of checkpoints. A broken connection loses its
    /// lock, so then it all begins again, until the attempts have failed for a whole timeout.
    pub fn run<T>(cluster: &Cluster, mut body: impl FnMut(&mut ClusterLock) -> Result<T>) -> Result<T> {
        let (mut session, mut deadline) = (cluster.session(), cluster.deadline());
        loop {
            session.move_to(cluster.whole_view(deadline)?);
            let began = Instant::now();
            let mut lock = ClusterLock { cluster, session: &mut session, statuses: Vec::new() };
            let result = lock.acquire().and_then(|()| body(&mut lock));
            if result.is_err() || lock.all(&ControlRequest::Unlock).is_err() {
                session.disconnect();
            }
            let Err(cause) = result else { return result };
            // The body may have taken long, and the map change only a little later.
            if cluster.registry().is_some()
                && began.elapsed() > cluster.timeout() / 2
                && cause.status == Status::Disconnected
            {
                deadline = cluster.deadline();
            }
            let (retry_at, cause) = match cause.status {
                _ if cluster.registry().is_some() && is_transient(&cause) => {
                    (Instant::now() + SHORT_BACKOFF, cause)
                }
                Status::Disconnected => (Instant::now() + SHORT_BACKOFF, cause),
                Status::Pending => {
                    (Instant::now() + LONG_BACKOFF, Error { status: Status::Unavailable, ..cause })
                }
                _ => return Err(cause),
            };
            if retry_at >= deadline {
                return Err(cause);
            }
            while Instant::now() < retry_at {
                thread::sleep(SHORT_BACKOFF);
                interrupt::check()?;
            }
        }
    }

    fn acquire(&mut self) -> Result<()> {
        for shards in [0..1, 1..self.session.view.shards().len()] {
            let statuses = self.send(shards, &ControlRequest::Lock)?;
            self.statuses.extend(statuses);
        }
        // A damaged leader's list may lack checkpoints that its directory will have again once it is repaired.
        if self.cluster.check_can_checkpoint().is_ok() && self.statuses[0].damage.is_none() {
            self.follow(self.catalog()?.clone())?;
        }
        Ok(())
    }

    fn send<T: DeserializeOwned>(&mut self, to: Range<usize>, request: &ControlRequest) -> Result<Vec<T>> {
        self.cluster.request_on(self.session, to, request, false)
    }

    pub(super) fn one<T: DeserializeOwned>(&mut self, shard: usize, request: &ControlRequest) -> Result<T> {
        Ok(self.send(shard..shard + 1, request)?.remove(0))
    }

    pub fn all(&mut self, request: &ControlRequest) -> Result<()> {
        self.send::<()>(self.session.view.shards(), request).map(drop)
    }

    pub(super) fn view(&self) -> Arc<View> {
        self.session.view.clone()
    }

    pub(super) fn send_records(&mut self, shard: usize, body: Vec<u8>) -> Result<()> {
        self.cluster.send_records(self.session, shard, body)
    }

    pub(super) fn catalog(&self) -> Result<&Catalog> {
        self.statuses[0].catalog.as_ref().ok_or_else(|| malformed("status"))
    }

    pub(super) fn refresh(&mut self) -> Result<()> {
        self.send(self.session.view.shards(), &ControlRequest::Status)
            .map(|statuses| self.statuses = statuses)
    }

    pub(super) fn follow(&mut self, leader: Catalog) -> Result<()> {
        self.send::<()>(1..self.statuses.len(), &ControlRequest::Follow { leader }).map(drop)
    }

    /// Has shard 0 change its list. That is the commit, so the others' failure to follow is left to the next lock.
    /// In a cluster it is not, since any of them may be the next shard 0.
    pub fn commit(&mut self, request: &ControlRequest) -> Result<()> {
        let leader: Catalog = self.one(0, request)?;
        self.cluster.membership().record_head(leader.head.unwrap_or(0));
        let followed = self.follow(leader);
        if self.cluster.registry().is_some() { followed } else { Ok(()) }
    }

    pub(super) fn pause(&mut self) -> Result<ClusterProgress> {
        Ok(ClusterProgress::new(&self.send(self.session.view.shards(), &ControlRequest::Pause)?))
    }

    /// To that checkpoint, or else to an empty store.
    pub(super) fn roll_back(&mut self, to: Option<&Checkpoint>, retry_log: &RetryLog) -> Result<()> {
        let (consistency, mut undone) = (self.cluster.consistency(), self.pause()?.sequences());
        undone.extend(retry_log.sequences());
        self.refresh()?;
        let id = to.map(|it| it.id);
        let is_there = |it: &ShardStatus| {
            !it.is_changed && !it.has_lost_updates && it.catalog.as_ref().is_some_and(|it| it.head == id)
        };
        // The client knows every shard's epoch, or the shard would have refused the lock.
        let rollback =
            consistency.next_rollback(to.map_or(0, Checkpoint::first_id), self.statuses.iter().all(is_there));
        self.all(&ControlRequest::PrepareRollBack)?;
        let record = self.cluster.membership().has_epochs().then(|| rollback.clone());
        let request = ControlRequest::RollBack { uid: to.map(|it| it.uid.clone()), undone, record };
        // Shard 0 first, since the others follow its head.
        self.one::<()>(0, &request)?;
        self.send::<()>(1..self.statuses.len(), &request)?;
        retry_log.clear();
        consistency.record_rollback(&rollback);
        self.clear_loss();
        Ok(())
    }

    pub(super) fn clear_loss(&self) {
        self.cluster.consistency().reset(self.statuses.iter().map(|it| it.incarnation));
    }
}
