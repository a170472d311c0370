//! Repairs a store's directory, or one shard's, into a new directory that can replace it.

use std::path::Path;

use recore_common::{Result, bail, error, random, require};
use recore_engine::{
    CheckpointReader, LocalDisk, PARTITIONS, Repair, Repaired, RepairedLog, check_not_of_shards, shard_of,
};
use serde::Serialize;

use crate::metadata::ShardMeta;

/// If this many keys all lie in half of the partitions, they belong to one shard.
const SIGNIFICANT_KEYS: u32 = 64;

#[derive(Clone, Copy, Default)]
pub struct RepairOptions<'a> {
    /// Another shard of the same store, for one that has lost its catalog.
    pub sibling: Option<&'a Path>,
    /// As for `Repair::copy_to`.
    pub restores_missing: bool,
}

/// What a repair found.
#[derive(Serialize)]
pub struct Findings {
    /// The id of the checkpoint that the new store opens at.
    pub head: Option<u64>,
    /// And that of the damaged one's head, if that is known.
    pub old_head: Option<u64>,
    /// Whether the catalog was made from the manifests.
    pub catalog_is_lost: bool,
    /// The catalog and manifests in which one bit had flipped.
    pub corrected_files: Vec<String>,
    /// The ids of those whose manifests are lost.
    pub lost_checkpoints: Vec<u64>,
    /// With no catalog: the damaged manifests, whose checkpoints' ids are unknown.
    pub lost_manifests: Vec<String>,
    /// Whether the head stood in for one that was dropped on a full disk, and so lacks the rows that had changed.
    pub head_is_partial: bool,
    /// Those that had damage.
    pub tables: Vec<Repaired>,
    /// If it had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<RepairedLog>,
}

/// Makes a new directory with all that is intact in `path`, which it leaves as it is.
pub fn repair(path: &Path, dest: &Path, options: RepairOptions) -> Result<Findings> {
    check_not_of_shards(path)?;
    let mut repair = Repair::open(LocalDisk::new(path))?;
    let mut old_head = repair.old_head().filter(|_| repair.lost_manifests.is_empty());
    if let Some(sibling) = options.sibling.filter(|_| repair.is_catalog_lost) {
        old_head = join(&mut repair, sibling)?;
    } else if repair.is_catalog_lost {
        let is_unsharded = |(first, last, keys)| keys < SIGNIFICANT_KEYS || last - first >= PARTITIONS / 2;
        require!(
            partitions(&repair)?.is_none_or(is_unsharded),
            "{} has lost its catalog, and has the keys of one shard; give --shard-of with another shard's directory",
            path.display()
        );
    }
    // Whatever rows it has lost, its replicas must not be taken for equal to it.
    if let Some(mut meta) = ShardMeta::of(&repair.catalog)?.filter(|meta| meta.cluster.is_some()) {
        (meta.has_unsaved_changes, meta.is_logged) = (true, false);
        repair.catalog.shard = Some(meta.to_entry());
    }
    let (has_log, lacks_base) = (repair.catalog.log.is_some(), repair.lost_log.is_some());
    if let Some(mut meta) = ShardMeta::of(&repair.catalog)?.filter(|_| has_log || lacks_base) {
        // The log may end early, so no client may go on as if it had only restarted.
        (meta.incarnation, meta.is_logged) = (random(), meta.is_logged && has_log);
        repair.catalog.shard = Some(meta.to_entry());
    }
    let found = Findings {
        head: repair.catalog.head,
        old_head,
        catalog_is_lost: repair.is_catalog_lost,
        corrected_files: repair.corrected_files(),
        lost_checkpoints: repair.lost_checkpoints.clone(),
        lost_manifests: repair.lost_manifests.clone(),
        head_is_partial: repair.catalog.head().is_some_and(|it| it.is_partial),
        tables: Vec::new(),
        log: None,
    };
    let (tables, log) = repair.copy_to(LocalDisk::new(dest), options.restores_missing)?;
    Ok(Findings { tables, log, ..found })
}

/// The lowest and the highest partition among the first keys, and how many those are.
fn partitions(repair: &Repair) -> Result<Option<(usize, usize, u32)>> {
    let mut seen = None;
    repair.visit_keys(|key| {
        let partition = shard_of(key, PARTITIONS);
        let (first, last, keys) = seen.get_or_insert((partition, partition, 0));
        (*first, *last, *keys) = (partition.min(*first), partition.max(*last), *keys + 1);
        *keys < 64 * SIGNIFICANT_KEYS
    })?;
    Ok(seen)
}

/// Makes the directory a shard of the sibling's store, with that store's list of checkpoints and head.
fn join(repair: &mut Repair, sibling: &Path) -> Result<Option<u64>> {
    let (theirs, name) = (CheckpointReader::list(LocalDisk::new(sibling))?, sibling.display());
    let other = ShardMeta::of(&theirs)?.filter(|meta| meta.members.len() > 1);
    let other = other.ok_or_else(|| error!(InvalidArgument, "{name} is no shard of a store"))?;
    let (count, own) = (other.members.len(), &repair.catalog);
    let shards = partitions(repair)?.map(|(first, last, _)| [first, last].map(|it| it * count / PARTITIONS));
    let index = match shards {
        Some([first, last]) if first == last && first != other.shard_id().index => first,
        None if count == 2 => 1 - other.shard_id().index,
        _ => bail!(
            InvalidArgument,
            "the directory has no place in that store: its keys are not those of any one shard beside {name}"
        ),
    };
    let is_listed = |uid: &str| theirs.checkpoints.iter().any(|it| it.uid == uid);
    let is_same_store = theirs.checkpoints.is_empty() || own.checkpoints.iter().any(|it| is_listed(&it.uid));
    require!(is_same_store, "{name} has none of the directory's checkpoints, so it is of another store");
    let (checkpoints, prepared): (Vec<_>, Vec<_>) =
        own.checkpoints.iter().cloned().partition(|it| is_listed(&it.uid));
    let save = prepared.last().filter(|it| Some(it.id) > theirs.head && own.log.is_none());
    let digest = save.and_then(|it| it.label.metadata.as_ref()?.get().parse().ok());
    // Without a log, nothing says whether it was killed, so it must be recovered before it serves.
    let meta = ShardMeta {
        id: other.members[index],
        members: other.members.clone(),
        has_unsaved_changes: true,
        is_logged: own.log.is_some(),
        digest: digest.unwrap_or_else(random),
        shutdown_save: save.map(|it| it.uid.clone()),
        head: theirs.head().map(|it| it.uid.clone()),
        rollbacks: other.rollbacks.clone(),
        ..ShardMeta::new()
    };
    let head = checkpoints.iter().map(|it| it.id).rfind(|&id| Some(id) <= theirs.head);
    let head = head.or(checkpoints.last().map(|it| it.id));
    let catalog = &mut repair.catalog;
    (catalog.checkpoints, catalog.prepared, catalog.head) = (checkpoints, prepared, head);
    (catalog.keep, catalog.shard) = (theirs.keep, Some(meta.to_entry()));
    Ok(theirs.head)
}
