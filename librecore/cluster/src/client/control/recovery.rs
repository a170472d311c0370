//! Returning a store that has lost updates to the newest state that all its shards have saved.
//!
//! The shutdown saves, and what the logs have, are first listed as a checkpoint, so recovery deletes nothing that was saved.

use std::collections::BTreeMap;

use recore_common::{Error, Result, Status, bail, error};
use recore_engine::{Catalog, Checkpoint, Description, Label};

use super::lock::ClusterLock;
use crate::client::connection::{Cluster, RetryLog};
use crate::wire::{ControlRequest, Presence, ShardStatus};

/// It does nothing to a consistent store, such as one that another client has just recovered. Where it would have
/// to skip a damaged save it leaves the choice to the caller, whose calls fail until a rollback.
pub fn recover(cluster: &Cluster, retry_log: &RetryLog) -> Result<()> {
    let (membership, consistency) = (cluster.membership(), cluster.consistency());
    membership.check_writable()?;
    let is_suspect = cluster.check_no_loss().is_err();
    if consistency.loss().is_some_and(|loss| loss.status == Status::Damaged) {
        return Ok(());
    }
    let result = ClusterLock::run(cluster, |lock| {
        lock.refresh()?;
        match lock.statuses.iter().enumerate().find_map(|(at, it)| Some((at, it.damage.clone()?))) {
            Some((shard, damage)) => Err(lock.view().blame(shard, Error::new(Status::Damaged, damage))),
            None => recover_undamaged(lock, retry_log, is_suspect),
        }
    });
    let Err(cause @ Error { status: Status::Damaged, .. }) = result else { return result };
    consistency.reset(membership.servers().iter().map(|it| it.incarnation));
    let remedy = "`recover` never skips a damaged save: repair it, or roll the store back";
    consistency.record_hidden_loss(error!(Damaged, "{cause}. {remedy}"));
    Ok(())
}

fn recover_undamaged(lock: &mut ClusterLock, retry_log: &RetryLog, is_suspect: bool) -> Result<()> {
    let head = lock.statuses[0].catalog.as_ref().and_then(Catalog::head).cloned();
    let has_shutdown_save = |lock: &ClusterLock| lock.statuses.iter().any(|it| it.shutdown_save.is_some());
    let may_roll_back = is_suspect || has_shutdown_save(lock) || head.is_some();
    if !(lock.statuses.iter().any(|it| it.has_lost_updates) || may_roll_back && is_torn(lock)?) {
        lock.clear_loss();
        return Ok(());
    }
    save_logs(lock)?;
    if !has_shutdown_save(lock) {
        head.iter().try_for_each(|head| lock.all(&ControlRequest::Verify { uid: head.uid.clone() }))?;
        return lock.roll_back(head.as_ref(), retry_log);
    }

    let digest = |status: &ShardStatus| status.shutdown_save.as_ref().map(|save| save.digest);
    let are_consistent = lock.statuses.iter().all(|it| digest(it) == digest(&lock.statuses[0]));
    let head_uid = head.as_ref().map(|it| &it.uid);
    let latest = |it: &ShardStatus| it.shutdown_save.as_ref().map(|it| &it.uid).or(head_uid).cloned();
    let saves: Vec<Option<String>> = lock.statuses.iter().map(latest).collect();
    let older = head.filter(|_| !are_consistent);
    for (shard, save) in saves.iter().enumerate() {
        if let Some(uid) = older.as_ref().map(|it| &it.uid).or(save.as_ref()) {
            lock.one::<()>(shard, &ControlRequest::Verify { uid: uid.clone() })?;
        }
    }
    let id = lock.catalog()?.next_id;
    // It may not become the head, and the next checkpoint would then drop it if it had no name.
    let name = (!are_consistent).then(|| format!("stopped-{id}"));
    let kept = Checkpoint::new(id, Label { name, metadata: None });
    keep(lock, &kept, saves)?;
    lock.roll_back(Some(older.as_ref().unwrap_or(&kept)), retry_log)?;
    if are_consistent || older.is_some() {
        return Ok(());
    }
    bail!(
        LostUpdates,
        "the store had no checkpoint, and its servers did not all save at one stop, so each now holds what it \
         last saved, if anything, as checkpoint \"stopped-{id}\"; connect again to go on from those rows, or to \
         drop the tables"
    )
}

/// Turns what only a shard's log has into a shutdown save.
fn save_logs(lock: &mut ClusterLock) -> Result<()> {
    let logged = Vec::from_iter((0..lock.statuses.len()).filter(|&it| lock.statuses[it].has_logged_changes));
    if logged.is_empty() {
        return Ok(());
    }
    lock.pause()?;
    logged.into_iter().try_for_each(|shard| lock.one::<()>(shard, &ControlRequest::Save))?;
    lock.refresh()
}

fn is_torn(lock: &mut ClusterLock) -> Result<bool> {
    if lock.view().map().is_some() {
        return Ok(false);
    }
    let progress = lock.pause()?;
    if !progress.is_torn() && progress.in_flight().any(|it| it.presence == Presence::Disconnected) {
        bail!(Pending, "a client has just gone, with a call on only some shards");
    }
    Ok(progress.is_torn())
}

/// Lists a checkpoint whose part on each shard is that save, or no rows. Every part has all the tables.
fn keep(lock: &mut ClusterLock, checkpoint: &Checkpoint, saves: Vec<Option<String>>) -> Result<()> {
    let mut tables = BTreeMap::<_, Description>::new();
    for (shard, uid) in saves.iter().enumerate().filter_map(|(at, save)| Some((at, save.clone()?))) {
        for table in lock.one::<Vec<Description>>(shard, &ControlRequest::DescribeSaved { uid })? {
            let kept = tables.entry(table.name.clone()).or_insert(table.clone());
            (kept.steps, kept.calls) = (kept.steps.max(table.steps), kept.calls.max(table.calls));
        }
    }
    for (shard, from) in saves.into_iter().enumerate() {
        let (checkpoint, tables) = (checkpoint.clone(), tables.values().cloned().collect());
        lock.one::<()>(shard, &ControlRequest::PrepareCopy { from, checkpoint, tables })?;
    }
    let leader = lock.one(0, &ControlRequest::Keep { uid: checkpoint.uid.clone() })?;
    lock.follow(leader)
}
