//! Compaction that frees space at once, and so works on a full disk.
//!
//! It moves the records that the table or any checkpoint has, a piece at a time, and after each piece points
//! the checkpoints' manifests at the copies. The old segments then go. Checkpoints keep their ids and rows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status, bail};

use super::compact::{ROUND_BYTES, take_moved};
use crate::home::Contents;
use crate::memory::PAGE;
use crate::storage::{
    Address, Appender, History, Layout, Manifest, Part, Pinned, Records, Segment, SharedAppender, Use,
};
use crate::{Checkpoint, Engine};

/// How long readers that follow get to let go of the old segments, when their space is needed.
const READER_PATIENCE: Duration = Duration::from_secs(3);
const READER_POLL: Duration = Duration::from_millis(20);

/// Which segments to empty.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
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
pub struct Source {
    table: String,
    part: Part,
    contents: Option<Contents>,
    is_small: bool,
    /// So is another of its table.
    can_merge: bool,
}

impl Source {
    fn is_due(&self, goal: Goal) -> bool {
        let dead = self.part.dead.len();
        match goal {
            Goal::All => dead > 0 || self.is_small,
            Goal::Free(_) => dead > 0,
            Goal::Waste(share) => dead * share >= self.part.records.into(),
            Goal::Merge => self.can_merge,
        }
    }

    /// The most that its copy takes.
    pub fn needs(&self) -> u64 {
        self.part.live_bytes() + 3 * PAGE as u64
    }
}

/// The checkpoints whose manifests can be read.
pub fn read_manifests(history: &History) -> Vec<(Checkpoint, Manifest)> {
    let read = |it: &Checkpoint| Some((it.clone(), Manifest::read(&history.files, it).ok()?));
    history.catalog().all().filter_map(read).collect()
}

impl Engine {
    /// The segments of rows, by table. Those that are still growing are left out, unless it `ends` them.
    pub(crate) fn sources(&self, saved: &[(Checkpoint, Manifest)], ends: bool) -> Vec<Source> {
        let mut tables = BTreeMap::<(String, usize), (Option<Contents>, Layout, Vec<&Layout>)>::new();
        for table in self.tables() {
            let Ok(contents) = table.contents() else { continue };
            let mut rows = contents.write().unwrap();
            if ends {
                rows.log.end_segments();
            }
            rows.log.layouts().now.prune();
            let (key, now) = ((table.name().into(), rows.shape.record_bytes()), rows.log.ended());
            tables.insert(key, (Some(contents.clone()), now, Vec::new()));
        }
        for table in saved.iter().flat_map(|(_, manifest)| &manifest.tables) {
            let key = (table.description.name.clone(), table.description.shape().record_bytes());
            tables.entry(key).or_default().2.push(&table.rows);
        }
        let mut sources = Vec::new();
        for ((table, _), (contents, now, saved)) in tables {
            let (all, table_bytes) = (Layout::union([&now].into_iter().chain(saved)), now.live_bytes());
            let is_small =
                |it: &Part| now.part(it.segment.number).is_some() && Appender::is_small(it, table_bytes);
            let small = all.parts().filter(|part| is_small(part)).count();
            sources.extend(all.parts().map(|part| Source {
                table: table.clone(),
                part: part.clone(),
                contents: contents.clone(),
                is_small: is_small(part),
                can_merge: small > 1 && is_small(part),
            }));
        }
        sources
    }

    /// Says whether it moved anything. The caller holds the upkeep.
    pub(crate) fn reclaim(&self, goal: Goal) -> Result<bool> {
        let history = self.history()?;
        let saved = read_manifests(history);
        let mut sources = self.sources(&saved, goal != Goal::Merge);
        let pinned = history.sweep();
        let can_go = |it: &Segment| !pinned.is_unreadable(it.number) && !it.is_doubtful();
        sources.retain(|it| it.is_due(goal) && can_go(&it.part.segment));
        if goal != Goal::Merge {
            // Each makes room for the next.
            sources.sort_by_key(Source::needs);
        }
        let patience =
            if matches!(goal, Goal::All | Goal::Free(_)) { READER_PATIENCE } else { Duration::ZERO };
        let result = Pass {
            engine: self,
            history,
            saved,
            sources: sources.into(),
            pinned,
            patience,
            do_readers_follow: false,
        }
        .run(goal);
        history.sweep();
        result
    }
}

struct Pass<'a> {
    engine: &'a Engine,
    history: &'a History,
    saved: Vec<(Checkpoint, Manifest)>,
    sources: VecDeque<Source>,
    pinned: Pinned,
    patience: Duration,
    /// Readers have let go of what a piece left them.
    do_readers_follow: bool,
}

impl Pass<'_> {
    fn free_bytes(&self) -> u64 {
        self.history.files.disk.free_bytes()
    }

    fn run(mut self, goal: Goal) -> Result<bool> {
        let (files, mut has_moved) = (&self.history.files, false);
        let mut least_loan = 0;
        let is_over = |pass: &Self, has_moved| match goal {
            Goal::All => false,
            Goal::Free(bytes) => bytes <= pass.free_bytes(),
            Goal::Waste(_) | Goal::Merge => has_moved,
        };
        while !self.sources.is_empty() && !is_over(&self, has_moved) {
            let most = self.piece_limit().min(if goal == Goal::All { u64::MAX } else { ROUND_BYTES });
            let Some(first) = self.sources.front().map(Source::needs) else { break };
            let _span = Span::always(Layer::Ssd, "compact");
            let borrows = files.is_disk_full() || first > self.free_bytes() / 2;
            let borrowed = files.reserve.segment_bytes.load(Relaxed).min(most).max(first);
            let (loan, left) = (
                borrows.then(|| files.reserve.lend(Use::Compaction, borrowed.max(least_loan))),
                self.sources.len(),
            );
            if first > self.free_bytes() {
                bail!(
                    Disk,
                    "cannot compact {}: that takes {first} free bytes; drop a checkpoint, or free some space",
                    files.disk.path().display()
                );
            }
            let result = self.move_piece(if borrows {
                borrowed.min(self.free_bytes())
            } else {
                most.min(self.free_bytes() / 2)
            });
            drop(loan);
            self.pinned = self.history.sweep();
            match result {
                Ok(()) => files.reserve.is_disk_full.store(false, Relaxed),
                // A quota has refused what seemed to be free, so the next piece borrows.
                Err(_)
                    if files.is_disk_full()
                        && !self.sources.is_empty()
                        && (!borrows || self.sources.len() < left) => {}
                // Something else has taken the loan.
                Err(_) if files.is_disk_full() && !self.sources.is_empty() && least_loan == 0 => {
                    least_loan = u64::MAX
                }
                Err(cause) => return Err(cause),
            }
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Moving what a reader holds takes space and frees none. Unless there is plenty, that is left out, and
    /// until readers are seen to let go, a piece is one segment.
    fn piece_limit(&mut self) -> u64 {
        let all: u64 = self.sources.iter().map(Source::needs).sum();
        if all + self.engine.resident_bytes() <= self.free_bytes() / 2 {
            return u64::MAX;
        }
        let deadline = Instant::now() + self.patience;
        let holds_any =
            |pass: &Self| pass.sources.iter().any(|it| pass.pinned.contains(it.part.segment.number));
        let had_to_wait = holds_any(self);
        while holds_any(self) && Instant::now() < deadline {
            std::thread::sleep(READER_POLL);
            self.pinned = self.history.sweep();
        }
        match holds_any(self) {
            true => self.patience = Duration::ZERO,
            false => self.do_readers_follow |= had_to_wait,
        }
        self.sources.retain(|it| !self.pinned.contains(it.part.segment.number));
        if !self.do_readers_follow && self.saved.iter().any(|(it, _)| self.history.is_leased(it)) {
            0
        } else {
            u64::MAX
        }
    }

    /// Empties the first source, and those after it that fit in `room`. What was moved before a failure counts.
    fn move_piece(&mut self, mut room: u64) -> Result<()> {
        let (mut outputs, mut moved) = (BTreeMap::new(), Ok(()));
        let mut is_changed = vec![false; self.saved.len()];
        while let Some(source) = self.sources.front().filter(|it| outputs.is_empty() || it.needs() <= room) {
            room = room.saturating_sub(source.needs());
            let key = (source.table.clone(), source.part.segment.record_bytes);
            let output = outputs.entry(key).or_insert_with(|| SharedAppender::new(Use::Compaction));
            moved = self.move_first(output, &mut is_changed);
            if moved.is_err() {
                break;
            }
            self.sources.pop_front();
        }
        // The manifests in memory no longer match the catalog's if this fails, so no piece may follow.
        self.commit(outputs, &is_changed).inspect_err(|_| self.sources.clear()).and(moved)
    }

    /// A damaged segment keeps the records that were not reached.
    fn move_first(&mut self, output: &mut SharedAppender, is_changed: &mut [bool]) -> Result<()> {
        let Source { table, part, contents, .. } = &mut self.sources[0];
        let (live, record_bytes) = (part.live(), part.segment.record_bytes);
        let mut layouts: Vec<Option<&mut Layout>> = (self.saved.iter_mut().map(|(_, manifest)| manifest))
            .map(|it| it.position(table, Records::Rows, record_bytes).map(|at| &mut it.tables[at].rows))
            .map(|layout| layout.filter(|it| it.part(part.segment.number).is_some()))
            .collect();
        let table_bytes = contents.as_ref().map_or(0, |it| it.read().unwrap().table_bytes());
        let table_bytes = layouts.iter().flatten().map(|it| it.live_bytes()).fold(table_bytes, u64::max);
        let mut carry = |records: &[(Address, &[u8])]| -> Result<()> {
            let (addresses, bytes): (Vec<_>, Vec<_>) = records.iter().copied().unzip();
            let has = |n: usize, at: usize| layouts[n].as_ref().is_some_and(|it| it.is_live(addresses[at]));
            let run = output.append(
                &self.history.files,
                (record_bytes, table_bytes),
                &bytes,
                layouts.len(),
                has,
            )?;
            for (layout, is_changed) in layouts.iter_mut().zip(&mut *is_changed) {
                *is_changed |= layout.is_some();
                layout.iter_mut().for_each(|layout| addresses.iter().for_each(|&it| layout.kill(it)));
            }
            part.dead.extend(addresses.iter().map(|it| it.record()));
            contents.as_ref().map_or(Ok(()), |contents| take_moved(contents, records, &run))
        };
        for batch in live.batches() {
            let size = self.history.files.batch_records(record_bytes, table_bytes);
            // The outer error is the read's.
            match live.read(batch, |records| Ok(records.chunks(size).try_for_each(&mut carry))) {
                Err(Error { status: Status::Damaged, .. }) => {
                    live.segment.doubt();
                    break;
                }
                carried => carried??,
            }
        }
        contents.iter().for_each(|it| _ = it.read().unwrap().log.layouts().now.prune());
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
        let (history, current) = (self.history, self.engine.current_checkpoint().map(|it| it.uid));
        history.change(|catalog| {
            for (n, (checkpoint, manifest)) in self.saved.iter_mut().enumerate().filter(|it| is_changed[it.0])
            {
                for ((name, record_bytes), output) in &outputs {
                    let Some(at) = manifest.position(name, Records::Rows, *record_bytes) else { continue };
                    manifest.tables[at].rows.extend(output.parts(n));
                    manifest.tables[at].rows.prune();
                }
                manifest.write(&history.files, &catalog.store, checkpoint)?;
                catalog.repoint(checkpoint);
            }
            Ok(())
        })?;
        let current = self.saved.iter().filter(|(it, _)| Some(&it.uid) == current.as_ref());
        for saved in current.flat_map(|(_, manifest)| &manifest.tables) {
            let contents = self.engine.table(&saved.description.name).and_then(|table| table.contents().ok());
            contents.inspect(|it| it.read().unwrap().log.layouts().now.note_checkpoint(&saved.rows));
        }
        Ok(())
    }
}
