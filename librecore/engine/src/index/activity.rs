//! A sequence lock over a whole table, which any number of writers may hold at once.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, fence};

/// The low bits count the writers at work; the rest count those that have ever begun.
#[derive(Default)]
#[repr(align(64))]
pub struct Activity(AtomicU64);

const BEGUN: u64 = 1 << 20;

/// A moment at which no one was writing.
#[derive(Clone, Copy)]
pub struct Quiet(u64);

impl Activity {
    /// Every change to a row or an entry lies within the life of a `Writing`.
    pub fn begin(&self) -> Writing<'_> {
        self.0.fetch_add(BEGUN + 1, Relaxed);
        fence(Release);
        Writing(self)
    }

    pub fn quiet(&self) -> Option<Quiet> {
        let count = self.0.load(Acquire);
        count.is_multiple_of(BEGUN).then_some(Quiet(count))
    }

    /// Whether nothing that was read since that moment can have been changing.
    pub fn is_still(&self, quiet: Quiet) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) == quiet.0
    }
}

pub struct Writing<'a>(&'a Activity);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
