//! Repairs a store's directory, or one shard's, which then takes the damaged one's place.

use std::path::Path;

use recore_common::{Result, bail, error, random, require};
use recore_engine::{
    Catalog, CheckpointReader, LocalDisk, PARTITIONS, Repair, Repaired, check_not_of_shards, shard_of,
};
use serde::Serialize;

use crate::notes::Notes;

/// So many keys in half of the partitions are no chance.
const TELLING_KEYS: u32 = 64;

/// How to repair.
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
}

/// Makes a new directory with all that is sound in `path`, which it leaves as it is.
pub fn repair(path: &Path, dest: &Path, options: RepairOptions) -> Result<Findings> {
    check_not_of_shards(path)?;
    let mut repair = Repair::open(LocalDisk::new(path))?;
    let mut old_head = repair.old_head().filter(|_| repair.lost_manifests.is_empty());
    match options.sibling.filter(|_| repair.is_catalog_lost) {
        Some(sibling) => old_head = join(&mut repair, sibling)?,
        None if repair.is_catalog_lost => {
            require!(
                partitions(&repair)?
                    .is_none_or(|(first, last, keys)| keys < TELLING_KEYS || last - first >= PARTITIONS / 2),
                "{} has lost its catalog, and has the keys of one shard; give --shard-of with another shard's directory",
                path.display()
            );
        }
        None => {}
    }
    let (head, catalog_is_lost) = (repair.catalog.head, repair.is_catalog_lost);
    let (corrected_files, lost_checkpoints) = (repair.corrected_files(), repair.lost_checkpoints.clone());
    let lost_manifests = repair.lost_manifests.clone();
    let head_is_partial = repair.catalog.head().is_some_and(|it| it.is_partial);
    let tables = repair.copy_to(LocalDisk::new(dest), options.restores_missing)?;
    Ok(Findings {
        head,
        old_head,
        catalog_is_lost,
        corrected_files,
        lost_checkpoints,
        lost_manifests,
        head_is_partial,
        tables,
    })
}

/// The lowest and the highest partition among the first keys, and how many those are.
fn partitions(repair: &Repair) -> Result<Option<(usize, usize, u32)>> {
    let mut seen = None;
    repair.visit_keys(|key| {
        let partition = shard_of(key, PARTITIONS);
        let (first, last, keys) = seen.get_or_insert((partition, partition, 0));
        (*first, *last, *keys) = (partition.min(*first), partition.max(*last), *keys + 1);
        *keys < 64 * TELLING_KEYS
    })?;
    Ok(seen)
}

/// Gives the directory its place in the sibling's store, and that store's list of checkpoints and head.
fn join(repair: &mut Repair, sibling: &Path) -> Result<Option<u64>> {
    let theirs = CheckpointReader::list(LocalDisk::new(sibling))?;
    let other = Notes::of(&theirs)?.filter(|notes| notes.members.len() > 1);
    let not_a_shard = || error!(InvalidArgument, "{} is no shard of a store", sibling.display());
    let other = other.ok_or_else(not_a_shard)?;
    let (count, own) = (other.members.len(), &repair.catalog);
    let places = partitions(repair)?.map(|(first, last, _)| [first, last].map(|it| it * count / PARTITIONS));
    let index = match places {
        Some([first, last]) if first == last && first != other.place().index => first,
        None if count == 2 => 1 - other.place().index,
        _ => {
            let why = format!("its keys are not those of any one shard beside {}", sibling.display());
            bail!(InvalidArgument, "the directory has no place in that store: {why}");
        }
    };
    let is_listed = |uid: &str| theirs.checkpoints.iter().any(|it| it.uid == uid);
    require!(
        theirs.checkpoints.is_empty() || own.checkpoints.iter().any(|it| is_listed(&it.uid)),
        "{} has none of the directory's checkpoints, so it is of another store",
        sibling.display()
    );
    let (checkpoints, aside): (Vec<_>, Vec<_>) =
        own.checkpoints.iter().cloned().partition(|it| is_listed(&it.uid));
    let save = aside.last().filter(|it| Some(it.id) > theirs.head);
    let tally = save.and_then(|it| it.label.metadata.as_ref()?.get().parse().ok());
    // Nothing says whether it was killed, so it must be recovered before it serves.
    let notes = Notes {
        id: other.members[index],
        members: other.members.clone(),
        has_unsaved_changes: true,
        tally: tally.unwrap_or_else(random),
        resume: save.map(|it| it.uid.clone()),
        head: theirs.head().map(|it| it.uid.clone()),
        rollbacks: other.rollbacks.clone(),
        ..Notes::new()
    };
    let head = checkpoints.iter().map(|it| it.id).rfind(|&id| Some(id) <= theirs.head);
    let head = head.or(checkpoints.last().map(|it| it.id));
    let catalog: &mut Catalog = &mut repair.catalog;
    (catalog.checkpoints, catalog.prepared, catalog.head, catalog.keep) =
        (checkpoints, aside, head, theirs.keep);
    catalog.shard = Some(notes.to_shard());
    Ok(theirs.head)
}
