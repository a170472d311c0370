//! The index of hashed keys: cache lines of seven entries, in the order of their hashes.
//!
//! An entry has nine bytes, for a 64-bit hash and a slot. It leaves out the hash's top bits, which its place gives:
//! two hashes that agree in the others have homes further apart than `MAX_DISTANCE`.

use recore_common::{Result, bail};
use recore_engine::{Kernels, mix, unmix};

use crate::lanes;

pub const BUCKET_BYTES: usize = 64;
pub type Bucket = [u8; BUCKET_BYTES];

const ENTRIES: usize = 7;
/// After a word for each entry: the low byte of each one's slot, and whether any key has gone on to the next bucket.
const LOW_BYTES: usize = 8 * ENTRIES;
const OVERFLOWS: usize = BUCKET_BYTES - 1;

/// The furthest that a key is from its home. Random hashes come near it with odds below 2^-100.
pub const MAX_DISTANCE: u64 = 24;

/// How a table's hashed keys are placed.
#[derive(Clone, Copy)]
pub struct Hashing {
    salt: u64,
    rows: u64,
    /// The buckets that are some hashes' home. A few more may follow them.
    pub homes: u64,
    /// The low bits of an entry's word that are its slot's.
    shift: u32,
}

impl Hashing {
    /// For that many keys: 4.75 to a bucket, which takes 13.5 bytes for each. They are fewer than 2^56.
    pub fn new(salt: u64, rows: u64) -> Self {
        let shift = (u64::BITS - rows.leading_zeros()).saturating_sub(8);
        Self { salt, rows, homes: (4 * rows).div_ceil(19), shift }
    }

    #[inline(always)]
    pub fn hash(self, key: u64) -> u64 {
        mix(key ^ self.salt)
    }

    #[inline(always)]
    pub fn home(self, hash: u64) -> u64 {
        ((u128::from(hash) * u128::from(self.homes)) >> 64) as u64
    }

    #[inline(always)]
    fn slot(self, bucket: &Bucket, entry: usize) -> Option<u64> {
        let high = word(bucket, entry) & ((1 << self.shift) - 1);
        Some(high << 8 | u64::from(bucket[LOW_BYTES + entry])).filter(|&slot| slot < self.rows)
    }

    /// An empty entry may match too, but it comes after those in use, and has no slot.
    #[inline(always)]
    pub fn find(self, kernels: Kernels, bucket: &Bucket, hash: u64) -> Option<u64> {
        // The last of the eight words is no entry.
        let entry = lanes::matches(kernels, bucket, hash << self.shift, self.shift).trailing_zeros() as usize;
        if entry < ENTRIES { self.slot(bucket, entry) } else { None }
    }

    /// Those in the bucket of that number.
    pub fn keys(self, number: u64, bucket: &Bucket) -> impl Iterator<Item = u64> {
        // The greatest hash whose home is no later.
        let last = (((u128::from(number.min(self.homes - 1) + 1) << 64) - 1) / u128::from(self.homes)) as u64;
        (0..ENTRIES).filter(move |&entry| self.slot(bucket, entry).is_some()).map(move |entry| {
            let below = last.wrapping_sub(word(bucket, entry) >> self.shift) << self.shift >> self.shift;
            unmix(last.wrapping_sub(below)) ^ self.salt
        })
    }
}

#[inline(always)]
fn word(bucket: &Bucket, at: usize) -> u64 {
    u64::from_le_bytes(bucket.as_chunks().0[at])
}

#[inline(always)]
pub fn overflows(bucket: &Bucket) -> bool {
    bucket[OVERFLOWS] != 0
}

/// Makes the buckets, one after another, from the entries in the order of their hashes.
pub struct BucketWriter<W> {
    hashing: Hashing,
    write: W,
    bucket: Bucket,
    number: u64,
    used: usize,
    last_hash: Option<u64>,
}

impl<W: FnMut(&Bucket) -> Result<()>> BucketWriter<W> {
    pub fn new(hashing: Hashing, write: W) -> Self {
        Self { hashing, write, bucket: [0xff; BUCKET_BYTES], number: 0, used: 0, last_hash: None }
    }

    pub fn push(&mut self, hash: u64, slot: u64) -> Result<()> {
        let home = self.hashing.home(hash);
        if self.last_hash.replace(hash) == Some(hash) {
            bail!(Damaged, "a table has two rows for key {}", unmix(hash) ^ self.hashing.salt);
        }
        while self.number < home || self.used == ENTRIES {
            self.end_bucket(home <= self.number)?;
        }
        if self.number - home > MAX_DISTANCE {
            bail!(Internal, "a table's hashes crowd together; freeze it again, which takes another salt");
        }
        self.bucket.as_chunks_mut().0[self.used] = (hash << self.hashing.shift | slot >> 8).to_le_bytes();
        self.bucket[LOW_BYTES + self.used] = slot as u8;
        self.used += 1;
        Ok(())
    }

    fn end_bucket(&mut self, overflows: bool) -> Result<()> {
        self.bucket[OVERFLOWS] = overflows.into();
        (self.write)(&self.bucket)?;
        (self.bucket, self.number, self.used) = ([0xff; BUCKET_BYTES], self.number + 1, 0);
        Ok(())
    }

    /// Returns how many it has made.
    pub fn finish(mut self) -> Result<u64> {
        while self.number < self.hashing.homes || self.used > 0 {
            self.end_bucket(false)?;
        }
        Ok(self.number)
    }
}
