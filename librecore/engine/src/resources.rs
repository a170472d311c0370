//! What all the tables of a store share: its memory budget, its files, and a few flags.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::schema::ShardId;
use crate::storage::Files;
use crate::util::{Budget, Charge};

/// An epoch lasts this many uses for each row in memory.
pub const EPOCH_USES: u64 = 32;

/// An eviction frees this share of the rows' memory beyond what it must.
pub const SLACK_SHARE: u64 = 64;

pub struct Resources {
    budget: Arc<Budget>,
    /// The parts of the budget that admission counters take, and pre-images for a checkpoint.
    counters: Arc<Budget>,
    pre_images: Arc<Budget>,
    files: Option<Arc<Files>>,
    index_on_ssd: bool,
    is_read_only: bool,
    cache_stats: CacheStats,
    is_stuck: AtomicBool,
    shard: Mutex<ShardId>,
    in_cluster: bool,
}

impl Resources {
    pub fn new(
        memory: Option<u64>,
        files: Option<Arc<Files>>,
        index_on_ssd: bool,
        is_read_only: bool,
    ) -> Self {
        let [budget, counters, pre_images] = [memory, None, None].map(|limit| Arc::new(Budget::new(limit)));
        let (cache_stats, is_stuck, shard) = (CacheStats::default(), false.into(), ShardId::ALONE.into());
        Self {
            budget,
            counters,
            pre_images,
            files,
            index_on_ssd,
            is_read_only,
            cache_stats,
            is_stuck,
            shard,
            in_cluster: false,
        }
    }

    /// As `DirectoryOptions::in_cluster`.
    pub fn for_cluster(self, in_cluster: bool) -> Self {
        Self { in_cluster, ..self }
    }

    pub fn in_cluster(&self) -> bool {
        self.in_cluster
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn charge(&self) -> Charge {
        Charge::new(self.budget.clone())
    }

    pub fn counter_charges(&self) -> [Charge; 2] {
        [self.charge(), Charge::new(self.counters.clone())]
    }

    pub fn counter_bytes(&self) -> u64 {
        self.counters.used()
    }

    pub fn pre_image_charges(&self) -> [Charge; 2] {
        [self.charge(), Charge::new(self.pre_images.clone())]
    }

    pub fn pre_image_bytes(&self) -> u64 {
        self.pre_images.used()
    }

    pub fn has_directory(&self) -> bool {
        self.files.is_some()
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

    pub fn is_index_on_ssd(&self) -> bool {
        self.index_on_ssd
    }

    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    pub fn cache_stats(&self) -> &CacheStats {
        &self.cache_stats
    }

    /// Whether the last eviction failed, so that reads must not bring in more rows.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    pub fn set_stuck(&self, is_stuck: bool) {
        self.is_stuck.store(is_stuck, Relaxed);
    }

    pub fn shard(&self) -> MutexGuard<'_, ShardId> {
        self.shard.lock().unwrap()
    }
}

/// The keys that a tiered store's calls have named, repeats included, and what came of them.
#[derive(Default)]
pub struct CacheStats {
    hits: AtomicU64,
    misses: AtomicU64,
    epoch: AtomicU64,
    uses_before_epoch: AtomicU64,
}

impl CacheStats {
    pub fn count(&self, hits: u64, misses: u64) {
        self.hits.fetch_add(hits, Relaxed);
        self.misses.fetch_add(misses, Relaxed);
    }

    pub fn hits_and_misses(&self) -> (u64, u64) {
        (self.hits.load(Relaxed), self.misses.load(Relaxed))
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// Begins a new epoch of the frequencies' decay if this one is over, and says whether it did.
    pub fn end_epoch(&self, rows_in_memory: u64) -> bool {
        let uses = self.hits.load(Relaxed) + self.misses.load(Relaxed);
        let is_over = uses - self.uses_before_epoch.load(Relaxed) > EPOCH_USES * rows_in_memory;
        if is_over {
            self.uses_before_epoch.store(uses, Relaxed);
            self.epoch.fetch_add(1, Relaxed);
        }
        is_over
    }
}
