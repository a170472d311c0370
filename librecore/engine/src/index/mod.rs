//! The map from keys to slots, and the locks on rows: extendible hashing over one-line buckets.
//!
//! A hash picks a stripe, an entry of that stripe's directory, which points to a segment, and a home
//! bucket in it. A key lives in the first bucket from its home that had room.
//!
//! 1. A row changes only under the lock of the bucket that holds its key, and unlocking raises the
//!    bucket's version. Readers take no lock: they read, then check that the version stood still.
//! 2. Entries come, go and move only under their stripe's mutex. It is taken before any bucket's lock,
//!    and only its holder takes several, so there is no deadlock.
//! 3. Entries move only when their segment grows, with all its buckets locked until the directory
//!    points to the new places.
//! 4. No segment or directory is freed before the index, so a stale pointer is safe to follow.

mod activity;
mod bucket;
mod growth;
mod hash;

use std::ptr;

use recore_common::Result;

use crate::memory::{Arena, AtomicSpan};
use crate::sync::Mutex;
use growth::Ledger;

pub use activity::{Activity, Quiet, Writing};
pub use bucket::{Bucket, Held, Sighting};
pub use hash::{Hash, mix};

// Tiny under test, so that a few keys make segments split.
const STRIPE_BITS: u32 = if cfg!(test) { 1 } else { 6 };
const SEGMENT_BUCKETS: usize = if cfg!(test) { 2 } else { 1024 };
pub const STRIPES: usize = 1 << STRIPE_BITS;

type Directory = AtomicSpan<AtomicSpan<Bucket>>;

/// On a line of its own, so that inserts into different stripes share none.
#[repr(align(64))]
struct Stripe(Mutex<Ledger>);

pub struct Index {
    salt: u64,
    directories: [Directory; STRIPES],
    stripes: [Stripe; STRIPES],
    arena: Arena,
}

impl Index {
    #[inline(always)]
    pub fn hash(&self, key: u64) -> Hash {
        Hash::new(key, self.salt)
    }

    #[inline(always)]
    fn directory(&self, hash: Hash) -> &Directory {
        &self.directories[hash.prefix(STRIPE_BITS)]
    }

    fn stripe(&self, hash: Hash) -> &Mutex<Ledger> {
        &self.stripes[hash.prefix(STRIPE_BITS)].0
    }

    #[inline(always)]
    fn segment(&self, hash: Hash) -> &[Bucket] {
        let directory = self.directory(hash).load().get();
        directory[entry_for(hash, directory.len())].load().get()
    }

    /// The bucket to prefetch and to try first.
    #[inline(always)]
    pub fn home(&self, key: u64) -> &Bucket {
        self.home_of(self.hash(key))
    }

    #[inline(always)]
    pub fn home_of(&self, hash: Hash) -> &Bucket {
        let segment = self.segment(hash);
        &segment[hash.home(segment.len())]
    }

    /// `None` is certain: the key was absent at some moment of the call.
    pub fn find(&self, key: u64) -> Option<Sighting<'_>> {
        let hash = self.hash(key);
        loop {
            let segment = self.segment(hash);
            let home = &segment[hash.home(segment.len())];
            let before = home.settled();
            for bucket in path(segment, hash) {
                let word = bucket.settled();
                if let Some(sighting) = bucket.find(key, word) {
                    return Some(sighting);
                }
                if !word.has_passers() {
                    break;
                }
            }
            // Growth during the search shows in the home bucket; growth before it, in the directory.
            if home.is_still(before) && ptr::eq(segment, self.segment(hash)) {
                return None;
            }
        }
    }

    pub fn lock(&self, key: u64) -> Option<Held<'_>> {
        loop {
            if let Some(held) = self.find(key)?.try_lock() {
                return Some(held);
            }
        }
    }

    /// Locks the key, adding it if it is absent, and says whether it was added. A new key's slot comes from
    /// its stripe's hand, which `refill` fills when it is empty.
    pub fn lock_or_insert(&self, key: u64, refill: impl FnOnce(&mut Vec<u32>)) -> Result<(Held<'_>, bool)> {
        let hash = self.hash(key);
        let mut ledger = self.stripe(hash).lock().unwrap();
        if let Some(held) = self.lock(key) {
            return Ok((held, false));
        }
        while ledger.is_crowded(hash, self.segment(hash).len()) {
            self.grow(&mut ledger, hash)?;
        }
        ledger.count(hash, 1);
        if ledger.hand.is_empty() {
            refill(&mut ledger.hand);
        }
        let slot = ledger.hand.pop().expect("the hand was just filled");
        for bucket in path(self.segment(hash), hash) {
            let mut bucket = bucket.lock();
            if !bucket.is_full() {
                bucket.insert(key, slot);
                return Ok((Held { bucket, slot }, true));
            }
            bucket.count_passers(1);
        }
        unreachable!("a segment grows before it is full")
    }

    /// Returns the slot that the key had.
    pub fn remove(&self, key: u64) -> Option<u32> {
        let hash = self.hash(key);
        let mut ledger = self.stripe(hash).lock().unwrap();
        let Held { mut bucket, slot } = self.lock(key)?;
        let holds_key = |bucket: &Bucket| bucket.entries().any(|entry| entry.0 == key);
        for passed in path(self.segment(hash), hash).take_while(|bucket| !holds_key(bucket)) {
            passed.lock().count_passers(-1);
        }
        bucket.remove(key);
        ledger.count(hash, -1);
        Some(slot)
    }

    /// Gives a key that is present another slot.
    pub fn repoint(&mut self, key: u64, slot: u32) {
        self.lock(key).expect("the key is present").bucket.repoint(key, slot);
    }

    /// Takes back the slots that the stripes had set aside.
    pub fn take_hands(&mut self) -> Vec<u32> {
        self.stripes.iter().flat_map(|stripe| std::mem::take(&mut stripe.0.lock().unwrap().hand)).collect()
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    /// Appends the keys from `position` to the end of its segment, and returns the position after that.
    pub fn keys_from(&self, position: u32, keys: &mut Vec<u64>) -> Option<u32> {
        let hash = Hash::at(position);
        let ledger = self.stripe(hash).lock().unwrap();
        let in_segment = self.segment(hash).iter().flat_map(Bucket::entries).map(|(key, _)| key);
        keys.extend(in_segment.filter(|&key| self.hash(key).position() >= position));
        let within = u32::MAX.checked_shr(STRIPE_BITS + ledger.depth(hash)).unwrap_or(0);
        (position | within).checked_add(1)
    }

    pub fn len(&self) -> u64 {
        self.stripes.iter().map(|stripe| stripe.0.lock().unwrap().keys()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.arena.used_bytes()
    }
}

/// The hash's entry in a directory of `entries`, a power of two.
#[inline(always)]
fn entry_for(hash: Hash, entries: usize) -> usize {
    hash.prefix(STRIPE_BITS + entries.trailing_zeros()) & (entries - 1)
}

/// The places in a segment of `buckets` where the key may be, in order.
fn places(buckets: usize, hash: Hash) -> impl Iterator<Item = usize> {
    (0..buckets).map(move |step| (hash.home(buckets) + step) & (buckets - 1))
}

fn path(segment: &[Bucket], hash: Hash) -> impl Iterator<Item = &Bucket> {
    places(segment.len(), hash).map(|at| &segment[at])
}
