//! Deals a call's keys into groups by hash, keeping their order.
//!
//! Equal keys land in one group, so groups can be merged and applied on different threads with the same
//! result. A group is small enough to merge in the nearest cache.

use std::collections::HashSet;
use std::ops::Range;

use crate::rows::Rows;
use crate::{Keys, Result};

/// The keys that one thread deals at a time.
pub const PIECE_KEYS: usize = 16 * 1024;

/// Mentions in a group: few enough to merge within the nearest cache.
const GROUP_KEYS: usize = 1536;

/// One mention of a key.
#[derive(Clone, Copy, Default)]
pub struct Mention {
    pub key: u64,
    /// The caller's row that goes with it.
    pub row: u32,
    /// What that row is multiplied by.
    pub weight: f32,
}

/// How many groups a table's keys go into, as a power of two.
#[derive(Clone, Copy)]
pub struct Grouping {
    bits: u32,
}

impl Grouping {
    pub fn new(keys: usize, threads: usize) -> Self {
        let groups = (keys / GROUP_KEYS).max(if threads > 1 { 2 * threads } else { 1 });
        Self { bits: groups.next_power_of_two().ilog2().min(u8::BITS) }
    }

    pub fn groups(self) -> Range<usize> {
        0..1 << self.bits
    }

    /// Deals the keys of the caller's rows in `range`, leaving out padding. `part` is only passed on.
    pub fn deal(
        self,
        rows: &Rows,
        part: usize,
        keys: &Keys,
        range: Range<usize>,
        scale: f32,
    ) -> Result<Dealt> {
        let span = keys.keys_of(range.clone());
        let mut groups = Vec::new();
        groups.try_reserve_exact(span.len())?;
        let mut ends = vec![0u32; self.groups().len()];
        let is_real = |key: u64| keys.padding != Some(key);
        groups.extend(keys.ids[span.clone()].iter().map(|&key| {
            let group = if self.bits == 0 { 0 } else { rows.index.hash(key).prefix(self.bits) };
            ends[group] += u32::from(is_real(key));
            group as u8
        }));
        // Each entry becomes its group's start, and then moves to its end as the group fills.
        let total = ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));

        let mut mentions = Vec::new();
        mentions.try_reserve_exact(total as usize)?;
        mentions.resize(total as usize, Mention::default());
        let mut put = |at: usize, row: usize, weight: f32| {
            let key = keys.ids[at];
            if is_real(key) {
                let end = &mut ends[usize::from(groups[at - span.start])];
                mentions[*end as usize] = Mention { key, row: row as u32, weight };
                *end += 1;
            }
        };
        match &keys.bags {
            None => range.for_each(|row| put(row, row, scale)),
            Some(bags) => {
                for bag in range {
                    let members = bags.keys_of(bag..bag + 1);
                    let share = keys.divisor(bags, members.clone()).map_or(scale, |divisor| scale / divisor);
                    members.for_each(|at| put(at, bag, share * bags.weight(at)));
                }
            }
        }
        Ok(Dealt { part, mentions, ends })
    }
}

/// A run of one part's keys, sorted by group.
pub struct Dealt {
    pub part: usize,
    mentions: Vec<Mention>,
    ends: Vec<u32>,
}

impl Dealt {
    pub fn len(&self) -> usize {
        self.mentions.len()
    }

    pub fn group(&self, group: usize) -> &[Mention] {
        let start = group.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.mentions[start as usize..self.ends[group] as usize]
    }
}

/// How many distinct keys have no row yet.
pub fn count_new(rows: &Rows, pieces: &[Dealt]) -> usize {
    let keys = pieces.iter().flat_map(|piece| &piece.mentions).map(|mention| mention.key);
    keys.filter(|&key| rows.index.find(key).is_none()).collect::<HashSet<_>>().len()
}
