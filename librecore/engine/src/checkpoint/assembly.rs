//! Making a new store from the records of checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Error, Result, Status, error};

use crate::storage::{
    Address, CHECKSUM_BYTES, History, Layout, Manifest, Records, SavedTable, SharedAppender, Use, key_of,
};
use crate::{Catalog, Checkpoint, Description, Disk, Shard, Snapshot, shard_of};

/// A table's name, a kind of its records, and their size. Checkpoints that agree on these can share records.
type Stream = (String, Records, usize);

fn stream(table: &Description, kind: Records) -> Stream {
    (table.name.clone(), kind, kind.bytes(table) + CHECKSUM_BYTES)
}

/// A store that is being made. Unless it is committed, its files go when it is dropped.
pub struct Assembly {
    history: History,
    /// For each of its checkpoints: the tables, by name.
    tables: Vec<BTreeMap<String, Description>>,
    streams: BTreeMap<Stream, SharedAppender>,
}

impl Assembly {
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
        match History::open_to_write(disk, true) {
            Ok((history, false)) => Ok(Self { history, tables, streams: BTreeMap::new() }),
            Ok((_, true))
            | Err(Error { status: Status::Locked, .. } | Error { status: Status::Damaged, .. }) => Err(taken),
            Err(cause) => Err(cause),
        }
    }

    /// To its first checkpoint, with no rows yet.
    pub fn add_table(&mut self, description: Description) -> Result<()> {
        description.check().map(|()| _ = self.tables[0].insert(description.name.clone(), description))
    }

    /// Adds records of keys that have none yet, to a table that has been added.
    pub fn append(&mut self, table: &str, kind: Records, contents: &[&[u8]]) -> Result<()> {
        self.append_where(&stream(&self.tables[0][table], kind), contents, |checkpoint, _| checkpoint == 0)
    }

    /// Checkpoint `n` gets the record at `at` if `has(n, at)`.
    fn append_where(
        &mut self,
        to: &Stream,
        contents: &[&[u8]],
        has: impl Fn(usize, usize) -> bool,
    ) -> Result<()> {
        let output = self.streams.entry(to.clone()).or_insert_with(|| SharedAppender::new(Use::Rows));
        let (record_bytes, mut first) = (to.2, 0);
        while first < contents.len() {
            // The table's final size is not known, so its segments grow with it.
            let table_bytes = 4 * output.records() * record_bytes as u64;
            let end = contents.len().min(first + self.history.files.batch_records(record_bytes, table_bytes));
            let (sizes, batch) = ((record_bytes, table_bytes), &contents[first..end]);
            output
                .append(&self.history.files, sizes, batch, self.tables.len(), |n, at| has(n, first + at))?;
            first = end;
        }
        Ok(())
    }

    /// Gives each shard its keys' records. The snapshots are of one directory, one for each of the shards'
    /// checkpoints, and what they share is copied once.
    pub fn deal(shards: &mut [Self], snapshots: &[&Snapshot]) -> Result<()> {
        for (stream, layouts) in streams(snapshots) {
            let mut deal = |records: &[(Address, &[u8])]| {
                let mut dealt = vec![(Vec::new(), Vec::new()); shards.len()];
                records.iter().for_each(|&it| dealt[shard_of(key_of(it.1), shards.len())].extend([it]));
                shards.iter_mut().zip(dealt).try_for_each(|(shard, (addresses, contents))| {
                    let has = |n: usize, at: usize| layouts[n].is_some_and(|it| it.is_live(addresses[at]));
                    shard.append_where(&stream, &contents, has)
                })
            };
            for part in Layout::union(layouts.iter().flatten().copied()).parts() {
                snapshots[0].read_all(&part.live(), &mut deal)?;
            }
        }
        Ok(())
    }

    /// Makes it a store with only that checkpoint, and with the identity and settings of `original`.
    pub fn commit(self, original: &Catalog, checkpoint: Checkpoint, shard: Option<Shard>) -> Result<()> {
        let (head, next_id) = (Some(checkpoint.id), checkpoint.id.saturating_add(1));
        let (checkpoints, aside) = (vec![Checkpoint { is_undone: false, ..checkpoint }], Vec::new());
        self.commit_as(Catalog { head, next_id, checkpoints, aside, shard, ..original.clone() })
    }

    /// Makes it a store with this catalog, whose checkpoints are its own, in order.
    pub fn commit_as(self, mut new: Catalog) -> Result<()> {
        self.streams.values().try_for_each(SharedAppender::seal)?;
        self.history.change(|catalog| {
            for (n, checkpoint) in new.checkpoints.iter_mut().chain(&mut new.aside).enumerate() {
                let saved = |table: &Description| {
                    let parts =
                        |kind| self.streams.get(&stream(table, kind)).into_iter().flat_map(|it| it.parts(n));
                    let [rows, counters] = Records::ALL.map(|kind| parts(kind).collect());
                    SavedTable { description: table.clone(), rows, counters }
                };
                let manifest = Manifest { tables: self.tables[n].values().map(saved).collect() };
                manifest.write(&self.history.files, &new.store, checkpoint)?;
            }
            *catalog = new;
            Ok(())
        })
    }
}

/// Each snapshot's layout of each stream that any has.
pub(super) fn streams<'a>(snapshots: &[&'a Snapshot]) -> BTreeMap<Stream, Vec<Option<&'a Layout>>> {
    let mut streams = BTreeMap::new();
    for (n, snapshot) in snapshots.iter().enumerate() {
        for (table, kind) in
            snapshot.manifest().tables.iter().flat_map(|it| Records::ALL.map(|kind| (it, kind)))
        {
            let layouts = streams.entry(stream(&table.description, kind));
            layouts.or_insert_with(|| vec![None; snapshots.len()])[n] = Some(table.layout(kind));
        }
    }
    streams
}

impl Drop for Assembly {
    fn drop(&mut self) {
        self.streams.clear();
        self.history.sweep();
    }
}
