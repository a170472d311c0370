//! A store whose rows are in this process.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Result, Workers};
use serde::Serialize;
use serde_json::{Map, Value};

use super::background::Background;
use super::{Backend, Options};
use crate::{
    Checkpoint, Description, DirectoryStats, Disk, Engine, Gradients, Label, Lookup, Position, Scanned,
    Schema, Table, TableStats, Write,
};

/// An engine, with the threads that look after it.
pub struct Embedded {
    engine: Arc<Engine>,
    background: Background,
}

#[derive(Serialize)]
struct Stats {
    threads: usize,
    kernels: &'static str,
    memory: Option<u64>,
    rows: u64,
    bytes: u64,
    #[serde(flatten)]
    directory: Option<DirectoryStats>,
    background_error: Option<String>,
    tables: BTreeMap<String, TableStats>,
}

impl Embedded {
    /// `workers` are as many as the options ask for.
    pub fn open(options: &Options, workers: Arc<Workers>) -> Result<Self> {
        let follow = options.follow()?;
        let engine = Arc::new(options.engine(workers)?);
        Ok(Self { background: Background::start(&engine, follow, options.checkpoint.is_some())?, engine })
    }
}

impl Scanned for Embedded {
    fn look(&self, parts: Vec<Lookup>) -> Result<()> {
        self.engine.look(parts)
    }

    fn list_keys(&self, table: &Table, from: Position, keys: &mut Vec<u64>) -> Result<Option<Position>> {
        self.engine.list_keys(table, from, keys)
    }
}

impl Backend for Embedded {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn stats(&self) -> Result<Map<String, Value>> {
        let engine = &self.engine;
        // A table that fails here has just been dropped.
        let stats = |table: &Arc<Table>| Some((table.name().into(), table.stats().ok()?));
        let tables: BTreeMap<String, _> = engine.tables().iter().filter_map(stats).collect();
        let stats = Stats {
            threads: engine.threads(),
            kernels: engine.kernels().name(),
            memory: engine.memory(),
            rows: tables.values().map(|table| table.rows).sum(),
            bytes: tables.values().map(|table| table.bytes).sum(),
            directory: engine.directory_stats(),
            background_error: self.background.error(),
            tables,
        };
        Ok(serde_json::to_value(stats).and_then(serde_json::from_value).expect("they are an object"))
    }

    fn check_writable(&self) -> Result<()> {
        self.engine.check_writable()
    }

    fn check_finished(&self) -> Result<()> {
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn close(&self, saves: bool) -> Result<()> {
        self.engine.close(saves).map(|()| self.background.stop())
    }

    fn create_table(&self, name: &str, width: usize, schema: Schema, exist_ok: bool) -> Result<Arc<Table>> {
        self.engine.create_table(name, width, schema, exist_ok)
    }

    fn table(&self, name: &str) -> Result<Option<Arc<Table>>> {
        Ok(self.engine.table(name))
    }

    fn drop_table(&self, name: &str) -> Result<bool> {
        self.engine.drop_table(name)
    }

    fn configure(&self, table: &Table, edit: &dyn Fn(Schema) -> Result<Schema>) -> Result<()> {
        self.engine.configure(table, edit)
    }

    fn describe(&self, table: &Table) -> Result<Description> {
        Ok(table.describe())
    }

    fn table_stats(&self, table: &Table) -> Result<TableStats> {
        table.stats()
    }

    fn row_count(&self, table: &Table) -> Result<u64> {
        table.row_count()
    }

    fn steps(&self, table: &Table) -> Result<u64> {
        Ok(table.steps())
    }

    fn set_steps(&self, table: &Table, steps: u64) -> Result<()> {
        self.engine.set_steps(table, steps)
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.engine.lookup(parts)
    }

    fn contains(&self, table: &Table, keys: &[u64], found: &mut [u8]) -> Result<()> {
        self.engine.contains(table, keys, found)
    }

    fn prefetch(&self, table: &Arc<Table>, keys: &[u64]) -> Result<()> {
        match self.engine.is_tiered() {
            true => self.background.prefetch(table, keys),
            false => self.engine.prefetch(table, keys),
        }
    }

    fn write(&self, parts: Vec<Write>) -> Result<()> {
        self.engine.write(parts)
    }

    fn update(&self, parts: Vec<Gradients>) -> Result<()> {
        self.engine.update(parts)
    }

    fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        self.engine.accumulate(parts)
    }

    fn step(&self, tables: &[Arc<Table>], keeps: bool) -> Result<()> {
        self.engine.step(tables, keeps)
    }

    fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64> {
        self.engine.gradient_norm(tables, order)
    }

    fn delete(&self, table: &Table, keys: &[u64]) -> Result<u64> {
        self.engine.delete(table, keys)
    }

    fn clear(&self, table: &Table) -> Result<()> {
        self.engine.clear(table)
    }

    fn check_can_checkpoint(&self) -> Result<()> {
        self.engine.check_can_checkpoint()
    }

    fn checkpoint(&self, label: Label, begun: &mut dyn FnMut(Checkpoint)) -> Result<()> {
        self.engine.checkpoint(label, begun).map(drop)
    }

    fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        Ok(self.engine.catalog()?.checkpoints)
    }

    fn current_checkpoint(&self) -> Result<Option<Checkpoint>> {
        Ok(self.engine.current_checkpoint())
    }

    fn roll_back(&self, which: &str) -> Result<()> {
        self.background.switch(true, || self.engine.roll_back(which))
    }

    fn refresh(&self) -> Result<bool> {
        self.background.switch(false, || self.engine.refresh())
    }

    fn drop_checkpoint(&self, which: &str) -> Result<()> {
        self.engine.drop_checkpoint(which)
    }

    fn copy_checkpoint(&self, which: Option<&str>, disk: Arc<dyn Disk>) -> Result<()> {
        self.engine.snapshot(which)?.copy_to(disk)
    }

    fn compact(&self) -> Result<()> {
        self.engine.compact()
    }
}
