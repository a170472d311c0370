//! One mutation on its way to the shards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use recore_common::{Error, Result, error};
use recore_transfer::{Channel, Frame};

use super::cluster::Cluster;
use super::exchange::{Exchange, Failure, Policy};
use super::pool::Session;
use super::repack::repack;
use super::view::View;
use crate::wire::{Header, Kind, MutationResult, TableBatch, malformed};

/// For each shard: its result, or that it has no such table. A cluster has a count or a norm for each partition instead.
pub type ShardResults = Vec<Result<u64>>;

/// A mutation's frames for each shard, and how far each has got.
pub struct ShardedMutation {
    pub(super) kind: Kind,
    pub(super) shards: Vec<Delivery>,
    /// Whether the other shards get it only once shard 0 has applied it.
    pub(super) is_leader_first: bool,
    /// The tables, if it is a step with their pending gradients.
    pub(super) step_of: Vec<String>,
    pub(super) header: Header,
    pub(super) epoch: u64,
    /// The view that `shards` are of.
    view: Arc<View>,
    /// The frames as they were first packed, and for which view, if that was another.
    original: Option<(Arc<View>, Vec<Vec<Frame>>)>,
    by_partition: BTreeMap<u64, u64>,
}

#[derive(Default)]
pub(super) struct Delivery {
    pub frames: Vec<Frame>,
    /// Set once it is final.
    pub result: Option<Result<u64>>,
    /// Whether the current attempt is for this shard.
    is_due: bool,
    is_sent: bool,
    /// Whether it was sent only to other servers, under an earlier map. This one then need not know the session.
    is_new: bool,
}

impl ShardedMutation {
    pub fn new(view: &Arc<View>, kind: Kind, frames: impl Fn(usize) -> Result<Vec<Frame>>) -> Result<Self> {
        let delivery = |shard| Ok(Delivery { frames: frames(shard)?, ..Delivery::default() });
        let shards = view.shards().map(delivery).collect::<Result<_>>()?;
        let (header, step_of) = (Header::of(kind), Vec::new());
        Ok(Self {
            kind,
            shards,
            is_leader_first: false,
            step_of,
            header,
            epoch: 0,
            view: view.clone(),
            original: None,
            by_partition: BTreeMap::new(),
        })
    }

    pub(super) fn packed_for(&self) -> &Arc<View> {
        self.original.as_ref().map_or(&self.view, |it| &it.0)
    }

    /// It keeps its sequence number, so all of that view's shards either know it, or have yet to apply it.
    pub(super) fn move_to(&mut self, view: &Arc<View>) -> Result<()> {
        if Arc::ptr_eq(&self.view, view) {
            return Ok(());
        }
        let is_sent = self.is_applied() || self.is_in_doubt();
        let id = |view: &View, shard: usize| view.map().map(|map| map.members[shard].id);
        let knowing = self.view.shards().filter(|&it| !self.shards[it].is_new).map(|it| id(&self.view, it));
        let knowing = Vec::from_iter(knowing);
        let taken =
            || (self.view.clone(), self.shards.iter_mut().map(|it| std::mem::take(&mut it.frames)).collect());
        let (old, frames) = self.original.get_or_insert_with(taken);
        let delivery = |shard| {
            Ok(Delivery {
                frames: repack(self.kind, old, frames, view, shard)?,
                is_sent,
                is_new: !knowing.contains(&id(view, shard)),
                ..Delivery::default()
            })
        };
        self.shards = view.shards().map(delivery).collect::<Result<_>>()?;
        self.view = view.clone();
        Ok(())
    }

    pub(super) fn into_results(self) -> ShardResults {
        let results: ShardResults = self.shards.into_iter().filter_map(|it| it.result).collect();
        let has_parts = self.view.map().is_some() && matches!(self.kind, Kind::Delete | Kind::Norm);
        if has_parts && results.iter().all(Result::is_ok) {
            self.by_partition.into_values().chain([0]).map(Ok).collect()
        } else {
            results
        }
    }

    pub fn for_step_of(self, step_of: Vec<String>) -> Self {
        Self { step_of, ..self }
    }

    /// Makes it the session's next, and one that no shard has had.
    pub(super) fn begin(&mut self, cluster: &Cluster, session: &Session) -> Result<()> {
        (self.header.sequence, self.epoch) = (session.finished + 1, cluster.consistency().epoch());
        self.shards.iter_mut().for_each(|it| (it.result, it.is_sent) = (None, false));
        self.by_partition.clear();
        cluster.consistency().check_not_undone()
    }

    pub(super) fn is_applied(&self) -> bool {
        self.shards.iter().flat_map(|it| &it.result).any(Result::is_applied)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.shards.iter().any(|it| it.is_sent && it.result.is_none())
    }

    pub(super) fn record(&self, cluster: &Cluster) {
        if self.kind != Kind::Norm {
            cluster.consistency().record_mutation(self.epoch);
        }
    }

    pub(super) fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        let current = self.shards.iter().filter(|_| self.original.is_none()).map(|it| &it.frames);
        current
            .chain(self.original.iter().flat_map(|it| &it.1))
            .flatten()
            .map(|frame| &frame[Header::BYTES..])
    }

    /// Sends it to the shards that have no result yet. Returns the first failure that a retry might cure.
    pub(super) fn attempt(
        &mut self,
        cluster: &Cluster,
        session: &mut Session,
        deadline: Instant,
    ) -> Option<Error> {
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
    pub(super) fn preceded_rollback(
        &self,
        cluster: &Cluster,
        session: &mut Session,
        deadline: Instant,
    ) -> Result<bool> {
        // Shard 0 is rolled back first, and is told of the mutations that any shard had.
        let reply = cluster.connect(session, 0, deadline).map_err(|it| self.view.blame(0, it))?;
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
        let is_forgotten = self.shards[shard].is_sent && !self.shards[shard].is_new && !knows_session;
        let blame = |cause| self.view.blame(shard, cause);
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

    fn send(
        &mut self,
        shard: usize,
        _: usize,
        channel: &mut Channel,
        deadline: &dyn Fn() -> Instant,
    ) -> Result<()> {
        let Delivery { frames, is_sent, is_new, .. } = &mut self.shards[shard];
        let (last, earlier) = frames.split_last_mut().expect("each shard gets a frame");
        for frame in earlier {
            Header::of(Kind::Continuation).write_to(frame);
            channel.send_from(frame, deadline())?;
        }
        self.header.write_to(last);
        (*is_sent, *is_new) = (true, false);
        channel.send_from(last, deadline())
    }

    fn receive(&mut self, shard: usize, _: usize, frame: &[u8]) -> Result<()> {
        let (value, rest) = frame[Header::BYTES..].split_first_chunk().ok_or_else(|| malformed("length"))?;
        let (pairs, []) = rest.as_chunks::<16>() else { return Err(malformed("length")) };
        if !pairs.is_empty() && self.view.map().is_none() {
            return Err(malformed("length"));
        }
        self.by_partition
            .extend(pairs.iter().map(|pair| <(u64, u64)>::from(bytemuck::cast::<_, [u64; 2]>(*pair))));
        self.shards[shard].result = Some(Ok(u64::from_le_bytes(*value)));
        Ok(())
    }
}
