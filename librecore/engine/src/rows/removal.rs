//! Deleting rows, taking them out of memory, and giving that memory back.
#![deny(unsafe_code)]

use std::sync::RwLock;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::Result;

use super::{Ages, Mark, Rows};
use crate::block::{BLOCK, find_block};
use crate::index::Index;
use crate::kernels::prefetch::prefetch;
use crate::tier::Copies;

/// Deletes the keys' rows, if they have any and it `is_due` for the key's position and the row's ages.
/// Adds how many to `deleted`, even if the disk then fails.
pub fn delete(
    rows: &RwLock<Rows>,
    keys: &[u64],
    is_due: impl Fn(usize, Ages) -> bool,
    deleted: &mut u64,
) -> Result<()> {
    let shared = rows.read().unwrap();
    if shared.home.files.is_none() {
        *deleted += shared.remove(&shared.resident(keys, &is_due).0);
        return Ok(());
    }
    drop(shared);
    rows.write().unwrap().delete(keys, is_due, deleted)
}

impl Rows {
    /// As `delete`, for a store with a directory.
    pub fn delete(
        &mut self,
        keys: &[u64],
        is_due: impl Fn(usize, Ages) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        // Cold entries go first. Were that to fail after a row had left memory, its stale entry would count.
        let (mut dead, mut is_resident) = (Vec::new(), vec![false; keys.len()]);
        for (keys, found) in keys.chunks(BLOCK).zip(is_resident.chunks_mut(BLOCK)) {
            find_block(&self.index, keys, |at, _| found[at] = true);
        }
        let result = self.cold.remove(keys, |at, entry| {
            let dies = !is_resident[at] && is_due(at, entry.ages);
            dead.extend(dies.then_some(entry.address));
            dies || is_resident[at]
        });
        let mut removed = dead.len() as u64;
        if result.is_ok() {
            let ((resident, mut slots), mut copies) = (self.resident(keys, &is_due), Copies::default());
            slots.sort_unstable();
            slots.dedup();
            for slot in slots {
                self.make_dirty(slot, &mut copies);
                dead.push(self.note(slot).mark().address());
            }
            self.keep_copies(copies);
            removed += self.remove(&resident);
        }
        self.log.kill(&dead);
        let count = self.count.get_mut();
        (*count, *deleted) = (count.wrapping_sub(removed), *deleted + removed);
        result
    }

    /// The keys in memory that are due, and their slots.
    fn resident(&self, keys: &[u64], is_due: &impl Fn(usize, Ages) -> bool) -> (Vec<u64>, Vec<u32>) {
        let mut found = (Vec::new(), Vec::new());
        for (first, keys) in (0..).step_by(BLOCK).zip(keys.chunks(BLOCK)) {
            find_block(&self.index, keys, |at, sighting| {
                let ages = if self.shape.ages > 0 { self.note(sighting.slot).ages() } else { [0; 2] };
                if is_due(first + at, ages) {
                    found.extend([(keys[at], sighting.slot)]);
                }
            });
        }
        found
    }

    /// Takes these keys out of memory, and says how many were still there.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        let mut removed = 0;
        for keys in keys.chunks(BLOCK) {
            let _writing = self.activity.begin();
            keys.iter().for_each(|&key| prefetch(self.index.home(key)));
            let freed: Vec<u32> = keys.iter().filter_map(|&key| self.index.remove(key)).collect();
            freed.iter().for_each(|&slot| self.vacate(slot));
            self.slots.lock().unwrap().free(&freed);
            removed += freed.len() as u64;
        }
        removed
    }

    fn vacate(&self, slot: u32) {
        if self.notes.is_kept() {
            self.note(slot).set_mark(Mark::VACANT);
        }
        if self.heat.is_kept() {
            self.heat(slot).store(0, Relaxed);
        }
    }

    /// Moves the last rows into the vacant slots, and returns the memory beyond them. Only in a tiered store.
    pub fn pack(&mut self) -> Result<()> {
        let (end, kept) = (self.slot_count(), self.index.len() as u32);
        let movers: Vec<u32> = (kept..end).filter(|&slot| self.note(slot).mark() != Mark::VACANT).collect();
        // A checkpoint goes through the slots once, and would miss a row that moved behind it.
        let awaited = self.dirty.other();
        self.spill(&movers, |state| state == awaited)?;
        let mut holes = self.slots.get_mut().unwrap().shorten(kept.into());
        holes.extend(self.index.take_hands());
        holes.retain(|&slot| slot < kept);
        assert_eq!(holes.len(), movers.len());
        for (movers, holes) in movers.chunks(BLOCK).zip(holes.chunks(BLOCK)) {
            movers.iter().for_each(|&slot| prefetch(self.index.home(self.note(slot).key())));
            for (&from, &to) in movers.iter().zip(holes) {
                self.copy_slot(from, to);
                self.index.repoint(self.note(to).key(), to);
                self.vacate(from);
            }
        }
        if kept < end {
            self.values.release_from(kept.into());
            self.state.release_from(kept.into());
            self.notes.release_from(kept.into());
            self.heat.release_from(kept.into());
        }
        if self.slots.get_mut().unwrap().is_index_oversized() {
            self.rebuild_index(kept)?;
        }
        Ok(())
    }

    /// The index never shrinks, so one that a large call has stretched is replaced.
    fn rebuild_index(&mut self, rows: u32) -> Result<()> {
        let index = Index::new(self.index.salt())?;
        index.reserve(rows.into())?;
        // The old one goes first, since the budget has no room for both.
        self.index = index;
        for slot in 0..rows {
            let inserted = self.index.lock_or_insert(self.note(slot).key(), |hand| hand.push(slot));
            inserted.expect("its room is reserved");
        }
        self.slots.get_mut().unwrap().note_new_index();
        Ok(())
    }
}
