//! Compaction that frees space at once, and so works on a full disk.
//!
//! It moves the records that the table or any checkpoint has, a batch of segments at a time, and after each batch points
//! the checkpoints' manifests at the copies. The old segments then go. Checkpoints keep their ids and rows.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status, bail};

use super::Db;
use crate::schema::Address;
use crate::storage::{
    Checkpoint, Manifest, PinnedSegments, RecordKind, Segment, SegmentMeta, SegmentSet, SharedAppender,
    SpaceUse, VersionSet,
};
use crate::table::{ROUND_BYTES, SharedData, Table, TableData, take_moved};
use crate::util::PAGE;

/// How long readers that follow get to let go of the old segments, when their space is needed.
const READER_PATIENCE: Duration = Duration::from_secs(3);
const READER_POLL: Duration = Duration::from_millis(20);

/// Which segments to empty.
#[derive(Clone, Copy, PartialEq)]
pub enum ReclaimGoal {
    /// All that have a dead record, or are small.
    All,
    /// As many as it takes to have this many bytes free.
    Free(u64),
    /// One round of those in which at least one record in this many is dead.
    Waste(u64),
    /// One round of those that can be merged.
    Merge,
}

/// A segment, with the records live that the table or any checkpoint has.
pub struct Candidate {
    table: String,
    meta: SegmentMeta,
    data: Option<SharedData>,
    is_small: bool,
    /// So is another of its table.
    can_merge: bool,
}

impl Candidate {
    fn is_due(&self, goal: ReclaimGoal) -> bool {
        let dead = self.meta.dead.len();
        match goal {
            ReclaimGoal::All => dead > 0 || self.is_small,
            ReclaimGoal::Free(_) => dead > 0,
            ReclaimGoal::Waste(share) => dead * share >= self.meta.records.into(),
            ReclaimGoal::Merge => self.can_merge,
        }
    }

    /// The most that its copy takes.
    pub fn needs(&self) -> u64 {
        self.meta.live_bytes() + 3 * PAGE as u64
    }
}

/// What a checkpoint would write, if it saved that many of each table's `rows`.
pub fn bytes_to_save(db: &Db, rows: impl Fn(&TableData) -> u64) -> u64 {
    let bytes = |it: &TableData| (rows(it) * it.layout().record_bytes() as u64).next_multiple_of(PAGE as u64);
    db.all_data().iter().map(|it| bytes(&it.read().unwrap())).sum::<u64>() + db.resources().counter_bytes()
}

/// The segments of rows, by table. Those that are still growing are left out, unless it `ends` them.
pub fn candidates(db: &Db, saved: &[(Checkpoint, Manifest)], ends: bool) -> Vec<Candidate> {
    let mut tables = BTreeMap::<(String, usize), (Option<SharedData>, SegmentSet, Vec<&SegmentSet>)>::new();
    for table in db.tables().all() {
        let Ok(data) = Table::of(&table).data() else { continue };
        let mut rows = data.write().unwrap();
        if ends {
            rows.end_segments();
        }
        rows.log().sets().now.prune();
        let (key, now) = ((table.name().into(), rows.layout().record_bytes()), rows.log().ended());
        tables.insert(key, (Some(data.clone()), now, Vec::new()));
    }
    for table in saved.iter().flat_map(|(_, manifest)| &manifest.tables) {
        let key = (table.description.name.clone(), table.description.layout().record_bytes());
        tables.entry(key).or_default().2.push(&table.rows);
    }
    let mut candidates = Vec::new();
    for ((table, _), (data, now, saved)) in tables {
        let (all, table_bytes) = (SegmentSet::union([&now].into_iter().chain(saved)), now.live_bytes());
        let is_small =
            |it: &SegmentMeta| now.segment(it.segment.number()).is_some() && it.is_small(table_bytes);
        let small = all.segments().filter(|meta| is_small(meta)).count();
        candidates.extend(all.segments().map(|meta| Candidate {
            table: table.clone(),
            meta: meta.clone(),
            data: data.clone(),
            is_small: is_small(meta),
            can_merge: small > 1 && is_small(meta),
        }));
    }
    candidates
}

/// Says whether it moved anything. The caller holds the maintenance lock.
pub fn reclaim(db: &Db, versions: &VersionSet, goal: ReclaimGoal) -> Result<bool> {
    let saved = versions.read_manifests();
    let mut candidates = candidates(db, &saved, goal != ReclaimGoal::Merge);
    let pinned = remove_obsolete_files(db, versions, goal);
    let can_go = |it: &Segment| !pinned.is_unreadable(it.number()) && !it.is_poisoned();
    candidates.retain(|it| it.is_due(goal) && can_go(&it.meta.segment));
    if goal != ReclaimGoal::Merge {
        // Each makes room for the next.
        candidates.sort_by_key(Candidate::needs);
    }
    let patience = if matches!(goal, ReclaimGoal::All | ReclaimGoal::Free(_)) {
        READER_PATIENCE
    } else {
        Duration::ZERO
    };
    let result = ReclaimPass {
        db,
        versions,
        saved,
        candidates: candidates.into(),
        pinned,
        patience,
        do_readers_follow: false,
    }
    .run(goal);
    versions.remove_obsolete_files();
    result
}

/// A prefetch holds the segments that it reads, though not the table's lock, until its call ends.
fn remove_obsolete_files(db: &Db, versions: &VersionSet, goal: ReclaimGoal) -> PinnedSegments {
    if db.resources().is_tiered() && goal != ReclaimGoal::Merge {
        drop(db.pause_calls());
    }
    versions.remove_obsolete_files()
}

struct ReclaimPass<'a> {
    db: &'a Db,
    versions: &'a VersionSet,
    saved: Vec<(Checkpoint, Manifest)>,
    candidates: VecDeque<Candidate>,
    pinned: PinnedSegments,
    patience: Duration,
    /// Readers have let go of what a batch left them.
    do_readers_follow: bool,
}

impl ReclaimPass<'_> {
    fn free_bytes(&self) -> u64 {
        self.versions.files().disk().free_bytes()
    }

    fn run(mut self, goal: ReclaimGoal) -> Result<bool> {
        let (files, mut has_moved) = (self.versions.files(), false);
        let mut least_loan = 0;
        let is_over = |pass: &Self, has_moved| match goal {
            ReclaimGoal::All => false,
            ReclaimGoal::Free(bytes) => bytes <= pass.free_bytes(),
            ReclaimGoal::Waste(_) | ReclaimGoal::Merge => has_moved,
        };
        while !self.candidates.is_empty() && !is_over(&self, has_moved) {
            let most = self.batch_limit().min(if goal == ReclaimGoal::All { u64::MAX } else { ROUND_BYTES });
            let Some(first) = self.candidates.front().map(Candidate::needs) else { break };
            let _span = Span::always(Layer::Ssd, "compact");
            let borrows = files.is_disk_full() || first > self.free_bytes() / 2;
            let borrowed = files.reserve().segment_bytes().min(most).max(first);
            let loan = borrows.then(|| files.reserve().lend(SpaceUse::Compaction, borrowed.max(least_loan)));
            let left = self.candidates.len();
            if first > self.free_bytes() {
                bail!(
                    Disk,
                    "cannot compact {}: that takes {first} free bytes; drop a checkpoint, or free some space",
                    files.disk().path().display()
                );
            }
            let result = self.move_batch(if borrows {
                borrowed.min(self.free_bytes())
            } else {
                most.min(self.free_bytes() / 2)
            });
            drop(loan);
            self.pinned = remove_obsolete_files(self.db, self.versions, goal);
            match result {
                Ok(()) => files.reserve().clear_disk_full(),
                // A quota has refused what seemed to be free, so the next batch borrows.
                Err(_)
                    if files.is_disk_full()
                        && !self.candidates.is_empty()
                        && (!borrows || self.candidates.len() < left) => {}
                // Something else has taken the loan.
                Err(_) if files.is_disk_full() && !self.candidates.is_empty() && least_loan == 0 => {
                    least_loan = u64::MAX
                }
                Err(cause) => return Err(cause),
            }
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Moving what a reader holds takes space and frees none. Unless there is plenty, that is left out, and
    /// until readers are seen to let go, a batch is one segment.
    fn batch_limit(&mut self) -> u64 {
        let all: u64 = self.candidates.iter().map(Candidate::needs).sum();
        if all + bytes_to_save(self.db, |rows| rows.mem().len()) <= self.free_bytes() / 2 {
            return u64::MAX;
        }
        let deadline = Instant::now() + self.patience;
        let holds_any =
            |pass: &Self| pass.candidates.iter().any(|it| pass.pinned.contains(it.meta.segment.number()));
        let had_to_wait = holds_any(self);
        while holds_any(self) && Instant::now() < deadline {
            std::thread::sleep(READER_POLL);
            self.pinned = self.versions.remove_obsolete_files();
        }
        match holds_any(self) {
            true => self.patience = Duration::ZERO,
            false => self.do_readers_follow |= had_to_wait,
        }
        self.candidates.retain(|it| !self.pinned.contains(it.meta.segment.number()));
        if !self.do_readers_follow && self.saved.iter().any(|(it, _)| self.versions.is_leased(it)) {
            0
        } else {
            u64::MAX
        }
    }

    /// Empties the first candidate, and those after it that fit in `room`. What was moved before a failure counts.
    fn move_batch(&mut self, mut room: u64) -> Result<()> {
        let (mut outputs, mut moved) = (BTreeMap::new(), Ok(()));
        let mut is_changed = vec![false; self.saved.len()];
        while let Some(candidate) =
            self.candidates.front().filter(|it| outputs.is_empty() || it.needs() <= room)
        {
            room = room.saturating_sub(candidate.needs());
            let key = (candidate.table.clone(), candidate.meta.segment.record_bytes());
            let output = outputs.entry(key).or_insert_with(|| SharedAppender::new(SpaceUse::Compaction));
            moved = self.move_first(output, &mut is_changed);
            if moved.is_err() {
                break;
            }
            self.candidates.pop_front();
        }
        // The manifests in memory no longer match the catalog's if this fails, so no batch may follow.
        self.commit(outputs, &is_changed).inspect_err(|_| self.candidates.clear()).and(moved)
    }

    /// A damaged segment keeps the records that were not reached.
    fn move_first(&mut self, output: &mut SharedAppender, is_changed: &mut [bool]) -> Result<()> {
        let Candidate { table, meta, data, .. } = &mut self.candidates[0];
        let (live, record_bytes) = (meta.live(), meta.segment.record_bytes());
        let mut sets: Vec<Option<&mut SegmentSet>> = (self.saved.iter_mut().map(|(_, manifest)| manifest))
            .map(|it| it.position(table, RecordKind::Rows, record_bytes).map(|at| &mut it.tables[at].rows))
            .map(|set| set.filter(|it| it.segment(meta.segment.number()).is_some()))
            .collect();
        let table_bytes = data.as_ref().map_or(0, |it| it.read().unwrap().table_bytes());
        let table_bytes = sets.iter().flatten().map(|it| it.live_bytes()).fold(table_bytes, u64::max);
        let mut carry = |records: &[(Address, &[u8])]| -> Result<()> {
            let (addresses, bytes): (Vec<_>, Vec<_>) = records.iter().copied().unzip();
            let has = |n: usize, at: usize| sets[n].as_ref().is_some_and(|it| it.is_live(addresses[at]));
            let run =
                output.append(self.versions.files(), (record_bytes, table_bytes), &bytes, sets.len(), has)?;
            for (set, is_changed) in sets.iter_mut().zip(&mut *is_changed) {
                *is_changed |= set.is_some();
                set.iter_mut().for_each(|set| addresses.iter().for_each(|&it| set.kill(it)));
            }
            meta.dead.extend(addresses.iter().map(|it| it.record()));
            data.as_ref().map_or(Ok(()), |data| take_moved(data, records, &run))
        };
        for batch in live.batches() {
            let size = self.versions.files().batch_records(record_bytes, table_bytes);
            // The outer error is the read's.
            match live.read(batch, |records| Ok(records.chunks(size).try_for_each(&mut carry))) {
                Err(Error { status: Status::Damaged, .. }) => {
                    live.segment.poison();
                    break;
                }
                carried => carried??,
            }
        }
        data.iter().for_each(|it| _ = it.read().unwrap().log().sets().now.prune());
        Ok(())
    }

    fn commit(
        &mut self,
        outputs: BTreeMap<(String, usize), SharedAppender>,
        is_changed: &[bool],
    ) -> Result<()> {
        if !is_changed.contains(&true) {
            return Ok(());
        }
        outputs.values().try_for_each(SharedAppender::seal)?;
        let (versions, current) = (self.versions, self.versions.current().map(|it| it.uid));
        versions.change(|catalog| {
            for (n, (checkpoint, manifest)) in self.saved.iter_mut().enumerate().filter(|it| is_changed[it.0])
            {
                for ((name, record_bytes), output) in &outputs {
                    let Some(at) = manifest.position(name, RecordKind::Rows, *record_bytes) else { continue };
                    manifest.tables[at].rows.extend(output.segments(n));
                    manifest.tables[at].rows.prune();
                }
                manifest.write(versions.files(), &catalog.store, checkpoint)?;
                catalog.repoint(checkpoint);
            }
            Ok(())
        })?;
        let current = self.saved.iter().filter(|(it, _)| Some(&it.uid) == current.as_ref());
        for saved in current.flat_map(|(_, manifest)| &manifest.tables) {
            let data =
                self.db.tables().get(&saved.description.name).and_then(|table| Table::of(&table).data().ok());
            data.inspect(|it| it.read().unwrap().log().sets().now.note_checkpoint(&saved.rows));
        }
        Ok(())
    }
}
