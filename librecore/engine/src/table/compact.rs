//! Moving a table's live records out of segments that are mostly dead.

use std::sync::RwLock;

use recore_common::Result;

use super::TableData;
use crate::cold::ColdEntry;
use crate::memtable::RowState;
use crate::schema::Address;
use crate::storage::{Appended, Segment, SegmentMeta, key_of};

/// About the most that one round moves of a table. A checkpoint waits for the round that is under way.
pub const ROUND_BYTES: u64 = 32 << 20;

/// A table with more small segments than this has them merged.
const SMALL_SEGMENTS: usize = 32;

/// Rewrites the segments that `is_due`. No checkpoint is under way.
pub fn rewrite_where(data: &RwLock<TableData>, is_due: impl Fn(&SegmentMeta) -> bool) -> Result<()> {
    let set = data.read().unwrap().log.sets().now.clone();
    let due: Vec<u32> =
        set.segments().filter(|meta| is_due(meta)).map(|meta| meta.segment.number()).collect();
    if due.is_empty() {
        return Ok(());
    }
    let mut rows = data.write().unwrap();
    rows.log.end_segments();
    let set = rows.log.sets().now.clone();
    drop(rows);
    rewrite_segments(
        data,
        due.into_iter().filter_map(|number| set.segment(number).cloned()).collect(),
        u64::MAX,
    )
}

/// Stops after about `room` bytes. No checkpoint is under way, and none of the segments is still growing.
pub fn rewrite_segments(data: &RwLock<TableData>, metas: Vec<SegmentMeta>, mut room: u64) -> Result<()> {
    for meta in metas {
        let (live, mut is_damaged) = (meta.live(), false);
        for batch in live.batches() {
            if room == 0 {
                return Ok(());
            }
            room = room.saturating_sub(
                live.records.range_cardinality(batch.clone()) * meta.segment.record_bytes() as u64,
            );
            // The outer error is the read's.
            let carry = |batch| live.read(batch, |records| Ok(move_records(data, records)));
            carry(batch.clone()).unwrap_or_else(|_| {
                is_damaged = true;
                live.records.range(batch).filter_map(|record| carry(record..record + 1).ok()).collect()
            })?;
        }
        if is_damaged {
            data.write().unwrap().give_up_on(&meta.segment)?;
        }
        data.read().unwrap().log.sets().now.prune();
    }
    Ok(())
}

fn move_records(data: &RwLock<TableData>, records: &[(Address, &[u8])]) -> Result<()> {
    let size = data.read().unwrap().batch_records();
    records.chunks(size).try_for_each(|records| {
        let rows = data.read().unwrap();
        let fill = |(_, old): &(Address, &[u8]), new: &mut [u8]| new.copy_from_slice(old);
        let run = rows.append(&mut rows.log.moved.lock().unwrap(), records, fill)?;
        drop(rows);
        take_moved(data, records, &run)
    })
}

/// Points the rows of these records at their copies in `run`.
pub fn take_moved(data: &RwLock<TableData>, records: &[(Address, &[u8])], run: &Appended) -> Result<()> {
    let moves = records.iter().zip(run.addresses());
    let moves = moves.map(|(&(old, content), new)| Move { key: key_of(content), old, new }).collect();
    let mut rows = data.write().unwrap();
    rows.log.sets().now.add(run);
    rows.repoint(moves)
}

struct Move {
    key: u64,
    old: Address,
    new: Address,
}

impl TableData {
    /// Whether rows that leave memory have made waste faster than it was removed.
    pub fn is_far_behind(&self) -> bool {
        let set = &self.log.sets().now;
        let unsaved =
            set.segments().filter(|meta| meta.dead_at_checkpoint.is_none() && meta.live_count() > 0);
        let excess = unsaved.map(SegmentMeta::waste).sum::<u64>().saturating_sub(set.live_count() / 3 * 2);
        excess * self.layout().record_bytes() as u64 > ROUND_BYTES / 8
    }

    pub fn small_segments(&self) -> usize {
        let (table_bytes, spill) = (self.table_bytes(), self.log.spill.lock().unwrap());
        let is_small = |meta: &&SegmentMeta| meta.is_small(table_bytes) && !spill.is_writing(&meta.segment);
        self.log.sets().now.segments().filter(is_small).count()
    }

    /// The segments to empty, in order: none while the waste is at most half of the live records.
    pub fn segments_to_compact(&self) -> Vec<SegmentMeta> {
        let appenders = [&self.log.spill, &self.log.moved].map(|appender| appender.lock().unwrap());
        let (table_bytes, set) = (self.table_bytes(), &mut self.log.sets().now);
        set.prune();
        let is_ended =
            |meta: &&SegmentMeta| !appenders.iter().any(|appender| appender.is_writing(&meta.segment));
        let mut metas: Vec<&SegmentMeta> =
            set.segments().filter(is_ended).filter(|it| !it.segment.is_poisoned()).collect();
        let mut excess =
            metas.iter().copied().map(SegmentMeta::waste).sum::<u64>().saturating_sub(set.live_count() / 2);
        if excess == 0 {
            metas.retain(|meta| meta.is_small(table_bytes));
            metas.sort_by_key(|meta| meta.live_count());
            metas.truncate(if metas.len() > SMALL_SEGMENTS { SMALL_SEGMENTS } else { 0 });
            return metas.into_iter().cloned().collect();
        }
        metas.sort_by_key(|meta| std::cmp::Reverse((meta.waste() << 20) / u64::from(meta.records)));
        let is_needed = |meta: &&SegmentMeta| {
            let is_needed = excess > 0;
            excess = excess.saturating_sub(meta.waste());
            is_needed
        };
        metas.into_iter().take_while(is_needed).cloned().collect()
    }

    /// For a segment whose remaining records cannot be read. Their rows that are in memory will be saved
    /// anew. Cold ones are lost, and no checkpoint succeeds until they are written again or deleted.
    fn give_up_on(&mut self, segment: &Segment) -> Result<()> {
        let (mut lost, mut rescued) = (Vec::new(), Vec::new());
        self.for_each(
            |row| row.address.segment() == segment.number(),
            |row| match self.mem.slot_of(row.key) {
                Some(slot) => {
                    self.mem.meta(slot).set_state(RowState::new(self.dirty, Address::NONE));
                    rescued.push(row.address);
                }
                None => lost.push(row.key),
            },
        )?;
        self.log.kill(&rescued);
        segment.poison();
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
        let sets = self.log.sets();
        for it in moves {
            match self.mem.slot_of(it.key).map(|slot| self.mem.meta(slot)) {
                _ if !sets.now.is_live(it.old) => dead.push(it.new),
                Some(meta) => {
                    meta.set_state(RowState::new(meta.state().slot_state(), it.new));
                    dead.push(it.old);
                }
                None => cold.push(it),
            }
        }
        drop(sets);
        let (keys, first): (Vec<u64>, _) = (cold.iter().map(|it| it.key).collect(), dead.len());
        dead.extend(cold.iter().map(|it| it.new));
        let result = self.cold.get_mut().unwrap().change(&keys, |at, entry| {
            dead[first + at] = cold[at].old;
            entry.map(|entry| ColdEntry { address: cold[at].new, ..entry })
        });
        self.log.kill(&dead);
        result
    }
}
