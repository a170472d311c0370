//! A table's records: which are live now, which were at a checkpoint's snapshot, and where more are appended.
//!
//! A record is live now exactly if a row's state, or the cold entry of a row that is not in memory, points to it.

use std::sync::{Mutex, MutexGuard};

use recore_common::Result;

use crate::memtable::MemTable;
use crate::schema::Address;
use crate::storage::{Appended, Appender, SegmentMeta, SegmentSet};
use crate::util::Charge;

#[derive(Default)]
pub struct RecordLog {
    sets: Mutex<SegmentSets>,
    /// For rows that leave memory, and for pre-images.
    pub(super) spill: Mutex<Appender>,
    /// For rows that compaction moves, which tend to live longer.
    pub(super) moved: Mutex<Appender>,
    pub(super) pre_images: Mutex<Vec<(PreImages, [Charge; 2])>>,
}

#[derive(Default)]
pub struct SegmentSets {
    pub now: SegmentSet,
    /// While a checkpoint is under way: the table at its snapshot, once every unflushed row has been saved.
    pub(super) snapshot: Option<Result<SegmentSet>>,
}

impl SegmentSets {
    pub(super) fn add(&mut self, run: &Appended) {
        self.now.add(run);
        self.snapshot.iter_mut().flatten().for_each(|set| set.add(run));
    }

    pub(super) fn kill(&mut self, now: Address, in_snapshot: Address) {
        self.now.kill(now);
        self.snapshot.iter_mut().flatten().for_each(|set| set.kill(in_snapshot));
    }
}

impl RecordLog {
    pub fn sets(&self) -> MutexGuard<'_, SegmentSets> {
        self.sets.lock().unwrap()
    }

    pub fn kill(&self, addresses: &[Address]) {
        let now = &mut self.sets().now;
        addresses.iter().for_each(|&address| now.kill(address));
    }

    /// The set, without the segments that are still growing.
    pub fn ended(&self) -> SegmentSet {
        let appenders = [&self.spill, &self.moved].map(|appender| appender.lock().unwrap());
        let is_ended =
            |meta: &&SegmentMeta| !appenders.iter().any(|appender| appender.is_writing(&meta.segment));
        self.sets().now.segments().filter(is_ended).cloned().collect()
    }

    /// Leaves every segment ready to be sealed.
    pub fn end_segments(&mut self) {
        (self.spill, self.moved) = Default::default();
    }
}

/// Copy-on-write: rows as they were at a checkpoint's snapshot, which changed before it had flushed them.
#[derive(Default)]
pub struct PreImages {
    pub(super) contents: Vec<u8>,
    /// The records that they replace in the checkpoint.
    pub(super) replaced: Vec<Address>,
}

impl PreImages {
    pub fn push(&mut self, rows: &MemTable, slot: u32, replaced: Address) {
        let start = self.contents.len();
        self.contents.resize(start + rows.layout().content_bytes(), 0);
        rows.copy_record(slot, &mut self.contents[start..]);
        self.replaced.push(replaced);
    }
}
