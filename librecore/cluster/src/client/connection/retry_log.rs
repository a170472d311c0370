//! Mutations: on every shard, exactly once.
//!
//! One that may have reached only some shards is kept, with its session, until it is finished or rolled back. It is
//! sent in one epoch only: a rollback has undone it on all the shards, or none will accept it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use recore_common::{Error, Result, Status, bail, error, require};
use recore_transfer::{Channel, Frame};
use scopeguard::ScopeGuard;

use super::cluster::Cluster;
use super::exchange::{Exchange, Failure, Policy};
use super::pool::Session;
use crate::wire::{self, Ddl, Header, Kind, MutationResult, Sequences, TableBatch, malformed};

/// For each shard: its result, or that it has no such table.
pub type ShardResults = Vec<Result<u64>>;

/// A mutation's frames for each shard, and how far each has got.
pub struct ShardedMutation {
    kind: Kind,
    shards: Vec<Delivery>,
    /// Whether the other shards get it only once shard 0 has applied it.
    is_leader_first: bool,
    /// The tables, if it is a step with their pending gradients.
    step_of: Vec<String>,
    header: Header,
    epoch: u64,
}

#[derive(Default)]
struct Delivery {
    frames: Vec<Frame>,
    /// Set once it is final.
    result: Option<Result<u64>>,
    /// Whether the current attempt is for this shard.
    is_due: bool,
    is_sent: bool,
}

impl ShardedMutation {
    pub fn new(cluster: &Cluster, kind: Kind, frames: impl Fn(usize) -> Result<Vec<Frame>>) -> Result<Self> {
        let delivery = |shard| Ok(Delivery { frames: frames(shard)?, ..Delivery::default() });
        let shards = cluster.shards().map(delivery).collect::<Result<_>>()?;
        let (header, step_of) = (Header::of(kind), Vec::new());
        Ok(Self { kind, shards, is_leader_first: false, step_of, header, epoch: 0 })
    }

    pub fn for_step_of(self, step_of: Vec<String>) -> Self {
        Self { step_of, ..self }
    }

    /// Makes it the session's next, and one that no shard has had.
    fn begin(&mut self, cluster: &Cluster, session: &Session) -> Result<()> {
        (self.header.sequence, self.epoch) = (session.finished + 1, cluster.consistency().epoch());
        self.shards.iter_mut().for_each(|it| (it.result, it.is_sent) = (None, false));
        cluster.consistency().check_not_undone()
    }

    fn is_applied(&self) -> bool {
        self.shards.iter().flat_map(|it| &it.result).any(Result::is_applied)
    }

    fn is_in_doubt(&self) -> bool {
        self.shards.iter().any(|it| it.is_sent && it.result.is_none())
    }

    fn record(&self, cluster: &Cluster) {
        if self.kind != Kind::Norm {
            cluster.consistency().record_mutation(self.epoch);
        }
    }

    fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        self.shards.iter().flat_map(|it| &it.frames).map(|frame| &frame[Header::BYTES..])
    }

    /// Sends it to the shards that have no result yet. Returns the first failure that a retry might cure.
    fn attempt(&mut self, cluster: &Cluster, session: &mut Session, deadline: Instant) -> Option<Error> {
        self.header.attempt += 1;
        let (leaders, mut first) = (usize::from(self.is_leader_first), None);
        for stage in [0..leaders, leaders..self.shards.len()] {
            if first.is_some()
                || !self.shards[..stage.start].iter().all(|it| matches!(it.result, Some(Ok(_))))
            {
                break;
            }
            for (at, shard) in self.shards.iter_mut().enumerate() {
                shard.is_due = stage.contains(&at) && shard.result.is_none();
            }
            let failures = cluster.try_exchange(session, self, deadline);
            for (failure, shard) in failures.into_iter().zip(&mut self.shards) {
                let Some(Failure { cause, is_reply }) = failure else { continue };
                shard.is_sent &= !is_reply;
                match Err(cause) {
                    result if is_reply && result.is_final() => shard.result = Some(result),
                    result => first = first.or(result.err()),
                }
            }
        }
        first
    }

    /// After a rollback during an attempt: returns true if the mutation came before it, and so is finished.
    /// Otherwise no shard has applied it, or ever will. A norm is always taken again, since its result is gone.
    fn preceded_rollback(&self, cluster: &Cluster, session: &mut Session, deadline: Instant) -> Result<bool> {
        // Shard 0 is rolled back first, and is told of the mutations that any shard had.
        let reply = cluster.connect(session, 0, deadline).map_err(|it| cluster.membership().blame(0, it))?;
        Ok(self.kind != Kind::Norm && (self.is_applied() || reply.applied == self.header.sequence))
    }
}

impl Exchange for ShardedMutation {
    fn policy(&self) -> Policy {
        Policy { outlasts_failure: true, ..Policy::default() }
    }

    fn requests(&self, shard: usize) -> usize {
        self.shards[shard].is_due.into()
    }

    fn keys(&self, shard: usize) -> Option<usize> {
        let batches = self.shards[shard].frames.iter().flat_map(|frame| TableBatch::all(self.kind, frame));
        (self.kind != Kind::Ddl).then(|| batches.flatten().map(|batch| batch.keys.len()).sum())
    }

    fn check(&self, cluster: &Cluster, shard: usize, knows_session: bool) -> Result<()> {
        let is_forgotten = self.shards[shard].is_sent && !knows_session;
        let blame = |cause| cluster.membership().blame(shard, cause);
        if self.epoch != cluster.consistency().epoch() {
            is_forgotten.then(|| self.record(cluster));
            return Err(blame(error!(Unavailable, "the store was rolled back during the call")));
        }
        if is_forgotten {
            let cause =
                error!(LostUpdates, "the server no longer knows whether it applied a call; roll back");
            return Err(cluster.consistency().record_hidden_loss(blame(cause)));
        }
        cluster.check_no_loss()
    }

    fn send(&mut self, shard: usize, _: usize, channel: &mut Channel, deadline: Instant) -> Result<()> {
        let Delivery { frames, is_sent, .. } = &mut self.shards[shard];
        let (last, earlier) = frames.split_last_mut().expect("each shard gets a frame");
        for frame in earlier {
            Header::of(Kind::Continuation).write_to(frame);
            channel.send_from(frame, deadline)?;
        }
        self.header.write_to(last);
        *is_sent = true;
        channel.send_from(last, deadline)
    }

    fn receive(&mut self, shard: usize, _: usize, frame: &[u8]) -> Result<()> {
        let value = frame[Header::BYTES..].try_into().map_err(|_| malformed("length"))?;
        self.shards[shard].result = Some(Ok(u64::from_le_bytes(value)));
        Ok(())
    }
}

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

    /// Returns shard 0's result.
    pub fn submit_ddl(&self, ddl: &Ddl) -> Result<u64> {
        let body = wire::to_json(ddl);
        let mut mutation = ShardedMutation::new(&self.cluster, Kind::Ddl, |_| {
            let mut frame = Frame::new(Header::BYTES + body.len())?;
            frame[Header::BYTES..].copy_from_slice(&body);
            Ok(vec![frame])
        })?;
        mutation.is_leader_first = !matches!(ddl, Ddl::Clear { .. } | Ddl::SetSteps { .. });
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
        for (shard, server) in cluster.membership().servers().iter().enumerate() {
            let bytes: u64 = mutation.shards[shard].frames.iter().map(|frame| frame.len() as u64).sum();
            let most = server.max_call_bytes;
            require!(
                bytes <= most,
                "this call has {bytes} bytes for shard {shard}, which takes {most}; send smaller batches"
            );
        }
        // A shard that is known to be down fails the call before any other has it.
        let (mut session, deadline) = (cluster.session(), cluster.deadline());
        cluster.reconnect(&mut session, deadline)?;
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
            let failure = mutation.attempt(cluster, &mut session, deadline);
            if failure.is_none() || mutation.epoch == cluster.consistency().epoch() {
                break failure;
            }
            match mutation.preceded_rollback(cluster, &mut session, deadline) {
                Ok(true) => {
                    mutation.shards.iter_mut().for_each(|it| _ = it.result.get_or_insert(Ok(0)));
                    break None;
                }
                Ok(false) => session.finished = mutation.header.sequence,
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
                let incomplete =
                    error!(Incomplete, "{cause}. The call may have reached only some shards{remedy}");
                // Once a loss is known, an attempt sends nothing.
                return Err(known_loss.unwrap_or(incomplete));
            }
        }
        session.finished = mutation.header.sequence;
        let results: ShardResults = mutation.shards.into_iter().filter_map(|it| it.result).collect();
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
