//! Prefetch hints: those that wait for a thread, and what it does with each.

use std::iter::{from_fn, once};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, Weak};

use recore_common::{Result, contain_panic};

use super::Db;
use crate::batch::{Lookup, TableHandle};
use crate::ops::{prefetch_cold, prefetch_hot};
use crate::table::Table;
use crate::util::{on_threads, try_to_vec};

/// One keeps the disk busy while the other finds its rows, or puts them in memory.
const THREADS: usize = 2;

pub struct Hint {
    table: Arc<TableHandle>,
    keys: Vec<u64>,
    /// Whether a read has come for these keys.
    is_read: AtomicBool,
    /// A thread holds this while it works on the hint.
    running: Mutex<()>,
}

/// The hints that are not finished, oldest first.
#[derive(Default)]
pub struct Hints(Mutex<Vec<Weak<Hint>>>);

impl Hints {
    pub fn add(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<Arc<Hint>> {
        let (table, keys) = (table.clone(), try_to_vec(keys)?);
        let hint = Arc::new(Hint { table, keys, is_read: false.into(), running: Mutex::default() });
        let mut all = self.0.lock().unwrap();
        all.retain(|hint| hint.strong_count() > 0);
        all.push(Arc::downgrade(&hint));
        Ok(hint)
    }

    /// So that a read and the hints for it do not both go to the disk: it waits for those under way, and
    /// cancels those that have not started. The caller has not begun its call.
    pub fn settle(&self, parts: &[Lookup]) {
        let all: Vec<_> = self.0.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        let take = |part: &Lookup| {
            let is_for_it =
                |hint: &Hint| Arc::ptr_eq(&hint.table, &part.table) && hint.keys == *part.keys.ids;
            all.iter().find(|hint| is_for_it(hint) && !hint.is_read.swap(true, Relaxed))
        };
        let taken: Vec<_> = parts.iter().filter(|part| !part.is_scan).filter_map(take).collect();
        taken.into_iter().for_each(|hint| drop(hint.running.lock()));
    }
}

/// Until the channel closes. While hints wait, it leaves eviction to the calls, so that the disk has reads to do.
pub fn run_hints(db: &Db, hints: Receiver<Arc<Hint>>) {
    let hints = Mutex::new(hints);
    let next = || hints.lock().unwrap().recv().ok();
    let next_if_waiting = || hints.try_lock().ok()?.try_recv().ok();
    // The call that wants the rows will meet any failure itself.
    _ = on_threads(THREADS, || {
        for first in from_fn(next) {
            for hint in once(first).chain(from_fn(next_if_waiting)) {
                let _running = hint.running.lock();
                if !hint.is_read.load(Relaxed) {
                    _ = contain_panic(|| load(db, &hint.table, &hint.keys));
                }
            }
            _ = contain_panic(|| evict(db));
        }
        Ok(())
    });
}

/// On the caller's thread.
pub fn prefetch_now(db: &Db, table: &TableHandle, keys: &[u64]) -> Result<()> {
    if !db.resources().is_tiered() {
        return prefetch_hot(Table::of(table), keys);
    }
    load(db, table, keys).and_then(|()| evict(db))
}

fn load(db: &Db, table: &TableHandle, mut keys: &[u64]) -> Result<()> {
    while !keys.is_empty() {
        let _call = db.begin_call();
        keys = prefetch_cold(db.resources(), Table::of(table), keys)?;
        if db.evictor().is_overdrawn() {
            db.evictor().evict_to_budget()?;
        }
    }
    Ok(())
}

fn evict(db: &Db) -> Result<()> {
    let _call = db.begin_call();
    db.tables().check_open().and_then(|()| db.evictor().evict_to_budget())
}
