//! One cache line of the index: five entries, and the seqlock that guards them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::util::Kernels;
use crate::util::sync::{AtomicU32, AtomicU64, back_off, fence};

/// Fewer under test, where loom explores every load.
pub const ENTRIES: usize = if cfg!(test) { 2 } else { 5 };

/// From the low bit: five that mark entries in use, the lock, six that count overflows, twenty of version.
/// An overflow is a key that found the bucket full and lives further on. The version wraps: a reader
/// would be misled only if it stalled, within one key, for an exact multiple of 2^20 changes to one bucket.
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
    fn equal_keys(&self, key: u64) -> u32 {
        (0..ENTRIES).fold(0, |equal, at| equal | u32::from(self.keys[at].load(Relaxed) == key) << at)
    }

    /// As `equal_keys`, but bits past the last entry mean nothing.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn equal_keys_with(&self, kernels: Kernels, key: u64) -> u32 {
        #[cfg(all(target_arch = "x86_64", not(any(test, miri, thread_sanitizer))))]
        if kernels != Kernels::BASELINE {
            use std::arch::x86_64::*;
            // SAFETY: a bucket is one line of atomics, its keys first, and the processor has these instructions.
            // If the load overlaps a writer, the bucket's version shows that.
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
        let used = self.equal_keys(key) & word.0 & Word::USED;
        (used != 0).then_some(used.trailing_zeros() as usize)
    }

    /// The key's slot, and the word of the version that had or lacked it.
    pub fn find(&self, key: u64) -> (Option<u32>, Word) {
        loop {
            let word = self.read_begin();
            let slot = self.entry_of(key, word).map(|at| self.slots[at].load(Relaxed));
            if self.validate(word) {
                return (slot, word);
            }
        }
    }

    /// The key's slot, unless it is not here or the bucket is changing.
    #[inline(always)]
    pub fn try_find(&self, kernels: Kernels, key: u64) -> Option<u32> {
        let word = self.word.load(Acquire);
        let used = Some(self.equal_keys_with(kernels, key) & word & Word::USED).filter(|&used| used != 0)?;
        let slot = self.slots[used.trailing_zeros() as usize].load(Relaxed);
        self.validate(Word(word & !Word::LOCKED)).then_some(slot)
    }

    /// The keys and slots in use. They change only under their stripe's mutex, which the caller holds.
    pub fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        let used = self.word.load(Relaxed);
        (0..ENTRIES)
            .filter(move |at| used >> at & 1 != 0)
            .map(|at| (self.keys[at].load(Relaxed), self.slots[at].load(Relaxed)))
    }

    /// Keeps readers out. The caller holds the stripe's mutex, so there is no other writer.
    pub fn lock(&self) -> BucketGuard<'_> {
        let word = self.word.load(Relaxed);
        self.word.store(word | Word::LOCKED, Relaxed);
        // A reader that sees any write made from here on also sees the lock.
        fence(Release);
        BucketGuard { bucket: self, word: Word(word.wrapping_add(Word::VERSION)) }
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
        self.bucket.slots[at].store(slot, Relaxed);
        self.word.0 |= 1 << at;
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(at) = self.bucket.entry_of(key, self.word) {
            self.word.0 &= !(1 << at);
        }
    }

    pub fn repoint(&mut self, key: u64, slot: u32) {
        if let Some(at) = self.bucket.entry_of(key, self.word) {
            self.bucket.slots[at].store(slot, Relaxed);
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
