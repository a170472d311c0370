//! Mutations: on every shard, exactly once.
//!
//! One that may have reached only some shards is kept, with its session, until it is finished or rolled back. It is
//! sent in one epoch only: a rollback has undone it on all the shards, or none will accept it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use recore_common::{Result, Status, bail, error, require};
use recore_engine::PartitionSet;
use recore_transfer::Frame;
use scopeguard::ScopeGuard;

use super::cluster::Cluster;
use super::pool::Session;
use super::sharded_mutation::{ShardResults, ShardedMutation};
use super::view::View;
use crate::wire::{self, Ddl, Header, Kind, Sequences};

/// Sends mutations, and keeps those that are unfinished.
pub struct RetryLog {
    cluster: Arc<Cluster>,
    unfinished: Mutex<Vec<(Session, ShardedMutation)>>,
    /// A rank is at one barrier at a time.
    barrier: Mutex<()>,
}

impl RetryLog {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, unfinished: Mutex::default(), barrier: Mutex::default() }
    }

    /// The one to pack the next mutation for. If that repeats an unfinished one, their frames are then equal.
    pub fn view(&self) -> Result<Arc<View>> {
        let unfinished = self.unfinished().first().map(|(_, mutation)| mutation.packed_for().clone());
        unfinished.map_or_else(|| self.cluster.whole_view(self.cluster.deadline()), Ok)
    }

    /// Returns shard 0's result.
    pub fn submit_ddl(&self, ddl: &Ddl) -> Result<u64> {
        let body = wire::to_json(ddl);
        let mut mutation = ShardedMutation::new(&self.view()?, Kind::Ddl, |_| {
            let mut frame = Frame::new(Header::BYTES + body.len())?;
            frame[Header::BYTES..].copy_from_slice(&body);
            Ok(vec![frame])
        })?;
        // A cluster's order settles any race.
        let may_race =
            self.cluster.registry().is_none() && !matches!(ddl, Ddl::Clear { .. } | Ddl::SetSteps { .. });
        mutation.is_leader_first = may_race;
        self.submit_all(mutation).map(|results| results[0])
    }

    /// As `submit`, but it fails unless every shard has the tables.
    pub fn submit_all(&self, mutation: ShardedMutation) -> Result<Vec<u64>> {
        self.submit(mutation)?.into_iter().collect()
    }

    /// If it equals an unfinished mutation, it finishes that one instead.
    pub fn submit(&self, mut mutation: ShardedMutation) -> Result<ShardResults> {
        let cluster = &self.cluster;
        cluster.membership().check_writable().and(cluster.check_consistent())?;
        if mutation.bodies().next().is_none() {
            return Ok(Vec::new());
        }
        if let Some(result) = self.finish(|it| it.kind == mutation.kind && it.bodies().eq(mutation.bodies()))
        {
            return result;
        }
        // Deleting is how space is freed for a mutation that some shard had none for.
        self.check_only(|earlier| {
            matches!(mutation.kind, Kind::Delete | Kind::Ddl) && !earlier.is_in_doubt()
        })?;
        let servers = cluster.membership().servers().iter().cycle();
        for (shard, (delivery, server)) in mutation.shards.iter().zip(servers).enumerate() {
            let bytes: u64 = delivery.frames.iter().map(|frame| frame.len() as u64).sum();
            let most = server.max_call_bytes;
            require!(
                bytes <= most,
                "this call has {bytes} bytes for shard {shard}, which takes {most}; send smaller batches"
            );
        }
        // A shard that is known to be down fails the call before any other has it.
        let (mut session, deadline) = (cluster.session(), cluster.deadline());
        cluster.on_latest_map(
            &mut session,
            || PartitionSet::ALL,
            deadline,
            |it| cluster.reconnect(it, deadline),
        )?;
        mutation.begin(cluster, &session)?;
        self.run(session, mutation, deadline)
    }

    /// Without those that a rollback has resolved.
    fn unfinished(&self) -> MutexGuard<'_, Vec<(Session, ShardedMutation)>> {
        let mut unfinished = self.unfinished.lock().unwrap();
        unfinished.retain(|(_, mutation)| mutation.epoch == self.cluster.consistency().epoch());
        unfinished
    }

    fn check_only(&self, is_allowed: impl Fn(&ShardedMutation) -> bool) -> Result<()> {
        if !self.unfinished().iter().all(|(_, mutation)| is_allowed(mutation)) {
            bail!(Unavailable, "an earlier call is unfinished; first flush the store");
        }
        Ok(())
    }

    pub fn check_empty(&self) -> Result<()> {
        self.check_only(|_| false)
    }

    /// So that a rollback can undo the unfinished mutations wherever they still are.
    pub fn sequences(&self) -> Sequences {
        self.unfinished().iter().map(|(session, mutation)| (session.id, mutation.header.sequence)).collect()
    }

    pub fn clear(&self) {
        self.unfinished.lock().unwrap().clear();
    }

    pub fn finish_all(&self) -> Result<()> {
        let mut all = std::iter::from_fn(|| self.finish(|_| true));
        all.try_for_each(|results| results?.into_iter().try_for_each(|it| it.map(drop)))
    }

    /// `None` if no step of just these tables is unfinished.
    pub fn finish_step(&self, tables: &[String]) -> Option<Result<ShardResults>> {
        self.finish(|it| it.step_of == tables)
    }

    fn finish(&self, is_it: impl Fn(&ShardedMutation) -> bool) -> Option<Result<ShardResults>> {
        let mut unfinished = self.unfinished();
        let at = unfinished.iter().position(|(_, mutation)| is_it(mutation))?;
        let (session, mutation) = unfinished.remove(at);
        drop(unfinished);
        Some(self.run(self.cluster.pool().attach(session), mutation, self.cluster.deadline()))
    }

    fn run(
        &self,
        mut session: ScopeGuard<Session, impl FnOnce(Session)>,
        mut mutation: ShardedMutation,
        deadline: Instant,
    ) -> Result<ShardResults> {
        let cluster = &self.cluster;
        let is_barrier = cluster.rank().is_some() && mutation.kind.has_gradients();
        let _barrier = is_barrier.then(|| self.barrier.lock().unwrap());
        let known_loss = cluster.consistency().loss();
        let failure = loop {
            let moved = cluster
                .whole_view(deadline)
                .and_then(|view| mutation.move_to(&view).map(|()| session.move_to(view)));
            let failure = moved.err().or_else(|| mutation.attempt(cluster, &mut session, deadline));
            if failure.as_ref().is_some_and(|cause| cluster.is_overtaken(&session.view, cause, deadline)) {
                continue;
            }
            if failure.is_none() || mutation.epoch == cluster.consistency().epoch() {
                break failure;
            }
            match mutation.preceded_rollback(cluster, &mut session, deadline) {
                Ok(true) => {
                    mutation.shards.iter_mut().for_each(|it| _ = it.result.get_or_insert(Ok(0)));
                    break None;
                }
                Ok(false) => session.finished = mutation.header.sequence,
                Err(cause) if cluster.is_overtaken(&session.view, &cause, deadline) => continue,
                Err(cause) => break Some(cause),
            }
            mutation.begin(cluster, &session)?;
        };

        let is_applied = mutation.is_applied();
        if is_applied || mutation.is_in_doubt() {
            mutation.record(cluster);
            if let Some(cause) = failure {
                let remedy = self.park(&mut session, &mutation);
                self.unfinished.lock().unwrap().push((ScopeGuard::into_inner(session), mutation));
                let how = if cluster.registry().is_some() {
                    "have been applied"
                } else {
                    "have reached only some shards"
                };
                let incomplete = error!(Incomplete, "{cause}. The call may {how}{remedy}");
                // Once a loss is known, an attempt sends nothing.
                return Err(known_loss.unwrap_or(incomplete));
            }
        }
        session.finished = mutation.header.sequence;
        let results = mutation.into_results();
        let mut errors = results.iter().filter_map(|it| it.as_ref().err());
        match failure.or_else(|| errors.find(|it| it.status != Status::NotFound).cloned()) {
            Some(cause) if is_applied => Err(error!(
                Incomplete,
                "{cause}. The call has changed only some rows, and cannot be finished; roll the store back"
            )),
            Some(cause) => Err(cause),
            None => Ok(results),
        }
    }

    /// Readies a session to be kept with its unfinished mutation. Returns what the caller can do about that.
    fn park(&self, session: &mut Session, mutation: &ShardedMutation) -> &str {
        if self.cluster.consistency().loss().is_some() {
            // Other clients must not wait for it.
            session.disconnect();
            return ", and cannot be finished";
        }
        if session.is_watching && mutation.shards[0].result.is_some() {
            // If a watch closed the connection, the client would seem to have died.
            _ = self.cluster.connect(session, 0, self.cluster.deadline());
        }
        "; flush the store, or make the same call again, to finish it with nothing applied twice"
    }
}
