//! Where in the index a key belongs.

use super::mix;

/// The high half is a position, whose prefixes pick a stripe and a segment. The low half picks a bucket.
#[derive(Clone, Copy)]
pub struct Hash(u64);

impl Hash {
    /// The salt keeps anyone from choosing keys that crowd one segment.
    #[inline(always)]
    pub fn new(key: u64, salt: u64) -> Self {
        let mixed = mix(key ^ salt);
        // x - (x - x²) / 3 makes low positions twice as dense as high ones. Segments then fill one after
        // another instead of all at once, so the cost of splitting and the bytes a key stay level.
        let x = mixed >> 32;
        let position = x - ((((x - ((x * x) >> 32)) & 0xffff_ffff) * 0x5555_5555) >> 32);
        Self(position << 32 | mixed & 0xffff_ffff)
    }

    pub fn at(position: u32) -> Self {
        Self(u64::from(position) << 32)
    }

    pub fn position(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The position's first `bits` bits.
    #[inline(always)]
    pub fn prefix(self, bits: u32) -> usize {
        ((self.0 >> 32) >> (32 - bits)) as usize
    }

    /// The key's home among `buckets`, a power of two.
    #[inline(always)]
    pub fn home(self, buckets: usize) -> usize {
        self.0 as u32 as usize & (buckets - 1)
    }
}
