//! One shard's slots: giving them to keys, and taking them back.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use recore_engine::prefetch_near;

use super::entry::{self, Entry, Hasher, MAX_USES, Row, Usage};

/// A row is evicted from among this many adjacent entries.
pub const WINDOW: usize = 32;

const AHEAD: usize = 8;

/// By how often a row has been used again: what its age counts for. The row whose age counts for most is evicted.
const WEIGHTS: [u64; MAX_USES as usize + 1] = {
    let (mut weights, mut uses) = ([0; MAX_USES as usize + 1], 0);
    while uses < weights.len() {
        weights[uses] = (1 << 16) / (uses as u64 + 1).pow(3);
        uses += 1;
    }
    weights
};

/// An occurrence of a key that has no slot.
pub struct Miss {
    pub key: u64,
    /// In its batch.
    pub number: u32,
    pub table: u32,
}

#[derive(Default)]
pub struct Assigned {
    pub added: Vec<Row>,
    pub evicted: Vec<(Row, Usage)>,
    /// Whether every key got a slot.
    pub is_whole: bool,
}

pub struct Shard {
    first_entry: usize,
    mask: usize,
    first_slot: u32,
    slots: u32,
    /// The slots from this one on have never been used.
    fresh: u32,
    freed: Vec<u32>,
    /// The window in which the search for a row to evict goes on.
    hand: usize,
}

impl Shard {
    pub fn new(first_entry: usize, bits: u32, first_slot: usize, slots: usize) -> Self {
        let (mask, first_slot, slots) = ((1 << bits) - 1, first_slot as u32, slots as u32);
        Self { first_entry, mask, first_slot, slots, fresh: 0, freed: Vec::new(), hand: 0 }
    }

    pub fn rows(&self) -> usize {
        self.fresh as usize - self.freed.len()
    }

    /// `in_flight` ends with the misses' own batch. It stops at the first key that finds no slot.
    pub fn assign<'a>(
        &mut self,
        entries: &[Entry],
        hasher: Hasher,
        misses: impl Iterator<Item = &'a Miss>,
        in_flight: RangeInclusive<u64>,
        slots: &[AtomicU32],
    ) -> Assigned {
        let misses = Vec::from_iter(misses.map(|miss| (miss, hasher.home(miss.table as usize, miss.key))));
        let mut assigned = Assigned { added: Vec::with_capacity(misses.len()), ..Assigned::default() };
        for (at, &(&Miss { key, number, table }, home)) in misses.iter().enumerate() {
            if let Some((later, home)) = misses.get(at + AHEAD) {
                entry::prefetch(entries, *home);
                prefetch_near(&slots[later.number as usize]);
            }
            let find = |mask| entry::find(entries, mask, home, table as usize, key);
            let mut usage = find(self.mask).1;
            if usage.is_empty() {
                let mut evict =
                    |shard: &mut Self| shard.evict(entries, hasher, &in_flight, &mut assigned.evicted);
                let Some(slot) = self.free_slot().or_else(|| evict(self)) else { return assigned };
                usage = Usage::new(slot, table as usize, *in_flight.end());
                // The eviction may have moved entries.
                entries[find(self.mask).0].set(key, usage);
                assigned.added.push(Row { key, table, slot: self.first_slot + slot });
            }
            slots[number as usize].store(self.first_slot + usage.slot(), Relaxed);
        }
        Assigned { is_whole: true, ..assigned }
    }

    fn free_slot(&mut self) -> Option<u32> {
        self.freed.pop().or_else(|| (self.fresh < self.slots).then(|| (self.fresh, self.fresh += 1).0))
    }

    fn evict(
        &mut self,
        entries: &[Entry],
        hasher: Hasher,
        in_flight: &RangeInclusive<u64>,
        evicted: &mut Vec<(Row, Usage)>,
    ) -> Option<u32> {
        let (oldest, now) = (*in_flight.start(), *in_flight.end());
        let score = |(at, entry): (usize, &Entry)| {
            let usage = entry.load();
            let may_go = !usage.is_empty() & !usage.is_used_since(oldest, now);
            u64::from(may_go) * (usage.age(now) * WEIGHTS[usage.uses() as usize] * WINDOW as u64 + at as u64)
        };
        for _ in 0..=self.mask / WINDOW {
            let start = self.first_entry + self.hand;
            self.hand = (self.hand + WINDOW) & self.mask;
            let later = &entries[self.first_entry + ((self.hand + 2 * WINDOW) & self.mask)..][..WINDOW];
            later.iter().step_by(4).for_each(|entry| prefetch_near(entry));
            if let Some(best @ 1..) = entries[start..][..WINDOW].iter().enumerate().map(score).max() {
                let place = start + best as usize % WINDOW;
                let usage = entries[place].load();
                evicted.push((entries[place].row(usage, self.first_slot + usage.slot()), usage));
                self.clear(entries, hasher, place);
                return Some(usage.slot());
            }
        }
        None
    }

    /// Moves back the later entries that the gap would cut off from their homes.
    fn clear(&self, entries: &[Entry], hasher: Hasher, mut gap: usize) {
        let mut place = entry::next(gap, self.mask);
        while let usage @ Usage(1..) = entries[place].load() {
            let key = entries[place].key();
            let back = |to: usize| place.wrapping_sub(to) & self.mask;
            if back(hasher.home(usage.table(), key)) >= back(gap) {
                entries[gap].set(key, usage);
                gap = place;
            }
            place = entry::next(place, self.mask);
        }
        entries[gap].set(0, Usage(0));
    }

    pub fn remove(&mut self, entries: &[Entry], hasher: Hasher, table: usize, key: u64) {
        let (place, usage) = entry::find(entries, self.mask, hasher.home(table, key), table, key);
        if !usage.is_empty() {
            self.clear(entries, hasher, place);
            self.freed.push(usage.slot());
        }
    }

    pub fn undo(&mut self, entries: &[Entry], hasher: Hasher, assigned: &Assigned) {
        assigned.added.iter().for_each(|row| self.remove(entries, hasher, row.table as usize, row.key));
        // Rows are evicted only once no slot is free, so theirs were the last to be given.
        self.freed.truncate(self.freed.len() - assigned.evicted.len());
        for &(Row { key, table, .. }, usage) in &assigned.evicted {
            let home = hasher.home(table as usize, key);
            entries[entry::find(entries, self.mask, home, table as usize, key).0].set(key, usage);
        }
    }
}
