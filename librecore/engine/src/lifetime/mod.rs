//! Which keys get a row, and when a row is dropped.
//!
//! What a call admits or drops depends only on the calls before it: not on threads, on the index's salt, on
//! which rows are cold, or on when the store was last opened. Calls that change such a table take turns.

mod admission;
mod line;

use foldhash::HashMap;
use recore_common::Result;
use serde::{Deserialize, Serialize};

use crate::block::{BLOCK, find_block};
use crate::groups::Groups;
use crate::home::{Contents, Home};
use crate::rows::{Ages, Rows};
use crate::tier::Fetched;
use crate::{Evict, Place, Settings};
use line::Line;

pub use admission::{Admission, Counters};

/// A rank's low bits are the number of the last call that changed the row. With LFU, the rest count its uses.
const CALL_BITS: u32 = 40;
const CALL: u64 = (1 << CALL_BITS) - 1;

/// What a table has dropped, and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    /// Rows deleted by `ttl_steps`.
    pub expired_rows: u64,
    /// Rows deleted by `max_rows`.
    pub evicted_rows: u64,
    /// Occurrences whose gradients were dropped, because `admit_after` had yet to give their key a row.
    pub unadmitted_keys: u64,
}

impl Dropped {
    pub(crate) fn absorb(&mut self, other: Self) {
        self.expired_rows = self.expired_rows.saturating_add(other.expired_rows);
        self.evicted_rows = self.evicted_rows.saturating_add(other.evicted_rows);
        self.unadmitted_keys = self.unadmitted_keys.saturating_add(other.unadmitted_keys);
    }
}

/// A row's ages under new settings. Where it had none, it counts as changed by the last step or call.
pub fn carry_ages(ages: Ages, old: &Settings, new: &Settings, steps: u64, calls: u64) -> Ages {
    let step = old.ttl_steps.map_or(steps, |_| ages[0]);
    let rank = old.max_rows.map_or(calls & CALL, |_| ages[usize::from(old.ttl_steps.is_some())]);
    let rank = if new.evict == Evict::Lfu { rank } else { rank & CALL };
    if new.ttl_steps.is_some() { [step, rank] } else { [rank, 0] }
}

pub struct Lifetime {
    pub admission: Option<Admission>,
    /// Ordered by the step of the last change.
    expiry: Option<(u64, Line)>,
    /// Ordered by rank.
    capacity: Option<(u64, Line)>,
    evict: Evict,
    /// The writes and steps so far, if `max_rows` is set.
    pub calls: u64,
    pub dropped: Dropped,
}

impl Lifetime {
    pub fn new(settings: &Settings, home: &Home) -> Self {
        let (evict, dropped) = (settings.evict, Dropped::default());
        let mut new = Self { admission: None, expiry: None, capacity: None, evict, calls: 0, dropped };
        new.configure(settings, home);
        new
    }

    /// The counts stay, and so do the orders of rows whose ages have stayed.
    pub fn configure(&mut self, settings: &Settings, home: &Home) {
        let admission = self.admission.take();
        self.admission = (settings.admit_after > 1)
            .then(|| admission.unwrap_or_else(|| Admission::new(home)).with_limits(settings));
        let has_same_ages = (self.expiry.is_some(), self.capacity.is_some(), self.evict)
            == (settings.ttl_steps.is_some(), settings.max_rows.is_some(), settings.evict);
        let line = |old: Option<(u64, Line)>, word| {
            old.filter(|_| has_same_ages).map_or_else(|| Line::new(word), |(_, line)| line)
        };
        let (expiry, capacity) = (self.expiry.take(), self.capacity.take());
        self.expiry = settings.ttl_steps.map(|steps| (steps, line(expiry, 0)));
        self.capacity = settings.max_rows.map(|rows| (rows, line(capacity, self.expiry.is_some().into())));
        self.evict = settings.evict;
    }

    /// For when all the table's rows go.
    pub fn clear(&mut self) {
        self.admission.iter_mut().for_each(Admission::clear);
        self.expiry.iter_mut().chain(&mut self.capacity).for_each(|(_, line)| line.forget());
    }

    /// Counts the occurrences of a step's keys that have no row, without yet recording them, and takes out
    /// of `groups` those that stay without one.
    pub fn screen(&self, groups: &mut Groups, rows: &Rows, cold: &Fetched) -> HashMap<u64, u32> {
        let Some(admission) = &self.admission else { return HashMap::default() };
        let mut counts = HashMap::<u64, u32>::default();
        for keys in groups.keys().chunks(BLOCK) {
            let mut has_row = [false; BLOCK];
            find_block(&rows.index, keys, |at, _| has_row[at] = true);
            for (&key, _) in keys.iter().zip(has_row).filter(|&(&key, has)| !has && cold.entry(key).is_none())
            {
                *counts.entry(key).or_default() += 1;
            }
        }
        let waiting: foldhash::HashSet<u64> = counts
            .iter()
            .filter(|&(&key, &count)| !admission.admits(key, count))
            .map(|(&key, _)| key)
            .collect();
        groups.retain(|key| !waiting.contains(&key));
        counts
    }

    /// Records a call that has changed the rows of `groups`. `screened` is from `screen`, if it was a step.
    pub fn record(&mut self, groups: &Groups, rows: &Rows, steps: u64, screened: Option<HashMap<u64, u32>>) {
        if let Some(admission) = &mut self.admission {
            match screened {
                Some(counts) => self.dropped.unadmitted_keys += admission.count(counts),
                None => admission.forget(&groups.keys()),
            }
        }
        if rows.shape.ages == 0 {
            return;
        }
        self.calls += u64::from(self.capacity.is_some());
        for group in groups.numbers() {
            let mut keys: Vec<u64> = groups.group(group).flat_map(|(_, run)| run).map(|it| it.key).collect();
            keys.sort_unstable();
            let (keys, counts): (Vec<u64>, Vec<u64>) =
                keys.chunk_by(u64::eq).map(|equal| (equal[0], equal.len() as u64)).unzip();
            for (keys, counts) in keys.chunks(BLOCK).zip(counts.chunks(BLOCK)) {
                find_block(&rows.index, keys, |at, sighting| {
                    // A read that brings in cold rows may have split the segment meanwhile.
                    let locked = || rows.index.lock(keys[at]).map(|held| held.slot());
                    let Some(slot) = sighting.is_current().then_some(sighting.slot).or_else(locked) else {
                        return;
                    };
                    let note = rows.note(slot);
                    note.set_ages(self.refresh(keys[at], note.ages(), steps, counts[at]));
                });
            }
        }
    }

    fn refresh(&mut self, key: u64, mut ages: [u64; 2], steps: u64, occurrences: u64) -> [u64; 2] {
        if let Some((_, line)) = &mut self.expiry {
            ages[line.word] = steps;
            line.join(steps, key);
        }
        if let Some((_, line)) = &mut self.capacity {
            let uses = ((ages[line.word] >> CALL_BITS) + occurrences).min(u64::MAX >> CALL_BITS);
            ages[line.word] =
                if self.evict == Evict::Lfu { uses << CALL_BITS } else { 0 } | self.calls & CALL;
            line.join(ages[line.word], key);
        }
        ages
    }

    /// Deletes the rows that have expired, and then those beyond `max_rows`. If the disk fails, the next call
    /// takes up where this one stopped.
    pub fn retire(&mut self, contents: &Contents, steps: u64, place: Place) -> Result<()> {
        if let Some((ttl_steps, line)) = &mut self.expiry
            && let Some(deadline) = steps.checked_sub(*ttl_steps)
        {
            line.delete_through(contents, deadline, &mut self.dropped.expired_rows)
                .inspect_err(|_| line.forget())?;
        }
        if let Some((max_rows, line)) = &mut self.capacity {
            let is_spared = |rank| rank & CALL == self.calls & CALL;
            line.trim(contents, place.part_of(*max_rows), is_spared, &mut self.dropped.evicted_rows)
                .inspect_err(|_| line.forget())?;
        }
        Ok(())
    }
}
