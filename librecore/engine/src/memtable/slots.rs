//! Which of a table's slots are free, and how many are reserved to calls under way.

use recore_common::{Result, bail};

use super::RowLocks;
use crate::index::STRIPES;
use crate::util::Charge;

/// The most rows that a table holds in memory.
const MAX_ROWS: u64 = u32::MAX as u64;

/// Each stripe takes slots a few at a time. That spares this mutex, and puts a stripe's rows and state
/// on pages of their own, so that a step, which goes stripe by stripe, walks fewer page tables.
const MAX_CACHED_SLOTS: u64 = 1024;

/// What the budget is charged for a row's share of the index, which averages 25 bytes.
const INDEX_BYTES_A_ROW: u64 = 28;

pub struct Slots {
    /// Slots below this have been handed out, and take memory.
    touched: u64,
    /// Those below this belong to the dense keys.
    dense: u64,
    free: Vec<u32>,
    /// The most slots that calls under way may still take.
    reserved: u64,
    /// Of those, how many the budget has been asked for.
    budgeted: u64,
    /// The most slots that the index has served. It keeps that size when they are given back.
    indexed: u64,
    slot_bytes: u64,
    charge: Charge,
}

impl Slots {
    pub fn new(slot_bytes: u64, charge: Charge) -> Self {
        Self {
            touched: 0,
            dense: 0,
            free: Vec::new(),
            reserved: 0,
            budgeted: 0,
            indexed: 0,
            slot_bytes,
            charge,
        }
    }

    pub fn row_bytes(&self) -> u64 {
        self.slot_bytes + INDEX_BYTES_A_ROW
    }

    /// Without that many of the dense keys' slots.
    pub fn bytes(&self, untouched: u64) -> u64 {
        (self.touched - untouched) * self.slot_bytes + RowLocks::bytes_for(self.touched)
    }

    /// A slot's size, and how many hashed keys have, or are about to take.
    pub fn slot_bytes_and_hashed(&self) -> (u64, u64) {
        (self.slot_bytes, self.touched - self.dense - self.free.len() as u64)
    }

    fn cost(&self, taking: u64) -> u64 {
        let slots = self.touched_after(taking);
        slots * self.slot_bytes + (slots - self.dense).max(self.indexed) * INDEX_BYTES_A_ROW
    }

    pub fn touched(&self) -> u64 {
        self.touched
    }

    /// How many slots must be mapped to keep the reservations.
    pub fn capacity(&self) -> Result<u64> {
        let needed = self.touched_after(self.reserved);
        Self::check_count(needed + STRIPES as u64 * Self::cache_size(2 * needed)).map(u64::from)
    }

    pub fn check_count(slots: u64) -> Result<u32> {
        if slots > MAX_ROWS {
            bail!(OutOfMemory, "a table holds at most {MAX_ROWS} rows in memory");
        }
        Ok(slots as u32)
    }

    fn touched_after(&self, taking: u64) -> u64 {
        self.touched + taking.saturating_sub(self.free.len() as u64)
    }

    /// Reserves `count` slots, of which `expected` are charged to the budget.
    pub fn reserve(&mut self, count: u64, expected: u64) -> Result<()> {
        self.charge.try_set(self.cost(self.budgeted + expected))?;
        self.reserved += count;
        self.budgeted += expected;
        Ok(())
    }

    /// Ends that much of a reservation, leaving the budget charged for the slots that were really taken.
    pub fn release(&mut self, count: u64, expected: u64) {
        self.reserved -= count;
        self.budgeted -= expected;
        self.charge.set(self.cost(self.budgeted));
    }

    /// A 4,096th of the table, so that the stripes' caches together hold under 2% of it.
    fn cache_size(slots: u64) -> u64 {
        (slots / 4096).clamp(1, MAX_CACHED_SLOTS)
    }

    /// Refills a stripe's empty cache, to be popped: with freed slots, or else with new ones in a row.
    pub fn refill(&mut self, cache: &mut Vec<u32>) {
        if self.free.is_empty() {
            let end = self.touched + Self::cache_size(self.touched - self.dense);
            cache.extend((self.touched as u32..end as u32).rev());
            self.touched = end;
        } else {
            let kept = self.free.len() - Self::cache_size(self.free.len() as u64) as usize;
            cache.extend(self.free.drain(kept..));
        }
    }

    /// Frees slots that held rows.
    pub fn free(&mut self, slots: &mut Vec<u32>) {
        self.free.append(slots);
    }

    /// For a new index, whose keys fill the slots from `dense` up to `touched`.
    pub fn restart(&mut self, dense: u64, touched: u64) {
        (self.dense, self.touched, self.free) = (dense, touched, Vec::new());
        self.note_new_index();
    }

    /// Gives back all but the first slots, which the caller fills, and returns those that were free.
    pub fn shorten(&mut self, kept: u64) -> Vec<u32> {
        (self.indexed, self.touched) = (self.indexed.max(self.touched), kept);
        let free = std::mem::take(&mut self.free);
        self.release(0, 0);
        free
    }

    pub fn is_index_oversized(&self) -> bool {
        self.indexed > self.touched + self.touched / 4
    }

    pub fn note_new_index(&mut self) {
        self.indexed = 0;
        self.release(0, 0);
    }
}
