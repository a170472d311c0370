//! Redistributes a store's rows to a different number of shards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use recore_common::{Error, Result, Status, bail, error, require};
use recore_engine::{
    Catalog, Checkpoint, CheckpointReader, Disk, DropCounts, Label, LocalDisk, PARTITIONS, ShardId,
    StoreBuilder, check_not_of_shards,
};

use crate::metadata::{ShardMeta, merge_descriptions, verify};

struct Source<'a> {
    disk: &'a Arc<dyn Disk>,
    catalog: Catalog,
    meta: ShardMeta,
}

impl Source<'_> {
    fn has_killed_log(&self) -> bool {
        self.meta.shutdown_save.is_none()
            && !self.meta.has_volatile_changes()
            && CheckpointReader::has_logged_changes(self.disk.clone())
    }
}

/// Makes a new store in `targets`, from all the shards of one in `sources`, which it leaves as they are.
///
/// It has every checkpoint that they all have, and returns its head: `which`, or else the servers' shutdown
/// saves, or if any has none, the old head. One target is a store like any other.
pub fn reshard(sources: &[Arc<dyn Disk>], targets: &[PathBuf], which: Option<&str>) -> Result<Checkpoint> {
    let count = targets.len();
    require!((1..=PARTITIONS).contains(&count), "a store has 1 to {PARTITIONS} shards, not {count}");
    let sources = in_order(sources)?;
    let mut catalog = sources[0].catalog.clone();
    let (head, stopped) = choose(&sources, which)?;
    let (mut kept, has_stopped) = (BTreeMap::new(), stopped.is_some());
    if let Some(stopped) = stopped {
        let open = |source: &Source| {
            let uid = source.meta.shutdown_save.as_ref().or(catalog.head().map(|it| &it.uid));
            CheckpointReader::open(source.disk.clone(), uid.map(String::as_str))
        };
        kept.insert(stopped.id, (stopped, sources.iter().map(open).collect::<Result<_>>()?));
    }
    for other in &catalog.checkpoints {
        let open = |source: &Source| CheckpointReader::open(source.disk.clone(), Some(&other.uid));
        match sources.iter().map(open).collect() {
            // A running server has just dropped it, or a directory is from before it.
            Err(Error { status: Status::NotFound, .. }) if other.id != head.id => {}
            readers => _ = kept.insert(other.id, (other.clone(), readers?)),
        }
    }
    let (checkpoints, readers): (Vec<Checkpoint>, Vec<Vec<CheckpointReader>>) = kept.into_values().unzip();
    let describe =
        |shards: &Vec<_>| merge_descriptions(shards.iter().map(CheckpointReader::descriptions).collect());
    let mut tables = readers.iter().map(describe).collect::<Result<Vec<_>>>()?;

    let mut builders = Vec::new();
    for path in targets {
        builders.push(StoreBuilder::with_tables(LocalDisk::new(path), tables.clone())?);
        // Shards' counts are summed, so only the first has them.
        tables.iter_mut().flatten().for_each(|table| table.dropped = DropCounts::default());
    }
    for source in 0..sources.len() {
        let own = Vec::from_iter(readers.iter().map(|shards| &shards[source]));
        StoreBuilder::distribute(&mut builders, &own).map_err(|cause| name_damaged(cause, &own))?;
    }

    (catalog.head, catalog.next_id) = (Some(head.id), catalog.next_id + u64::from(has_stopped));
    (catalog.checkpoints, catalog.prepared, catalog.log) = (checkpoints, Vec::new(), None);
    let mut all: Vec<ShardMeta> = targets.iter().map(|_| ShardMeta::new()).collect();
    let members: Vec<u64> = all.iter().map(|meta| meta.id).collect();
    // Shard 0 comes last: until it is there, the others are no store.
    for (builder, meta) in builders.into_iter().zip(&mut all).rev() {
        meta.members = members.clone();
        catalog.shard = (targets.len() > 1).then(|| meta.to_entry());
        builder.commit_as(catalog.clone())?;
    }
    Ok(head)
}

/// Whether the directory's server has changes that no file holds, or had when it was killed.
pub fn has_unsaved_changes(path: &Path) -> bool {
    let meta = CheckpointReader::list(LocalDisk::new(path)).and_then(|catalog| ShardMeta::of(&catalog));
    meta.is_ok_and(|meta| meta.is_some_and(|it| it.has_unsaved_changes))
}

fn name_damaged(cause: Error, readers: &[&CheckpointReader]) -> Error {
    if cause.status != Status::Damaged {
        return cause;
    }
    let damaged = readers.iter().filter(|it| verify(it).is_err());
    let ids = Vec::from_iter(damaged.map(|it| it.checkpoint().id));
    cause.within(&format!("checkpoints {ids:?} cannot be carried over, unless they are dropped or repaired"))
}

/// Refuses anything but all the shards of one store.
fn in_order(disks: &[Arc<dyn Disk>]) -> Result<Vec<Source<'_>>> {
    let mut sources = Vec::new();
    for disk in disks {
        let catalog = CheckpointReader::list(disk.clone())
            .map_err(|it| check_not_of_shards(disk.path()).err().unwrap_or(it))?;
        if catalog.shard.as_ref().is_some_and(|shard| shard.in_cluster) {
            catalog.check_unsharded(disk.path().display())?;
        }
        sources.push(Source { disk, meta: ShardMeta::of(&catalog)?.unwrap_or_else(ShardMeta::new), catalog });
    }
    sources.sort_by_key(|source| source.meta.shard_id().index);
    let Some(leader) = sources.first() else { bail!(InvalidArgument, "there is no directory to read") };
    for (at, Source { disk, meta, .. }) in sources.iter().enumerate() {
        let (ShardId { index, count }, path, first) =
            (meta.shard_id(), disk.path().display(), leader.disk.path().display());
        require!(meta.members == leader.meta.members, "{first} and {path} belong to two stores");
        require!(
            (index, count) == (at, sources.len()),
            "{path} is shard {index} of {count}; give each of its store's directories once"
        );
    }
    Ok(sources)
}

/// The new head, and the checkpoint to make of the servers' shutdown saves, if there are any.
fn choose(sources: &[Source], which: Option<&str>) -> Result<(Checkpoint, Option<Checkpoint>)> {
    let leader = &sources[0].catalog;
    let listed = which.map_or(Ok(leader.head()), |which| leader.find(which).map(Some))?.cloned();
    if let Some(killed) = sources.iter().find(|it| which.is_none() && it.has_killed_log()) {
        bail!(
            Incomplete,
            "{} has changes that are only in its log; start and stop its server, or open and close it, or name a \
             checkpoint to leave them out",
            killed.disk.path().display()
        );
    }
    let none = || error!(NotFound, "{} has no checkpoint yet", sources[0].disk.path().display());
    if sources.iter().all(|it| it.meta.shutdown_save.is_none()) {
        return Ok((listed.ok_or_else(none)?, None));
    }
    let are_saved = sources.iter().all(|it| !it.meta.has_unsaved_changes);
    let is_known = |it: &Source| it.meta.shutdown_save.is_some() || !it.meta.has_unsaved_changes;
    let are_consistent = sources.iter().all(|it| is_known(it) && it.meta.digest == sources[0].meta.digest);
    if which.is_none() && !are_consistent && (are_saved || listed.is_none()) {
        bail!(
            Incomplete,
            "the servers did not all save after the same calls; name a checkpoint, or start them, recover and take one"
        );
    }
    // As recovery names them.
    let name = (!are_consistent).then(|| format!("stopped-{}", leader.next_id));
    let stopped = Checkpoint::new(leader.next_id, Label { name, metadata: None });
    let head = listed.filter(|_| which.is_some() || !are_consistent).unwrap_or_else(|| stopped.clone());
    Ok((head, Some(stopped)))
}
