//! A store's calls, as a follower answers them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Error, Result, bail, error};
use serde_json::json;

use super::Follower;
use crate::backend::{Backend, ChangePosition, Changes, Checkpoints, Cursor, JsonObject};
use crate::batch::{Applied, Exec, Lookup, Mutation, TableHandle, TableMap};
use crate::schema::{Description, TableStats};
use crate::serving::{apply_to_copy, check_copy_writable};
use crate::storage::{Catalog, Checkpoint, CheckpointReader, Disk, Label};

/// The stats of a directory that say something of a spill directory.
const OF_ENGINE: [&str; 9] =
    ["threads", "kernels", "memory", "rows", "bytes", "background_error", "disk_bytes", "hits", "misses"];

fn no_checkpoints() -> Error {
    error!(InvalidArgument, "a follower has no checkpoints; open its source read-only, or connect to it")
}

impl Backend for Follower {
    fn tables(&self) -> &TableMap {
        &self.0.published
    }

    fn exec(&self) -> &Exec {
        self.0.engine.exec()
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        Ok(self.tables().get(name))
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        self.0.engine.describe(table)
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        table.check_alive().and_then(|()| self.0.engine.table_stats(table))
    }

    fn stats(&self) -> Result<JsonObject> {
        let mut stats = self.0.engine.stats()?;
        let mut tables = stats.remove("tables").unwrap_or_default();
        tables
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|name, _| self.tables().get(name).is_some()));
        stats.retain(|name, _| OF_ENGINE.contains(&name.as_str()));
        let own = [("tables", tables), ("read_only", json!(true)), ("follower", self.0.stats())];
        stats.extend(own.map(|(name, value)| (name.into(), value)));
        Ok(stats)
    }

    /// A table that was dropped meanwhile has been emptied, which must not pass for rows.
    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        let tables = Vec::from_iter(parts.iter().map(|part| part.table.clone()));
        self.0.engine.lookup(parts).and_then(|()| tables.iter().try_for_each(|table| table.check_alive()))
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        self.0.engine.contains(table, keys, found).and_then(|()| table.check_alive())
    }

    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        self.0.engine.prefetch(table, keys)
    }

    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>> {
        table.check_alive().and_then(|()| self.0.list_keys(table, from, keys))
    }

    fn changes(
        &self,
        tables: &[(&TableHandle, &[ChangePosition])],
        lists_keys: bool,
    ) -> Result<Vec<Changes>> {
        self.0.engine.changes(tables, lists_keys)
    }

    fn check_writable(&self) -> Result<()> {
        check_copy_writable("follower")
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        apply_to_copy("follower", mutation, |name| self.tables().get(name).zip(self.0.source_of(name)))
    }

    fn close(&self, _saves: bool) -> Result<()> {
        self.0.close();
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Ok(self)
    }
}

impl Checkpoints for Follower {
    fn check_can_take(&self) -> Result<()> {
        Err(no_checkpoints())
    }

    fn take(&self, _: Label, _: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        Err(no_checkpoints())
    }

    fn catalog(&self) -> Result<Catalog> {
        Err(no_checkpoints())
    }

    fn current(&self) -> Result<Option<Checkpoint>> {
        Ok(self.0.checkpoint())
    }

    fn roll_back(&self, _: &str) -> Result<()> {
        Err(no_checkpoints())
    }

    /// Waits until it has all that the source has now. Says whether it has changed since the last call.
    fn refresh(&self) -> Result<bool> {
        // Longer than the source's own wait for a server, whose error says more.
        let patience = self.0.timeout + Duration::from_secs(1);
        if !self.0.wait_until_current(Instant::now(), patience)? {
            bail!(
                Deadline,
                "the follower got no change for {patience:?}: a server is silent, or the directory's writer has \
                 stopped or cannot save"
            );
        }
        Ok(self.0.take_has_changed())
    }

    fn remove(&self, _: &str) -> Result<()> {
        Err(no_checkpoints())
    }

    fn open(&self, _: Option<&str>) -> Result<CheckpointReader> {
        Err(no_checkpoints())
    }

    fn copy(&self, _: Option<&str>, _: Arc<dyn Disk>) -> Result<()> {
        Err(no_checkpoints())
    }

    fn compact(&self) -> Result<()> {
        Err(no_checkpoints())
    }
}
