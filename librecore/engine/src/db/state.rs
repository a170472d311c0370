//! What the parts of an engine share: its tables, and the locks that order calls and maintenance.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use recore_common::{Result, bail};

use crate::batch::{Exec, TableMap};
use crate::resources::Resources;
use crate::table::{Evictor, SharedData, Table};

/// Locks are taken in the order: maintenance, barrier, the log's, the table map, a table's own, eviction, a table's data.
pub struct Db {
    exec: Exec,
    evictor: Evictor,
    tables: TableMap,
    /// Held for a checkpoint, a round of compaction, or a switch to another checkpoint: one at a time.
    maintenance: Mutex<()>,
    /// Calls hold its read lock, so whoever holds its write lock stands between calls.
    barrier: RwLock<()>,
    /// Whether the store may differ from its last checkpoint. A base rate is set outside the barrier, so it and
    /// this are sequentially consistent: a checkpoint has the new rate, or leaves this set.
    is_changed: AtomicBool,
}

impl Db {
    pub fn new(exec: Exec, resources: Resources) -> Arc<Self> {
        let (tables, maintenance, barrier, is_changed) = Default::default();
        Arc::new(Self { exec, evictor: Evictor::new(resources), tables, maintenance, barrier, is_changed })
    }

    pub fn exec(&self) -> &Exec {
        &self.exec
    }

    pub fn evictor(&self) -> &Evictor {
        &self.evictor
    }

    pub fn resources(&self) -> &Resources {
        self.evictor.resources()
    }

    pub fn tables(&self) -> &TableMap {
        &self.tables
    }

    pub fn all_data(&self) -> Vec<SharedData> {
        self.tables.all().iter().filter_map(|table| Table::of(table).data().ok()).collect()
    }

    pub fn maintenance(&self) -> &Mutex<()> {
        &self.maintenance
    }

    /// A call holds this from start to end, and takes it only once.
    pub fn begin_call(&self) -> RwLockReadGuard<'_, ()> {
        self.barrier.read().unwrap()
    }

    /// Waits for the calls under way, and holds back new ones.
    pub fn pause_calls(&self) -> RwLockWriteGuard<'_, ()> {
        self.barrier.write().unwrap()
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.resources().is_read_only() {
            bail!(ReadOnly, "the store was opened read-only, so it cannot be changed");
        }
        Ok(())
    }

    pub fn is_changed(&self) -> bool {
        self.is_changed.load(SeqCst)
    }

    pub fn set_changed(&self, changed: bool) {
        if self.is_changed() != changed {
            self.is_changed.store(changed, SeqCst);
        }
    }
}
