//! One table of an open file: from keys to slots, and from slots to checked rows.

use recore_common::Result;
use recore_engine::{Format, Kernels, inlined, prefetch};

use crate::buckets::{Bucket, Hashing, MAX_DISTANCE, overflows};
use crate::contents::Contents;
use crate::dense::{KEYS_PER_WORD, Word};
use crate::layout::TableEntry;
use crate::section::Section;

/// The slot of a key that has no row.
pub const NO_SLOT: u64 = u64::MAX;

/// How many keys ahead a bucket is fetched.
const AHEAD: usize = 64;

/// What one call of `list` goes through.
const LISTED_KEYS: u64 = 8192;
const LISTED_BUCKETS: u64 = 1024;

pub struct Table {
    pub format: Format,
    pub rows: u64,
    pub dense_keys: u64,
    dense_rows: u64,
    hashing: Hashing,
    pub values: Section,
    /// Empty if every dense key has a row.
    words: Section,
    buckets: Section,
}

impl Table {
    /// As `Section::after`.
    pub fn after(end: &mut usize, limit: usize, salt: u64, entry: &TableEntry) -> Option<Self> {
        let [values, words, buckets] = entry.sections().map(|items| Section::after(end, limit, salt, items));
        let (&TableEntry { rows, dense_keys, dense_rows, .. }, hashing) = (entry, entry.hashing(salt));
        let (format, values, words, buckets) = (entry.format(), values?, words?, buckets?);
        Some(Self { format, rows, dense_keys, dense_rows, hashing, values, words, buckets })
    }

    pub fn sections(&self) -> [&Section; 3] {
        [&self.values, &self.words, &self.buckets]
    }

    /// Each key's slot, which is below `rows`, or else `NO_SLOT`.
    pub fn find(&self, contents: &Contents, kernels: Kernels, keys: &[u64]) -> Result<Vec<u64>> {
        inlined!(kernels.run_knowing(), |kernels| {
            if self.dense_keys == 0 {
                return self.find_hashed(contents, kernels, keys);
            }
            let mut slots = self.find_dense(contents, keys)?;
            if self.dense_rows < self.rows {
                let others = Vec::from_iter(keys.iter().copied().filter(|&key| key >= self.dense_keys));
                let places = slots.iter_mut().zip(keys).filter(|it| *it.1 >= self.dense_keys);
                places
                    .zip(self.find_hashed(contents, kernels, &others)?)
                    .for_each(|((slot, _), found)| *slot = found);
            }
            Ok(slots)
        })
    }

    /// Other keys get `NO_SLOT`.
    #[inline(always)]
    fn find_dense(&self, contents: &Contents, keys: &[u64]) -> Result<Vec<u64>> {
        let (bound, rows) = (self.dense_keys, self.dense_rows);
        if rows == bound {
            let mut slots = keys.to_vec();
            slots.iter_mut().for_each(|slot| *slot = if *slot < bound { *slot } else { NO_SLOT });
            return Ok(slots);
        }
        let mut slots = vec![NO_SLOT; keys.len()];
        self.words.check(contents, keys.iter().filter(|&&key| key < bound).map(|key| key / KEYS_PER_WORD))?;
        let words = self.words.bytes(contents).as_chunks().0;
        for (slot, &key) in slots.iter_mut().zip(keys).filter(|it| *it.1 < bound) {
            let found = Word::from_bytes(words[(key / KEYS_PER_WORD) as usize]).slot(key);
            *slot = found.filter(|&it| it < rows).unwrap_or(NO_SLOT);
        }
        Ok(slots)
    }

    /// Each stage is a short loop, so that many cache misses overlap.
    #[inline(always)]
    fn find_hashed(&self, contents: &Contents, kernels: Kernels, keys: &[u64]) -> Result<Vec<u64>> {
        let (hashing, first, buckets) = (self.hashing, self.dense_rows, self.buckets(contents));
        let mut slots = vec![NO_SLOT; keys.len()];
        if buckets.is_empty() {
            return Ok(slots);
        }
        let (mut hashes, mut homes) = (vec![0; keys.len()], vec![0; keys.len() + AHEAD]);
        hashes.iter_mut().zip(keys).for_each(|(hash, &key)| *hash = hashing.hash(key));
        homes.iter_mut().zip(&hashes).for_each(|(home, &hash)| *home = hashing.home(hash));
        let fetch = |number: u64| prefetch(buckets.as_ptr().wrapping_add(number as usize));
        homes[..AHEAD.min(keys.len())].iter().for_each(|&home| fetch(home));
        self.buckets.check(contents, homes[..keys.len()].iter().copied())?;

        let mut displaced = Vec::new();
        let each = slots.iter_mut().zip(&hashes).zip(&homes).zip(&homes[AHEAD..]);
        for (at, (((slot, &hash), &home), &later)) in each.enumerate() {
            fetch(later);
            let bucket = &buckets[home as usize];
            if let Some(found) = hashing.find(kernels, bucket, hash) {
                *slot = first + found;
            } else if overflows(bucket) {
                fetch(home + 1);
                displaced.push(at);
            }
        }
        for at in displaced {
            for number in homes[at] + 1..(buckets.len() as u64).min(homes[at] + 1 + MAX_DISTANCE) {
                self.buckets.check(contents, [number].into_iter())?;
                let bucket = &buckets[number as usize];
                slots[at] = hashing.find(kernels, bucket, hashes[at]).map_or(NO_SLOT, |found| first + found);
                if slots[at] != NO_SLOT || !overflows(bucket) {
                    break;
                }
            }
        }
        Ok(slots)
    }

    #[inline(always)]
    fn buckets<'a>(&self, contents: &'a Contents) -> &'a [Bucket] {
        self.buckets.bytes(contents).as_chunks().0
    }

    /// The keys of one of its parts, which are numbered from 0, and whether that is the last.
    pub fn list(&self, contents: &Contents, part: u32) -> Result<(Vec<u64>, bool)> {
        let (part, buckets) = (u64::from(part), self.buckets(contents));
        let (dense_parts, count) = (self.dense_keys.div_ceil(LISTED_KEYS), buckets.len() as u64);
        let is_last = part + 1 >= dense_parts + count.div_ceil(LISTED_BUCKETS);
        let Some(part) = part.checked_sub(dense_parts) else {
            let keys = Vec::from_iter(part * LISTED_KEYS..self.dense_keys.min((part + 1) * LISTED_KEYS));
            let slots = self.find_dense(contents, &keys)?;
            return Ok((
                keys.into_iter().zip(slots).filter(|it| it.1 != NO_SLOT).map(|it| it.0).collect(),
                is_last,
            ));
        };
        let numbers = part * LISTED_BUCKETS..count.min((part + 1) * LISTED_BUCKETS);
        self.buckets.check(contents, numbers.clone())?;
        Ok((
            numbers.flat_map(|number| self.hashing.keys(number, &buckets[number as usize])).collect(),
            is_last,
        ))
    }
}
