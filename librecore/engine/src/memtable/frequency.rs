//! An LFU counter: how often a row has been used lately, which decides whether it stays in memory.
//!
//! A row keeps its count while it is cold, so one that a scan touches once never outranks one in steady use.
//! All counts halve as each epoch ends, so that rows which have fallen out of use make way.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// From the low bit: six of count, one that is always set so that zero means no row, and `PINNED`.
/// Rows leave memory in the order of this byte.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frequency(u8);

impl Frequency {
    pub const COUNT_BITS: u32 = 6;
    pub const UNUSED: Self = Self(1 << Self::COUNT_BITS);
    const COUNT: u8 = Self::UNUSED.0 - 1;
    /// Fetched for a call that is still to come: the read after a prefetch, or the step after a read.
    const PINNED: u8 = 1 << 7;
    /// Pinned rows lose their place once they are this share of memory: their calls are not coming.
    pub const PINNED_SHARE: u64 = 16;

    pub fn from_byte(byte: u8) -> Self {
        Self(byte)
    }

    pub fn byte(self) -> u8 {
        self.0
    }

    pub fn with_count(count: u8) -> Self {
        Self(Self::UNUSED.0 | count & Self::COUNT)
    }

    #[inline(always)]
    pub fn load(cell: &AtomicU8) -> Self {
        Self(cell.load(Relaxed))
    }

    /// Calls that race may lose a count, which costs nothing that matters.
    #[inline(always)]
    pub fn store(self, cell: &AtomicU8) {
        cell.store(self.0, Relaxed);
    }

    #[inline(always)]
    pub fn count(self) -> u8 {
        self.0 & Self::COUNT
    }

    #[inline(always)]
    pub fn used(self) -> Self {
        Self(self.0 + u8::from(self.count() < Self::COUNT))
    }

    pub fn after_epochs(self, epochs: u32) -> Self {
        Self(self.0 & !Self::COUNT | self.count().unbounded_shr(epochs))
    }

    pub fn is_pinned(self) -> bool {
        self.0 & Self::PINNED != 0
    }

    #[inline(always)]
    pub fn pinned(self, is_pinned: bool) -> Self {
        Self(self.0 & !Self::PINNED | if is_pinned { Self::PINNED } else { 0 })
    }
}
