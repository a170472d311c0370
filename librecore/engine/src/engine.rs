//! A store's tables, and the gate that all calls on them pass.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, Weak};

use recore_common::{Result, Workers, bail};

use crate::checkpoint::Current;
use crate::home::Home;
use crate::storage::History;
use crate::tier::Standing;
use crate::{Description, Kernels, Place, Schema, Settings, Table};

/// Tables, and what they share: threads, kernels, a memory budget, and perhaps a directory.
///
/// Locks are taken in the order `upkeep`, `gate`, `tables`, a table's own, `evicting`, a table's rows.
pub struct Engine {
    pub(crate) workers: Arc<Workers>,
    pub(crate) kernels: Kernels,
    pub(crate) home: Arc<Home>,
    pub(crate) history: Option<History>,
    /// Whether a server has it, so that it takes no checkpoint by itself.
    pub(crate) is_shard: bool,
    /// Held for a checkpoint, a round of compaction, or a switch to another checkpoint: one at a time.
    pub(crate) upkeep: Mutex<()>,
    /// Calls share it, so whoever has it alone stands between calls.
    pub(crate) gate: RwLock<()>,
    pub(crate) tables: RwLock<BTreeMap<String, Arc<Table>>>,
    pub(crate) evicting: Mutex<()>,
    pub(crate) place: Mutex<Place>,
    pub(crate) current: Mutex<Current>,
    /// Once it is set, the checkpoint that closing takes misses no call that succeeded.
    pub(crate) is_closing: AtomicBool,
    /// Whether a checkpoint is being written, and about the bytes that those since the last compaction wrote.
    pub(crate) is_saving: AtomicBool,
    pub(crate) checkpoint_bytes: AtomicU64,
    /// Whether compaction has fallen so far behind that calls must wait for it.
    pub(crate) is_behind: AtomicBool,
    /// How things stood when compaction last found that it could free nothing.
    pub(crate) futile: Mutex<Option<Standing>>,
    /// A reader's tables that a checkpoint lacked, whose handles work again if a later one has them.
    pub(crate) retired: Mutex<Vec<Weak<Table>>>,
}

impl Engine {
    /// A store in memory. `memory` bounds the bytes of all tables' rows, state and index.
    pub fn new(workers: Arc<Workers>, memory: Option<u64>, kernels: Kernels) -> Self {
        Self::with_home(workers, kernels, Home::new(memory, None, false, false), None)
    }

    pub(crate) fn with_home(
        workers: Arc<Workers>,
        kernels: Kernels,
        home: Home,
        history: Option<History>,
    ) -> Self {
        Self {
            workers,
            kernels,
            home: Arc::new(home),
            history,
            is_shard: false,
            upkeep: Mutex::default(),
            gate: RwLock::default(),
            tables: RwLock::default(),
            evicting: Mutex::default(),
            place: Mutex::new(Place::ALONE),
            current: Mutex::default(),
            is_closing: false.into(),
            is_saving: false.into(),
            checkpoint_bytes: 0.into(),
            is_behind: false.into(),
            futile: Mutex::default(),
            retired: Mutex::default(),
        }
    }

    /// The most threads that one call uses.
    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    /// The vector kernels in use.
    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    /// The memory budget in bytes, if there is one.
    pub fn memory(&self) -> Option<u64> {
        self.home.budget.limit()
    }

    /// A call holds this from start to end, and takes it only once.
    pub(crate) fn enter(&self) -> RwLockReadGuard<'_, ()> {
        self.gate.read().unwrap()
    }

    /// Fails if the store was opened to read.
    pub fn check_writable(&self) -> Result<()> {
        if self.home.is_read_only {
            bail!(ReadOnly, "the store was opened read-only, so it cannot be changed");
        }
        Ok(())
    }

    /// Fails once the store is closing.
    pub fn check_open(&self) -> Result<()> {
        if self.is_closing.load(Relaxed) {
            bail!(Closed, "the store is closed");
        }
        Ok(())
    }

    /// As `enter`, for a call that changes what a checkpoint would hold.
    pub(crate) fn enter_to_change(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.enter_to_remove().inspect(|_| self.home.set_changed(true))
    }

    /// For a call that may find nothing to remove. It notes any change itself, before it leaves.
    pub(crate) fn enter_to_remove(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.check_writable()?;
        self.let_compaction_catch_up();
        self.free_space_if_stuck();
        let pass = self.enter();
        self.check_open().map(|()| pass)
    }

    /// Makes an empty table. With `exist_ok`, returns the one of that name if it has these settings, or was
    /// made with them.
    pub fn create_table(
        &self,
        name: &str,
        width: usize,
        schema: impl Into<Schema>,
        exist_ok: bool,
    ) -> Result<Arc<Table>> {
        let new = Description::new(name, width, schema);
        new.check()?;
        let table = match self.table(name) {
            Some(table) => table,
            None => {
                let (_pass, mut tables) = (self.enter_to_change()?, self.tables.write().unwrap());
                match tables.get(name) {
                    Some(table) => table.clone(),
                    None => {
                        return Table::new(&new, &self.home)
                            .inspect(|it| _ = tables.insert(name.into(), it.clone()));
                    }
                }
            }
        };
        if !exist_ok {
            bail!(AlreadyExists, "table {name:?} already exists; pass exist_ok to use it");
        }
        let (has, mut asked) = (table.schema(), new.schema);
        if table.width() == width && has.answers(&asked) {
            return Ok(table);
        }
        if has.inherits.optimizer && asked.inherits.optimizer {
            asked.settings.optimizer = has.settings.optimizer;
        }
        if has.inherits.init && asked.inherits.init {
            asked.settings.init = has.settings.init;
        }
        let fields = |width: usize, settings: &Settings| {
            let mut fields = serde_json::json!(settings);
            fields["width"] = width.into();
            fields
        };
        let (has, asked) = (fields(table.width(), &has.settings), fields(width, &asked.settings));
        let different =
            has.as_object().into_iter().flatten().filter(|&(field, value)| *value != asked[field]);
        let different: Vec<_> =
            different.map(|(field, value)| format!("{field} {value}, not {}", asked[field])).collect();
        if !different.is_empty() {
            bail!(AlreadyExists, "table {name:?} already exists with {}", different.join("; "));
        }
        Ok(table)
    }

    /// The table of that name.
    pub fn table(&self, name: &str) -> Option<Arc<Table>> {
        self.tables.read().unwrap().get(name).cloned()
    }

    /// All the tables, by name.
    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.read().unwrap().values().cloned().collect()
    }

    /// Deletes a table, and says whether there was one. Later calls on it fail.
    pub fn drop_table(&self, name: &str) -> Result<bool> {
        let _pass = self.enter_to_remove()?;
        let table = self.tables.write().unwrap().remove(name).inspect(|_| self.home.set_changed(true));
        Ok(table.map(|table| table.destroy()).is_some())
    }
}
