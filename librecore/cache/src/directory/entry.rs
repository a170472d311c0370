//! The map's entries. Each shard probes linearly within its own, and keeps at least half of them empty.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::Result;
use recore_engine::{AlignedBuffer, mix, prefetch_near};

const SLOT_BITS: u32 = 24;
const TABLE_BITS: u32 = 12;
const USES_BITS: u32 = 4;
const BATCH_SHIFT: u32 = SLOT_BITS + TABLE_BITS + USES_BITS;
const USES_SHIFT: u32 = SLOT_BITS + TABLE_BITS;

pub const MAX_SLOTS_PER_SHARD: usize = 1 << SLOT_BITS;
pub const MAX_TABLES: usize = (1 << TABLE_BITS) - 1;
/// This often, rows that are older count as this old, so that no age wraps.
pub const MAX_AGE: u64 = 1 << (u64::BITS - BATCH_SHIFT - 2);
pub const MAX_USES: u64 = (1 << USES_BITS) - 1;

/// A key of one of the cache's tables, with its slot.
#[derive(Clone, Copy)]
pub struct Row {
    pub key: u64,
    pub table: u32,
    pub slot: u32,
}

/// From the low bits up: the slot within its shard, the table plus one, how many later batches have used the row,
/// and the low bits of the number of the last. It is zero in an empty entry.
#[derive(Clone, Copy)]
pub struct Usage(pub u64);

impl Usage {
    pub fn new(slot: u32, table: usize, now: u64) -> Self {
        Self(u64::from(slot) | (table as u64 + 1) << SLOT_BITS | now << BATCH_SHIFT)
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 as u32 & ((1 << SLOT_BITS) - 1)
    }

    #[inline(always)]
    pub fn table(self) -> usize {
        ((self.0 >> SLOT_BITS) as usize & MAX_TABLES).wrapping_sub(1)
    }

    #[inline(always)]
    pub fn uses(self) -> u64 {
        self.0 >> USES_SHIFT & MAX_USES
    }

    /// In batches. Past `MAX_AGE` it may be too low, which only makes a row seem to be in use.
    #[inline(always)]
    pub fn age(self, now: u64) -> u64 {
        (now << BATCH_SHIFT).wrapping_sub(self.0 >> BATCH_SHIFT << BATCH_SHIFT) >> BATCH_SHIFT
    }

    /// Whether its age is zero.
    #[inline(always)]
    pub fn is_from(self, now: u64) -> bool {
        self.0 >> BATCH_SHIFT == now & (u64::MAX >> BATCH_SHIFT)
    }

    #[inline(always)]
    pub fn is_used_since(self, oldest: u64, now: u64) -> bool {
        self.age(now) + oldest <= now
    }

    /// After batch `now` has used it.
    #[inline(always)]
    pub fn used(self, now: u64) -> Self {
        let uses = (self.uses() + 1).min(MAX_USES);
        Self(self.0 & ((1 << USES_SHIFT) - 1) | uses << USES_SHIFT | now << BATCH_SHIFT)
    }
}

/// Threads that probe at once all store the same usage. Anything else changes it only through its shard's `&mut`.
#[repr(C)]
pub struct Entry {
    key: AtomicU64,
    pub usage: AtomicU64,
}

impl Entry {
    #[inline(always)]
    pub fn key(&self) -> u64 {
        self.key.load(Relaxed)
    }

    #[inline(always)]
    pub fn load(&self) -> Usage {
        Usage(self.usage.load(Relaxed))
    }

    /// Whether it is the key's, or empty. `usage` is its own.
    #[inline(always)]
    pub fn ends_search(&self, usage: Usage, table: usize, key: u64) -> bool {
        (self.key() == key) & (usage.table() == table) | usage.is_empty()
    }

    pub fn set(&self, key: u64, usage: Usage) {
        self.key.store(key, Relaxed);
        self.usage.store(usage.0, Relaxed);
    }

    pub fn limit_age(&self, now: u64) {
        let usage = self.load();
        if !usage.is_empty() && usage.age(now) > MAX_AGE {
            self.usage.store(usage.0 & ((1 << BATCH_SHIFT) - 1) | (now - MAX_AGE) << BATCH_SHIFT, Relaxed);
        }
    }

    pub fn row(&self, usage: Usage, slot: u32) -> Row {
        Row { key: self.key(), table: usage.table() as u32, slot }
    }
}

/// Turns a table's keys into places among all the entries.
#[derive(Clone, Copy)]
pub struct Hasher {
    pub salt: u64,
    pub shift: u32,
}

impl Hasher {
    #[inline(always)]
    pub fn home(self, table: usize, key: u64) -> usize {
        (mix(key ^ self.salt.wrapping_mul(2 * table as u64 + 1)) >> self.shift) as usize
    }
}

/// On huge pages, and empty at first.
pub struct Entries(AlignedBuffer, usize);

impl Entries {
    pub fn new(count: usize) -> Result<Self> {
        AlignedBuffer::new(count * size_of::<Entry>()).map(|buffer| Self(buffer, count))
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn get(&self) -> &[Entry] {
        // SAFETY: the buffer is that long and aligned, any bytes are an entry, and it is used only as these atomics.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.1) }
    }
}

/// The place after that one, in a shard of `mask + 1` entries.
#[inline(always)]
pub fn next(place: usize, mask: usize) -> usize {
    place & !mask | (place + 1) & mask
}

/// A search that goes on from its home mostly ends at the next entry, which may be in another line.
#[inline(always)]
pub fn prefetch(entries: &[Entry], home: usize) {
    [home, home + 1].into_iter().for_each(|place| prefetch_near(entries.as_ptr().wrapping_add(place)));
}

/// Gives the key's entry, or else the empty one where it would go.
#[inline(always)]
pub fn find(entries: &[Entry], mask: usize, mut place: usize, table: usize, key: u64) -> (usize, Usage) {
    loop {
        let usage = entries[place].load();
        if entries[place].ends_search(usage, table, key) {
            return (place, usage);
        }
        place = next(place, mask);
    }
}

#[test]
fn a_row_that_is_never_used_again_never_seems_new() {
    let entries = Entries::new(1).unwrap();
    let (entry, first) = (&entries.get()[0], (1 << 24) - 2);
    entry.set(9, Usage::new(7, MAX_TABLES - 1, first).used(first + 1));
    assert!(
        entry.load().is_used_since(first + 1, first + 4) && !entry.load().is_used_since(first + 2, first + 4)
    );
    for now in (6..20).map(|it| it * MAX_AGE) {
        assert!(entry.load().age(now - 1) >= MAX_AGE);
        entry.limit_age(now);
        let usage = entry.load();
        assert_eq!(
            (usage.slot(), usage.table(), usage.uses(), usage.age(now)),
            (7, MAX_TABLES - 1, 1, MAX_AGE)
        );
    }
}
