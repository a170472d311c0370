//! Making a new store from the records of checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Error, Result, Status, error};

use super::{
    Catalog, Checkpoint, CheckpointReader, Disk, Files, Manifest, RecordKind, SavedTable, SegmentSet,
    ShardEntry, SharedAppender, SpaceUse, VersionSet, key_of,
};
use crate::schema::{Address, CHECKSUM_BYTES, Description, shard_of};

/// A table's name, a kind of its records, and their size. Checkpoints that agree on these can share records.
type StreamId = (String, RecordKind, usize);

fn stream(table: &Description, kind: RecordKind) -> StreamId {
    (table.name.clone(), kind, kind.bytes(table) + CHECKSUM_BYTES)
}

/// A store that is being made. Unless it is committed, its files go when it is dropped.
pub struct StoreBuilder {
    versions: VersionSet,
    /// For each of its checkpoints: the tables, by name.
    tables: Vec<BTreeMap<String, Description>>,
    streams: BTreeMap<StreamId, SharedAppender>,
}

impl StoreBuilder {
    /// For one checkpoint. Refuses a directory that holds a store.
    pub fn new(disk: Arc<dyn Disk>) -> Result<Self> {
        Self::with_tables(disk, vec![Vec::new()])
    }

    /// For several checkpoints, which have these tables.
    pub fn with_tables(disk: Arc<dyn Disk>, tables: Vec<Vec<Description>>) -> Result<Self> {
        tables.iter().flatten().try_for_each(Description::check)?;
        let by_name = |all: Vec<Description>| all.into_iter().map(|it| (it.name.clone(), it)).collect();
        let tables = tables.into_iter().map(by_name).collect();
        let taken = error!(AlreadyExists, "{} already holds a store", disk.path().display());
        match VersionSet::open_to_write(disk, true) {
            Ok((versions, false)) => Ok(Self { versions, tables, streams: BTreeMap::new() }),
            Ok((_, true))
            | Err(Error { status: Status::Locked, .. } | Error { status: Status::Damaged, .. }) => Err(taken),
            Err(cause) => Err(cause),
        }
    }

    /// Makes a new store that holds only this checkpoint's live records, and needs no other file.
    pub fn copy(reader: &CheckpointReader, disk: Arc<dyn Disk>) -> Result<()> {
        let mut copy = Self::with_tables(disk, vec![reader.descriptions()])?;
        Self::distribute(std::slice::from_mut(&mut copy), &[reader])?;
        copy.commit(&reader.catalog, reader.checkpoint().clone(), None)
    }

    /// To its first checkpoint, with no rows yet.
    pub fn add_table(&mut self, description: Description) -> Result<()> {
        description.check().map(|()| _ = self.tables[0].insert(description.name.clone(), description))
    }

    /// Adds records of keys that have none yet, to a table that has been added.
    pub fn append(&mut self, table: &str, kind: RecordKind, contents: &[&[u8]]) -> Result<()> {
        self.append_where(&stream(&self.tables[0][table], kind), contents, |checkpoint, _| checkpoint == 0)
    }

    /// Checkpoint `n` gets the record at `at` if `has(n, at)`.
    fn append_where(
        &mut self,
        to: &StreamId,
        contents: &[&[u8]],
        has: impl Fn(usize, usize) -> bool,
    ) -> Result<()> {
        let output = self.streams.entry(to.clone()).or_insert_with(|| SharedAppender::new(SpaceUse::Rows));
        let (record_bytes, mut first) = (to.2, 0);
        while first < contents.len() {
            // The table's final size is not known, so its segments grow with it.
            let table_bytes = 4 * output.records() * record_bytes as u64;
            let end =
                contents.len().min(first + self.versions.files.batch_records(record_bytes, table_bytes));
            let (sizes, batch) = ((record_bytes, table_bytes), &contents[first..end]);
            output
                .append(&self.versions.files, sizes, batch, self.tables.len(), |n, at| has(n, first + at))?;
            first = end;
        }
        Ok(())
    }

    /// Gives each shard its keys' records. The readers are of one directory, one for each of the shards'
    /// checkpoints, and what they share is copied once.
    pub fn distribute(shards: &mut [Self], readers: &[&CheckpointReader]) -> Result<()> {
        for (stream, sets) in streams_of(readers) {
            let mut distribute = |records: &[(Address, &[u8])]| {
                let mut by_shard = vec![(Vec::new(), Vec::new()); shards.len()];
                records.iter().for_each(|&it| by_shard[shard_of(key_of(it.1), shards.len())].extend([it]));
                shards.iter_mut().zip(by_shard).try_for_each(|(shard, (addresses, contents))| {
                    let has = |n: usize, at: usize| sets[n].is_some_and(|it| it.is_live(addresses[at]));
                    shard.append_where(&stream, &contents, has)
                })
            };
            for meta in SegmentSet::union(sets.iter().flatten().copied()).segments() {
                readers[0].read_all(&meta.live(), &mut distribute)?;
            }
        }
        Ok(())
    }

    pub(super) fn files(&self) -> &Files {
        &self.versions.files
    }

    /// Makes it a store with only that checkpoint, and with the identity and settings of `original`.
    pub fn commit(self, original: &Catalog, checkpoint: Checkpoint, shard: Option<ShardEntry>) -> Result<()> {
        self.commit_as(Catalog { shard, ..original.with_only(checkpoint) })
    }

    /// Makes it a store with this catalog, whose checkpoints are its own, in order.
    pub fn commit_as(self, mut new: Catalog) -> Result<()> {
        self.streams.values().try_for_each(SharedAppender::seal)?;
        self.versions.change(|catalog| {
            for (n, mut checkpoint) in Vec::from_iter(new.all().cloned()).into_iter().enumerate() {
                let saved = |table: &Description| {
                    let metas = |kind| {
                        self.streams.get(&stream(table, kind)).into_iter().flat_map(|it| it.segments(n))
                    };
                    let [rows, counters] = RecordKind::ALL.map(|kind| metas(kind).collect());
                    SavedTable { description: table.clone(), rows, counters }
                };
                let manifest = Manifest { tables: self.tables[n].values().map(saved).collect() };
                manifest.write(&self.versions.files, &new.store, &mut checkpoint)?;
                new.repoint(&checkpoint);
            }
            *catalog = new;
            Ok(())
        })
    }
}

/// Each reader's set of each stream that any has.
pub fn streams_of<'a>(readers: &[&'a CheckpointReader]) -> BTreeMap<StreamId, Vec<Option<&'a SegmentSet>>> {
    let mut streams = BTreeMap::new();
    for (n, reader) in readers.iter().enumerate() {
        for (table, kind) in
            reader.manifest().tables.iter().flat_map(|it| RecordKind::ALL.map(|kind| (it, kind)))
        {
            let sets = streams.entry(stream(&table.description, kind));
            sets.or_insert_with(|| vec![None; readers.len()])[n] = Some(table.records(kind));
        }
    }
    streams
}

impl Drop for StoreBuilder {
    fn drop(&mut self) {
        self.streams.clear();
        self.versions.remove_obsolete_files();
    }
}
