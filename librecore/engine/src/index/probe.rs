//! Finds a block of keys in stages, so that many cache misses are under way at once.
//!
//! Hashing, probing and working on rows each get a short loop of their own. One long loop is slower:
//! too few misses fall within the processor's window for their page walks to overlap.

use super::{Index, OptimisticRead};
use crate::util::{Kernels, prefetch};

/// Few enough keys that their buckets are still near when their rows have been used.
pub const BLOCK: usize = 256;

/// How many keys ahead a row is fetched, and a bucket, which takes less time to use.
pub const AHEAD: usize = 32;
const BUCKETS_AHEAD: usize = 64;

/// A loop that only hashes is vectorized.
const HASHED_AT_ONCE: usize = 32;

/// A loop that does much with each key fetches this many at once, or its fetches would not overlap.
pub const BURST: usize = 8;

/// Calls `found` with the position and hit of each key that has a row. The caller holds no row's lock.
#[inline(always)]
pub fn find_block<'a>(
    kernels: Kernels,
    index: &'a Index,
    keys: &[u64],
    mut found: impl FnMut(usize, OptimisticRead<'a>),
) {
    let (mut homes, mut hashes) =
        (vec![index.home(0); keys.len() + BUCKETS_AHEAD], [index.hash(0); HASHED_AT_ONCE]);
    for (keys, homes) in keys.chunks(HASHED_AT_ONCE).zip(homes.chunks_mut(HASHED_AT_ONCE)) {
        for (hash, &key) in hashes.iter_mut().zip(keys) {
            *hash = index.hash(key);
        }
        for (home, &hash) in homes.iter_mut().zip(&hashes[..keys.len()]) {
            *home = index.home_of(hash);
        }
    }
    homes[..BUCKETS_AHEAD.min(keys.len())].iter().for_each(|&home| prefetch(home));
    let mut overflowed = Vec::with_capacity(keys.len() / 8);
    for (at, ((&key, home), &later)) in keys.iter().zip(&homes).zip(&homes[BUCKETS_AHEAD..]).enumerate() {
        prefetch(later);
        let word = home.read_begin();
        match home.first_hit(home.equal_keys_with(kernels, key), word) {
            Some(hit) => found(at, hit),
            None => {
                prefetch(std::ptr::from_ref(*home).wrapping_add(1));
                overflowed.push(at);
            }
        }
    }
    for at in overflowed {
        if let Some(hit) = index.find(keys[at]) {
            found(at, hit);
        }
    }
}

/// As `find_block`, into `hits`.
#[inline(always)]
pub fn resolve_block<'a>(
    kernels: Kernels,
    index: &'a Index,
    keys: &[u64],
    hits: &mut Vec<Option<OptimisticRead<'a>>>,
) {
    hits.clear();
    hits.resize(keys.len(), None);
    inlined!(find_block(kernels, index, keys), |at, hit| hits[at] = Some(hit));
}
