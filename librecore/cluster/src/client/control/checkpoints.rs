//! Checkpoints of all the shards, as a two-phase commit.
//!
//! The client pauses mutations everywhere, lets through those that some shard has applied, and has each shard
//! prepare its part. The checkpoint exists once shard 0 lists it. The others follow then, or at the next lock.

use std::sync::Arc;

use recore_common::{Error, Result, Status, bail, error};
use recore_engine::{Catalog, Checkpoint, CheckpointReader, Disk, Label, RecordKind, StoreBuilder};

use super::lock::ClusterLock;
use super::saved_files;
use crate::client::connection::{Cluster, RetryLog};
use crate::metadata::merge_descriptions;
use crate::wire::{ControlRequest, Sequences, ShardStatus, malformed};

pub fn catalog(cluster: &Cluster) -> Result<Catalog> {
    cluster.check_directories()?;
    cluster
        .request_leader::<ShardStatus>(&mut cluster.session(), &ControlRequest::Status)?
        .catalog
        .ok_or_else(|| malformed("status"))
}

pub fn take(cluster: &Cluster, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
    let history = || (cluster.consistency().mutations(), cluster.consistency().epoch());
    let (mut announced, mut is_cut, (mutations, mut epoch)) = (None::<Checkpoint>, false, history());
    let mut cut_in = cluster.view();
    ClusterLock::run(cluster, |lock| {
        let next_id = lock.catalog()?.next_id;
        // If a server is killed before it has written its part, a later snapshot can stand in, unless the caller
        // has gone on, or the store has been rolled back.
        epoch = if announced.is_none() { history().1 } else { epoch };
        let may_cut = |it: &Checkpoint| it.id == next_id && history() == (mutations, epoch);
        if !is_cut {
            cluster.check_consistent()?;
            let mut new = Checkpoint::new(next_id, label.clone());
            let (targets, lsn) = pause_for_snapshot(lock)?;
            if !announced.as_ref().is_none_or(may_cut) {
                bail!(Unavailable, "a server was killed during the checkpoint; take another");
            }
            new.uid = announced.as_ref().map_or(new.uid, |it| it.uid.clone());
            new.same_as = unchanged_head(lock)?;
            lock.all(&ControlRequest::Snapshot { checkpoint: new.clone(), targets, lsn })?;
            cut_in = lock.view();
            if announced.replace(new.clone()).is_none() {
                begun(new);
            }
        }
        let (new, is_retry) = (announced.as_ref().expect("it was cut"), std::mem::replace(&mut is_cut, true));
        // A move takes along only the checkpoints that are listed.
        let is_listed = lock.catalog()?.find(&new.uid).is_ok();
        let awaited = match lock.view().has_new_copies_since(&cut_in) && !is_listed {
            true => Err(error!(Unavailable, "partitions moved during the checkpoint; take another")),
            false => lock.all(&ControlRequest::Await { uid: new.uid.clone(), time: Some(new.time) }),
        };
        match awaited {
            Err(cause @ Error { status: Status::Unavailable, .. }) if is_retry && may_cut(new) => {
                is_cut = false;
                return Err(Error { status: Status::Disconnected, ..cause });
            }
            awaited => awaited?,
        }
        lock.commit(&ControlRequest::Commit { uid: new.uid.clone() })?;
        cluster.consistency().record_checkpoint(new.first_id(), mutations);
        Ok(())
    })
}

/// Returns the mutations that every shard must apply first. One that some never will is reported once.
fn pause_for_snapshot(lock: &mut ClusterLock) -> Result<(Sequences, u64)> {
    let progress = lock.pause()?;
    if lock.view().map().is_some() {
        return Ok((Sequences::new(), progress.lsn));
    }
    if !progress.is_torn() {
        return Ok((progress.in_flight().map(|it| (it.session, it.sequence)).collect(), 0));
    }
    for (shard, terms) in progress.pending_terms().into_iter().enumerate() {
        let accept = ControlRequest::Accept { gone: progress.abandoned(), digest: terms.wrapping_neg() };
        lock.one::<()>(shard, &accept)?;
    }
    bail!(
        Incomplete,
        "a client or a server died, and left a call on only some shards, so no checkpoint was taken; roll the \
         store back to undo that, or checkpoint again to keep the rows as they are"
    )
}

/// The head's first id, if no shard has changed since. Mutations are paused. A job's workers each save the same
/// rows, and one's rollback to its own save must not count as undoing another's.
fn unchanged_head(lock: &mut ClusterLock) -> Result<Option<u64>> {
    let is_unchanged = |lock: &ClusterLock| lock.statuses.iter().all(|it| !it.is_changed);
    if is_unchanged(lock) {
        lock.refresh()?;
    }
    Ok(lock.catalog()?.head().filter(|_| is_unchanged(lock)).map(Checkpoint::first_id))
}

pub fn roll_back(cluster: &Cluster, retry_log: &RetryLog, which: &str) -> Result<()> {
    ClusterLock::run(cluster, |lock| {
        let checkpoint = lock.catalog()?.find(which)?.clone();
        lock.all(&ControlRequest::Verify { uid: checkpoint.uid.clone() })?;
        if lock.statuses[0].damage.is_some() {
            lock.follow(lock.catalog()?.clone())?;
        }
        lock.roll_back(Some(&checkpoint), retry_log)
    })
}

/// That one, or else the head.
fn find<'a>(catalog: &'a Catalog, which: Option<&str>) -> Result<&'a Checkpoint> {
    let head = || catalog.head().ok_or_else(|| error!(NotFound, "the store has no checkpoint yet"));
    which.map_or_else(head, |which| catalog.find(which))
}

pub fn open(cluster: &Arc<Cluster>, which: Option<&str>) -> Result<CheckpointReader> {
    saved_files::open(cluster, &find(&catalog(cluster)?, which)?.uid)
}

/// The rows come to the client, so no server is ever given a path.
pub fn download(cluster: &Arc<Cluster>, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
    if cluster.registry().is_some() {
        return StoreBuilder::copy(&open(cluster, which)?, disk);
    }
    let catalog = catalog(cluster)?;
    let checkpoint = find(&catalog, which)?;
    let (mut session, mut builder, uid) = (cluster.session(), StoreBuilder::new(disk)?, &checkpoint.uid);
    let describe = ControlRequest::DescribeSaved { uid: uid.clone() };
    let tables = merge_descriptions(cluster.request_all_on(&mut session, &describe)?)?;
    for table in tables {
        builder.add_table(table.clone())?;
        for kind in RecordKind::ALL {
            let export = ControlRequest::Export { uid: uid.clone(), table: table.name.clone(), kind };
            cluster.stream(&mut session, &export, &mut |body| {
                let records = body.chunks_exact(kind.bytes(&table));
                if !records.remainder().is_empty() {
                    return Err(malformed("length"));
                }
                builder.append(&table.name, kind, &records.collect::<Vec<_>>())
            })?;
        }
    }
    builder.commit(&catalog, checkpoint.clone(), None)
}
