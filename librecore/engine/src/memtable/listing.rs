//! Listing a table's keys a page at a time, while rows come and go and the dense keys change.
//!
//! A scan fixes a power of two above the dense keys as it begins. It lists the keys below that by ranges, and then the
//! others in the order of their hashes. Neither order depends on where a row is.

use super::MemTable;
use crate::util::Hash;

const PAGE_KEYS: u32 = 4096;

/// A position has this many bits, which is finer than any page of an index.
const POSITION_BITS: u32 = 26;
const DROPPED_BITS: u32 = u32::BITS - POSITION_BITS;

/// Packs into the 32 bits that a cursor has on the wire. Zero is the beginning.
#[derive(Clone, Copy)]
pub struct ScanPosition {
    /// The keys below this go by ranges: 0, or a power of two from 2 on.
    ordered: u32,
    is_by_hash: bool,
    /// A page of those, or a hash's position.
    at: u32,
}

impl From<u32> for ScanPosition {
    fn from(word: u32) -> Self {
        let (is_by_hash, at) = (word >> POSITION_BITS & 1 != 0, word % (1 << POSITION_BITS));
        let ordered = 1 << (word >> (POSITION_BITS + 1)) & !1;
        Self { ordered, is_by_hash, at: if is_by_hash { at << DROPPED_BITS } else { at } }
    }
}

impl From<ScanPosition> for u32 {
    fn from(ScanPosition { ordered, is_by_hash, at }: ScanPosition) -> Self {
        let head = ordered.max(1).ilog2() << 1 | u32::from(is_by_hash);
        head << POSITION_BITS | if is_by_hash { at >> DROPPED_BITS } else { at }
    }
}

impl MemTable {
    /// Appends a page of keys, and returns the position after them. `list_cold` may add the keys from one hash
    /// position up to another, and returns where it stopped.
    pub fn keys_from<E>(
        &self,
        mut from: ScanPosition,
        listed: &mut Vec<u64>,
        list_cold: impl Fn(u32, Option<u32>, &mut Vec<u64>) -> Result<Option<u32>, E>,
    ) -> Result<Option<ScanPosition>, E> {
        if !from.is_by_hash && from.ordered == 0 && self.dense > 0 {
            from.ordered = self.dense.next_power_of_two().max(2);
        }
        if !from.is_by_hash {
            let start = from.at.saturating_mul(PAGE_KEYS);
            let end = start.saturating_add(PAGE_KEYS).min(from.ordered);
            let keys: Vec<u64> = (start.into()..end.into()).collect();
            self.find(&keys, |at, _| listed.push(keys[at]));
            let is_by_hash = end == from.ordered;
            return Ok(Some(ScanPosition {
                is_by_hash,
                at: if is_by_hash { 0 } else { from.at + 1 },
                ..from
            }));
        }
        // Each page must hash all the keys that have become dense since the scan began, so there are then few pages.
        let late = from.ordered..self.dense;
        let unit = if late.is_empty() { 1 << DROPPED_BITS } else { 1 << (u32::BITS - 6) };
        let mut end = Some(from.at);
        while let Some(start) = end.filter(|&end| end == from.at || !end.is_multiple_of(unit)) {
            let mut keys = Vec::new();
            end = self.index.keys_from(start, &mut keys);
            end = list_cold(start, end, &mut keys)?;
            listed.extend(keys.into_iter().filter(|&key| key >= from.ordered.into()));
        }
        let is_due = |hash: Hash| hash.position() >= from.at && end.is_none_or(|end| hash.position() < end);
        let late = late.filter(|&key| is_due(self.index.hash(key.into())) && self.locks.is_present(key));
        listed.extend(late.map(u64::from));
        Ok(end.map(|at| ScanPosition { at, ..from }))
    }
}
