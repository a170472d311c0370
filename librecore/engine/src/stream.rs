//! Finds a run of keys in stages, so that many cache misses are under way at once.
//!
//! While the caller works on one key's row, the row of a later key is being fetched, and the bucket of
//! a still later one.

use crate::index::Bucket;
use crate::kernels::{prefetch, prefetch_floats};
use crate::rows::{Rows, Seen};

/// Keys between one stage and the next.
pub const AHEAD: usize = 16;

pub struct Stream<'a> {
    rows: &'a Rows,
    keys: &'a [u64],
    width: usize,
    state_width: usize,
    next: usize,
    homes: [&'a Bucket; AHEAD],
    found: [Option<Seen<'a>>; AHEAD],
}

impl<'a> Stream<'a> {
    /// Fetches `width` values and `state_width` of state for each key; either may be zero.
    #[inline(always)]
    pub fn new(rows: &'a Rows, keys: &'a [u64], width: usize, state_width: usize) -> Self {
        let homes = [rows.index.home(0); AHEAD];
        let mut stream = Self { rows, keys, width, state_width, next: 0, homes, found: [None; AHEAD] };
        for at in 0..AHEAD.min(keys.len()) {
            stream.fetch_bucket(at);
        }
        for at in 0..AHEAD.min(keys.len()) {
            stream.fetch_row(at);
            stream.fetch_bucket(at + AHEAD);
        }
        stream
    }

    #[inline(always)]
    fn fetch_bucket(&mut self, at: usize) {
        if let Some(&key) = self.keys.get(at) {
            let home = self.rows.index.home(key);
            prefetch(home);
            self.homes[at % AHEAD] = home;
        }
    }

    #[inline(always)]
    fn fetch_row(&mut self, at: usize) {
        let Some(&key) = self.keys.get(at) else { return };
        let home = self.homes[at % AHEAD];
        let sighting = match home.find(key, home.settled()) {
            None => self.rows.index.find(key),
            at_home => at_home,
        };
        self.found[at % AHEAD] = match sighting {
            None => None,
            Some(sighting) => {
                let seen = self.rows.seen(sighting);
                prefetch_floats(seen.address(), self.width);
                prefetch_floats(self.rows.state_address(seen), self.state_width);
                Some(seen)
            }
        };
    }

    /// The next key's row, if it had one a moment ago. Call it once a key, holding no row's lock.
    #[inline(always)]
    pub fn next_row(&mut self) -> Option<Seen<'a>> {
        let at = self.next;
        self.next += 1;
        let seen = self.found[at % AHEAD];
        self.fetch_row(at + AHEAD);
        self.fetch_bucket(at + 2 * AHEAD);
        seen
    }
}
