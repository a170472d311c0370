//! How the index grows: one segment at a time. Rows stay where they are.
//!
//! A stripe starts with one bucket. Its only segment is replaced by larger ones until it has
//! `SEGMENT_BUCKETS`; from then on a crowded segment gives half its keys to a new one.

use std::array;

use recore_common::{Result, bail};

use super::bucket::{Bucket, ENTRIES, Locked};
use super::{Hash, Index, SEGMENT_BUCKETS, STRIPE_BITS, STRIPES, Stripe, entry_for, places};
use crate::memory::{Arena, AtomicSpan, LINE, Span};
use crate::sync::Mutex;

/// What a stripe's writers know of its segments.
pub struct Ledger {
    /// For each directory entry: how many bits after the stripe's all keys of its segment share.
    depths: Vec<u8>,
    /// Each segment's keys, at its first directory entry.
    counts: Vec<u16>,
    keys: u64,
    /// Slots set aside for the stripe's next keys.
    pub hand: Vec<u32>,
}

impl Ledger {
    pub fn keys(&self) -> u64 {
        self.keys
    }

    pub fn depth(&self, hash: Hash) -> u32 {
        self.depths[entry_for(hash, self.depths.len())].into()
    }

    /// The directory entries that point to the hash's segment.
    fn entries(&self, hash: Hash) -> std::ops::Range<usize> {
        let count = self.depths.len() >> self.depth(hash);
        let first = entry_for(hash, self.depths.len()) & !(count - 1);
        first..first + count
    }

    /// Past three quarters full, too many keys would live away from their home bucket.
    pub fn is_crowded(&self, hash: Hash, buckets: usize) -> bool {
        usize::from(self.counts[self.entries(hash).start]) >= buckets * ENTRIES * 3 / 4
    }

    pub fn count(&mut self, hash: Hash, change: i16) {
        let first = self.entries(hash).start;
        self.counts[first] = self.counts[first].wrapping_add_signed(change);
        self.keys = self.keys.wrapping_add_signed(change.into());
    }
}

impl Index {
    pub fn new(salt: u64) -> Result<Self> {
        let arena = Arena::new();
        let mut directories = Vec::with_capacity(STRIPES);
        for _ in 0..STRIPES {
            let segment = allocate(&arena, 1, |_| Bucket::default())?;
            directories.push(allocate(&arena, 1, |_| AtomicSpan::new(segment))?);
        }
        Ok(Self {
            salt,
            directories: array::from_fn(|stripe| AtomicSpan::new(directories[stripe])),
            stripes: array::from_fn(|_| {
                Stripe(Mutex::new(Ledger { depths: vec![0], counts: vec![0], keys: 0, hand: Vec::new() }))
            }),
            arena,
        })
    }

    /// Maps room for `keys` keys, at several times the bytes that they take: it is only address space.
    pub fn reserve(&self, keys: u64) -> Result<()> {
        self.arena.reserve((2 * keys + 4 * STRIPES as u64) * LINE as u64)
    }

    /// Makes room in the hash's segment. Allocates first, so a failure leaves the index whole.
    pub(super) fn grow(&self, ledger: &mut Ledger, hash: Hash) -> Result<()> {
        let old = self.segment(hash);
        let splits = old.len() == SEGMENT_BUCKETS;
        if splits && ledger.entries(hash).len() == 1 {
            self.double_directory(ledger, hash)?;
        }
        let new = allocate(&self.arena, SEGMENT_BUCKETS.min(old.len() * 4), |_| Bucket::default())?;
        let entries = ledger.entries(hash);
        let moving = if splits { entries.start + entries.len() / 2..entries.end } else { entries.clone() };

        let mut sides = [old, new.get()].map(|segment| segment.iter().map(Bucket::lock).collect::<Vec<_>>());
        let mut keys = Vec::with_capacity(old.len() * ENTRIES);
        old.iter().for_each(|bucket| keys.extend(bucket.entries()));
        sides[0].iter_mut().for_each(Locked::clear);
        let mut counts = [0, 0];
        for (key, slot) in keys {
            let hash = self.hash(key);
            let side = usize::from(entry_for(hash, ledger.depths.len()) >= moving.start);
            place(&mut sides[side], hash, key, slot);
            counts[side] += 1;
        }
        for entry in &self.directory(hash).load().get()[moving.clone()] {
            entry.store(new);
        }
        drop(sides);

        ledger.counts[entries.start] = counts[0];
        ledger.counts[moving.start] = counts[1];
        ledger.depths[entries].iter_mut().for_each(|depth| *depth += u8::from(splits));
        Ok(())
    }

    fn double_directory(&self, ledger: &mut Ledger, hash: Hash) -> Result<()> {
        let old = self.directory(hash).load().get();
        if STRIPE_BITS + old.len().ilog2() == u32::BITS {
            bail!(OutOfMemory, "too many keys share one hash; copy them to a new table");
        }
        let new = allocate(&self.arena, old.len() * 2, |entry| AtomicSpan::new(old[entry / 2].load()))?;
        self.directory(hash).store(new);
        ledger.depths = ledger.depths.iter().flat_map(|&depth| [depth, depth]).collect();
        ledger.counts = ledger.counts.iter().flat_map(|&count| [count, 0]).collect();
        Ok(())
    }
}

fn place(segment: &mut [Locked], hash: Hash, key: u64, slot: u32) {
    for at in places(segment.len(), hash) {
        if !segment[at].is_full() {
            return segment[at].insert(key, slot);
        }
        segment[at].count_passers(1);
    }
}

#[allow(unsafe_code)]
fn allocate<T>(arena: &Arena, len: usize, item: impl FnMut(usize) -> T) -> Result<Span<T>> {
    // SAFETY: spans are kept only in the index that owns the arena, and all it lends borrows from it.
    unsafe { arena.allocate(len, item) }
}
