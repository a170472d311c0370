//! The map from keys to slots, and the locks on rows: extendible hashing over one-line buckets.
//!
//! A hash picks a stripe, an entry of that stripe's directory, which points to a segment, and a home
//! bucket in it. A key lives in the first bucket from its home that had room.
//!
//! 1. A row changes only under the lock of the bucket that holds its key, and unlocking raises the
//!    bucket's version. Readers take no lock: they read, then check that the version is unchanged.
//! 2. Entries come, go and move only under their stripe's mutex. It is taken before any bucket's lock,
//!    and only its holder takes several, so there is no deadlock.
//! 3. Entries move only when their segment grows, with all its buckets locked until the directory
//!    points to the new places.
//! 4. No segment or directory is freed before the index, so a stale pointer is safe to follow.
//!
//! A stripe starts with one bucket. Its only segment is replaced by larger ones until it has
//! `SEGMENT_BUCKETS`; from then on a crowded segment gives half its keys to a new one. Rows stay where they are.
#![allow(unsafe_code)]

use std::ptr;

use recore_common::{Result, bail};

use super::{
    Bucket, BucketGuard, ENTRIES, OptimisticRead, SEGMENT_BUCKETS, STRIPE_BITS, STRIPES, SlotGuard,
    StripeState, entry_for,
};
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
    pub fn find(&self, key: u64) -> Option<OptimisticRead<'_>> {
        let hash = self.hash(key);
        loop {
            let segment = self.segment(hash);
            let home = &segment[hash.home(segment.len())];
            let before = home.read_begin();
            for bucket in path(segment, hash) {
                let word = bucket.read_begin();
                if let Some(hit) = bucket.find(key, word) {
                    return Some(hit);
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

    pub fn lock(&self, key: u64) -> Option<SlotGuard<'_>> {
        loop {
            if let Some(held) = self.find(key)?.try_lock() {
                return Some(held);
            }
        }
    }

    /// Locks the key, adding it if it is absent, and says whether it was added. A new key's slot comes from
    /// its stripe's slot cache, which `refill` fills when it is empty.
    pub fn lock_or_insert(
        &self,
        key: u64,
        refill: impl FnOnce(&mut Vec<u32>),
    ) -> Result<(SlotGuard<'_>, bool)> {
        let hash = self.hash(key);
        let mut stripe = self.stripe(hash).lock().unwrap();
        if let Some(held) = self.lock(key) {
            return Ok((held, false));
        }
        while stripe.is_crowded(hash, self.segment(hash).len()) {
            self.grow(&mut stripe, hash)?;
        }
        stripe.count(hash, 1);
        if stripe.slot_cache.is_empty() {
            refill(&mut stripe.slot_cache);
        }
        let slot = stripe.slot_cache.pop().expect("the cache was just filled");
        for bucket in path(self.segment(hash), hash) {
            let mut bucket = bucket.lock();
            if !bucket.is_full() {
                bucket.insert(key, slot);
                return Ok((SlotGuard { bucket, slot }, true));
            }
            bucket.count_overflows(1);
        }
        unreachable!("a segment grows before it is full")
    }

    /// Returns the slot that the key had.
    pub fn remove(&self, key: u64) -> Option<u32> {
        let hash = self.hash(key);
        let mut stripe = self.stripe(hash).lock().unwrap();
        let SlotGuard { mut bucket, slot } = self.lock(key)?;
        let holds_key = |bucket: &Bucket| bucket.entries().any(|entry| entry.0 == key);
        for passed in path(self.segment(hash), hash).take_while(|bucket| !holds_key(bucket)) {
            passed.lock().count_overflows(-1);
        }
        bucket.remove(key);
        stripe.count(hash, -1);
        Some(slot)
    }

    /// Gives a key that is present another slot.
    pub fn repoint(&mut self, key: u64, slot: u32) {
        self.lock(key).expect("the key is present").bucket.repoint(key, slot);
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
