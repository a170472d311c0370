//! What the writers of one stripe of the index know of its segments.

use super::ENTRIES;
use crate::util::Hash;

// Tiny under test, so that a few keys make segments split.
pub const STRIPE_BITS: u32 = if cfg!(test) { 1 } else { 6 };
pub const SEGMENT_BUCKETS: usize = if cfg!(test) { 2 } else { 1024 };
pub const STRIPES: usize = 1 << STRIPE_BITS;

/// The hash's entry in a directory of `entries`, a power of two.
#[inline(always)]
pub fn entry_for(hash: Hash, entries: usize) -> usize {
    hash.prefix(STRIPE_BITS + entries.trailing_zeros()) & (entries - 1)
}

/// It changes under the stripe's mutex.
pub struct StripeState {
    /// For each directory entry: how many bits after the stripe's all keys of its segment share.
    pub(super) depths: Vec<u8>,
    /// Each segment's keys, at its first directory entry.
    pub(super) counts: Vec<u16>,
    keys: u64,
    /// Free slots that are reserved for the stripe's next keys.
    pub(super) slot_cache: Vec<u32>,
}

impl StripeState {
    pub fn new() -> Self {
        Self { depths: vec![0], counts: vec![0], keys: 0, slot_cache: Vec::new() }
    }

    pub fn keys(&self) -> u64 {
        self.keys
    }

    pub fn depth(&self, hash: Hash) -> u32 {
        self.depths[entry_for(hash, self.depths.len())].into()
    }

    /// The directory entries that point to the hash's segment.
    pub fn entries(&self, hash: Hash) -> std::ops::Range<usize> {
        let count = self.depths.len() >> self.depth(hash);
        let first = entry_for(hash, self.depths.len()) & !(count - 1);
        first..first + count
    }

    /// Past about three quarters full, too many keys would live away from their home bucket.
    pub fn is_crowded(&self, hash: Hash, buckets: usize) -> bool {
        usize::from(self.counts[self.entries(hash).start]) >= buckets * ENTRIES * 49 / 64
    }

    pub fn count(&mut self, hash: Hash, change: i16) {
        let first = self.entries(hash).start;
        self.counts[first] = self.counts[first].wrapping_add_signed(change);
        self.keys = self.keys.wrapping_add_signed(change.into());
    }
}
