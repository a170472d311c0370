//! Compaction in the background: moving a table's live records out of segments that are mostly dead.
//!
//! It changes no checkpoint, so the files go only once those that hold them have. Where the disk cannot spare
//! that space meanwhile, it turns to `reclaim`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{RwLock, TryLockError};
use std::time::Duration;

use recore_common::Result;
use recore_common::trace::{Layer, Span};

use super::{Entry, Goal};
use crate::home::Contents;
use crate::rows::{Mark, Rows};
use crate::storage::{Address, Appender, History, Part, Run, Segment, key_of};
use crate::{Engine, Table};

/// About the most that one round moves of a table. A checkpoint waits for the round that is under way.
pub const ROUND_BYTES: u64 = 32 << 20;

/// A table with more small segments than this has them merged.
const SMALL_SEGMENTS: usize = 32;

/// A store has them merged in all its checkpoints if it has this many, or one for each table, beyond that.
const SMALL_SEGMENTS_IN_ALL: usize = 512;

/// On a disk that is short of space, or full, a segment is emptied if one record in this many is dead.
const TIGHT_SHARE: u64 = 3;
const FULL_SHARE: u64 = 16;

/// A goal, the listed manifests, whether readers hold others, and about how many records are dead.
pub type Standing = (Goal, Vec<u32>, bool, u64);

/// Moving a segment that the last checkpoint holds frees nothing yet, so only its deaths up to then count.
fn waste(part: &Part) -> u64 {
    part.dead_at_checkpoint.unwrap_or(part.dead.len())
}

/// Whether rows that leave memory have made waste faster than it was removed.
fn is_far_behind(rows: &Rows) -> bool {
    let layout = &rows.log.layouts().now;
    let unsaved = layout.parts().filter(|part| part.dead_at_checkpoint.is_none() && part.live_count() > 0);
    let excess = unsaved.map(waste).sum::<u64>().saturating_sub(layout.live_count() / 3 * 2);
    excess * rows.shape.record_bytes() as u64 > ROUND_BYTES / 8
}

fn small_segments(rows: &Rows) -> usize {
    let (table_bytes, spill) = (rows.table_bytes(), rows.log.spill.lock().unwrap());
    let is_small = |part: &&Part| Appender::is_small(part, table_bytes) && !spill.is_writing(&part.segment);
    rows.log.layouts().now.parts().filter(is_small).count()
}

/// The segments to empty, in order: none while the waste is at most half of the live records.
fn choose(rows: &Rows) -> Vec<Part> {
    let appenders = [&rows.log.spill, &rows.log.moved].map(|appender| appender.lock().unwrap());
    let (table_bytes, layout) = (rows.table_bytes(), &mut rows.log.layouts().now);
    layout.prune();
    let is_ended = |part: &&Part| !appenders.iter().any(|appender| appender.is_writing(&part.segment));
    let mut parts: Vec<&Part> =
        layout.parts().filter(is_ended).filter(|it| !it.segment.is_doubtful()).collect();
    let mut excess = parts.iter().copied().map(waste).sum::<u64>().saturating_sub(layout.live_count() / 2);
    if excess == 0 {
        parts.retain(|part| Appender::is_small(part, table_bytes));
        parts.sort_by_key(|part| part.live_count());
        parts.truncate(if parts.len() > SMALL_SEGMENTS { SMALL_SEGMENTS } else { 0 });
        return parts.into_iter().cloned().collect();
    }
    parts.sort_by_key(|part| std::cmp::Reverse((waste(part) << 20) / u64::from(part.records)));
    let is_needed = |part: &&Part| {
        let is_needed = excess > 0;
        excess = excess.saturating_sub(waste(part));
        is_needed
    };
    parts.into_iter().take_while(is_needed).cloned().collect()
}

impl Engine {
    /// One round of compaction on each table that needs it. Says whether any did.
    pub fn compact_a_little(&self) -> Result<bool> {
        let _alone = self.upkeep.lock().unwrap();
        self.compact_round()
    }

    /// The rounds that a checkpoint's writes have earned, so that checkpoints which come back to back cannot
    /// outrun compaction.
    pub fn compact_after_checkpoint(&self) -> Result<()> {
        let rounds = 1 + 2 * self.checkpoint_bytes.swap(0, Relaxed) / ROUND_BYTES;
        (0..rounds)
            .map(|_| self.compact_a_little())
            .take_while(|more| *more != Ok(false))
            .try_for_each(|more| more.map(drop))
    }

    /// Makes a call that is about to add to the waste wait for a round, if compaction has fallen far behind.
    /// It never waits for a checkpoint. The caller has not entered.
    pub(crate) fn let_compaction_catch_up(&self) {
        while self.is_behind.load(Relaxed) && !self.is_saving.load(Relaxed) {
            match self.upkeep.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
                alone => return drop(alone.map(|_alone| self.compact_round())),
            }
        }
    }

    /// If rows cannot leave memory for a full disk, frees what deletions have left.
    /// The caller has not entered.
    pub(crate) fn free_space_if_stuck(&self) {
        let is_stuck = || self.home.is_stuck.load(Relaxed) && self.home.files().is_disk_full();
        while is_stuck() && !self.is_saving.load(Relaxed) {
            match self.upkeep.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
                Ok(_alone) if self.compact_round() == Ok(true) && self.make_room().is_err() => {}
                _ => return,
            }
        }
    }

    /// The caller holds the upkeep.
    pub(crate) fn compact_round(&self) -> Result<bool> {
        let Some(history) = self.history.as_ref().filter(|_| !self.home.is_read_only) else {
            return Ok(false);
        };
        let (files, all) = (&history.files, self.table_contents());
        let live_bytes: u64 = all.iter().map(|it| it.read().unwrap().table_bytes()).sum();
        let mut goal = files.is_disk_full().then_some(Goal::Waste(FULL_SHARE));
        let (mut has_moved, mut is_behind, mut result, mut small) = (false, false, Ok(()), 0);
        for contents in &all {
            let mut chosen = choose(&contents.read().unwrap());
            // A copy of what a checkpoint holds must leave room to save every row anew.
            let needs = |part: &Part| part.live_bytes() + part.dead_at_checkpoint.map_or(0, |_| live_bytes);
            let (count, needed) = (chosen.len(), |part: &Part| needs(part) + ROUND_BYTES.min(live_bytes));
            chosen.retain(|part| !files.is_disk_full() && needed(part) <= files.disk.free_bytes());
            goal = goal.or((chosen.len() < count).then_some(Goal::Waste(TIGHT_SHARE)));
            let _span = (!chosen.is_empty()).then(|| Span::always(Layer::Ssd, "compact"));
            has_moved |= !chosen.is_empty();
            result = result.and(rewrite(contents, chosen, ROUND_BYTES));
            is_behind |= is_far_behind(&contents.read().unwrap());
            small += small_segments(&contents.read().unwrap()).saturating_sub(1);
        }
        if files.may_have_garbage.load(Relaxed) {
            history.sweep();
        }
        if let Some(goal) = goal.or((small >= SMALL_SEGMENTS_IN_ALL.max(all.len())).then_some(Goal::Merge)) {
            result = result.and(self.reclaim_unless_futile(history, goal).map(|moved| has_moved |= moved));
        }
        self.is_behind.store(is_behind && has_moved && result.is_ok(), Relaxed);
        result.map(|()| has_moved)
    }

    /// Looking means reading every manifest, so it is not repeated while nothing has changed.
    fn reclaim_unless_futile(&self, history: &History, goal: Goal) -> Result<bool> {
        let dead = |it: &Contents| it.read().unwrap().log.layouts().now.parts().map(waste).sum::<u64>();
        let dead = self.table_contents().iter().map(dead).sum::<u64>();
        // While rows go on changing, it looks again only when the waste has doubled.
        let dead = if history.files.is_disk_full() { dead } else { dead.next_power_of_two() };
        let manifests = history.catalog().all().map(|it| it.manifest).collect();
        let standing = Some((goal, manifests, history.pinned().has_readers(), dead));
        if *self.futile.lock().unwrap() == standing {
            return Ok(false);
        }
        self.reclaim(goal)
            .inspect(|&has_moved| *self.futile.lock().unwrap() = standing.filter(|_| !has_moved))
    }

    /// Rewrites the table's segments that `is_due`. The caller holds the upkeep.
    pub(crate) fn rewrite_where(&self, table: &Table, is_due: impl Fn(&Part) -> bool) -> Result<()> {
        let Ok(contents) = table.contents() else { return Ok(()) };
        let layout = contents.read().unwrap().log.layouts().now.clone();
        let due: Vec<u32> =
            layout.parts().filter(|part| is_due(part)).map(|part| part.segment.number).collect();
        if due.is_empty() {
            return Ok(());
        }
        let mut rows = contents.write().unwrap();
        rows.log.end_segments();
        let layout = rows.log.layouts().now.clone();
        drop(rows);
        rewrite(
            &contents,
            due.into_iter().filter_map(|number| layout.part(number).cloned()).collect(),
            u64::MAX,
        )
    }
}

/// Stops after about `room` bytes. No checkpoint is under way, and none of the segments is still growing.
fn rewrite(contents: &RwLock<Rows>, parts: Vec<Part>, mut room: u64) -> Result<()> {
    for part in parts {
        let (live, mut is_damaged) = (part.live(), false);
        for batch in live.batches() {
            if room == 0 {
                return Ok(());
            }
            room = room.saturating_sub(
                live.records.range_cardinality(batch.clone()) * part.segment.record_bytes as u64,
            );
            // The outer error is the read's.
            let carry = |batch| live.read(batch, |records| Ok(move_records(contents, records)));
            carry(batch.clone()).unwrap_or_else(|_| {
                is_damaged = true;
                live.records.range(batch).filter_map(|record| carry(record..record + 1).ok()).collect()
            })?;
        }
        if is_damaged {
            contents.write().unwrap().give_up_on(&part.segment)?;
        }
        contents.read().unwrap().log.layouts().now.prune();
    }
    Ok(())
}

fn move_records(contents: &RwLock<Rows>, records: &[(Address, &[u8])]) -> Result<()> {
    let size = contents.read().unwrap().batch_records();
    records.chunks(size).try_for_each(|records| {
        let rows = contents.read().unwrap();
        let fill = |(_, old): &(Address, &[u8]), new: &mut [u8]| new.copy_from_slice(old);
        let run = rows.append(&mut rows.log.moved.lock().unwrap(), records, fill)?;
        drop(rows);
        take_moved(contents, records, &run)
    })
}

/// Points the rows of these records at their copies in `run`.
pub fn take_moved(contents: &RwLock<Rows>, records: &[(Address, &[u8])], run: &Run) -> Result<()> {
    let moves = records.iter().zip(run.addresses());
    let moves = moves.map(|(&(old, content), new)| Move { key: key_of(content), old, new }).collect();
    let mut rows = contents.write().unwrap();
    rows.log.layouts().now.add(run);
    rows.repoint(moves)
}

struct Move {
    key: u64,
    old: Address,
    new: Address,
}

impl Rows {
    /// For a segment whose remaining records cannot be read. Their rows that are in memory will be saved
    /// anew. Cold ones are lost, and no checkpoint succeeds until they are written again or deleted.
    fn give_up_on(&mut self, segment: &Segment) -> Result<()> {
        let (mut lost, mut rescued) = (Vec::new(), Vec::new());
        self.for_each(
            |row| row.address.segment() == segment.number,
            |row| match self.index.find(row.key) {
                Some(sighting) => {
                    self.note(sighting.slot).set_mark(Mark::new(self.dirty, Address::NONE));
                    rescued.push(row.address);
                }
                None => lost.push(row.key),
            },
        )?;
        self.log.kill(&rescued);
        segment.doubt();
        if lost.is_empty() {
            return Ok(());
        }
        let (count, first) = (lost.len(), Vec::from_iter(lost.iter().take(100).map(|&key| key as i64)));
        Err(segment.damaged(format!(
            "is damaged, and has lost {count} rows; to save the rest, write or delete their keys: {first:?}"
        )))
    }

    /// Of each pair of records, leaves at most one live: the new one, unless the row has been saved or deleted
    /// meanwhile, or the disk fails.
    fn repoint(&mut self, moves: Vec<Move>) -> Result<()> {
        let (mut dead, mut cold) = (Vec::new(), Vec::new());
        let layouts = self.log.layouts();
        for it in moves {
            match self.index.find(it.key).map(|sighting| self.note(sighting.slot)) {
                _ if !layouts.now.is_live(it.old) => dead.push(it.new),
                Some(note) => {
                    note.set_mark(Mark::new(note.mark().state(), it.new));
                    dead.push(it.old);
                }
                None => cold.push(it),
            }
        }
        drop(layouts);
        let (keys, first): (Vec<u64>, _) = (cold.iter().map(|it| it.key).collect(), dead.len());
        dead.extend(cold.iter().map(|it| it.new));
        let result = self.cold.change(&keys, |at, entry| {
            dead[first + at] = cold[at].old;
            entry.map(|entry| Entry { address: cold[at].new, ..entry })
        });
        self.log.kill(&dead);
        result
    }
}
