//! Deals the rows of a store's directories to another number of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use recore_common::{Error, Result, require};
use recore_engine::{
    Assembly, Catalog, Checkpoint, Description, Dropped, Label, LocalDisk, PARTITIONS, Snapshot,
    check_not_of_shards,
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
    let (head, at_head) = choose(&sources, which)?;
    let mut catalog = sources[0].catalog.clone();
    let mut kept = BTreeMap::from([(head.id, (head.clone(), at_head))]);
    for other in catalog.checkpoints.iter().filter(|it| it.id != head.id) {
        let open = |source: &Source| Snapshot::open(LocalDisk::new(source.path), Some(&other.uid));
        match sources.iter().map(open).collect() {
            // A running server has just dropped it, or a directory is from before it.
            Err(Error::NotFound(_)) => {}
            snapshots => _ = kept.insert(other.id, (other.clone(), snapshots?)),
        }
    }
    let (checkpoints, snapshots): (Vec<Checkpoint>, Vec<Vec<Snapshot>>) = kept.into_values().unzip();
    let joined = |shards: &Vec<Snapshot>| join_tables(shards.iter().map(Snapshot::descriptions).collect());
    let mut tables = snapshots.iter().map(joined).collect::<Result<Vec<_>>>()?;

    let mut assemblies = Vec::new();
    for path in targets {
        assemblies.push(Assembly::with_tables(LocalDisk::new(path), tables.clone())?);
        // Shards' counts are summed, so only the first has them.
        tables.iter_mut().flatten().for_each(|table| table.dropped = Dropped::default());
    }
    for source in 0..sources.len() {
        Assembly::deal(&mut assemblies, &Vec::from_iter(snapshots.iter().map(|shards| &shards[source])))?;
    }

    (catalog.head, catalog.next_id) = (Some(head.id), catalog.next_id.max(head.id + 1));
    (catalog.checkpoints, catalog.aside) = (checkpoints, Vec::new());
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
    let notes = Snapshot::list(LocalDisk::new(path)).and_then(|catalog| Notes::of(&catalog));
    notes.is_ok_and(|notes| notes.is_some_and(|it| it.has_unsaved_changes))
}

/// Refuses anything but all the shards of one store.
fn in_order(paths: &[PathBuf]) -> Result<Vec<Source<'_>>> {
    let mut sources = Vec::new();
    for path in paths {
        let catalog = Snapshot::list(LocalDisk::new(path))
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

fn choose(sources: &[Source], which: Option<&str>) -> Result<(Checkpoint, Vec<Snapshot>)> {
    let leader = &sources[0].catalog;
    let listed = which.map_or(Ok(leader.head()), |which| leader.find(which).map(Some))?;
    let are_saved = sources.iter().all(|it| !it.notes.has_unsaved_changes);
    let resumes = which.is_none() && are_saved && sources.iter().any(|it| it.notes.resume.is_some());
    if resumes && sources.iter().any(|it| it.notes.tally != sources[0].notes.tally) {
        return Err(Error::Incomplete(
            "the servers stopped with a call on only some of them; name a checkpoint, or start them and take one".into(),
        ));
    }
    let open = |source: &Source| {
        let uid = source.notes.resume.as_ref().filter(|_| resumes).or(listed.map(|it| &it.uid));
        let none = || Error::NotFound(format!("{} has no checkpoint yet", source.path.display()));
        Snapshot::open(LocalDisk::new(source.path), Some(uid.ok_or_else(none)?))
    };
    let snapshots = sources.iter().map(open).collect::<Result<_>>()?;
    let unchanged = listed.filter(|_| !resumes).cloned();
    Ok((unchanged.unwrap_or_else(|| Checkpoint::new(leader.next_id, Label::default())), snapshots))
}

/// The whole tables' descriptions, from each shard's. Shard 0 says which tables there are.
pub fn join_tables(mut shards: Vec<Vec<Description>>) -> Result<Vec<Description>> {
    let mut tables = shards.remove(0);
    for other in shards.iter().flatten() {
        tables
            .iter_mut()
            .find(|table| table.name == other.name)
            .map_or(Ok(()), |table| table.absorb(other))?;
    }
    Ok(tables)
}
