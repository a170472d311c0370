//! Which of a table's slots are free, and how many are promised to calls under way.

use crate::memory::Charge;
use crate::{Error, Result};

/// The most rows that a table holds in memory.
pub const MAX_ROWS: u64 = u32::MAX as u64;

pub struct Slots {
    /// Slots below this have been handed out, and take memory.
    touched: u64,
    free: Vec<u32>,
    /// The most slots that calls under way may still take.
    promised: u64,
    /// Of those, how many the budget has been asked for.
    budgeted: u64,
    row_bytes: u64,
    charge: Charge,
}

impl Slots {
    pub fn new(row_bytes: u64, charge: Charge) -> Self {
        Self { touched: 0, free: Vec::new(), promised: 0, budgeted: 0, row_bytes, charge }
    }

    pub fn touched(&self) -> u64 {
        self.touched
    }

    /// How many slots must be mapped before `count` more are promised.
    pub fn capacity_for(&self, count: u64) -> Result<u64> {
        let capacity = self.touched_after(self.promised + count);
        if capacity > MAX_ROWS {
            return Err(Error::OutOfMemory(format!("a table holds at most {MAX_ROWS} rows in memory")));
        }
        Ok(capacity)
    }

    fn touched_after(&self, taking: u64) -> u64 {
        self.touched + taking.saturating_sub(self.free.len() as u64)
    }

    /// Promises `count` slots, of which `expected` are charged to the budget.
    pub fn promise(&mut self, count: u64, expected: u64) -> Result<()> {
        self.charge.try_set(self.touched_after(self.budgeted + expected) * self.row_bytes)?;
        self.promised += count;
        self.budgeted += expected;
        Ok(())
    }

    /// Ends a promise, leaving the budget charged for the slots that were really taken.
    pub fn settle(&mut self, count: u64, expected: u64) {
        self.promised -= count;
        self.budgeted -= expected;
        self.charge.set(self.touched_after(self.budgeted) * self.row_bytes);
    }

    /// Moves `count` promised slots to `hand`, to be popped: freed ones first, new ones in rising order.
    pub fn take(&mut self, count: usize, hand: &mut Vec<u32>) {
        let reused = count.min(self.free.len());
        let end = self.touched + (count - reused) as u64;
        hand.extend((self.touched as u32..end as u32).rev());
        hand.extend(self.free.drain(self.free.len() - reused..));
        self.touched = end;
    }

    /// Frees slots that held rows.
    pub fn free(&mut self, slots: &[u32]) {
        self.free.extend_from_slice(slots);
    }

    /// Takes back what is left of a hand. New slots at the very end go back to costing nothing.
    pub fn give_back(&mut self, hand: &[u32]) {
        let at_end = hand
            .iter()
            .zip((0..self.touched).rev())
            .take_while(|&(&slot, end)| u64::from(slot) == end)
            .count();
        self.touched -= at_end as u64;
        self.free(&hand[at_end..]);
    }
}
