//! Finds many keys in stages, so that their cache misses overlap.
//!
//! Hashing and probing each get a short loop of their own. One long loop is half as fast: too few misses fall within
//! the processor's window for their page walks to overlap.

use super::{Bucket, Index};
use crate::util::{Kernels, prefetch};

/// Few enough keys that their buckets stay in the nearest cache.
pub const BLOCK: usize = 256;

/// How many keys ahead a row is fetched, and a bucket, which takes less time to use.
pub const AHEAD: usize = 32;
const BUCKETS_AHEAD: usize = 64;

/// A loop that only hashes is vectorized.
const HASHED_AT_ONCE: usize = 64;

/// Of the first keys, as many as there is room for.
#[inline(always)]
fn set_homes<'a>(index: &'a Index, keys: &[u64], homes: &mut [&'a Bucket]) {
    for (keys, homes) in keys.chunks(HASHED_AT_ONCE).zip(homes.chunks_mut(HASHED_AT_ONCE)) {
        let mut hashes = [index.hash(0); HASHED_AT_ONCE];
        for (hash, &key) in hashes.iter_mut().zip(keys) {
            *hash = index.hash(key);
        }
        for (home, &hash) in homes.iter_mut().zip(&hashes[..keys.len()]) {
            *home = index.home_of(hash);
        }
    }
}

/// Calls `found` with the position and slot of each key that is present, in no useful order.
#[inline(always)]
pub fn find_all(kernels: Kernels, index: &Index, keys: &[u64], mut found: impl FnMut(usize, u32)) {
    let Some(&first) = keys.first() else { return };
    // A block's, and then those of the next block's first keys.
    let mut homes = [index.home(first); BLOCK + BUCKETS_AHEAD];
    set_homes(index, keys, &mut homes[..BUCKETS_AHEAD]);
    homes[..BUCKETS_AHEAD.min(keys.len())].iter().for_each(|&home| prefetch(home));
    let (mut missed, mut misses) = ([0; BLOCK], 0);
    for start in (0..keys.len() + BLOCK).step_by(BLOCK) {
        let later_keys = keys.get(start + BUCKETS_AHEAD..).unwrap_or_default();
        set_homes(index, later_keys, &mut homes[BUCKETS_AHEAD..]);
        // The last block's, whose next buckets have come meanwhile.
        for at in missed[..misses].iter().map(|&at: &u8| start - BLOCK + usize::from(at)) {
            if let Some(slot) = index.find(keys[at]) {
                found(at, slot);
            }
        }
        misses = 0;
        let block = keys.get(start..).unwrap_or_default().iter();
        for (at, ((&key, &home), &later)) in block.zip(&homes).zip(&homes[BUCKETS_AHEAD..]).enumerate() {
            prefetch(later);
            if let Some(slot) = home.try_find(kernels, key) {
                found(start + at, slot);
                continue;
            }
            prefetch(std::ptr::from_ref(home).wrapping_add(1));
            missed[misses % BLOCK] = at as u8;
            misses += 1;
        }
        homes.copy_within(BLOCK.., 0);
    }
}
