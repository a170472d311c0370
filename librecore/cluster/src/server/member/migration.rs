//! Taking in partitions, with their part of each checkpoint, and freeing those that have gone elsewhere.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use recore_common::{Result, contain_panic, error, require, spawn};
use recore_engine::{Backend, PartitionSet};
use recore_replication::Node;

use super::row_copier::{RowCopier, delete_partitions, ignore_if_dropped, paced};
use super::state::Member;
use crate::wire::{PeerRequest, Records};

/// Between two rounds of a copy that has caught up.
const REST: Duration = Duration::from_millis(50);

/// As many as a record's mask has bits.
const CHECKPOINTS_AT_ONCE: usize = 64;

/// Dropping it calls the copy off.
pub struct Migration {
    member: Arc<Member>,
    task: u64,
    sources: Vec<(Node, PartitionSet)>,
    partitions: PartitionSet,
    /// The uids of those that it has copied its part of.
    checkpoints: Vec<String>,
    /// A thread for each source, once the rows are being copied.
    copiers: Vec<(Sender<Goal>, Receiver<Result<()>>)>,
}

#[derive(Clone, Copy)]
enum Goal {
    CatchUp,
    Finish,
}

impl Migration {
    pub fn new(member: Arc<Member>, sources: Vec<(Node, PartitionSet)>) -> Result<Self> {
        let (task, partitions) =
            (member.begin_task(), sources.iter().fold(PartitionSet::default(), |all, it| all.union(it.1)));
        require!(
            member.shard().meta().held().intersection(partitions).is_empty(),
            "it has some of those partitions already"
        );
        Ok(Self { member, task, sources, partitions, checkpoints: Vec::new(), copiers: Vec::new() })
    }

    pub fn catch_up(&mut self, checkpoints: &[String]) -> Result<()> {
        let missing = Vec::from_iter(checkpoints.iter().filter(|it| !self.checkpoints.contains(it)).cloned());
        missing.chunks(CHECKPOINTS_AT_ONCE).try_for_each(|uids| self.copy_saved(uids))?;
        self.checkpoints.extend(missing);
        for (node, partitions) in &self.sources[self.copiers.len()..] {
            let copier = RowCopier::new(
                self.member.clone(),
                self.task,
                self.member.connect(node)?.patient(),
                *partitions,
            );
            let ((goal, goals), (done, results)) = (channel(), channel());
            spawn("recore-copy", move || _ = done.send(contain_panic(|| run(copier, &goals, &done))))?;
            self.copiers.push((goal, results));
        }
        self.reach(Goal::CatchUp)
    }

    fn reach(&self, goal: Goal) -> Result<()> {
        self.copiers.iter().for_each(|(goals, _)| _ = goals.send(goal));
        self.copiers.iter().try_for_each(|(_, results)| {
            results.recv().map_err(|_| error!(Unavailable, "the copy has ended"))?
        })
    }

    /// Whatever those checkpoints have of the partitions is left over from before, or from a partial copy.
    fn copy_saved(&self, uids: &[String]) -> Result<()> {
        let (member, directory) = (&self.member, self.member.shard().store.directory()?);
        let mut import = directory.begin_import(uids.len());
        for (node, partitions) in &self.sources {
            let mut source = member.connect(node)?.patient();
            source.send(&PeerRequest::Saved { checkpoints: uids.into(), partitions: *partitions })?;
            let mut take = || {
                let body = member.check_task(self.task).and_then(|()| source.receive())?;
                let Some(Records { table, kind, records }) =
                    (!body.is_empty()).then(|| Records::parse(&body)).transpose()?
                else {
                    return Ok(false);
                };
                import.append(&table, kind, &records).map(|()| true)
            };
            while paced(member, &mut take)? {}
        }
        member.step(self.task, || {
            member
                .shard()
                .begin_mutation()
                .and_then(|()| directory.replace_saved(uids, self.partitions, &import))
        })
    }

    pub fn finish(self, epoch: u64, checkpoints: &[String]) -> Result<()> {
        let (member, shard) = (&self.member, self.member.shard());
        let has_checkpoints = checkpoints.iter().all(|it| self.checkpoints.contains(it));
        let is_ready =
            has_checkpoints && self.copiers.len() == self.sources.len() && member.is_sealed_in(epoch);
        require!(is_ready, "the store has moved on");
        self.reach(Goal::Finish)?;
        member.step(self.task, || {
            shard.store.directory()?.log().sync()?;
            // One that is only prepared lacks the new partitions, so it must never be committed.
            let saved = shard.meta().shutdown_save;
            let is_kept = |uid: &String| checkpoints.contains(uid) || Some(uid) == saved.as_ref();
            if !shard.catalog()?.prepared.iter().all(|it| is_kept(&it.uid)) {
                shard.edit_checkpoints(|catalog| {
                    catalog.prepared.retain(|it| is_kept(&it.uid));
                    Ok(())
                })?;
            }
            member.add_held(epoch, self.partitions)
        })
    }
}

impl Drop for Migration {
    fn drop(&mut self) {
        self.member.end_task(self.task);
    }
}

/// Says when it has caught up. Its own result is that of finishing.
fn run(mut copier: RowCopier, goals: &Receiver<Goal>, done: &Sender<Result<()>>) -> Result<()> {
    loop {
        match goals.recv_timeout(REST) {
            Ok(Goal::CatchUp) => copier.catch_up().map(|()| _ = done.send(Ok(())))?,
            Ok(Goal::Finish) => return copier.finish(),
            Err(RecvTimeoutError::Timeout) => _ = copier.round()?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// Whether the server has rows of partitions that it does not hold.
pub fn has_leftovers(member: &Member) -> bool {
    let (store, others) = (&member.shard().store, PartitionSet::ALL.without(member.shard().meta().held()));
    store.tables().all().iter().any(|table| store.rows_in(table, others).is_ok_and(|rows| rows > 0))
}

/// The checkpoints come first, so that whatever is left after a crash is still noticed.
pub fn free_leftovers(member: &Member) -> Result<()> {
    let (shard, task) = (member.shard(), member.begin_task());
    let (directory, others) = (shard.store.directory()?, PartitionSet::ALL.without(shard.meta().held()));
    let uids = Vec::from_iter(shard.catalog()?.checkpoints.into_iter().map(|it| it.uid));
    if !uids.is_empty() {
        let none = directory.begin_import(uids.len());
        member.step(task, || {
            shard.begin_mutation().and_then(|()| directory.replace_saved(&uids, others, &none))
        })?;
    }
    shard
        .store
        .tables()
        .all()
        .iter()
        .try_for_each(|table| ignore_if_dropped(delete_partitions(member, task, table, others)).map(drop))
}
