//! The changed keys whose rows a follower has yet to read.

use std::time::Instant;

use recore_engine::mix;

/// A filter of this many entries stays in the processor's cache, and catches the repeats of hot keys.
const FILTER_BITS: u32 = 16;

/// The rest are sorted out only past this many keys, since reading a row twice costs less.
const SORTED_KEYS: usize = 4 << 20;

#[derive(Default)]
pub struct Backlog {
    /// Those that are being read, and those that have come since.
    reading: Keys,
    waiting: Keys,
    /// How many of the waiting were left when they were last sorted.
    distinct: usize,
}

#[derive(Default)]
struct Keys {
    keys: Vec<u64>,
    /// They all changed after this.
    since: Option<Instant>,
}

impl Backlog {
    /// Unless it is empty: the time before which none of its keys changed.
    pub fn since(&self) -> Option<Option<Instant>> {
        [&self.reading, &self.waiting].into_iter().find(|it| !it.keys.is_empty()).map(|it| it.since)
    }

    /// Returns at least how many distinct keys are waiting.
    pub fn add(&mut self, keys: &[u64], since: Option<Instant>) -> usize {
        if self.waiting.keys.is_empty() {
            self.waiting.since = since;
        }
        self.waiting.keys.extend(keys);
        if self.waiting.keys.len() > 2 * self.distinct + SORTED_KEYS {
            self.waiting.keys.sort_unstable();
            self.waiting.keys.dedup();
            self.distinct = self.waiting.keys.len();
        }
        self.distinct
    }

    /// The next keys to read, which stay until they are `done`.
    pub fn next(&mut self, most: usize) -> &[u64] {
        if self.reading.keys.is_empty() {
            (self.reading, self.distinct) = (std::mem::take(&mut self.waiting), 0);
            let mut seen = vec![None; self.reading.keys.len().next_power_of_two().min(1 << FILTER_BITS)];
            let mask = seen.len() - 1;
            self.reading.keys.retain(|&key| seen[mix(key) as usize & mask].replace(key) != Some(key));
        }
        &self.reading.keys[self.reading.keys.len().saturating_sub(most)..]
    }

    pub fn done(&mut self, count: usize) {
        self.reading.keys.truncate(self.reading.keys.len() - count);
        if self.reading.keys.is_empty() {
            self.reading = Keys::default();
        }
    }
}

#[test]
fn every_key_is_read_after_it_has_come_and_a_hot_one_seldom() {
    let (mut backlog, mut read, first) = (Backlog::default(), Vec::new(), Instant::now());
    backlog.add(&Vec::from_iter((0..1000).flat_map(|key| [key, 0])), Some(first));
    let taken = backlog.next(10).to_vec();
    backlog.done(10);
    backlog.add(&taken, Some(Instant::now()));
    assert_eq!(backlog.since(), Some(Some(first)));
    while backlog.since().is_some() {
        let keys = backlog.next(64).to_vec();
        backlog.done(keys.len());
        read.extend(keys);
    }
    assert!(read.len() < 1010 && (0..1000).all(|key| read.contains(&key)));
}
