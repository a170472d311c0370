//! Making a store equal to a checkpoint: at opening, at a rollback, and as a reader follows a writer.
//!
//! All three read only the records that a table lacks. They are read and checked before anything changes, so
//! a damaged checkpoint leaves the store as it was. If the budget has no room to hold a table's change
//! meanwhile, its records are only checked then, and read again once the old table has gone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use recore_common::Result;

use super::Db;
use crate::batch::TableHandle;
use crate::cold::ColdEntry;
use crate::memtable::Frequency;
use crate::schema::{Address, Description};
use crate::storage::{OpenCheckpoint, SavedTable, SegmentMeta, Selection, VersionSet};
use crate::table::{COLD_BATCH, Retention, RowDiff, SharedData, Table, adapt_dense};
use crate::util::{Charge, on_threads, try_with_capacity};

/// Threads beyond the store's own, which wait for the disk while those work.
const WAITING_THREADS: usize = 2;

/// A change of up to this size is held even if the budget has no room for it.
const UNCOUNTED_BYTES: u64 = 256 << 10;

pub struct Restorer {
    db: Arc<Db>,
    versions: Arc<VersionSet>,
    /// A reader's tables that a checkpoint lacked, whose handles work again if a later one has them.
    retired: Mutex<Vec<Weak<TableHandle>>>,
}

/// What turns one table into its saved self.
struct TableDiff {
    table: Arc<TableHandle>,
    saved: SavedTable,
    /// The table's own, or new ones that are already filled.
    data: SharedData,
    retention: Retention,
    rows: RowDiff,
    /// Whether `data` are filled only once they have replaced the table's.
    is_deferred: bool,
}

impl Restorer {
    pub fn new(db: Arc<Db>, versions: Arc<VersionSet>) -> Self {
        Self { db, versions, retired: Mutex::default() }
    }

    /// `commit` runs once all is read, and may still refuse. The caller holds the maintenance lock.
    pub fn switch_to(&self, loaded: OpenCheckpoint, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let OpenCheckpoint { checkpoint, manifest, lease } = loaded;
        manifest.segments().try_for_each(|meta| meta.segment.check_size(meta.records))?;
        // A reader serves on meanwhile. A writer's calls would change what has been worked out.
        let stopped = (!self.db.resources().is_read_only()).then(|| self.db.pause_calls());
        let mut diffs =
            manifest.tables.into_iter().map(|saved| self.compare(saved)).collect::<Result<Vec<_>>>()?;
        let bytes = |(diff, wanted): &(TableDiff, Vec<Selection>)| {
            let rows: u64 = wanted.iter().map(|selection| selection.records.len()).sum();
            let held_twice = 1 + u64::from(!diff.is_fresh());
            rows * diff.data.read().unwrap().mem().row_bytes() * held_twice
        };
        let all_fit = diffs.iter().map(bytes).sum::<u64>() <= self.db.resources().budget().available();
        let held = if all_fit { None } else { Some(self.fit_diffs(&mut diffs)?) };
        let all: Vec<SharedData> = diffs.iter().map(|(diff, _)| diff.data.clone()).collect();
        for (diff, wanted) in &mut diffs {
            match diff.is_deferred {
                true => self.read_batches(wanted, |_| Ok(()))?,
                false => self.read_wanted(diff, wanted, all_fit, &all)?,
            }
        }
        commit()?;

        let _paused = stopped.unwrap_or_else(|| self.db.pause_calls());
        self.replace_tables(diffs.iter().map(|(diff, _)| diff.table.clone()));
        let mut result = Ok(());
        diffs.sort_by_key(|(diff, _)| diff.is_deferred);
        for (mut diff, wanted) in diffs {
            let table = diff.table.clone();
            let filled = if diff.is_deferred {
                table.invalidate("dropped");
                Table::of(&table).free();
                self.read_wanted(&mut diff, &wanted, false, &[])
            } else {
                Ok(())
            };
            if let Err(cause) = filled.and_then(|()| diff.apply()) {
                table.set_failure(Some(cause.clone()));
                Table::of(&table).free();
                result = Err(cause);
            }
        }
        // No checkpoint is equal to a partial one but itself, and the store must not open at that.
        self.db.set_changed(checkpoint.is_partial && !self.db.resources().is_read_only());
        self.versions.set_current(
            result.is_ok().then_some(checkpoint),
            self.db.resources().is_read_only().then_some(lease),
        );
        drop(held);
        _ = self.db.evictor().evict_to_budget();
        result
    }

    fn replace_tables(&self, tables: impl Iterator<Item = Arc<TableHandle>>) {
        let (map, mut retired) = (self.db.tables(), self.retired.lock().unwrap());
        let old = map.replace(tables);
        let is_listed =
            |table: &Arc<TableHandle>| map.get(table.name()).is_some_and(|it| Arc::ptr_eq(&it, table));
        retired.retain(|table| table.upgrade().is_some_and(|table| !is_listed(&table)));
        for table in old.iter().filter(|table| !is_listed(table)) {
            let is_replaced = map.get(table.name()).is_some();
            table.invalidate(if is_replaced {
                "dropped, and another has its name; get that from the store"
            } else {
                "dropped"
            });
            Table::of(table).free();
            retired.extend(self.db.resources().is_read_only().then(|| Arc::downgrade(table)));
        }
    }

    /// Defers the changes that the budget has no room to hold, and takes rows out of memory for the others.
    fn fit_diffs(&self, diffs: &mut [(TableDiff, Vec<Selection>)]) -> Result<Charge> {
        let index = |data: &SharedData| data.read().unwrap().cold().charged_bytes();
        let final_index =
            |it: &TableDiff| it.data.read().unwrap().cold().charge_for(it.saved.rows.live_count());
        let resources = self.db.resources();
        let limit = resources.budget().limit().unwrap_or(u64::MAX).saturating_sub(resources.counter_bytes());
        let mut room = limit.saturating_sub(self.db.all_data().iter().map(index).sum());
        let (mut held, is_opening) = (0, self.db.tables().all().is_empty());
        for (diff, wanted) in diffs.iter_mut() {
            let entries: u64 = wanted.iter().map(|selection| selection.records.len()).sum();
            let lists = entries * size_of::<ColdEntry>() as u64 + size_of_val(&diff.rows.gone[..]) as u64;
            let lists = if diff.is_fresh() { 0 } else { lists };
            let needed = lists + final_index(diff).saturating_sub(index(&diff.data));
            if needed <= room.max(UNCOUNTED_BYTES) || is_opening {
                (room, held) = (room.saturating_sub(needed), held + lists);
                diff.rows.entries = try_with_capacity(if lists > 0 { entries as usize } else { 0 })?;
                continue;
            }
            diff.data = self.db.evictor().new_data(diff.saved.description.layout(), diff.table.salt())?;
            (diff.rows.gone, diff.is_deferred) = (Vec::new(), true);
            *wanted = diff.saved.rows.segments().map(SegmentMeta::live).collect();
        }
        if diffs.iter().any(|(diff, _)| diff.is_deferred) {
            self.db.evictor().check_index_bytes(diffs.iter().map(|(diff, _)| final_index(diff)).sum())?;
        }
        let mut charge = self.db.resources().charge();
        charge.set(held);
        _ = self.db.evictor().evict_and_wait();
        Ok(charge)
    }

    /// The table whose handles go on as this one's. A reader's follow its name, if the rows are as wide.
    fn successor(&self, description: &Description) -> Option<Arc<TableHandle>> {
        let retired: Vec<_> = self.retired.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        self.db.tables().get(&description.name).into_iter().chain(retired).find(|table| {
            (table.name(), table.width()) == (&description.name, description.width)
                && (self.db.resources().is_read_only()
                    || table.schema().is_of_same_table(&description.schema))
        })
    }

    /// Works out which rows must go, and which records must be read.
    fn compare(&self, saved: SavedTable) -> Result<(TableDiff, Vec<Selection>)> {
        let description = &saved.description;
        let table =
            self.successor(description).map_or_else(|| Table::create(description, self.db.evictor()), Ok)?;
        let mut wanted: BTreeMap<u32, Selection> =
            saved.rows.segments().map(|it| (it.segment.number(), it.live())).collect();
        let (data, gone) =
            match Table::of(&table).data().ok().filter(|it| it.read().unwrap().has_most_of(&saved.rows)) {
                Some(data) => {
                    let gone = data.read().unwrap().subtract_from(&saved.rows, &mut wanted)?;
                    (data, gone)
                }
                None => (self.db.evictor().new_data(description.layout(), table.salt())?, Vec::new()),
            };
        let mut retention = Retention::new(description, self.db.resources());
        if let Some(admission) = retention.admission().filter(|_| !self.db.resources().is_read_only()) {
            admission.load(&saved.counters)?;
        }
        let rows = RowDiff { gone, ..RowDiff::default() };
        let diff = TableDiff { table, saved, data, retention, rows, is_deferred: false };
        Ok((diff, wanted.into_values().collect()))
    }

    /// Straight into data that no call can see yet, or else into the change.
    #[allow(unsafe_code)]
    fn read_wanted(
        &self,
        diff: &mut TableDiff,
        wanted: &[Selection],
        into_memory: bool,
        all: &[SharedData],
    ) -> Result<()> {
        let (is_fresh, data, layout) = (diff.is_fresh(), &diff.data, diff.saved.description.layout());
        if is_fresh {
            data.read().unwrap().log().sets().now = diff.saved.rows.clone();
            expect_dense_rows(diff, wanted)?;
        }
        let (records, entries) = (Mutex::new(&mut diff.rows.records), Mutex::new(&mut diff.rows.entries));
        let take = |batch: &[(Address, &[u8])]| {
            if into_memory && is_fresh {
                // SAFETY: no table has fresh data yet, so no call can reach it.
                return unsafe { data.read().unwrap().load(batch) };
            }
            if into_memory {
                let mut bytes = try_with_capacity(batch.len() * layout.content_bytes())?;
                batch.iter().for_each(|(_, content)| bytes.extend_from_slice(content));
                records.lock().unwrap().push((batch.iter().map(|record| record.0).collect(), bytes));
                return Ok(());
            }
            let mut entries = entries.lock().unwrap();
            entries.try_reserve(batch.len())?;
            entries.extend(batch.iter().map(|&(address, content)| {
                let record = layout.parse(content);
                ColdEntry { key: record.key, address, frequency: Frequency::UNUSED, stamps: record.stamps }
            }));
            if is_fresh && (entries.len() >= COLD_BATCH || !self.db.resources().is_index_on_ssd()) {
                data.write().unwrap().load_cold(&entries)?;
                entries.clear();
                self.db.evictor().check_index_fits(all)?;
                _ = self.db.evictor().evict_to_budget();
            }
            Ok(())
        };
        self.read_batches(wanted, take)?;
        if is_fresh {
            data.write().unwrap().load_cold(&std::mem::take(&mut diff.rows.entries))?;
            // Now, while a reader still serves from its old rows.
            adapt_dense(data, diff.saved.description.schema.dense_keys);
        }
        self.db.evictor().check_index_fits(all)
    }

    fn read_batches(
        &self,
        wanted: &[Selection],
        take: impl Fn(&[(Address, &[u8])]) -> Result<()> + Sync,
    ) -> Result<()> {
        let batches: Vec<_> =
            wanted.iter().flat_map(|it| it.batches().map(move |batch| (it, batch))).collect();
        let threads = batches.len().min(self.db.exec().workers.threads() + WAITING_THREADS);
        let batches = Mutex::new(batches.into_iter());
        on_threads(threads, || {
            let mut own = std::iter::from_fn(|| batches.lock().unwrap().next());
            let result = own.try_for_each(|(selection, batch)| selection.read(batch, &take));
            result.inspect_err(|_| own.for_each(drop))
        })
    }
}

/// Goes by the first batch of records.
fn expect_dense_rows(diff: &TableDiff, wanted: &[Selection]) -> Result<()> {
    let (dense_keys, layout) = (diff.saved.description.schema.dense_keys, diff.saved.description.layout());
    let first = wanted.iter().find_map(|selection| Some((selection, selection.batches().next()?)));
    let Some((selection, batch)) = first.filter(|_| dense_keys > 0) else { return Ok(()) };
    selection.read(batch, |records: &[(Address, &[u8])]| {
        let dense = records.iter().filter(|(_, content)| layout.parse(content).key < dense_keys).count();
        if dense >= records.len() - records.len() / 16 {
            diff.data.write().unwrap().expect_rows(diff.saved.rows.live_count(), dense_keys);
        }
        Ok(())
    })
}

impl TableDiff {
    fn is_fresh(&self) -> bool {
        !Table::of(&self.table).data().is_ok_and(|data| Arc::ptr_eq(&data, &self.data))
    }

    fn apply(self) -> Result<()> {
        Table::of(&self.table).restore(&self.saved.description, self.retention, self.data.clone())?;
        self.data.write().unwrap().apply(self.rows, self.saved.rows)?;
        adapt_dense(&self.data, self.saved.description.schema.dense_keys);
        Ok(())
    }
}
