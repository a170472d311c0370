//! Keeping a tiered store within its budget.

use std::sync::{Arc, Mutex, RwLock, TryLockError, Weak};

use recore_common::trace::{Layer, Span};
use recore_common::{Result, error};

use super::hit_curve::Simulation;
use super::{SharedData, TableData, evict_rows};
use crate::resources::{Resources, SLACK_SHARE};
use crate::schema::RowLayout;

/// It bounds a round's pause.
const MAX_SLACK_BYTES: u64 = 16 << 20;
/// Each table writes its own victims, so with many tables a round takes more.
const SLACK_BYTES_A_TABLE: u64 = 4 << 10;

/// A call waits for an eviction that is under way only once the budget is exceeded by this share.
const OVERDRAWN_SHARE: u64 = 32;

/// Other calls may fill memory as fast as it is freed. What is left goes to the next call.
const ROUNDS: usize = 4;

/// Admission counters up to this size are no error, so that a very small budget still works.
const FREE_COUNTER_BYTES: u64 = 256 << 10;

/// Makes the data of a store's tables, and knows all that takes memory.
pub struct Evictor {
    resources: Arc<Resources>,
    /// In a tiered store: every table's, even those that only a checkpoint still holds.
    all: Mutex<Vec<Weak<RwLock<TableData>>>>,
    evicting: Mutex<()>,
    simulation: Arc<Simulation>,
}

impl Evictor {
    pub fn new(resources: Resources) -> Self {
        let (all, evicting, simulation) = Default::default();
        Self { resources: Arc::new(resources), all, evicting, simulation }
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub fn new_data(&self, layout: RowLayout, salt: u64) -> Result<SharedData> {
        let mut all = self.all.lock().unwrap();
        all.retain(|data| data.strong_count() > 0);
        let data = TableData::new(layout, salt, &self.resources, self.simulation.clone(), all.len())?;
        let data = Arc::new(RwLock::new(data));
        all.extend(self.resources.is_tiered().then(|| Arc::downgrade(&data)));
        Ok(data)
    }

    /// Includes the data of dropped tables that a call still uses.
    pub fn all_allocated(&self) -> Vec<SharedData> {
        self.all.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }

    /// The caller holds no table's lock. It does nothing, quickly, within the budget.
    pub fn evict_to_budget(&self) -> Result<()> {
        self.evict_or_leave(self.is_overdrawn())
    }

    /// Comes before a mutation. A cluster's server may refuse one only until it has voted, when it evicts too.
    pub fn make_room(&self) -> Result<()> {
        self.evict_to_budget().or_else(|cause| if self.resources.in_cluster() { Ok(()) } else { Err(cause) })
    }

    /// Whether the budget is exceeded by too much to leave that to the next call.
    pub fn is_overdrawn(&self) -> bool {
        let budget = self.resources.budget();
        budget.excess() > budget.limit().unwrap_or(0) / OVERDRAWN_SHARE
    }

    /// Likewise, but it never leaves the work to an eviction that is under way.
    pub fn evict_and_wait(&self) -> Result<()> {
        self.evict_or_leave(true)
    }

    /// Likewise, for a call that has brought no row into memory, and so can leave any excess to another's eviction.
    pub fn evict_unless_busy(&self) -> Result<()> {
        self.evict_or_leave(false)
    }

    fn evict_or_leave(&self, waits: bool) -> Result<()> {
        if !self.resources.is_tiered() || self.resources.budget().excess() == 0 {
            return Ok(());
        }
        let _span = Span::child(Layer::Ssd, "evict");
        let _evicting = match self.evicting.try_lock() {
            Ok(evicting) => evicting,
            Err(TryLockError::WouldBlock) if !waits && !self.resources.is_stuck() => return Ok(()),
            Err(_) => self.evicting.lock().unwrap(),
        };
        let result = self.evict();
        self.resources.set_stuck(result.is_err());
        result
    }

    fn evict(&self) -> Result<()> {
        let all = self.all_allocated();
        for _ in (0..ROUNDS).take_while(|_| self.resources.budget().excess() > 0) {
            let (mut rows_in_memory, mut resident, mut vacant) = (0, 0, 0);
            for rows in all.iter().map(|rows| rows.read().unwrap()) {
                let count = rows.mem.len();
                rows_in_memory += count;
                resident += count * rows.mem.row_bytes();
                vacant += (u64::from(rows.mem.slot_count()) - count) * rows.mem.row_bytes();
            }
            if self.resources.cache_stats().end_epoch(rows_in_memory) {
                all.iter().for_each(|rows| rows.read().unwrap().decay_frequencies());
            }
            let for_tables = (all.len() as u64 * SLACK_BYTES_A_TABLE).min(resident / 4);
            let slack = (resident / SLACK_SHARE).max(for_tables).min(MAX_SLACK_BYTES);
            evict_rows(&all, (self.resources.budget().excess() + slack).saturating_sub(vacant), resident)?;
        }
        self.check_index_fits(&all)
    }

    /// Fails if what cannot leave memory is more than the budget.
    pub fn check_index_fits(&self, all: &[SharedData]) -> Result<()> {
        self.check_index_bytes(all.iter().map(|rows| rows.read().unwrap().cold().charged_bytes()).sum())
    }

    pub fn check_index_bytes(&self, index: u64) -> Result<()> {
        let limit = self.resources.budget().limit().unwrap_or(u64::MAX);
        let counters = self.resources.counter_bytes().saturating_sub(FREE_COUNTER_BYTES);
        if index + counters <= limit {
            return Ok(());
        }
        let (what, advice) = match (counters > index, self.resources.is_index_on_ssd()) {
            (true, _) => ("the admission counters have", ", or make its tables with a smaller `admit_keys`"),
            (false, false) => {
                ("the index of the keys has", ", or with index=\"ssd\" to keep the index on disk")
            }
            (false, true) => ("the directory of the index has", ""),
        };
        Err(error!(
            OutOfMemory,
            "{what} outgrown the store's budget of {limit} bytes; open it with more `memory`{advice}"
        ))
    }
}
