//! The rows that are next to be dropped, in order.
//!
//! Keeping all rows in order would cost every change a heap's work. Instead one pass over the table finds
//! the first sixteenth, and later changes matter only if they put a row among those.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use recore_common::Result;

use crate::table::{RowInfo, SharedData, delete_rows};

const SHARE: u64 = 16;
const LEAST: u64 = 1024;

/// A stamp, and the key that breaks ties.
type Priority = (u64, u64);
const LAST: Priority = (u64::MAX, u64::MAX);

pub struct EvictionQueue {
    /// Which of a row's `Stamps` orders it.
    word: usize,
    /// Every row whose priority is up to here has it in `priorities`, among others that are out of date.
    horizon: Option<Priority>,
    priorities: BinaryHeap<Reverse<Priority>>,
    /// With more priorities than this, starting again is cheaper than keeping them.
    limit: usize,
}

impl EvictionQueue {
    pub fn new(word: usize) -> Self {
        Self { word, horizon: None, priorities: BinaryHeap::new(), limit: 0 }
    }

    pub fn word(&self) -> usize {
        self.word
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.word);
    }

    pub fn push(&mut self, stamp: u64, key: u64) {
        if Some((stamp, key)) <= self.horizon {
            self.priorities.push(Reverse((stamp, key)));
            if self.priorities.len() > self.limit {
                self.reset();
            }
        }
    }

    /// Moves the horizon on by at least `wanted` rows.
    fn extend(&mut self, data: &SharedData, wanted: u64) -> Result<()> {
        let (rows, word, horizon) = (data.read().unwrap(), self.word, self.horizon);
        let count = (wanted + (rows.len() / SHARE).max(LEAST)) as usize;
        let priority = |row: &RowInfo| (row.stamps[word], row.key);
        let (mut first, mut last) = (Vec::new(), LAST);
        rows.for_each(
            |row| Some(priority(row)) > horizon,
            |row| {
                if priority(&row) <= last {
                    first.push(priority(&row));
                }
                if first.len() == 2 * count {
                    last = *first.select_nth_unstable(count - 1).1;
                    first.truncate(count);
                }
            },
        )?;
        self.priorities.extend(first.into_iter().map(Reverse));
        (self.horizon, self.limit) = (Some(last), self.priorities.len() + 4 * count);
        Ok(())
    }

    fn pop_if(&mut self, is_due: impl Fn(u64) -> bool) -> Option<Priority> {
        let &Reverse(priority) = self.priorities.peek().filter(|Reverse((stamp, _))| is_due(*stamp))?;
        self.priorities.pop().map(|_| priority)
    }

    /// Deletes the rows that still have these priorities.
    fn delete(&self, data: &SharedData, priorities: &[Priority], deleted: &mut u64) -> Result<()> {
        let (keys, word): (Vec<u64>, _) = (priorities.iter().map(|priority| priority.1).collect(), self.word);
        if keys.is_empty() {
            Ok(())
        } else {
            delete_rows(data, &keys, |at, stamps| stamps[word] == priorities[at].0, deleted)
        }
    }

    /// Deletes every row whose stamp is at most `deadline`.
    pub fn delete_through(&mut self, data: &SharedData, deadline: u64, deleted: &mut u64) -> Result<()> {
        let before = *deleted;
        loop {
            let due: Vec<_> = std::iter::from_fn(|| self.pop_if(|stamp| stamp <= deadline)).collect();
            self.delete(data, &due, deleted)?;
            if self.horizon >= Some((deadline, u64::MAX)) {
                return Ok(());
            }
            self.extend(data, *deleted - before)?;
        }
    }

    /// Deletes the first rows until `most` are left. Those whose stamp `is_spared` go only after all others.
    pub fn trim(
        &mut self,
        data: &SharedData,
        most: u64,
        is_spared: impl Fn(u64) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        let mut spared = Vec::new();
        let mut spares = true;
        while let excess @ 1.. = { data.read().unwrap().len() }.saturating_sub(most) {
            let mut due = Vec::new();
            while let Some(priority) = (due.len() < excess as usize).then(|| self.pop_if(|_| true)).flatten()
            {
                if spares && is_spared(priority.0) { &mut spared } else { &mut due }.push(priority);
            }
            if !due.is_empty() {
                self.delete(data, &due, deleted)?;
            } else if self.horizon != Some(LAST) {
                self.extend(data, excess + spared.len() as u64)?;
            } else {
                assert!(std::mem::take(&mut spares), "every row has a priority");
                self.priorities.extend(spared.drain(..).map(Reverse));
            }
        }
        self.priorities.extend(spared.into_iter().map(Reverse));
        Ok(())
    }
}
