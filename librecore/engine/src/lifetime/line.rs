//! The rows that are next to be dropped, in order.
//!
//! Keeping all rows in order would cost every change a heap's work. Instead one pass over the table finds
//! the first sixteenth, and later changes matter only if they put a row among those.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use recore_common::Result;

use crate::home::Contents;
use crate::rows::{Sighted, delete};

const SHARE: u64 = 16;
const LEAST: u64 = 1024;

/// An age, and the key that breaks ties.
type Place = (u64, u64);
const LAST: Place = (u64::MAX, u64::MAX);

pub struct Line {
    /// Which of a row's `Ages` orders it.
    pub word: usize,
    /// Every row whose place is up to here has it in `places`, among others that are out of date.
    horizon: Option<Place>,
    places: BinaryHeap<Reverse<Place>>,
    /// With more places than this, starting again is cheaper than keeping them.
    limit: usize,
}

impl Line {
    pub fn new(word: usize) -> Self {
        Self { word, horizon: None, places: BinaryHeap::new(), limit: 0 }
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.word);
    }

    pub fn join(&mut self, age: u64, key: u64) {
        if Some((age, key)) <= self.horizon {
            self.places.push(Reverse((age, key)));
            if self.places.len() > self.limit {
                self.forget();
            }
        }
    }

    /// Moves the horizon on by at least `wanted` rows.
    fn extend(&mut self, contents: &Contents, wanted: u64) -> Result<()> {
        let (rows, word, horizon) = (contents.read().unwrap(), self.word, self.horizon);
        let count = (wanted + (rows.len() / SHARE).max(LEAST)) as usize;
        let place = |row: &Sighted| (row.ages[word], row.key);
        let (mut first, mut last) = (Vec::new(), LAST);
        rows.for_each(
            |row| Some(place(row)) > horizon,
            |row| {
                if place(&row) <= last {
                    first.push(place(&row));
                }
                if first.len() == 2 * count {
                    last = *first.select_nth_unstable(count - 1).1;
                    first.truncate(count);
                }
            },
        )?;
        self.places.extend(first.into_iter().map(Reverse));
        (self.horizon, self.limit) = (Some(last), self.places.len() + 4 * count);
        Ok(())
    }

    fn pop_if(&mut self, is_due: impl Fn(u64) -> bool) -> Option<Place> {
        let &Reverse(place) = self.places.peek().filter(|Reverse((age, _))| is_due(*age))?;
        self.places.pop().map(|_| place)
    }

    /// Deletes the rows that still have these places.
    fn delete(&self, contents: &Contents, places: &[Place], deleted: &mut u64) -> Result<()> {
        let (keys, word): (Vec<u64>, _) = (places.iter().map(|place| place.1).collect(), self.word);
        if keys.is_empty() {
            Ok(())
        } else {
            delete(contents, &keys, |at, ages| ages[word] == places[at].0, deleted)
        }
    }

    /// Deletes every row whose age is at most `deadline`.
    pub fn delete_through(&mut self, contents: &Contents, deadline: u64, deleted: &mut u64) -> Result<()> {
        let before = *deleted;
        loop {
            let due: Vec<_> = std::iter::from_fn(|| self.pop_if(|age| age <= deadline)).collect();
            self.delete(contents, &due, deleted)?;
            if self.horizon >= Some((deadline, u64::MAX)) {
                return Ok(());
            }
            self.extend(contents, *deleted - before)?;
        }
    }

    /// Deletes the first rows until `most` are left. Those whose age `is_spared` go only after all others.
    pub fn trim(
        &mut self,
        contents: &Contents,
        most: u64,
        is_spared: impl Fn(u64) -> bool,
        deleted: &mut u64,
    ) -> Result<()> {
        let mut spared = Vec::new();
        let mut spares = true;
        while let excess @ 1.. = { contents.read().unwrap().len() }.saturating_sub(most) {
            let mut due = Vec::new();
            while let Some(place) = (due.len() < excess as usize).then(|| self.pop_if(|_| true)).flatten() {
                if spares && is_spared(place.0) { &mut spared } else { &mut due }.push(place);
            }
            if !due.is_empty() {
                self.delete(contents, &due, deleted)?;
            } else if self.horizon != Some(LAST) {
                self.extend(contents, excess + spared.len() as u64)?;
            } else {
                assert!(std::mem::take(&mut spares), "every row has a place");
                self.places.extend(spared.drain(..).map(Reverse));
            }
        }
        self.places.extend(spared.into_iter().map(Reverse));
        Ok(())
    }
}
