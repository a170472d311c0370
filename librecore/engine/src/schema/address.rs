//! Where a record is on disk.

const RECORD_BITS: u32 = 22;
pub const MAX_RECORDS: u32 = 1 << RECORD_BITS;

/// A segment's number and a record's place in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u64);

impl Address {
    pub const BITS: u32 = u32::BITS + RECORD_BITS;
    /// No segment has the number zero.
    pub const NONE: Self = Self(0);

    pub fn new(segment: u32, record: u32) -> Self {
        Self(u64::from(segment) << RECORD_BITS | u64::from(record))
    }

    /// From the word's low `BITS`.
    #[inline(always)]
    pub fn from_word(word: u64) -> Self {
        Self(word & ((1 << Self::BITS) - 1))
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        self.0
    }

    pub fn segment(self) -> u32 {
        (self.0 >> RECORD_BITS) as u32
    }

    pub fn record(self) -> u32 {
        self.0 as u32 % MAX_RECORDS
    }
}
