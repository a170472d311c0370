//! Taking slots from their keys: removing rows, closing the gaps, and changing which keys are dense.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::Result;

use super::dense::{MAX_DENSE, pays};
use super::{Frequency, MemTable, RowState, Slots};
use crate::batch::NO_SLOT;
use crate::index::{AHEAD, BLOCK, Index};
use crate::util::{prefetch, prefetch_values, try_filled, try_with_capacity};

impl MemTable {
    /// Says how many of the keys had a row.
    pub fn remove(&mut self, keys: &[u64]) -> u64 {
        self.resolved.clear();
        let (mut removed, mut freed) = (0, Vec::with_capacity(BLOCK));
        for keys in keys.chunks(BLOCK) {
            keys.iter().for_each(|&key| self.prefetch_bucket(key));
            for &key in keys {
                let slot = match self.dense_slot(key) {
                    Some(_) => self.slot_of(key).inspect(|&slot| {
                        self.locks.set_present(slot, false);
                        *self.dense_rows.get_mut() -= 1;
                    }),
                    None => self.index.remove(key).inspect(|&slot| freed.push(slot)),
                };
                if let Some(slot) = slot {
                    self.vacate(slot);
                    self.counts.get_mut().unwrap().count(key, -1);
                    removed += 1;
                }
            }
            self.slots.get_mut().unwrap().free(&mut freed);
        }
        removed
    }

    fn vacate(&self, slot: u32) {
        if self.meta.is_kept() {
            self.meta(slot).set_state(RowState::VACANT);
        }
        if self.frequencies.is_kept() {
            self.frequency(slot).store(0, Relaxed);
        }
    }

    /// The slots whose rows `shrink` would move.
    pub fn slots_to_move(&self) -> Vec<u32> {
        (self.len() as u32..self.slot_count())
            .filter(|&slot| self.meta(slot).state() != RowState::VACANT)
            .collect()
    }

    /// Moves the last rows into the vacant slots, and frees the memory beyond them. Only if it is tiered, and so has
    /// no dense keys.
    pub fn shrink(&mut self, movers: &[u32]) -> Result<()> {
        self.resolved.clear();
        let (end, kept) = (self.slot_count(), self.len() as u32);
        let mut holes = self.slots.get_mut().unwrap().shorten(kept.into());
        holes.extend(self.index.take_cached_slots());
        holes.retain(|&slot| slot < kept);
        assert_eq!((holes.len(), self.dense), (movers.len(), 0));
        for (movers, holes) in movers.chunks(BLOCK).zip(holes.chunks(BLOCK)) {
            movers.iter().for_each(|&slot| self.prefetch_bucket(self.meta(slot).key()));
            for (&from, &to) in movers.iter().zip(holes) {
                self.swap_slots(from, to);
                self.index.repoint(self.meta(to).key(), to);
            }
        }
        if kept < end {
            self.release_from(kept);
        }
        if self.slots.get_mut().unwrap().is_index_oversized() {
            self.rebuild_index(kept)?;
        }
        Ok(())
    }

    fn release_from(&mut self, slot: u32) {
        self.values.release_from(slot.into());
        self.state.release_from(slot.into());
        self.meta.release_from(slot.into());
        self.frequencies.release_from(slot.into());
    }

    /// The index never shrinks, so one that a large call has stretched is replaced.
    fn rebuild_index(&mut self, rows: u32) -> Result<()> {
        let index = Index::new(self.index.salt())?;
        index.reserve(rows.into())?;
        // The old one goes first, since the budget has no room for both.
        self.index = index;
        for slot in 0..rows {
            self.index.insert(self.meta(slot).key(), slot).expect("its room is reserved");
        }
        self.slots.get_mut().unwrap().note_new_index();
        Ok(())
    }

    /// The bound on dense keys that would now be better, if any. None above `limit` is.
    pub fn better_dense(&self, limit: u64) -> Option<u32> {
        if limit == 0 && self.dense == 0 {
            return None;
        }
        let (limit, dense_rows) = (limit.min(MAX_DENSE.into()) as u32, self.dense_rows.load(Relaxed));
        if self.dense == limit && dense_rows == u64::from(limit) {
            return None;
        }
        let (slot_bytes, hashed) = self.slots.lock().unwrap().slot_bytes_and_hashed();
        let bound =
            self.counts.lock().unwrap().next_bound(self.dense, limit, [dense_rows, hashed], slot_bytes);
        Some(bound).filter(|&bound| bound != self.dense)
    }

    /// For an empty table that is about to get that many rows, most likely of the keys below `limit`. Making those
    /// dense now spares moving them.
    pub fn expect_rows(&mut self, rows: u64, limit: u64) -> Result<()> {
        let (slot_bytes, _) = self.slots.get_mut().unwrap().slot_bytes_and_hashed();
        let fits = self.slot_count() == 0
            && limit <= MAX_DENSE.into()
            && rows <= limit
            && pays(rows, limit as u32, slot_bytes);
        if fits && limit > 0 { self.set_dense(limit as u32) } else { Ok(()) }
    }

    /// Makes the keys below `dense` their own slots, and hashes the others. A failure changes nothing.
    pub fn set_dense(&mut self, dense: u32) -> Result<()> {
        let result = self.move_rows(dense);
        self.counts.get_mut().unwrap().backoff = if result.is_ok() { 0 } else { self.len() / 8 };
        result
    }

    fn move_rows(&mut self, dense: u32) -> Result<()> {
        let (old, first) = (self.dense, self.dense.min(dense));
        let moving = || {
            let no_longer_dense = (first..old).filter(|&slot| self.locks.is_present(slot));
            no_longer_dense.map(|slot| (u64::from(slot), slot)).chain(self.index.entries())
        };
        let (mut count, mut hashed) = (0, 0);
        moving().for_each(|(key, _)| (count, hashed) = (count + 1, hashed + u64::from(key >= dense.into())));
        let end = Slots::check_count(u64::from(dense) + hashed)?;
        self.map_columns(end.into())?;

        // For each slot from `first` on: where its row goes.
        let span = if count == 0 { 0 } else { end.max(self.slot_count()) - first };
        let (mut targets, mut sources) = (try_filled(NO_SLOT, span as usize)?, try_with_capacity(count)?);
        let (mut index, mut next) = (Index::new(self.index.salt())?, dense);
        for (key, slot) in moving() {
            let is_hashed = key >= dense.into();
            if is_hashed {
                index.insert(key, next)?;
            }
            targets[(slot - first) as usize] = if is_hashed { next } else { key as u32 };
            next += u32::from(is_hashed);
        }

        self.resolved.clear();
        *self.dense_rows.get_mut() = self.len() - hashed;
        (self.index, self.dense) = (index, dense);
        (first..old).for_each(|slot| self.locks.set_present(slot, false));
        for (slot, &target) in (first..).zip(&targets).filter(|(_, target)| **target != NO_SLOT) {
            sources.push(slot);
            if target < dense {
                self.locks.set_present(target, true);
            }
        }
        let counts = self.counts.get_mut().unwrap();
        let highest = targets.iter().filter(|&&target| target < dense).max().map_or(0, |last| last + 1);
        counts.touched = counts.touched.max(highest).min(dense);
        self.permute(first, &mut targets, sources);
        self.slots.get_mut().unwrap().restart(dense.into(), end.into());
        self.release_from(end);
        Ok(())
    }

    /// Each swap puts one row in its place. Going through all the sources in turn, rather than along each cycle,
    /// lets the fetches overlap.
    fn permute(&mut self, first: u32, targets: &mut [u32], mut sources: Vec<u32>) {
        let place = |slot: u32| (slot - first) as usize;
        while !sources.is_empty() {
            let mut kept = 0;
            for at in 0..sources.len() {
                let later = sources.get(at + AHEAD).map(|&slot| targets[place(slot)]);
                if let Some(later) = later.filter(|&slot| slot != NO_SLOT) {
                    prefetch(&targets[place(later)]);
                    prefetch_values(self.values_at(later), self.layout.format);
                }
                let (from, to) = (sources[at], targets[place(sources[at])]);
                if to != NO_SLOT && to != from {
                    self.swap_slots(from, to);
                    targets.swap(place(from), place(to));
                    sources[kept] = from;
                    kept += 1;
                }
            }
            sources.truncate(kept);
        }
    }

    /// The caller tells the index.
    fn swap_slots(&mut self, one: u32, other: u32) {
        assert!(one != other && self.is_mapped(one.max(other)));
        // SAFETY: the cells are mapped and apart, and no one else has the table.
        unsafe {
            ptr::swap_nonoverlapping(self.values_at(one), self.values_at(other), self.layout.format.bytes());
            ptr::swap_nonoverlapping(self.state_at(one), self.state_at(other), self.layout.state_width);
        }
        if self.meta.is_kept() {
            let [ones, others] = [one, other].map(|slot| self.meta(slot));
            let (key, state, stamps) = (ones.key(), ones.state(), ones.stamps());
            ones.set(others.key(), others.state(), others.stamps());
            others.set(key, state, stamps);
        }
        if self.frequencies.is_kept() {
            let ones = Frequency::load(self.frequency(one));
            Frequency::load(self.frequency(other)).store(self.frequency(one));
            ones.store(self.frequency(other));
        }
    }
}
