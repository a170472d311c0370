//! Compaction in the background.
//!
//! It changes no checkpoint, so the files go only once those that hold them have. Where the disk cannot spare
//! that space meanwhile, it turns to `reclaim`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use recore_common::Result;
use recore_common::trace::{Layer, Span};

use super::{Db, ReclaimGoal, reclaim};
use crate::storage::{SegmentMeta, VersionSet};
use crate::table::{ROUND_BYTES, SharedData, rewrite_segments};

/// A store has its small segments merged in all its checkpoints if it has this many spare, or one for each table.
const SMALL_SEGMENTS_IN_ALL: usize = 512;

/// On a disk that is short of space, or full, a segment is emptied if one record in this many is dead.
const TIGHT_SHARE: u64 = 3;
const FULL_SHARE: u64 = 16;

/// A goal, the listed manifests, whether readers hold others, and about how many records are dead.
type Fingerprint = (ReclaimGoal, Vec<u32>, bool, u64);

/// Only a writer has one.
pub struct Compactor {
    db: Arc<Db>,
    versions: Arc<VersionSet>,
    /// Whether a checkpoint is being written, and about the bytes that those since the last compaction wrote.
    is_saving: AtomicBool,
    checkpoint_bytes: AtomicU64,
    /// Whether it has fallen so far behind that calls must wait for it.
    is_behind: AtomicBool,
    /// How things stood when it last found that it could free nothing.
    futile: Mutex<Option<Fingerprint>>,
}

impl Compactor {
    pub fn new(db: Arc<Db>, versions: Arc<VersionSet>) -> Self {
        let (is_saving, checkpoint_bytes, is_behind, futile) = Default::default();
        Self { db, versions, is_saving, checkpoint_bytes, is_behind, futile }
    }

    pub fn checkpoint_begins(&self) {
        self.is_saving.store(true, Relaxed);
    }

    pub fn checkpoint_ends(&self, written_bytes: u64) {
        self.is_saving.store(false, Relaxed);
        self.checkpoint_bytes.fetch_add(written_bytes, Relaxed);
    }

    /// One round on each table that needs it. Says whether any did.
    pub fn run(&self) -> Result<bool> {
        let _maintenance = self.db.maintenance().lock().unwrap();
        self.round()
    }

    /// The rounds that a checkpoint's writes have earned, so that checkpoints which come back to back cannot
    /// outrun compaction.
    pub fn run_after_checkpoint(&self) -> Result<()> {
        let rounds = 1 + 2 * self.checkpoint_bytes.swap(0, Relaxed) / ROUND_BYTES;
        (0..rounds)
            .map(|_| self.run())
            .take_while(|more| *more != Ok(false))
            .try_for_each(|more| more.map(drop))
    }

    /// Comes before a mutation enters the barrier. It waits for a round if compaction has fallen far behind, and
    /// frees what deletions have left if a full disk keeps rows from being evicted.
    pub fn stall_writes(&self) {
        self.stall_while(|| self.is_behind.load(Relaxed), |_| false);
        let is_stuck = || self.db.resources().is_stuck() && self.versions.files().is_disk_full();
        self.stall_while(is_stuck, |round| round == Ok(true) && self.db.evictor().evict_to_budget().is_err());
    }

    /// It never waits for a checkpoint.
    fn stall_while(&self, is_due: impl Fn() -> bool, goes_on: impl Fn(Result<bool>) -> bool) {
        while is_due() && !self.is_saving.load(Relaxed) {
            match self.db.maintenance().try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
                Ok(_maintenance) if goes_on(self.round()) => {}
                _ => return,
            }
        }
    }

    /// The caller holds the maintenance lock.
    pub fn round(&self) -> Result<bool> {
        let (files, all) = (self.versions.files(), self.db.all_data());
        let live_bytes: u64 = all.iter().map(|it| it.read().unwrap().table_bytes()).sum();
        let mut goal = files.is_disk_full().then_some(ReclaimGoal::Waste(FULL_SHARE));
        let (mut has_moved, mut is_behind, mut result, mut small) = (false, false, Ok(()), 0);
        for data in &all {
            let mut chosen = data.read().unwrap().segments_to_compact();
            // A copy of what a checkpoint holds must leave room to save every row anew.
            let needs =
                |meta: &SegmentMeta| meta.live_bytes() + meta.dead_at_checkpoint.map_or(0, |_| live_bytes);
            let (count, needed) =
                (chosen.len(), |meta: &SegmentMeta| needs(meta) + ROUND_BYTES.min(live_bytes));
            chosen.retain(|meta| !files.is_disk_full() && needed(meta) <= files.disk().free_bytes());
            goal = goal.or((chosen.len() < count).then_some(ReclaimGoal::Waste(TIGHT_SHARE)));
            let _span = (!chosen.is_empty()).then(|| Span::always(Layer::Ssd, "compact"));
            has_moved |= !chosen.is_empty();
            result = result.and(rewrite_segments(data, chosen, ROUND_BYTES));
            is_behind |= data.read().unwrap().is_far_behind();
            small += data.read().unwrap().small_segments().saturating_sub(1);
        }
        if self.versions.may_have_garbage() {
            self.versions.remove_obsolete_files();
        }
        if let Some(goal) =
            goal.or((small >= SMALL_SEGMENTS_IN_ALL.max(all.len())).then_some(ReclaimGoal::Merge))
        {
            result = result.and(self.reclaim_unless_futile(goal).map(|moved| has_moved |= moved));
        }
        self.is_behind.store(is_behind && has_moved && result.is_ok(), Relaxed);
        result.map(|()| has_moved)
    }

    /// Looking means reading every manifest, so it is not repeated while nothing has changed.
    fn reclaim_unless_futile(&self, goal: ReclaimGoal) -> Result<bool> {
        let dead = |it: &SharedData| {
            it.read().unwrap().log().sets().now.segments().map(SegmentMeta::waste).sum::<u64>()
        };
        let dead = self.db.all_data().iter().map(dead).sum::<u64>();
        // While rows go on changing, it looks again only when the waste has doubled.
        let dead = if self.versions.files().is_disk_full() { dead } else { dead.next_power_of_two() };
        let manifests = self.versions.catalog().all().map(|it| it.manifest).collect();
        let fingerprint = Some((goal, manifests, self.versions.pinned().has_readers(), dead));
        if *self.futile.lock().unwrap() == fingerprint {
            return Ok(false);
        }
        reclaim(&self.db, &self.versions, goal)
            .inspect(|&has_moved| *self.futile.lock().unwrap() = fingerprint.filter(|_| !has_moved))
    }
}
