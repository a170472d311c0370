//! A seqlock over a whole table, which any number of writers may hold at once.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::util::sync::{AtomicU64, fence};

/// The low bits count the writers at work; the rest count those that have ever begun.
#[derive(Default)]
#[repr(align(64))]
pub struct SeqLock(AtomicU64);

const BEGUN: u64 = 1 << 20;

/// Its count at a moment when no one was writing.
#[derive(Clone, Copy)]
pub struct SeqVersion(u64);

impl SeqLock {
    /// Every change to a row lies within the life of a `SeqWriteGuard`.
    pub fn write_begin(&self) -> SeqWriteGuard<'_> {
        self.0.fetch_add(BEGUN + 1, Relaxed);
        fence(Release);
        SeqWriteGuard(self)
    }

    /// `None` while anyone is writing.
    pub fn read_begin(&self) -> Option<SeqVersion> {
        let count = self.0.load(Acquire);
        count.is_multiple_of(BEGUN).then_some(SeqVersion(count))
    }

    /// Whether nothing that was read since that moment can have been changing.
    pub fn validate(&self, version: SeqVersion) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) == version.0
    }
}

pub struct SeqWriteGuard<'a>(&'a SeqLock);

impl Drop for SeqWriteGuard<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
