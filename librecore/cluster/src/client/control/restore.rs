//! Putting a checkpoint from elsewhere on the servers, however many they are.

use recore_common::Result;
use recore_engine::{Checkpoint, CheckpointReader, RecordKind, key_of, partition_of};

use super::lock::ClusterLock;
use crate::client::connection::{Cluster, RetryLog};
use crate::wire::{ControlRequest, Records};

/// It is listed once every shard has its part, and then the store is rolled back to it. It keeps its uid, by which saved
/// models refer to it. `progress` gets the bytes that have been sent.
pub fn restore(
    cluster: &Cluster,
    retry_log: &RetryLog,
    reader: &CheckpointReader,
    progress: &mut dyn FnMut(u64),
) -> Result<Checkpoint> {
    let uid = &reader.checkpoint().uid;
    ClusterLock::run(cluster, |lock| {
        if lock.catalog()?.find(uid).is_err() {
            let mut checkpoint = reader.checkpoint().clone();
            (checkpoint.id, checkpoint.same_as, checkpoint.is_undone) =
                (lock.catalog()?.next_id, None, false);
            lock.all(&ControlRequest::PrepareCopy { from: None, checkpoint, tables: reader.descriptions() })?;
            send_records(lock, reader, progress)?;
            lock.all(&ControlRequest::FinishRestore { uid: uid.clone() })?;
            lock.commit(&ControlRequest::Keep { uid: uid.clone() })?;
            lock.refresh()?;
        }
        let checkpoint = lock.catalog()?.find(uid)?.clone();
        lock.all(&ControlRequest::Verify { uid: uid.clone() })?;
        lock.roll_back(Some(&checkpoint), retry_log).map(|()| checkpoint)
    })
}

fn send_records(
    lock: &mut ClusterLock,
    reader: &CheckpointReader,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let (view, mut sent) = (lock.view(), 0);
    for (table, kind) in reader.tables().flat_map(|table| RecordKind::ALL.map(|kind| (table, kind))) {
        table.records(kind, |records| {
            let mut by_shard = vec![Vec::new(); view.shards().len()];
            for &record in records {
                view.holders
                    .of(partition_of(key_of(record)))
                    .iter()
                    .for_each(|&it| by_shard[usize::from(it)].push((1, record)));
                sent += record.len() as u64;
            }
            progress(sent);
            let mut bodies =
                by_shard.iter().map(|it| Records::encode(&table.description().name, kind, it)).enumerate();
            bodies.try_for_each(|(shard, body)| lock.send_records(shard, body))
        })?;
    }
    Ok(())
}
