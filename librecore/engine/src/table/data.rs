//! A table's rows in both tiers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use recore_common::Result;

use super::hit_curve::{HitCounts, HitCurve, Simulation};
use super::{PartitionRows, RecentChanges, RecordLog};
use crate::cold::ColdIndex;
use crate::memtable::{MemTable, SlotState};
use crate::resources::Resources;
use crate::schema::RowLayout;
use crate::util::{Charge, PAGE};

/// What a table takes however few its rows: its locks, its least indexes, and partly used pages.
const TABLE_BYTES: u64 = 56 << 10;

/// A budget overlooks that for a store's first tables, and this much of each one's cold index.
const FREE_TABLES: usize = 16;
const FREE_INDEX_BYTES: u64 = 64 << 10;

/// Calls hold the read lock. Whatever takes a row out of its slot, or changes where a cold one lies, takes the write
/// lock. So a call finds each row that it saw in memory still in that slot, and each cold one still at its address.
pub type SharedData = Arc<RwLock<TableData>>;

pub struct TableData {
    pub(super) mem: MemTable,
    /// Where the rows that are not in memory are. Calls never use its entry for a key in memory: that is stale,
    /// or eviction has just written it. Its own lock lets eviction do so while calls go on.
    pub(super) cold: RwLock<ColdIndex>,
    pub(super) log: RecordLog,
    pub(super) resources: Arc<Resources>,
    pub(super) salt: u64,
    /// The state that a row gets when it changes.
    pub(super) dirty: SlotState,
    /// The rows in memory or cold, which no move between the two disturbs.
    pub(super) count: AtomicU64,
    pub(super) partition_rows: PartitionRows,
    /// The slot at which the search for rows to evict goes on.
    pub(super) clock_hand: u32,
    /// Empty unless a trace has been recorded.
    pub(super) hit_curve: Mutex<HitCurve>,
    recent_changes: RecentChanges,
    _overhead: Charge,
}

impl TableData {
    /// `others` is how many tables a tiered store has already.
    pub(super) fn new(
        layout: RowLayout,
        salt: u64,
        resources: &Arc<Resources>,
        simulation: Arc<Simulation>,
        others: usize,
    ) -> Result<Self> {
        let (is_free, mut overhead) = (others < FREE_TABLES, resources.charge());
        // These charges take three quarters of the budget at most.
        let fits = Some(others as u64 * TABLE_BYTES / 3 * 4) < resources.budget().limit();
        overhead.set(if !is_free && fits { TABLE_BYTES } else { 0 });
        let (is_saved, is_tiered) = (resources.has_directory(), resources.is_tiered());
        let index_bytes = if is_free { FREE_INDEX_BYTES } else { 2 * PAGE as u64 };
        Ok(Self {
            mem: MemTable::new(layout, salt, resources.charge(), is_saved, is_tiered)?,
            cold: ColdIndex::new(salt, layout.stamps, resources, index_bytes).into(),
            log: RecordLog::default(),
            resources: resources.clone(),
            salt,
            dirty: SlotState::DirtyEven,
            count: 0.into(),
            partition_rows: PartitionRows::new(resources.in_cluster()),
            clock_hand: 0,
            hit_curve: HitCurve::new(simulation, salt).into(),
            recent_changes: RecentChanges::default(),
            _overhead: overhead,
        })
    }

    pub fn mem(&self) -> &MemTable {
        &self.mem
    }

    pub fn cold(&self) -> RwLockReadGuard<'_, ColdIndex> {
        self.cold.read().unwrap()
    }

    pub fn log(&self) -> &RecordLog {
        &self.log
    }

    pub fn partition_rows(&self) -> &PartitionRows {
        &self.partition_rows
    }

    pub fn hit_counts(&self) -> Option<HitCounts> {
        self.hit_curve.lock().unwrap().counts()
    }

    pub fn recent_changes(&self) -> &RecentChanges {
        &self.recent_changes
    }

    #[inline(always)]
    pub fn layout(&self) -> &RowLayout {
        self.mem.layout()
    }

    pub fn len(&self) -> u64 {
        if self.resources.is_tiered() { self.count.load(Relaxed) } else { self.mem.len() }
    }

    /// What all its rows take as records.
    pub fn table_bytes(&self) -> u64 {
        self.len() * self.layout().record_bytes() as u64
    }
}

/// Runs `body` with the read lock of each of the tables, in the order given.
pub fn with_read_locks<R>(all: &[SharedData], body: impl FnOnce(&[&TableData]) -> R) -> R {
    if let [only] = all {
        return body(&[&only.read().unwrap()]);
    }
    // Once each and in one order, since a reader waits behind a writer that is waiting.
    let mut distinct: Vec<&SharedData> = all.iter().collect();
    distinct.sort_unstable_by_key(|data| Arc::as_ptr(data));
    distinct.dedup_by_key(|data| Arc::as_ptr(data));
    let guards: Vec<_> = distinct.iter().map(|data| data.read().unwrap()).collect();
    let guarded = |one| &*guards[distinct.partition_point(|other| Arc::as_ptr(other) < Arc::as_ptr(one))];
    body(&all.iter().map(guarded).collect::<Vec<_>>())
}
