//! An open frozen file, as a store.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use recore_common::streaming::exceeds_cache;
use recore_common::trace::{Layer, Span};
use recore_common::workers::cost;
use recore_common::{Error, Result, error};
use recore_engine::{
    Applied, Backend, ChangePosition, Changes, Checkpoints, Cursor, Description, Exec, Initializer,
    JsonObject, Lookup, Missing, Mutation, TableHandle, TableMap, TableStats, apply_to_copy,
    check_copy_writable, check_mask, schema_of_copy,
};
use serde_json::json;

use crate::contents::{Contents, Stamp};
use crate::gather::ReadTask;
use crate::layout::{Footer, HEADER_BYTES, TRAILER_BYTES, TableEntry};
use crate::table::{NO_SLOT, Table};

const WHAT: &str = "frozen file";

/// The most output rows in one task of a call on several tables, and about the most keys in any.
const TASK_ROWS: usize = 256;
const TASK_KEYS: usize = 4096;

/// How many blocks `verify` checks between two reports.
const VERIFIED_AT_ONCE: usize = 1024;

pub struct FrozenStore {
    exec: Exec,
    handles: TableMap,
    footer: Footer,
    /// `None` once it is closed.
    file: RwLock<Option<OpenFile>>,
}

struct OpenFile {
    contents: Contents,
    tables: BTreeMap<String, Table>,
    /// It tells this file from any other.
    trailer: Vec<u8>,
    /// As it was before any of its bytes were read.
    stamp: Stamp,
}

fn closed() -> Error {
    error!(Closed, "the store is closed")
}

impl OpenFile {
    fn table(&self, handle: &TableHandle) -> &Table {
        &self.tables[handle.name()]
    }
}

impl FrozenStore {
    /// It reads only the file's two ends.
    pub fn open(mut contents: Contents, exec: Exec) -> Result<Self> {
        let (stamp, (footer, limit)) = (contents.stamp()?, Footer::read(&contents)?);
        let mut end = HEADER_BYTES;
        let place =
            |it: &TableEntry| Some((it.source.name.clone(), Table::after(&mut end, limit, footer.salt, it)?));
        let tables = footer.tables.iter().map(place).collect::<Option<_>>().filter(|_| end == limit);
        let tables =
            tables.ok_or_else(|| contents.damaged("is damaged: its size is not that of its tables"))?;
        let handles = TableMap::default();
        for TableEntry { source, dtype, .. } in &footer.tables {
            handles.create(
                &Description { schema: schema_of_copy(source, Some(*dtype)), ..source.clone() },
                false,
            )?;
        }
        let trailer = contents.bytes()[contents.len() - TRAILER_BYTES..].into();
        contents.expect_lookups();
        Ok(Self { exec, handles, footer, file: Some(OpenFile { contents, tables, trailer, stamp }).into() })
    }

    /// Gives what `read` does, unless the file has changed under it.
    fn reading<T>(&self, read: impl FnOnce(&OpenFile) -> Result<T>) -> Result<T> {
        let guard = self.file.read().unwrap();
        let file @ OpenFile { contents, trailer, stamp, .. } = guard.as_ref().ok_or_else(closed)?;
        let result = read(file);
        // A write that began before the file was opened has left no new stamp.
        let has_its_end = contents.bytes().ends_with(trailer);
        if contents.stamp()? == *stamp && has_its_end { result } else { Err(contents.overwritten()) }
    }

    /// Checks every block. `progress` gets how many of how many have been.
    pub fn verify(&self, progress: impl Fn(u64, u64)) -> Result<()> {
        self.reading(|OpenFile { contents, tables, .. }| {
            let sections = || tables.values().flat_map(Table::sections);
            let (blocks, total) =
                (sections().flat_map(|it| (0..it.blocks()).map(move |at| (it, at))), sections());
            let total = total.map(|it| it.blocks() as u64).sum();
            blocks.enumerate().try_for_each(|(done, (section, block))| {
                if done.is_multiple_of(VERIFIED_AT_ONCE) {
                    progress(done as u64, total);
                }
                section.check_block(contents, block)
            })
        })
    }

    fn entry(&self, name: &str) -> Option<&TableEntry> {
        let tables = &self.footer.tables;
        tables.binary_search_by(|it| it.source.name.as_str().cmp(name)).ok().map(|at| &tables[at])
    }

    fn read_parts(&self, file: &OpenFile, parts: &mut [Lookup]) -> Result<()> {
        let Exec { workers, kernels } = &self.exec;
        let total = parts.iter().map(|part| cost(part.keys.ids.len(), part.table.width())).sum();
        let bypasses =
            exceeds_cache(parts.iter().map(|part| 4 * part.keys.rows() * part.table.width()).sum());
        let task_rows =
            if let [lone] = &*parts { lone.keys.rows() / (4 * workers.threads_for(total)) } else { 0 };
        let (mut tasks, mut outputs) = (Vec::new(), Vec::new());
        for Lookup { table, keys, missing, out, .. } in parts {
            let initializer =
                if *missing == Missing::Zeros { Initializer::ZEROS } else { table.initializer() };
            let (table, keys, mut rows, mut found) =
                (file.table(table), &*keys, out.rows.reborrow(), out.found.as_deref_mut());
            for range in keys.split(0..keys.rows(), task_rows.max(TASK_ROWS), TASK_KEYS) {
                let found = found.as_mut().and_then(|found| found.split_off_mut(..range.len()));
                outputs.push((rows.take_rows(range.len()), found));
                tasks.push(ReadTask { table, keys, range, initializer, bypasses });
            }
        }

        let _span = Span::child(Layer::Index, "gather");
        let resolve = |task: &ReadTask| task.resolve(&file.contents, *kernels);
        // All hashed keys are found before any row is touched, which keeps the index's page tables in the cache.
        // Dense keys are resolved faster than they are kept.
        let is_hashed = |task: &ReadTask| task.table.dense_keys == 0;
        let resolved = match tasks.iter().any(is_hashed) {
            true => workers.map(total, tasks.iter().collect(), |task| is_hashed(task).then(|| resolve(task))),
            false => vec![None; tasks.len()],
        };
        let mut runs = Vec::from_iter(tasks.iter().zip(resolved).zip(outputs));
        // All parts' first rows go first: they often lie side by side in one array.
        runs.sort_by_key(|((task, _), _)| task.range.start);
        let results = workers.map(total, runs, |((task, slots), (mut rows, found))| {
            let slots = slots.unwrap_or_else(|| resolve(task))?;
            found.into_iter().for_each(|found| mark(found, &slots));
            task.run(&file.contents, *kernels, &slots, &mut rows);
            Ok(())
        });
        results.into_iter().collect()
    }
}

fn mark(found: &mut [u8], slots: &[u64]) {
    found.iter_mut().zip(slots).for_each(|(found, &slot)| *found = (slot != NO_SLOT).into());
}

impl Backend for FrozenStore {
    fn tables(&self) -> &TableMap {
        &self.handles
    }

    fn exec(&self) -> &Exec {
        &self.exec
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        Ok(self.handles.get(name))
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        Ok(table.describe_without_rows())
    }

    /// Its rows count as cold, since its pages are the kernel's to keep or drop.
    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        let entry = self.entry(table.name()).expect("the table is its own");
        let cold_bytes = entry.sections().iter().map(|(items, count)| items.bytes as u64 * count).sum();
        Ok(TableStats { rows: entry.rows, cold_bytes, ..table.stats_without_rows() })
    }

    fn stats(&self) -> Result<JsonObject> {
        let guard = self.file.read().unwrap();
        let contents = &guard.as_ref().ok_or_else(closed)?.contents;
        let stats = |table: Arc<TableHandle>| Ok((table.name().to_owned(), self.table_stats(&table)?));
        let tables = self.handles.all().into_iter().map(stats).collect::<Result<BTreeMap<_, _>>>()?;
        let stats = json!({
            "threads": self.exec.workers.threads(),
            "kernels": self.exec.kernels.name(),
            "memory": null,
            "rows": tables.values().map(|table| table.rows).sum::<u64>(),
            "bytes": 0,
            "background_error": null,
            "read_only": true,
            "frozen": {"file": contents.name(), "bytes": contents.len(), "checkpoint": self.footer.checkpoint},
            "tables": tables,
        });
        Ok(stats.as_object().cloned().unwrap_or_default())
    }

    fn lookup(&self, mut parts: Vec<Lookup>) -> Result<()> {
        self.reading(|file| self.read_parts(file, &mut parts))
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        check_mask(found, keys.len())?;
        self.reading(|file| {
            keys.chunks(TASK_KEYS).zip(found.chunks_mut(TASK_KEYS)).try_for_each(|(keys, found)| {
                file.table(table)
                    .find(&file.contents, self.exec.kernels, keys)
                    .map(|slots| mark(found, &slots))
            })
        })
    }

    /// Finding the keys might wait for the disk, so it does nothing.
    fn prefetch(&self, _: &Arc<TableHandle>, _: &[u64]) -> Result<()> {
        Ok(())
    }

    fn list_keys(
        &self,
        table: &TableHandle,
        mut from: Cursor,
        keys: &mut Vec<u64>,
    ) -> Result<Option<Cursor>> {
        let (listed, is_last) = self.reading(|file| file.table(table).list(&file.contents, from.at))?;
        keys.extend(listed);
        from.at += 1;
        Ok((!is_last).then_some(from))
    }

    fn changes(&self, tables: &[(&TableHandle, &[ChangePosition])], _: bool) -> Result<Vec<Changes>> {
        Ok(tables
            .iter()
            .map(|_| Changes { end: Vec::new(), count: Some(0), keys: Some(Vec::new()) })
            .collect())
    }

    fn check_writable(&self) -> Result<()> {
        check_copy_writable(WHAT)
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        apply_to_copy(WHAT, mutation, |name| {
            self.handles.get(name).zip(self.entry(name).map(|it| it.source.clone()))
        })
    }

    fn close(&self, _saves: bool) -> Result<()> {
        self.handles.close();
        *self.file.write().unwrap() = None;
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Err(error!(InvalidArgument, "a frozen file has no checkpoints, and never changes; open a newer one"))
    }
}
