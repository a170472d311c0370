//! The map from keys to slots: extendible hashing over one-line buckets.
//!
//! A hash picks a stripe, an entry of that stripe's directory, which points to a segment, and a home
//! bucket in it. A key lives in the first bucket from its home that had room.
//!
//! 1. Entries come and move only under their stripe's mutex, with their bucket's version raised. Readers take no
//!    lock: they read a bucket, then check that its version is unchanged.
//! 2. Removing a key or changing its slot needs `&mut`, so a slot that was found stays the key's while the index
//!    is borrowed.
//! 3. Entries move only when their segment grows, with all its buckets locked until the directory
//!    points to the new places.
//! 4. No segment or directory is freed before the index, so a stale pointer is safe to follow.
//!
//! A stripe starts with one bucket. Its only segment is replaced by larger ones until it has
//! `SEGMENT_BUCKETS`; from then on a crowded segment gives half its keys to a new one. Rows stay where they are.
#![allow(unsafe_code)]

use std::ptr;

use recore_common::{Result, bail};

use super::{Bucket, BucketGuard, ENTRIES, SEGMENT_BUCKETS, STRIPE_BITS, STRIPES, StripeState, entry_for};
use crate::util::sync::Mutex;
use crate::util::{Arena, AtomicSlice, Hash, LINE};

type SegmentDirectory = AtomicSlice<AtomicSlice<Bucket>>;

/// On a line of its own, so that inserts into different stripes share none.
#[repr(align(64))]
struct Stripe(Mutex<StripeState>);

pub struct Index {
    salt: u64,
    directories: [SegmentDirectory; STRIPES],
    stripes: [Stripe; STRIPES],
    arena: Arena,
}

impl Index {
    pub fn new(salt: u64) -> Result<Self> {
        let arena = Arena::new();
        let segments: Vec<_> =
            (0..STRIPES).map(|_| arena.allocate(1, |_| Bucket::default())).collect::<Result<_>>()?;
        // SAFETY: the slices are the arena's, and the index keeps it as long as anything that points into it.
        let directories: Vec<_> = segments
            .iter()
            .map(|it| arena.allocate(1, |_| unsafe { AtomicSlice::new(it) }))
            .collect::<Result<_>>()?;
        // SAFETY: likewise.
        let directories = std::array::from_fn(|stripe| unsafe { AtomicSlice::new(directories[stripe]) });
        Ok(Self {
            salt,
            directories,
            stripes: std::array::from_fn(|_| Stripe(Mutex::new(StripeState::new()))),
            arena,
        })
    }

    /// Maps room for `keys` keys, at several times the bytes that they take: it is only address space.
    pub fn reserve(&self, keys: u64) -> Result<()> {
        self.arena.reserve((2 * keys + 4 * STRIPES as u64) * LINE as u64)
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> Hash {
        Hash::new(key, self.salt)
    }

    #[inline(always)]
    fn directory(&self, hash: Hash) -> &SegmentDirectory {
        &self.directories[hash.prefix(STRIPE_BITS)]
    }

    fn stripe(&self, hash: Hash) -> &Mutex<StripeState> {
        &self.stripes[hash.prefix(STRIPE_BITS)].0
    }

    #[inline(always)]
    fn segment(&self, hash: Hash) -> &[Bucket] {
        let directory = self.directory(hash).load();
        directory[entry_for(hash, directory.len())].load()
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
    pub fn find(&self, key: u64) -> Option<u32> {
        let hash = self.hash(key);
        loop {
            let segment = self.segment(hash);
            let home = &segment[hash.home(segment.len())];
            let before = home.read_begin();
            for bucket in path(segment, hash) {
                let (slot, word) = bucket.find(key);
                if slot.is_some() {
                    return slot;
                }
                if !word.has_overflows() {
                    break;
                }
            }
            // Growth during the search shows in the home bucket; growth before it, in the directory.
            if home.validate(before) && ptr::eq(segment, self.segment(hash)) {
                return None;
            }
        }
    }

    /// Gives the key's slot, adding the key if it is absent. A new key's slot comes from its stripe's slot cache,
    /// which `refill` fills when it is empty. `claim` gets that slot before anyone can find it.
    #[inline(always)]
    pub fn find_or_insert<T>(
        &self,
        key: u64,
        refill: impl FnOnce(&mut Vec<u32>),
        claim: impl FnOnce(u32) -> T,
    ) -> Result<(u32, Option<T>)> {
        let hash = self.hash(key);
        let mut stripe = self.stripe(hash).lock().unwrap();
        if let Some(slot) = self.find(key) {
            return Ok((slot, None));
        }
        while stripe.is_crowded(hash, self.segment(hash).len()) {
            self.grow(&mut stripe, hash)?;
        }
        stripe.count(hash, 1);
        if stripe.slot_cache.is_empty() {
            refill(&mut stripe.slot_cache);
        }
        let slot = stripe.slot_cache.pop().expect("the cache was just filled");
        let claimed = claim(slot);
        for bucket in path(self.segment(hash), hash) {
            let mut bucket = bucket.lock();
            if !bucket.is_full() {
                bucket.insert(key, slot);
                return Ok((slot, Some(claimed)));
            }
            bucket.count_overflows(1);
        }
        unreachable!("a segment grows before it is full")
    }

    /// Adds a key that is absent, at that slot. No stripe has slots cached.
    pub fn insert(&mut self, key: u64, slot: u32) -> Result<()> {
        self.find_or_insert(key, |cache| cache.push(slot), drop).map(drop)
    }

    /// Returns the slot that the key had.
    pub fn remove(&mut self, key: u64) -> Option<u32> {
        let (hash, slot) = (self.hash(key), self.find(key)?);
        for bucket in path(self.segment(hash), hash) {
            if bucket.find(key).0.is_some() {
                bucket.lock().remove(key);
                break;
            }
            bucket.lock().count_overflows(-1);
        }
        self.stripe(hash).lock().unwrap().count(hash, -1);
        Some(slot)
    }

    /// Gives a key that is present another slot.
    pub fn repoint(&mut self, key: u64, slot: u32) {
        let hash = self.hash(key);
        let bucket = path(self.segment(hash), hash).find(|bucket| bucket.find(key).0.is_some());
        bucket.expect("the key is present").lock().repoint(key, slot);
    }

    /// Every key with its slot, stripe by stripe. No one is adding any.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        let entries = self.directories.iter().map(SegmentDirectory::load);
        let segments = entries.flat_map(|entries| entries.chunk_by(|a, b| ptr::eq(a.load(), b.load())));
        segments.flat_map(|same| same[0].load()).flat_map(Bucket::entries)
    }

    /// Takes back the slots that the stripes had cached.
    pub fn take_cached_slots(&mut self) -> Vec<u32> {
        self.stripes
            .iter()
            .flat_map(|stripe| std::mem::take(&mut stripe.0.lock().unwrap().slot_cache))
            .collect()
    }

    pub fn salt(&self) -> u64 {
        self.salt
    }

    /// Appends the keys from `position` to the end of its segment, and returns the position after that.
    pub fn keys_from(&self, position: u32, keys: &mut Vec<u64>) -> Option<u32> {
        let hash = Hash::at(position);
        let stripe = self.stripe(hash).lock().unwrap();
        let in_segment = self.segment(hash).iter().flat_map(Bucket::entries).map(|(key, _)| key);
        keys.extend(in_segment.filter(|&key| self.hash(key).position() >= position));
        let within = u32::MAX.checked_shr(STRIPE_BITS + stripe.depth(hash)).unwrap_or(0);
        (position | within).checked_add(1)
    }

    pub fn len(&self) -> u64 {
        self.stripes.iter().map(|stripe| stripe.0.lock().unwrap().keys()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.arena.used_bytes()
    }

    /// Makes room in the hash's segment. Allocates first, so a failure changes nothing.
    fn grow(&self, stripe: &mut StripeState, hash: Hash) -> Result<()> {
        let old = self.segment(hash);
        let splits = old.len() == SEGMENT_BUCKETS;
        if splits && stripe.entries(hash).len() == 1 {
            self.double_directory(stripe, hash)?;
        }
        let new = self.arena.allocate(SEGMENT_BUCKETS.min(old.len() * 4), |_| Bucket::default())?;
        let entries = stripe.entries(hash);
        let moving = if splits { entries.start + entries.len() / 2..entries.end } else { entries.clone() };

        let mut sides = [old, new].map(|segment| segment.iter().map(Bucket::lock).collect::<Vec<_>>());
        let mut keys = Vec::with_capacity(old.len() * ENTRIES);
        old.iter().for_each(|bucket| keys.extend(bucket.entries()));
        sides[0].iter_mut().for_each(BucketGuard::clear);
        let mut counts = [0, 0];
        for (key, slot) in keys {
            let hash = self.hash(key);
            let side = usize::from(entry_for(hash, stripe.depths.len()) >= moving.start);
            place(&mut sides[side], hash, key, slot);
            counts[side] += 1;
        }
        for entry in &self.directory(hash).load()[moving.clone()] {
            // SAFETY: as in `new`.
            unsafe { entry.store(new) };
        }
        drop(sides);

        stripe.counts[entries.start] = counts[0];
        stripe.counts[moving.start] = counts[1];
        stripe.depths[entries].iter_mut().for_each(|depth| *depth += u8::from(splits));
        Ok(())
    }

    fn double_directory(&self, stripe: &mut StripeState, hash: Hash) -> Result<()> {
        let old = self.directory(hash).load();
        if STRIPE_BITS + old.len().ilog2() == u32::BITS {
            bail!(OutOfMemory, "too many keys share one hash; copy them to a new table");
        }
        // SAFETY: as in `new`.
        unsafe {
            self.directory(hash)
                .store(self.arena.allocate(old.len() * 2, |entry| AtomicSlice::new(old[entry / 2].load()))?)
        };
        stripe.depths = stripe.depths.iter().flat_map(|&depth| [depth, depth]).collect();
        stripe.counts = stripe.counts.iter().flat_map(|&count| [count, 0]).collect();
        Ok(())
    }
}

/// The places in a segment of `buckets` where the key may be, in order.
fn places(buckets: usize, hash: Hash) -> impl Iterator<Item = usize> {
    (0..buckets).map(move |step| (hash.home(buckets) + step) & (buckets - 1))
}

fn path(segment: &[Bucket], hash: Hash) -> impl Iterator<Item = &Bucket> {
    places(segment.len(), hash).map(|at| &segment[at])
}

fn place(segment: &mut [BucketGuard], hash: Hash, key: u64, slot: u32) {
    for at in places(segment.len(), hash) {
        if !segment[at].is_full() {
            return segment[at].insert(key, slot);
        }
        segment[at].count_overflows(1);
    }
}
