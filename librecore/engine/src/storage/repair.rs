//! Copying what is sound of a damaged store to a new one.
//!
//! Only a manifest says which records are rows, so no record is taken that none has live.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use recore_common::{Error, Result, Status, bail};
use serde::Serialize;

use super::{
    Catalog, Checkpoint, CheckpointReader, Disk, LogMeta, RecordKind, RepairedLog, Salvaged, SavedTable,
    SegmentSet, StoreBuilder, VersionSet, copy_log, find_log, key_of, streams_of,
};
use crate::schema::{Address, Description};

/// What a repair did to one table of one checkpoint. Keys are signed, as scans give them.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Repaired {
    pub checkpoint: u64,
    pub table: String,
    /// Rows in which one bit had flipped. They are exact again.
    pub corrected: BTreeSet<i64>,
    /// Rows that were lost, and taken from the older checkpoint with that id.
    pub older: BTreeMap<i64, u64>,
    /// Rows that were lost, by the keys in their damaged records.
    pub lost: BTreeSet<i64>,
    /// How many more were lost, whose keys cannot be read.
    pub unknown: u64,
    /// If not every lost row's key is certain: the rows of the checkpoint before that this one lacks. Each was
    /// lost, or deleted in between.
    pub missing: BTreeSet<i64>,
    pub lost_counts: u64,
}

/// A store that is open to be repaired. Its files are only read.
pub struct Repair {
    versions: VersionSet,
    /// The checkpoints that can be read, in the catalog's order.
    readers: Vec<CheckpointReader>,
    /// What the new store will have.
    pub catalog: Catalog,
    /// The old one's log, if its base is lost.
    pub lost_log: Option<LogMeta>,
    /// Whether the catalog had to be made from the manifests.
    pub is_catalog_lost: bool,
    /// The ids of the checkpoints whose manifests are lost.
    pub lost_checkpoints: Vec<u64>,
    /// With no catalog: the damaged manifests, any of which may have been the head's.
    pub lost_manifests: Vec<String>,
}

impl Repair {
    /// Fails if no checkpoint can be read.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Self> {
        let ((versions, lost_manifests), is_catalog_lost) = match VersionSet::open_to_read(disk.clone()) {
            Err(Error { status: Status::Damaged, .. }) => (VersionSet::open_without_catalog(disk)?, true),
            opened => ((opened?, Vec::new()), false),
        };
        versions.files.is_salvaging.store(true, Relaxed);
        let (mut catalog, mut readers, mut lost_checkpoints) = (versions.catalog(), vec![], vec![]);
        for checkpoint in catalog.all() {
            match versions.load_listed(checkpoint) {
                Err(Error { status: Status::Damaged, .. }) if versions.has_moved_on(checkpoint) => {
                    return Self::open(versions.files.disk.clone());
                }
                Err(Error { status: Status::Damaged, .. }) => lost_checkpoints.push(checkpoint.id),
                loaded => readers.push(CheckpointReader::new(&versions, loaded?).salvaging()),
            }
        }
        for list in [&mut catalog.checkpoints, &mut catalog.prepared] {
            list.retain(|it| readers.iter().any(|reader| reader.checkpoint().uid == it.uid));
        }
        if is_catalog_lost {
            catalog.log = find_log(&versions.files, &catalog)?;
        }
        let is_read = |base: &Checkpoint| readers.iter().any(|it| it.checkpoint().uid == base.uid);
        let lost_log = catalog.log.take_if(|log| !log.base.iter().all(is_read));
        // A save that the store made by itself has no id of its own.
        lost_checkpoints.retain(|&id| {
            let old = versions.catalog();
            old.checkpoints.iter().chain(&old.prepared).any(|it| it.id == id)
        });
        let has_loss = is_catalog_lost || !lost_checkpoints.is_empty() || lost_log.is_some();
        if readers.is_empty() && catalog.log.is_none() && has_loss {
            bail!(
                Damaged,
                "no manifest of {} can be read, and without one nothing tells rows from deleted or outdated \
                 records; restore a copy",
                versions.files.disk.path().display()
            );
        }
        let ids = || catalog.checkpoints.iter().map(|it| it.id);
        catalog.head = ids().rfind(|&id| Some(id) <= catalog.head).or(ids().next_back());
        Ok(Self { versions, readers, catalog, lost_log, is_catalog_lost, lost_checkpoints, lost_manifests })
    }

    /// The head as the store had it, which may be among the lost.
    pub fn old_head(&self) -> Option<u64> {
        self.versions.catalog().head
    }

    /// The catalog and manifests in which one bit had flipped, which cost nothing.
    pub fn corrected_files(&self) -> Vec<String> {
        self.versions.files.corrected.lock().unwrap().iter().cloned().collect()
    }

    /// Gives `visit` the key of each sound row of the newest checkpoint, until it says to stop.
    pub fn visit_keys(&self, mut visit: impl FnMut(u64) -> bool) -> Result<()> {
        let tables = self.readers.last().into_iter().flat_map(|it| &it.manifest().tables);
        for live in tables.flat_map(|table| table.rows.segments()).map(|meta| meta.live()) {
            for batch in live.batches() {
                let all = |it: &[(_, Salvaged)]| {
                    Ok(it.iter().filter_map(|it| it.1.content()).map(key_of).all(&mut visit))
                };
                if !live.salvage(batch, all)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Makes the new store, with those of the checkpoints that `catalog` still has. If it `restores_missing`,
    /// the `missing` rows are taken as `older` ones, though some may have been deleted.
    pub fn copy_to(
        mut self,
        disk: Arc<dyn Disk>,
        restores_missing: bool,
    ) -> Result<(Vec<Repaired>, Option<RepairedLog>)> {
        let place =
            |it: &CheckpointReader| self.catalog.all().position(|kept| kept.uid == it.checkpoint().uid);
        self.readers.retain(|it| place(it).is_some());
        self.readers.sort_by_key(place);
        let tables = self.readers.iter().map(CheckpointReader::descriptions).collect();
        let mut copy = [StoreBuilder::with_tables(disk, tables)?];

        let streams: Vec<_> = streams_of(&Vec::from_iter(&self.readers)).into_keys().collect();
        let mut found = BTreeMap::<(usize, String), Repaired>::new();
        for (name, kind, record_bytes) in streams {
            let mut versions = Vec::new();
            for (n, reader) in self.readers.iter_mut().enumerate() {
                let Checkpoint { id, is_undone, .. } = *reader.checkpoint();
                let manifest = reader.manifest_mut();
                let Some(at) = manifest.position(&name, kind, record_bytes) else { continue };
                let key = (n, name.clone());
                let repaired = Repaired {
                    checkpoint: id,
                    table: name.clone(),
                    ..found.remove(&key).unwrap_or_default()
                };
                versions.push((key, TableVersion { table: &mut manifest.tables[at], is_undone, repaired }));
            }
            let (keys, mut versions): (Vec<_>, Vec<_>) = versions.into_iter().unzip();
            repair_table(&mut versions, kind, restores_missing)?;
            found.extend(keys.into_iter().zip(versions.into_iter().map(|it| it.repaired)));
        }
        StoreBuilder::distribute(&mut copy, &Vec::from_iter(&self.readers))?;
        let [copy] = copy;
        self.catalog.checkpoints.iter_mut().for_each(|it| it.is_partial = false);
        let (has_base, mut log) = (self.lost_log.is_none(), None);
        if let Some(old) = self.catalog.log.take().or(self.lost_log) {
            let (new, found) = copy_log(&self.versions.files, &old, has_base, copy.files())?;
            (self.catalog.log, log) = (has_base.then_some(new), Some(found));
        }
        copy.commit_as(self.catalog)?;
        let is_news = |it: &Repaired| {
            *it != Repaired { checkpoint: it.checkpoint, table: it.table.clone(), ..Repaired::default() }
        };
        Ok((found.into_values().filter(is_news).collect(), log))
    }
}

/// A table in one checkpoint.
struct TableVersion<'a> {
    table: &'a mut SavedTable,
    is_undone: bool,
    repaired: Repaired,
}

/// The records that are not sound, with their keys.
#[derive(Default)]
struct Damage {
    corrected: Vec<(Address, u64)>,
    lost: Vec<(Address, Option<u64>)>,
}

fn salvage(all: &SegmentSet, mut visit: impl FnMut(Address, Salvaged)) -> Result<()> {
    for live in all.segments().map(|meta| meta.live()) {
        for batch in live.batches() {
            live.salvage(batch, |records| {
                records.iter().for_each(|&(address, record)| visit(address, record));
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// Takes the lost records out of the versions' sets, and puts in those of older ones that stand in.
fn repair_table(versions: &mut [TableVersion], kind: RecordKind, restores_missing: bool) -> Result<()> {
    let (all, mut damage) =
        (SegmentSet::union(versions.iter().map(|it| it.table.records(kind))), Damage::default());
    salvage(&all, |address, record| match record {
        Salvaged::Sound(_) => {}
        Salvaged::Corrected(content) => damage.corrected.push((address, key_of(content))),
        Salvaged::Lost(key) => damage.lost.push((address, key)),
    })?;
    if kind == RecordKind::Counters {
        for TableVersion { table, repaired, .. } in versions {
            repaired.lost_counts =
                damage.lost.iter().filter(|it| table.counters.is_live(it.0)).count() as u64;
            damage.lost.iter().for_each(|it| table.counters.kill(it.0));
        }
        return Ok(());
    }

    // Where the sound records are of each key that may have lost one.
    let sets: Vec<SegmentSet> = versions.iter().map(|it| it.table.rows.clone()).collect();
    let (named, mut places) =
        (HashSet::<u64>::from_iter(damage.lost.iter().filter_map(|it| it.1)), Places::default());
    if !damage.lost.is_empty() {
        salvage(&all, |address, record| {
            let is_wanted = |key: &u64| named.contains(key) || !sets.iter().all(|it| it.is_live(address));
            let key = record.content().map(key_of).filter(is_wanted);
            key.inspect(|&key| places.entry(key).or_default().push(address));
        })?;
    }
    let described: Vec<_> = versions
        .iter()
        .map(|it| (it.repaired.checkpoint, it.is_undone, it.table.description.clone()))
        .collect();
    for (n, version) in versions.iter_mut().enumerate() {
        let (id, _, own) = &described[n];
        let mut older: Vec<_> = (described.iter().zip(&sets))
            .filter(|((other, is_undone, table), _)| other < id && !is_undone && holds_alike(table, own))
            .map(|((id, ..), set)| (*id, set))
            .collect();
        older.sort_by_key(|it| std::cmp::Reverse(it.0));
        version.repair(&damage, &places, &older, restores_missing);
    }
    Ok(())
}

type Places = HashMap<u64, Vec<Address>>;

/// Whether a record of one means the same in the other.
fn holds_alike(one: &Description, other: &Description) -> bool {
    let form = |Description { schema, width, .. }: &Description| {
        let settings = &schema.settings;
        (*width, schema.restarts, settings.dtype, settings.ttl_steps.is_some(), settings.optimizer.buffers())
    };
    one.schema.is_of_same_table(&other.schema) && form(one) == form(other)
}

impl TableVersion<'_> {
    /// `older` are the sets of earlier checkpoints, with their ids, the latest first.
    fn repair(
        &mut self,
        damage: &Damage,
        places: &Places,
        older: &[(u64, &SegmentSet)],
        restores_missing: bool,
    ) {
        let (Repaired { corrected, older: taken, lost, unknown, missing, .. }, rows) =
            (&mut self.repaired, &mut self.table.rows);
        let find = |key: u64, set: &SegmentSet| places.get(&key)?.iter().copied().find(|&it| set.is_live(it));
        corrected.extend(damage.corrected.iter().filter(|it| rows.is_live(it.0)).map(|it| it.1 as i64));
        for &(address, key) in &damage.lost {
            if !rows.is_live(address) {
                continue;
            }
            rows.kill(address);
            // A key that has a row already is not the one that the record had.
            let Some(key) = key.filter(|&key| find(key, rows).is_none() && !lost.contains(&(key as i64)))
            else {
                *unknown += 1;
                continue;
            };
            match older.iter().find_map(|&(id, set)| Some((id, set, find(key, set)?))) {
                Some((id, set, address)) => {
                    rows.revive(address, set);
                    taken.insert(key as i64, id);
                }
                None => _ = lost.insert(key as i64),
            }
        }
        let Some(&(id, before)) = older.first().filter(|_| *unknown > 0 || !lost.is_empty()) else { return };
        for &key in places.keys() {
            match find(key, before).filter(|_| find(key, rows).is_none()) {
                Some(address) if restores_missing => {
                    rows.revive(address, before);
                    taken.insert(key as i64, id);
                }
                found => missing.extend(found.map(|_| key as i64)),
            }
        }
    }
}
