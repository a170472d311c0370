//! A store whose rows are in this process.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Result, Workers, bail, error};
use serde_json::{Value, json};

use super::{Background, Committer, Db, Directory, DirectoryOptions, Options, replay};
use crate::backend::{Backend, ChangePosition, ChangedKeys, Changes, Checkpoints, Cursor, JsonObject};
use crate::batch::{Applied, Exec, Lookup, Mutation, TableHandle, TableMap};
use crate::ops::{mark_found, read_records, read_rows};
use crate::resources::Resources;
use crate::schema::{Description, PartitionSet, ShardId, TableStats};
use crate::table::{MAX_CHANGED_KEYS, Table};

/// Tables, and what they share: threads, kernels, a memory budget, and perhaps a directory.
pub struct Engine {
    db: Arc<Db>,
    committer: Committer,
    directory: Option<Arc<Directory>>,
    background: Background,
}

impl Engine {
    /// With the threads that look after its directory. `workers` are as many as the options ask for.
    pub fn open(options: &Options, workers: Arc<Workers>) -> Result<Self> {
        let follow = options.follow_interval()?;
        let engine = Self::new(Exec::new(workers)?, options.memory()?, options.directory()?)?;
        if let Some(directory) = &engine.directory {
            engine.background.start(engine.db.clone(), directory.clone(), follow)?;
        }
        Ok(engine)
    }

    /// With no background threads. `memory` bounds the bytes of all tables' rows, state and index; with a
    /// directory, rows beyond that stay on disk.
    pub fn new(exec: Exec, memory: Option<u64>, directory: Option<DirectoryOptions>) -> Result<Self> {
        let (db, directory, logged) = match directory {
            Some(options) => {
                Directory::open(exec, memory, options).map(|(db, it, log)| (db, Some(Arc::new(it)), log))?
            }
            None => (Db::new(exec, Resources::new(memory, None, false, false)), None, None),
        };
        let log = directory.as_ref().map(|it| it.log().clone());
        let committer =
            Committer::new(db.clone(), directory.as_ref().and_then(|it| it.compactor()), log.clone());
        log.zip(logged).map_or(Ok(()), |(log, meta)| replay(&db, &log, &meta, &committer))?;
        Ok(Self { db, committer, directory, background: Background::stopped() })
    }

    /// Fails if the store is in memory only.
    pub fn directory(&self) -> Result<&Directory> {
        let none = || {
            error!(InvalidArgument, "the store is in memory only; open it with a path to have checkpoints")
        };
        self.directory.as_deref().ok_or_else(none)
    }

    /// For a server: after a crash, the store has all the mutations that `run` makes, with the note, or none.
    /// Transactions run one at a time. Without a log, this only calls `run`.
    pub fn transact<T>(
        &self,
        run: impl FnOnce() -> Result<T>,
        note: impl FnOnce(&Result<T>) -> Vec<u8>,
    ) -> Result<T> {
        match self.directory.as_ref().map(|it| it.log()).filter(|log| log.is_on()) {
            Some(log) => log.transact(run, note),
            None => run(),
        }
    }

    /// Whether rows beyond its budget go to disk.
    pub fn is_tiered(&self) -> bool {
        self.db.resources().is_tiered()
    }

    /// Frees the rows of a table whose handle has been invalidated, which `Mutation::Clear` would refuse.
    pub(crate) fn empty(&self, table: &TableHandle) -> Result<()> {
        self.db.evictor().new_data(table.layout(), table.salt()).map(|empty| Table::of(table).set_data(empty))
    }

    /// For the follower with that id: at most `most` of the keys that have changed since one of its positions.
    /// The table keeps later keys for it, unless it falls far behind.
    pub fn changed_keys(
        &self,
        table: &TableHandle,
        follower: u64,
        from: &[ChangePosition],
        most: usize,
    ) -> Result<ChangedKeys> {
        let (_call, data) = (self.db.begin_call(), Table::of(table).data()?);
        let data = data.read().unwrap();
        Ok(data.recent_changes().follow(follower, from, most, data.mem().len()))
    }

    /// Appends the records of those keys that have a row, in order. Returns the size of one.
    pub fn read_records(&self, table: &TableHandle, keys: &[u64], records: &mut Vec<u8>) -> Result<usize> {
        let _call = self.db.begin_call();
        read_records(Table::of(table), keys, records)
    }

    /// The records of these partitions' admission counts.
    pub fn read_counters(&self, table: &TableHandle, partitions: PartitionSet) -> Vec<u8> {
        let records =
            Table::of(table).retention().and_then(|mut it| Some(it.admission()?.records(partitions)));
        records.unwrap_or_default()
    }

    /// Only in a cluster.
    pub fn rows_in(&self, table: &TableHandle, partitions: PartitionSet) -> Result<u64> {
        let data = Table::of(table).data()?;
        let rows = data.read().unwrap();
        Ok(partitions.iter().map(|partition| rows.partition_rows().of(partition)).sum())
    }

    /// Fails as the next write would, if the budget cannot be kept.
    pub fn make_room(&self) -> Result<()> {
        let _call = self.db.begin_call();
        self.db.evictor().evict_to_budget()
    }

    /// From now on, its tables hold only this shard's part of their `max_rows`.
    pub fn set_shard(&self, shard: ShardId) {
        *self.db.resources().shard() = shard;
    }
}

impl Backend for Engine {
    fn tables(&self) -> &TableMap {
        self.db.tables()
    }

    fn exec(&self) -> &Exec {
        self.db.exec()
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        Ok(self.tables().get(name))
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        Ok(Table::of(table).describe())
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        Table::of(table).stats()
    }

    fn stats(&self) -> Result<JsonObject> {
        // A table that fails here has just been dropped.
        let stats = |table: &Arc<TableHandle>| Some((table.name().to_owned(), self.table_stats(table).ok()?));
        let tables: BTreeMap<_, _> = self.tables().all().iter().filter_map(stats).collect();
        let own = json!({
            "threads": self.exec().workers.threads(),
            "kernels": self.exec().kernels.name(),
            "memory": self.db.resources().budget().limit(),
            "rows": tables.values().map(|table| table.rows).sum::<u64>(),
            "bytes": tables.values().map(|table| table.bytes).sum::<u64>(),
            "background_error": self.background.error(),
            "tables": tables,
        });
        let directory = json!(self.directory.as_ref().map(|directory| directory.stats()));
        let counts = |table: &Arc<TableHandle>| {
            Some((
                table.name().to_owned(),
                json!(Table::of(table).data().ok()?.read().unwrap().hit_counts()?),
            ))
        };
        let curves = JsonObject::from_iter(self.tables().all().iter().filter_map(counts));
        let traced = json!((!curves.is_empty()).then(|| json!({"hit_curves": curves})));
        Ok([own, directory, traced].iter().filter_map(Value::as_object).flat_map(JsonObject::clone).collect())
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        if self.is_tiered() {
            self.background.hints().settle(&parts);
        }
        let _call = self.db.begin_call();
        read_rows(self.exec(), self.db.evictor(), parts)
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        let _call = self.db.begin_call();
        mark_found(Table::of(table), keys, found)
    }

    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        self.background.prefetch(&self.db, table, keys)
    }

    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>> {
        let order = Some(table.salt() as u16);
        if from.order.is_some() && from.order != order {
            bail!(Unavailable, "table {:?} was reopened during the scan; start again", table.name());
        }
        let (_call, data) = (self.db.begin_call(), Table::of(table).data()?);
        let end = data.read().unwrap().keys_from(from.at, keys)?;
        Ok(end.map(|at| Cursor { at, order, ..from }))
    }

    fn changes(
        &self,
        tables: &[(&TableHandle, &[ChangePosition])],
        lists_keys: bool,
    ) -> Result<Vec<Changes>> {
        let (_call, mut room) = (self.db.begin_call(), if lists_keys { MAX_CHANGED_KEYS } else { 0 });
        let of_table = |&(table, from): &(&TableHandle, &[ChangePosition])| {
            let changes = Table::of(table).data()?.read().unwrap().recent_changes().since(from, room);
            room -= changes.keys.as_ref().map_or(0, Vec::len);
            Ok(changes)
        };
        tables.iter().map(of_table).collect()
    }

    fn check_writable(&self) -> Result<()> {
        self.db.check_writable()
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        self.committer.apply(mutation)
    }

    fn close(&self, saves: bool) -> Result<()> {
        self.tables().set_closed(true);
        let maintenance = self.db.maintenance().lock().unwrap();
        drop(self.db.pause_calls());
        if let Some(directory) = self.directory.as_ref().filter(|_| saves && self.check_writable().is_ok()) {
            directory.save_to_close().inspect_err(|_| self.tables().set_closed(false))?;
        }
        let (paused, tables) = (self.db.pause_calls(), self.tables().all());
        self.tables().close();
        tables.iter().for_each(|table| Table::of(table).free());
        self.directory.iter().for_each(|directory| directory.close());
        drop((paused, maintenance));
        self.background.stop();
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Ok(self.directory()?)
    }
}
