//! One cache line of the index: five entries, and the seqlock that guards them and their rows.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::util::Kernels;
use crate::util::sync::{AtomicU32, AtomicU64, back_off, fence};

/// Fewer under test, where loom explores every load.
pub const ENTRIES: usize = if cfg!(test) { 2 } else { 5 };

/// From the low bit: five that mark entries in use, the lock, six that count overflows, twenty of version.
/// An overflow is a key that found the bucket full and lives further on. The version wraps: a reader or
/// writer would be misled only if it stalled, within one block of keys, for an exact multiple of 2^20 changes to one bucket.
#[derive(Clone, Copy, PartialEq)]
pub struct Word(u32);

impl Word {
    const USED: u32 = (1 << ENTRIES) - 1;
    const LOCKED: u32 = 1 << 5;
    const OVERFLOW: u32 = 1 << 6;
    const OVERFLOWS: u32 = 63 * Self::OVERFLOW;
    const VERSION: u32 = 1 << 12;

    pub fn is_full(self) -> bool {
        self.0 & Self::USED == Self::USED
    }

    #[inline(always)]
    fn first_used(self, entries: u32) -> Option<usize> {
        let used = entries & self.0 & Self::USED;
        (used != 0).then_some(used.trailing_zeros() as usize)
    }

    pub fn has_overflows(self) -> bool {
        self.0 & Self::OVERFLOWS != 0
    }

    #[inline(always)]
    fn is_locked(self) -> bool {
        self.0 & Self::LOCKED != 0
    }
}

#[derive(Default)]
#[repr(C, align(64))]
pub struct Bucket {
    keys: [AtomicU64; ENTRIES],
    slots: [AtomicU32; ENTRIES],
    word: AtomicU32,
}

impl Bucket {
    /// The word, once no one holds the lock.
    #[inline(always)]
    pub fn read_begin(&self) -> Word {
        let word = Word(self.word.load(Acquire));
        if word.is_locked() { self.wait() } else { word }
    }

    #[cold]
    fn wait(&self) -> Word {
        let mut attempt = 0u32;
        loop {
            back_off(attempt);
            attempt = attempt.saturating_add(1);
            let word = Word(self.word.load(Acquire));
            if !word.is_locked() {
                return word;
            }
        }
    }

    /// Whether all that was read since `read_begin` gave `word` belongs to that one version.
    #[inline(always)]
    pub fn validate(&self, word: Word) -> bool {
        fence(Acquire);
        self.word.load(Relaxed) == word.0
    }

    /// A bit for each entry that holds the key, whether or not it is in use.
    #[inline(always)]
    pub fn equal_keys(&self, key: u64) -> u32 {
        (0..ENTRIES).fold(0, |equal, at| equal | u32::from(self.keys[at].load(Relaxed) == key) << at)
    }

    /// As `equal_keys`, but bits past the last entry mean nothing.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn equal_keys_with(&self, kernels: Kernels, key: u64) -> u32 {
        #[cfg(all(target_arch = "x86_64", not(any(test, miri, thread_sanitizer))))]
        if kernels != Kernels::BASELINE {
            use std::arch::x86_64::*;
            // SAFETY: a bucket is one line of atomics, its keys first, and the processor has these instructions.
            // A load that overlaps a writer can only pick a wrong entry among those in use, whose slot is loaded
            // atomically and is mapped. The bucket's version then shows the overlap.
            return unsafe {
                let line: [u64; 8] = crate::util::racy_read(kernels, std::ptr::from_ref(self).cast());
                if kernels.has_avx512() {
                    return _mm512_cmpeq_epi64_mask(
                        _mm512_loadu_si512(line.as_ptr().cast()),
                        _mm512_set1_epi64(key as i64),
                    )
                    .into();
                }
                let ([low, high], key): ([__m256i; 2], _) =
                    (bytemuck::cast(line), _mm256_set1_epi64x(key as i64));
                let low = _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(low, key)));
                (low | _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(high, key))) << 4) as u32
            };
        }
        _ = kernels;
        self.equal_keys(key)
    }

    fn entry_of(&self, key: u64, word: Word) -> Option<usize> {
        word.first_used(self.equal_keys(key))
    }

    #[inline(always)]
    pub fn find(&self, key: u64, word: Word) -> Option<OptimisticRead<'_>> {
        self.first_hit(self.equal_keys(key), word)
    }

    /// The first of these entries that is in use. Further bits are ignored.
    #[inline(always)]
    pub fn first_hit(&self, entries: u32, word: Word) -> Option<OptimisticRead<'_>> {
        let at = word.first_used(entries)?;
        // Acquire: the slot may be newer than `word`, and its memory must be mapped even then.
        Some(OptimisticRead { bucket: self, word, slot: self.slots[at].load(Acquire) })
    }

    /// The keys and slots in use. They change only under their stripe's mutex, which the caller holds.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        let used = self.word.load(Relaxed);
        (0..ENTRIES)
            .filter(move |at| used >> at & 1 != 0)
            .map(|at| (self.keys[at].load(Relaxed), self.slots[at].load(Relaxed)))
    }

    #[inline(always)]
    fn try_lock(&self, word: Word) -> Option<BucketGuard<'_>> {
        self.word.compare_exchange(word.0, word.0 | Word::LOCKED, Acquire, Relaxed).ok()?;
        // A reader that sees any write made from here on also sees the lock.
        fence(Release);
        Some(BucketGuard { bucket: self, word: Word(word.0.wrapping_add(Word::VERSION)) })
    }

    pub fn lock(&self) -> BucketGuard<'_> {
        loop {
            if let Some(locked) = self.try_lock(self.read_begin()) {
                return locked;
            }
        }
    }
}

/// A key seen without a lock. The slot, and what is read from it, count only if it `is_valid` afterwards.
#[derive(Clone, Copy)]
pub struct OptimisticRead<'a> {
    bucket: &'a Bucket,
    word: Word,
    slot: u32,
}

impl<'a> OptimisticRead<'a> {
    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.slot
    }

    #[inline(always)]
    pub fn is_valid(self) -> bool {
        self.bucket.validate(self.word)
    }

    /// Locks the bucket if the read is still valid.
    #[inline(always)]
    pub fn try_lock(self) -> Option<SlotGuard<'a>> {
        self.bucket.try_lock(self.word).map(|bucket| SlotGuard { bucket, slot: self.slot })
    }
}

/// Exclusive access to a key's slot.
pub struct SlotGuard<'a> {
    pub(super) bucket: BucketGuard<'a>,
    pub(super) slot: u32,
}

impl SlotGuard<'_> {
    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.slot
    }
}

/// A locked bucket, and the word that unlocking it will publish.
pub struct BucketGuard<'a> {
    bucket: &'a Bucket,
    word: Word,
}

impl BucketGuard<'_> {
    pub fn is_full(&self) -> bool {
        self.word.is_full()
    }

    pub fn insert(&mut self, key: u64, slot: u32) {
        let at = self.word.0.trailing_ones() as usize;
        self.bucket.keys[at].store(key, Relaxed);
        self.bucket.slots[at].store(slot, Release);
        self.word.0 |= 1 << at;
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(at) = self.bucket.entry_of(key, self.word) {
            self.word.0 &= !(1 << at);
        }
    }

    pub fn repoint(&mut self, key: u64, slot: u32) {
        if let Some(at) = self.bucket.entry_of(key, self.word) {
            self.bucket.slots[at].store(slot, Release);
        }
    }

    pub fn clear(&mut self) {
        self.word.0 &= !(Word::USED | Word::OVERFLOWS);
    }

    /// A count that has reached its top stays there, which costs only longer searches.
    pub fn count_overflows(&mut self, change: i32) {
        if self.word.0 & Word::OVERFLOWS != Word::OVERFLOWS {
            self.word.0 = self.word.0.wrapping_add_signed(change * Word::OVERFLOW as i32);
        }
    }
}

impl Drop for BucketGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.bucket.word.store(self.word.0, Release);
    }
}
