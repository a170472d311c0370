//! Deals the rows of a store's directories to another number of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use recore_common::{Error, Result, Status, bail, error, require};
use recore_engine::{
    Catalog, Checkpoint, CheckpointReader, Description, DropCounts, Label, LocalDisk, PARTITIONS, RecordKind,
    StoreBuilder, check_not_of_shards,
};

use crate::notes::Notes;

struct Source<'a> {
    path: &'a Path,
    catalog: Catalog,
    notes: Notes,
}

/// Makes a new store in `targets`, from all the shards of one in `sources`, which it leaves as they are.
///
/// It has every checkpoint that they all have, and returns its head: `which`, or else what the servers saved as
/// they stopped, or if any did not, the old head. One target is a store like any other.
pub fn reshard(sources: &[PathBuf], targets: &[PathBuf], which: Option<&str>) -> Result<Checkpoint> {
    require!(
        (1..=PARTITIONS).contains(&targets.len()),
        "a store has 1 to {PARTITIONS} shards, not {}",
        targets.len()
    );
    let sources = in_order(sources)?;
    let mut catalog = sources[0].catalog.clone();
    let (head, stopped) = choose(&sources, which)?;
    let (mut kept, has_stopped) = (BTreeMap::new(), stopped.is_some());
    if let Some(stopped) = stopped {
        let open = |source: &Source| {
            let uid = source.notes.resume.as_ref().or(catalog.head().map(|it| &it.uid));
            CheckpointReader::open(LocalDisk::new(source.path), uid.map(String::as_str))
        };
        kept.insert(stopped.id, (stopped, sources.iter().map(open).collect::<Result<_>>()?));
    }
    for other in &catalog.checkpoints {
        let open = |source: &Source| CheckpointReader::open(LocalDisk::new(source.path), Some(&other.uid));
        match sources.iter().map(open).collect() {
            // A running server has just dropped it, or a directory is from before it.
            Err(Error { status: Status::NotFound, .. }) if other.id != head.id => {}
            snapshots => _ = kept.insert(other.id, (other.clone(), snapshots?)),
        }
    }
    let (checkpoints, snapshots): (Vec<Checkpoint>, Vec<Vec<CheckpointReader>>) = kept.into_values().unzip();
    let joined = |shards: &Vec<CheckpointReader>| {
        join_tables(shards.iter().map(CheckpointReader::descriptions).collect())
    };
    let mut tables = snapshots.iter().map(joined).collect::<Result<Vec<_>>>()?;

    let mut assemblies = Vec::new();
    for path in targets {
        assemblies.push(StoreBuilder::with_tables(LocalDisk::new(path), tables.clone())?);
        // Shards' counts are summed, so only the first has them.
        tables.iter_mut().flatten().for_each(|table| table.dropped = DropCounts::default());
    }
    for source in 0..sources.len() {
        let own = Vec::from_iter(snapshots.iter().map(|shards| &shards[source]));
        StoreBuilder::distribute(&mut assemblies, &own).map_err(|cause| name_damaged(cause, &own))?;
    }

    (catalog.head, catalog.next_id) = (Some(head.id), catalog.next_id + u64::from(has_stopped));
    (catalog.checkpoints, catalog.prepared) = (checkpoints, Vec::new());
    let mut all: Vec<Notes> = targets.iter().map(|_| Notes::new()).collect();
    let members: Vec<u64> = all.iter().map(|notes| notes.id).collect();
    // Shard 0 comes last: until it is there, the others are no store.
    for (assembly, notes) in assemblies.into_iter().zip(&mut all).rev() {
        notes.members = members.clone();
        catalog.shard = (targets.len() > 1).then(|| notes.to_shard());
        assembly.commit_as(catalog.clone())?;
    }
    Ok(head)
}

/// Whether the directory's server has changes that no file holds, or had when it was killed.
pub fn has_unsaved_changes(path: &Path) -> bool {
    let notes = CheckpointReader::list(LocalDisk::new(path)).and_then(|catalog| Notes::of(&catalog));
    notes.is_ok_and(|notes| notes.is_some_and(|it| it.has_unsaved_changes))
}

fn name_damaged(cause: Error, snapshots: &[&CheckpointReader]) -> Error {
    let is_damaged = |it: &&&CheckpointReader| {
        it.tables().any(|table| RecordKind::ALL.iter().any(|&kind| table.records(kind, |_| Ok(())).is_err()))
    };
    match cause {
        Error { status: Status::Damaged, .. } => {
            let ids = Vec::from_iter(snapshots.iter().filter(is_damaged).map(|it| it.checkpoint().id));
            cause.within(&format!(
                "checkpoints {ids:?} cannot be carried over, unless they are dropped or repaired"
            ))
        }
        cause => cause,
    }
}

/// Refuses anything but all the shards of one store.
fn in_order(paths: &[PathBuf]) -> Result<Vec<Source<'_>>> {
    let mut sources = Vec::new();
    for path in paths {
        let catalog = CheckpointReader::list(LocalDisk::new(path))
            .map_err(|it| check_not_of_shards(path).err().unwrap_or(it))?;
        sources.push(Source { path, notes: Notes::of(&catalog)?.unwrap_or_else(Notes::new), catalog });
    }
    sources.sort_by_key(|source| source.notes.place().index);
    require!(!sources.is_empty(), "there is no directory to read");
    for (at, Source { path, notes, .. }) in sources.iter().enumerate() {
        let (place, first) = (notes.place(), &sources[0]);
        require!(
            notes.members == first.notes.members,
            "{} and {} belong to two stores",
            first.path.display(),
            path.display()
        );
        require!(
            (place.index, place.count) == (at, sources.len()),
            "{} is shard {} of {}; give each of its store's directories once",
            path.display(),
            place.index,
            place.count
        );
    }
    Ok(sources)
}

/// The new head, and the checkpoint to make of what the servers saved as they stopped, if any did.
fn choose(sources: &[Source], which: Option<&str>) -> Result<(Checkpoint, Option<Checkpoint>)> {
    let leader = &sources[0].catalog;
    let listed = which.map_or(Ok(leader.head()), |which| leader.find(which).map(Some))?.cloned();
    let none = || error!(NotFound, "{} has no checkpoint yet", sources[0].path.display());
    if sources.iter().all(|it| it.notes.resume.is_none()) {
        return Ok((listed.ok_or_else(none)?, None));
    }
    let are_saved = sources.iter().all(|it| !it.notes.has_unsaved_changes);
    let is_known = |it: &Source| it.notes.resume.is_some() || !it.notes.has_unsaved_changes;
    let are_one_cut = sources.iter().all(|it| is_known(it) && it.notes.tally == sources[0].notes.tally);
    if which.is_none() && !are_one_cut && (are_saved || listed.is_none()) {
        bail!(
            Incomplete,
            "the servers did not all save after the same calls; name a checkpoint, or start them, recover and take one"
        );
    }
    // As recovery names them.
    let name = (!are_one_cut).then(|| format!("stopped-{}", leader.next_id));
    let stopped = Checkpoint::new(leader.next_id, Label { name, metadata: None });
    let head = listed.filter(|_| which.is_some() || !are_one_cut).unwrap_or_else(|| stopped.clone());
    Ok((head, Some(stopped)))
}

/// The whole tables' descriptions, from each shard's. Shard 0 says which tables there are.
pub fn join_tables(mut shards: Vec<Vec<Description>>) -> Result<Vec<Description>> {
    let mut tables = shards.remove(0);
    for other in shards.iter().flatten() {
        tables
            .iter_mut()
            .find(|table| table.name == other.name)
            .map_or(Ok(()), |table| table.merge(other))?;
    }
    Ok(tables)
}
