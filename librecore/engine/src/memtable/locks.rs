//! A seqlock for each 32 slots. A row changes only under its lock, and no thread holds two.
//!
//! The locks are apart from the index, so a call that knows a row's slot touches no bucket.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use recore_common::Result;

use super::LockWords;
use crate::util::prefetch_near;
use crate::util::sync::{AtomicU64, back_off, fence};

const SLOTS: u32 = 32;

/// From the low bit of a word: one for each slot, set if it holds a dense key's row; the lock; and the version.
const LOCKED: u64 = 1 << SLOTS;
const VERSION: u64 = 2 * LOCKED;

pub struct RowLocks(LockWords);

impl RowLocks {
    pub fn new() -> Self {
        Self(LockWords::new(1))
    }

    pub fn bytes_for(slots: u64) -> u64 {
        slots.div_ceil(SLOTS.into()) * size_of::<u64>() as u64
    }

    pub fn grow_to(&self, slots: u64) -> Result<()> {
        self.0.grow_to(slots.div_ceil(SLOTS.into()))
    }

    #[inline(always)]
    fn word(&self, slot: u32) -> &AtomicU64 {
        self.0.first_of(slot / SLOTS)
    }

    /// Any number will do.
    #[inline(always)]
    pub fn prefetch(&self, slot: u32) {
        prefetch_near(self.0.address_of(slot / SLOTS));
    }

    /// Whether the dense key of that number has a row.
    #[inline(always)]
    pub fn is_present(&self, slot: u32) -> bool {
        self.word(slot).load(Acquire) & bit(slot) != 0
    }

    pub fn set_present(&mut self, slot: u32, is_present: bool) {
        let word = self.word(slot);
        word.store(word.load(Relaxed) & !bit(slot) | if is_present { bit(slot) } else { 0 }, Relaxed);
    }

    /// It does not wait: a version that is taken under a writer is never valid.
    #[inline(always)]
    pub fn read_begin(&self, slot: u32) -> RowVersion<'_> {
        let word = self.word(slot);
        RowVersion { word, unlocked: word.load(Acquire) & !LOCKED }
    }

    #[inline(always)]
    pub fn of(&self, slot: u32) -> RowLock<'_> {
        RowLock(self.word(slot))
    }
}

#[derive(Clone, Copy)]
pub struct RowLock<'a>(&'a AtomicU64);

impl<'a> RowLock<'a> {
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch_near(self.0);
    }

    #[inline(always)]
    pub fn lock(self) -> LockGuard<'a> {
        try_lock(self.0).unwrap_or_else(|| wait_and_lock(self.0))
    }
}

#[inline(always)]
fn bit(slot: u32) -> u64 {
    1 << (slot % SLOTS)
}

#[inline(always)]
fn try_lock(word: &AtomicU64) -> Option<LockGuard<'_>> {
    let unlocked = Some(word.load(Relaxed)).filter(|seen| seen & LOCKED == 0)?;
    word.compare_exchange(unlocked, unlocked | LOCKED, Acquire, Relaxed).ok()?;
    // A reader that sees any write made from here on also sees the lock.
    fence(Release);
    Some(LockGuard { word, next: unlocked.wrapping_add(VERSION) })
}

#[cold]
fn wait_and_lock(word: &AtomicU64) -> LockGuard<'_> {
    let mut attempt = 0u32;
    loop {
        back_off(attempt);
        attempt = attempt.saturating_add(1);
        if let Some(guard) = try_lock(word) {
            return guard;
        }
    }
}

#[derive(Clone, Copy)]
pub struct RowVersion<'a> {
    word: &'a AtomicU64,
    unlocked: u64,
}

impl RowVersion<'_> {
    /// Whether all that was read of the row since `read_begin` belongs to one version.
    #[inline(always)]
    pub fn is_valid(self) -> bool {
        fence(Acquire);
        self.word.load(Relaxed) == self.unlocked
    }
}

/// A held lock, and the word that releasing it will publish.
pub struct LockGuard<'a> {
    word: &'a AtomicU64,
    next: u64,
}

impl LockGuard<'_> {
    /// Notes that the dense key has a row, and says whether that is new.
    pub fn make_present(&mut self, slot: u32) -> bool {
        let is_new = self.next & bit(slot) == 0;
        self.next |= bit(slot);
        is_new
    }
}

impl Drop for LockGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.word.store(self.next, Release);
    }
}
