//! A store: named tables, and the order of the calls on them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use recore_engine::{self as engine, Engine, Error, Result, Settings, TableStats, require};
use serde::Serialize;

use crate::call::Call;
use crate::options::Options;
use crate::queue::{Future, Queue};
use crate::registry;

pub struct Store {
    name: String,
    engine: Arc<Engine>,
    tables: RwLock<BTreeMap<String, Arc<engine::Table>>>,
    queue: Queue,
    closed: AtomicBool,
}

/// A table, which keeps its store open.
#[derive(Clone)]
pub struct Table {
    pub store: Arc<Store>,
    pub local: Arc<engine::Table>,
}

#[derive(Serialize)]
pub struct StoreStats {
    name: String,
    threads: usize,
    kernels: &'static str,
    memory: Option<u64>,
    rows: u64,
    bytes: u64,
    tables: BTreeMap<String, TableStats>,
}

impl Store {
    pub fn open(options: Options) -> Result<Arc<Self>> {
        let store = Arc::new(Self {
            engine: Arc::new(options.engine()?),
            name: options.name.unwrap_or_else(registry::fresh_name),
            tables: RwLock::default(),
            queue: Queue::default(),
            closed: AtomicBool::new(false),
        });
        require!(
            !store.name.is_empty() && !store.name.contains('\0'),
            "a store's name must not be empty or hold NUL"
        );
        registry::add(&store)?;
        Ok(store)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn check_open(&self) -> Result<()> {
        if self.closed.load(Relaxed) {
            return Err(Error::Closed(format!("store {:?} is closed", self.name)));
        }
        Ok(())
    }

    /// Every call that reads or changes rows comes through here, after the asynchronous ones before it.
    pub fn enter(&self) -> Result<&Engine> {
        self.queue.drain();
        self.check_open().map(|()| &*self.engine)
    }

    pub fn run(&self, call: Call) -> Result<()> {
        call.run(self.enter()?)
    }

    pub fn start(&self, call: Call<'_, 'static>) -> Result<Arc<Future>> {
        self.check_open()?;
        let (call, engine) = (call.into_owned()?, self.engine.clone());
        self.queue.submit(move || call.run(&engine))
    }

    pub fn flush(&self) -> Result<()> {
        self.check_open()?;
        self.queue.flush()
    }

    /// Finishes the asynchronous calls and frees the tables. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        if self.closed.swap(true, Relaxed) {
            return Ok(());
        }
        registry::remove(&self.name);
        let flushed = self.queue.flush();
        std::mem::take(&mut *self.tables.write().unwrap()).values().for_each(|table| table.destroy());
        flushed
    }

    pub fn create_table(
        self: &Arc<Self>,
        name: &str,
        width: usize,
        settings: Settings,
        exist_ok: bool,
    ) -> Result<Table> {
        let new = self.engine.create_table(name, width, settings)?;
        let mut tables = self.tables.write().unwrap();
        self.check_open()?;
        let table = tables.entry(name.into()).or_insert_with(|| new.clone());
        if !exist_ok && !Arc::ptr_eq(table, &new) {
            return Err(Error::AlreadyExists(format!(
                "table {name:?} already exists; pass exist_ok to use it"
            )));
        }
        if (table.width(), table.settings()) != (width, new.settings()) {
            let describe =
                |table: &engine::Table| format!("width {} and {}", table.width(), to_json(table.settings()));
            let (has, asked) = (describe(table), describe(&new));
            return Err(Error::AlreadyExists(format!(
                "table {name:?} already exists with {has}, not {asked}"
            )));
        }
        Ok(Table { store: self.clone(), local: table.clone() })
    }

    pub fn table(self: &Arc<Self>, name: &str) -> Result<Table> {
        self.check_open()?;
        let local = self.tables.read().unwrap().get(name).cloned().ok_or_else(|| self.no_table(name))?;
        Ok(Table { store: self.clone(), local })
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        self.enter()?;
        let table = self.tables.write().unwrap().remove(name);
        table.map(|table| table.destroy()).ok_or_else(|| self.no_table(name))
    }

    fn no_table(&self, name: &str) -> Error {
        Error::NotFound(format!("store {:?} has no table named {name:?}", self.name))
    }

    pub fn stats(&self) -> Result<StoreStats> {
        let engine = self.enter()?;
        let tables = self.tables.read().unwrap();
        let tables = tables.iter().map(|(name, table)| Ok((name.clone(), table.stats()?)));
        let tables = tables.collect::<Result<BTreeMap<_, _>>>()?;
        Ok(StoreStats {
            name: self.name.clone(),
            threads: engine.threads(),
            kernels: engine.kernels().name(),
            memory: engine.memory(),
            rows: tables.values().map(|table| table.rows).sum(),
            bytes: tables.values().map(|table| table.bytes).sum(),
            tables,
        })
    }
}

impl Table {
    /// The table, once the asynchronous calls before this one have run.
    pub fn enter(&self) -> Result<&Arc<engine::Table>> {
        self.store.enter()?;
        self.check_alive()
    }

    /// The table, for calls that need not wait their turn.
    pub fn check_alive(&self) -> Result<&Arc<engine::Table>> {
        self.store.check_open()?;
        self.local.check_alive().map(|()| &self.local)
    }

    pub fn check_same_store(&self, other: &Self) -> Result<()> {
        let names = (self.local.name(), other.local.name());
        require!(
            Arc::ptr_eq(&self.store, &other.store),
            "one call serves one store, but tables {names:?} are in two"
        );
        Ok(())
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("settings and stats have only text keys")
}
