//! What all the tables of a store share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock, Weak};

use recore_common::Result;

use crate::memory::{Budget, Charge};
use crate::rows::{Rows, Shape};
use crate::storage::Files;
use crate::tier::Traffic;

/// What a table takes however few its rows: its locks, its least indexes, and partly used pages.
const TABLE_BYTES: u64 = 56 << 10;
const FREE_TABLES: usize = 16;

pub type Contents = Arc<RwLock<Rows>>;

pub struct Home {
    pub budget: Arc<Budget>,
    pub files: Option<Arc<Files>>,
    pub index_on_ssd: bool,
    pub is_read_only: bool,
    pub traffic: Traffic,
    /// The parts of the budget that admission counters take, and rows copied for a checkpoint.
    pub counters: Arc<Budget>,
    pub copies: Arc<Budget>,
    /// The last attempt to make room failed, so reads must not bring in more rows.
    pub is_stuck: AtomicBool,
    /// Whether the store may differ from its last checkpoint. A learning rate is set outside the gate, so it and
    /// this are sequentially consistent: a checkpoint has the new rate, or leaves this set.
    changed: AtomicBool,
    /// All contents that take memory, even those that only a checkpoint still holds.
    contents: Mutex<Vec<Weak<RwLock<Rows>>>>,
}

impl Home {
    pub fn new(
        memory: Option<u64>,
        files: Option<Arc<Files>>,
        index_on_ssd: bool,
        is_read_only: bool,
    ) -> Self {
        Self {
            budget: Arc::new(Budget::new(memory)),
            files,
            index_on_ssd,
            is_read_only,
            traffic: Traffic::default(),
            counters: Arc::new(Budget::new(None)),
            copies: Arc::new(Budget::new(None)),
            is_stuck: false.into(),
            changed: false.into(),
            contents: Mutex::default(),
        }
    }

    /// Whether rows beyond the budget go to disk.
    #[inline]
    pub fn is_tiered(&self) -> bool {
        self.files.is_some() && self.budget.limit().is_some()
    }

    /// Only for a store with a directory.
    pub fn files(&self) -> &Arc<Files> {
        self.files.as_ref().expect("the store has a directory")
    }

    pub fn is_changed(&self) -> bool {
        self.changed.load(SeqCst)
    }

    pub fn set_changed(&self, changed: bool) {
        if self.is_changed() != changed {
            self.changed.store(changed, SeqCst);
        }
    }

    pub fn new_contents(self: &Arc<Self>, shape: Shape, salt: u64) -> Result<Contents> {
        let contents = Arc::new(RwLock::new(Rows::new(shape, salt, self)?));
        if self.is_tiered() {
            let mut all = self.contents.lock().unwrap();
            all.retain(|contents| contents.strong_count() > 0);
            all.push(Arc::downgrade(&contents));
        }
        Ok(contents)
    }

    /// Whether one more table is among those whose fixed costs a budget overlooks.
    pub fn has_few_tables(&self) -> bool {
        self.contents.lock().unwrap().len() < FREE_TABLES
    }

    /// For one more table of a tiered store. Such charges take three quarters of the budget at most.
    pub fn charge_table(&self) -> Charge {
        let (mut charge, tables) = (Charge::new(self.budget.clone()), self.contents.lock().unwrap().len());
        let fits = Some(tables as u64 * TABLE_BYTES / 3 * 4) < self.budget.limit();
        charge.set(if tables >= FREE_TABLES && fits { TABLE_BYTES } else { 0 });
        charge
    }

    /// Only for a tiered store.
    pub fn all_contents(&self) -> Vec<Contents> {
        self.contents.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Runs `body` with a share of each of the contents, in the order given.
pub fn share<R>(contents: &[Contents], body: impl FnOnce(&[&Rows]) -> R) -> R {
    // Once each and in one order, since a reader waits behind a writer that is waiting.
    let mut distinct: Vec<&Contents> = contents.iter().collect();
    distinct.sort_unstable_by_key(|contents| Arc::as_ptr(contents));
    distinct.dedup_by_key(|contents| Arc::as_ptr(contents));
    let guards: Vec<_> = distinct.iter().map(|contents| contents.read().unwrap()).collect();
    let guarded = |one| &*guards[distinct.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(one))];
    body(&contents.iter().map(guarded).collect::<Vec<_>>())
}
