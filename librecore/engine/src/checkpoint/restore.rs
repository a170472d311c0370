//! Making a store equal to a checkpoint: at opening, at a rollback, and as a reader follows a writer.
//!
//! All three read only the records that a table lacks. They are read and checked before anything changes, so
//! a damaged checkpoint leaves the store as it was. If the budget has no room to hold a table's change
//! meanwhile, its records are only checked then, and read again once the old table has gone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use recore_common::{Error, Result};

use super::Current;
use crate::accumulate::Gathered;
use crate::home::Contents;
use crate::lifetime::Lifetime;
use crate::memory::{Charge, with_room};
use crate::rows::{Rows, State};
use crate::storage::{Address, Layout, Loaded, Part, SavedTable, Selection};
use crate::threads::on_threads;
use crate::tier::{Entry, Heat};
use crate::{Description, Engine, Table};

/// Threads beyond the store's own, which wait for the disk while those work.
const WAITING_THREADS: usize = 2;

/// Entries go into the cold index this many at a time, so that on SSD each page takes several.
const COLD_BATCH: usize = 128 * 1024;

/// A change of up to this size is held even if the budget has no room for it.
const UNCOUNTED_BYTES: u64 = 256 << 10;

type Records<'a> = [(Address, &'a [u8])];

/// What turns one table into its saved self.
struct Change {
    table: Arc<Table>,
    saved: SavedTable,
    /// The table's own, or new ones that are already filled.
    contents: Contents,
    lifetime: Lifetime,
    gone: Vec<u64>,
    /// The records to come, if they are to be in memory; or else their entries.
    records: Vec<(Vec<Address>, Vec<u8>)>,
    entries: Vec<Entry>,
    /// Whether `contents` are filled only once they have replaced the table's.
    is_deferred: bool,
}

impl Engine {
    /// `commit` runs once all is read, and may still refuse. The caller holds the upkeep.
    pub(super) fn switch_to(&self, loaded: Loaded, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let Loaded { checkpoint, manifest, lease } = loaded;
        manifest.parts().try_for_each(|part| part.segment.check_size(part.records))?;
        // A reader serves on meanwhile. A writer's calls would change what has been worked out.
        let stopped = (!self.home.is_read_only).then(|| self.gate.write().unwrap());
        let mut changes =
            manifest.tables.into_iter().map(|saved| self.compare(saved)).collect::<Result<Vec<_>>>()?;
        let bytes = |(change, wanted): &(Change, Vec<Selection>)| {
            let rows: u64 = wanted.iter().map(|selection| selection.records.len()).sum();
            let held_twice = 1 + u64::from(!change.is_fresh());
            rows * change.contents.read().unwrap().row_bytes() * held_twice
        };
        let all_fit = changes.iter().map(bytes).sum::<u64>() <= self.home.budget.room();
        let held = if all_fit { None } else { Some(self.fit_changes(&mut changes)?) };
        let all: Vec<Contents> = changes.iter().map(|(change, _)| change.contents.clone()).collect();
        for (change, wanted) in &mut changes {
            match change.is_deferred {
                true => self.read_batches(wanted, |_| Ok(()))?,
                false => self.read_wanted(change, wanted, all_fit, &all)?,
            }
        }
        commit()?;

        let _between_calls = stopped.unwrap_or_else(|| self.gate.write().unwrap());
        let tables: BTreeMap<String, Arc<Table>> =
            changes.iter().map(|(change, _)| (change.table.name().into(), change.table.clone())).collect();
        self.replace_tables(tables);
        let mut result = Ok(());
        changes.sort_by_key(|(change, _)| change.is_deferred);
        for (mut change, wanted) in changes {
            let table = change.table.clone();
            let filled = if change.is_deferred {
                table.destroy();
                self.read_wanted(&mut change, &wanted, false, &[])
            } else {
                Ok(())
            };
            if let Err(cause) = filled.and_then(|()| change.apply()) {
                table.set_contents(Err(cause.clone()));
                result = Err(cause);
            }
        }
        // No checkpoint is equal to a partial one but itself, and the store must not open at that.
        self.home.set_changed(checkpoint.is_partial && !self.home.is_read_only);
        let _lease = self.home.is_read_only.then_some(lease);
        *self.current.lock().unwrap() = Current { checkpoint: result.is_ok().then_some(checkpoint), _lease };
        drop(held);
        _ = self.make_room();
        result
    }

    fn replace_tables(&self, tables: BTreeMap<String, Arc<Table>>) {
        let old = std::mem::replace(&mut *self.tables.write().unwrap(), tables.clone());
        let mut retired = self.retired.lock().unwrap();
        let is_listed =
            |table: &Arc<Table>| tables.get(table.name()).is_some_and(|it| Arc::ptr_eq(it, table));
        retired.retain(|table| table.upgrade().is_some_and(|table| !is_listed(&table)));
        for table in old.values().filter(|table| !is_listed(table)) {
            match tables.contains_key(table.name()) {
                true => table.destroy_as("was dropped, and another has its name; get that from the store"),
                false => table.destroy(),
            }
            retired.extend(self.home.is_read_only.then(|| Arc::downgrade(table)));
        }
    }

    /// Defers the changes that the budget has no room to hold, and takes rows out of memory for the others.
    fn fit_changes(&self, changes: &mut [(Change, Vec<Selection>)]) -> Result<Charge> {
        let index = |contents: &Contents| contents.read().unwrap().cold.charged_bytes();
        let final_index =
            |it: &Change| it.contents.read().unwrap().cold.charge_for(it.saved.rows.live_count());
        let limit = self.home.budget.limit().unwrap_or(u64::MAX).saturating_sub(self.home.counters.used());
        let mut room = limit.saturating_sub(self.table_contents().iter().map(index).sum());
        let (mut held, is_opening) = (0, self.tables().is_empty());
        for (change, wanted) in changes.iter_mut() {
            let entries: u64 = wanted.iter().map(|selection| selection.records.len()).sum();
            let lists = entries * size_of::<Entry>() as u64 + size_of_val(&change.gone[..]) as u64;
            let lists = if change.is_fresh() { 0 } else { lists };
            let needed = lists + final_index(change).saturating_sub(index(&change.contents));
            if needed <= room.max(UNCOUNTED_BYTES) || is_opening {
                (room, held) = (room.saturating_sub(needed), held + lists);
                change.entries = with_room(if lists > 0 { entries as usize } else { 0 })?;
                continue;
            }
            change.contents = self.home.new_contents(change.saved.description.shape(), change.table.salt)?;
            (change.gone, change.is_deferred) = (Vec::new(), true);
            *wanted = change.saved.rows.parts().map(Part::live).collect();
        }
        if changes.iter().any(|(change, _)| change.is_deferred) {
            self.home.check_index_bytes(changes.iter().map(|(change, _)| final_index(change)).sum())?;
        }
        let mut charge = Charge::new(self.home.budget.clone());
        charge.set(held);
        _ = self.make_room();
        Ok(charge)
    }

    /// The table whose handles go on as this one's. A reader's follow its name, if the rows are as wide.
    fn successor(&self, description: &Description) -> Option<Arc<Table>> {
        let retired: Vec<_> = self.retired.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        self.table(&description.name).into_iter().chain(retired).find(|table| {
            (table.name(), table.width()) == (&description.name, description.width)
                && (self.home.is_read_only || table.schema().is_of_same_table(&description.schema))
        })
    }

    /// Works out which rows must go, and which records must be read.
    fn compare(&self, saved: SavedTable) -> Result<(Change, Vec<Selection>)> {
        let description = &saved.description;
        let table = self.successor(description).map_or_else(|| Table::new(description, &self.home), Ok)?;
        let mut wanted: BTreeMap<u32, Selection> =
            saved.rows.parts().map(|it| (it.segment.number, it.live())).collect();
        let (contents, gone) =
            match table.contents().ok().filter(|it| it.read().unwrap().has_most_of(&saved.rows)) {
                Some(contents) => {
                    let gone = contents.read().unwrap().subtract_from(&saved.rows, &mut wanted)?;
                    (contents, gone)
                }
                None => (self.home.new_contents(description.shape(), table.salt)?, Vec::new()),
            };
        let mut lifetime = Lifetime::new(&description.schema.settings, &self.home);
        if let Some(admission) = lifetime.admission.as_mut().filter(|_| !self.home.is_read_only) {
            admission.load(&saved.counters)?;
        }
        let (records, entries) = (Vec::new(), Vec::new());
        let change = Change { table, saved, contents, lifetime, gone, records, entries, is_deferred: false };
        Ok((change, wanted.into_values().collect()))
    }

    /// Straight into contents that no call can see yet, or else into the change.
    fn read_wanted(
        &self,
        change: &mut Change,
        wanted: &[Selection],
        into_memory: bool,
        all: &[Contents],
    ) -> Result<()> {
        let (is_fresh, contents, shape) =
            (change.is_fresh(), &change.contents, change.saved.description.shape());
        if is_fresh {
            contents.read().unwrap().log.layouts().now = change.saved.rows.clone();
        }
        let (records, entries) = (Mutex::new(&mut change.records), Mutex::new(&mut change.entries));
        let take = |batch: &Records| {
            if into_memory && is_fresh {
                return contents.read().unwrap().load(batch);
            }
            if into_memory {
                let mut bytes = with_room(batch.len() * shape.content_bytes())?;
                batch.iter().for_each(|(_, content)| bytes.extend_from_slice(content));
                records.lock().unwrap().push((batch.iter().map(|record| record.0).collect(), bytes));
                return Ok(());
            }
            let mut entries = entries.lock().unwrap();
            entries.try_reserve(batch.len())?;
            entries.extend(batch.iter().map(|&(address, content)| {
                let record = shape.parse(content);
                Entry { key: record.key, address, heat: Heat::UNUSED, ages: record.ages }
            }));
            if is_fresh && (entries.len() >= COLD_BATCH || !self.home.index_on_ssd) {
                contents.write().unwrap().load_cold(&entries)?;
                entries.clear();
                self.home.check_index_fits(all)?;
                _ = self.make_room();
            }
            Ok(())
        };
        self.read_batches(wanted, take)?;
        if is_fresh {
            contents.write().unwrap().load_cold(&std::mem::take(&mut change.entries))?;
        }
        self.home.check_index_fits(all)
    }

    fn read_batches(&self, wanted: &[Selection], take: impl Fn(&Records) -> Result<()> + Sync) -> Result<()> {
        let batches: Vec<_> =
            wanted.iter().flat_map(|it| it.batches().map(move |batch| (it, batch))).collect();
        let threads = batches.len().min(self.threads() + WAITING_THREADS);
        let batches = Mutex::new(batches.into_iter());
        on_threads(threads, || {
            let mut own = std::iter::from_fn(|| batches.lock().unwrap().next());
            let result = own.try_for_each(|(selection, batch)| selection.read(batch, &take));
            result.inspect_err(|_| own.for_each(drop))
        })
    }
}

impl Change {
    fn is_fresh(&self) -> bool {
        !self.table.contents().is_ok_and(|contents| Arc::ptr_eq(&contents, &self.contents))
    }

    /// It can fail only for want of memory, or if the index is on a disk that fails.
    fn apply(self) -> Result<()> {
        let Self { table, saved, contents, lifetime, gone, records, mut entries, .. } = self;
        *table.gathered.lock().unwrap() = Gathered::default();
        *table.lock_lifetime() = lifetime;
        table.set_schema(saved.description.schema)?;
        table.set_counts(&saved.description);
        table.set_contents(Ok(contents.clone()));

        let mut rows = contents.write().unwrap();
        entries.chunks_mut(COLD_BATCH).try_for_each(|entries| rows.pass_on_heat(entries))?;
        gone.chunks(COLD_BATCH).try_for_each(|keys| rows.delete(keys, |_, _| true, &mut 0))?;
        rows.log.end_segments();
        rows.log.layouts().now = saved.rows;
        for (addresses, bytes) in records {
            rows.load(
                &addresses.into_iter().zip(bytes.chunks(rows.shape.content_bytes())).collect::<Vec<_>>(),
            )?;
        }
        entries.chunks(COLD_BATCH).try_for_each(|entries| rows.load_cold(entries))
    }
}

impl Rows {
    /// If not, filling new contents takes little more memory than holding the change, and stops no call.
    fn has_most_of(&self, target: &Layout) -> bool {
        let now = self.log.layouts().now.clone();
        let shared = |part: &Part| {
            let same = now.part(part.segment.number).filter(|it| it.segment.salt == part.segment.salt)?;
            Some(same.live().records.intersection_len(&part.live().records))
        };
        2 * target.parts().filter_map(shared).sum::<u64>() > target.live_count()
    }

    /// Takes out of `wanted` the records that are these rows already, and returns the keys of the other rows.
    fn subtract_from(&self, target: &Layout, wanted: &mut BTreeMap<u32, Selection>) -> Result<Vec<u64>> {
        let now = self.log.layouts().now.clone();
        let is_shared = |segment: u32| {
            now.part(segment).map(|it| it.segment.salt) == target.part(segment).map(|it| it.segment.salt)
        };
        let shared: Layout = target.parts().filter(|part| is_shared(part.segment.number)).cloned().collect();
        for part in now.parts().filter(|part| is_shared(part.segment.number)) {
            wanted.entry(part.segment.number).and_modify(|it| it.records -= part.live().records);
        }
        let mut gone = Vec::new();
        self.for_each(
            |row| row.state != State::Clean || !shared.is_live(row.address),
            |row| {
                gone.push(row.key);
                if shared.is_live(row.address) {
                    wanted
                        .entry(row.address.segment())
                        .and_modify(|it| _ = it.records.insert(row.address.record()));
                }
            },
        )?;
        Ok(gone)
    }

    /// Gives new entries their keys' heat, so that rows which a switch replaces soon come back into memory.
    fn pass_on_heat(&self, entries: &mut [Entry]) -> Result<()> {
        let keys: Vec<u64> = entries.iter().map(|entry| entry.key).collect();
        self.cold.find(&keys, |at, old| entries[at].heat = old.heat)?;
        for entry in entries {
            self.index.find(entry.key).inspect(|sighting| entry.heat = Heat::load(self.heat(sighting.slot)));
        }
        Ok(())
    }

    fn repeated(&self, key: u64, address: Address) -> Error {
        let segment = self.log.layouts().now.part(address.segment()).map(|part| part.segment.clone());
        segment.expect("its record is live").damaged(format!("is malformed: key {key} has two live records"))
    }

    /// Brings records of keys that have no row into memory.
    #[allow(unsafe_code)]
    fn load(&self, records: &Records) -> Result<()> {
        // SAFETY: this module loads only into contents that no table has yet, or that it has locked for itself.
        let repeated = unsafe { self.load_unseen(records) }?.map(|at| records[at]);
        repeated
            .map_or(Ok(()), |(address, content)| Err(self.repeated(self.shape.parse(content).key, address)))
    }

    /// Notes the records of keys that have no row.
    fn load_cold(&mut self, entries: &[Entry]) -> Result<()> {
        let (keys, mut repeated): (Vec<u64>, _) = (entries.iter().map(|entry| entry.key).collect(), None);
        self.cold.change(&keys, |at, old| {
            repeated = repeated.or(old.map(|_| entries[at]));
            Some(entries[at])
        })?;
        self.count_cold(entries.len() as u64);
        self.cold.check_written()?;
        repeated.map_or(Ok(()), |entry| Err(self.repeated(entry.key, entry.address)))
    }
}
