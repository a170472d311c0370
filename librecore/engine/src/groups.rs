//! Deals a call's keys into groups by hash, keeping their order.
//!
//! Equal keys land in one group, so groups can be merged and applied on different threads with the same
//! result. A group is small enough to merge in the nearest cache.

use std::ops::Range;

use recore_common::trace::{Layer, Span};
use recore_common::{Result, require};

use crate::index::Hash;
use crate::memory::with_room;
use crate::workers::cost;
use crate::{Engine, Keys, MAX_KEYS, Table};

/// The keys that one thread deals at a time.
const PIECE_KEYS: usize = 16 * 1024;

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

/// One table's keys in a call.
pub struct Groups {
    salt: u64,
    /// About the work of applying them.
    pub cost: usize,
    /// There are 2^bits groups.
    bits: u32,
    pieces: Vec<Dealt>,
}

/// A table's parts of a call: their keys, each with a factor for its weights.
pub type Parts<'a> = (&'a Table, Vec<(&'a Keys<'a>, f32)>);

impl Engine {
    pub(crate) fn deal(&self, tables: &[Parts]) -> Result<Vec<Groups>> {
        let _span = Span::part(Layer::Index, "deal");
        let (mut all, mut tasks) = (Vec::new(), Vec::new());
        for (at, (table, parts)) in tables.iter().enumerate() {
            let keys: usize = parts.iter().map(|(keys, _)| keys.ids.len()).sum();
            require!(
                keys <= MAX_KEYS,
                "a call or step takes at most {MAX_KEYS} keys for one table; got {keys}"
            );
            let cost = cost(keys, table.width() + table.state_width());
            let threads = self.workers.threads_for(cost);
            let groups = (keys / GROUP_KEYS).max(if threads > 1 { 2 * threads } else { 1 });
            let bits = groups.next_power_of_two().ilog2().min(u8::BITS);
            all.push(Groups { salt: table.salt, cost, bits, pieces: Vec::new() });
            for (part, (keys, _)) in parts.iter().enumerate() {
                tasks.extend(keys.pieces(PIECE_KEYS, PIECE_KEYS).map(|range| (at, part, range)));
            }
        }
        let dealt =
            self.workers.map(all.iter().map(|groups| groups.cost / 8).sum(), tasks, |(at, part, range)| {
                let (keys, scale) = tables[at].1[part];
                (at, all[at].deal(part, keys, range, scale))
            });
        for (at, piece) in dealt {
            all[at].pieces.push(piece?);
        }
        Ok(all)
    }
}

impl Groups {
    /// As the table's index hashes, so that a group's keys share its stripes.
    #[inline(always)]
    pub fn hash(&self, key: u64) -> Hash {
        Hash::new(key, self.salt)
    }

    pub fn mentions(&self) -> usize {
        self.pieces.iter().map(|piece| piece.mentions.len()).sum()
    }

    /// With repeats, in no useful order.
    pub fn keys(&self) -> Vec<u64> {
        self.pieces.iter().flat_map(|piece| &piece.mentions).map(|mention| mention.key).collect()
    }

    pub fn retain(&mut self, keeps: impl Fn(u64) -> bool) {
        for Dealt { mentions, ends, .. } in &mut self.pieces {
            let (mut next, mut kept) = (0, 0);
            for end in ends {
                for at in std::mem::replace(&mut next, *end as usize)..next {
                    mentions[kept] = mentions[at];
                    kept += usize::from(keeps(mentions[at].key));
                }
                *end = kept as u32;
            }
            mentions.truncate(kept);
        }
    }

    pub fn numbers(&self) -> Range<usize> {
        0..1 << self.bits
    }

    /// The group's mentions in input order, in runs, each with the number of the part that it came from.
    pub fn group(&self, group: usize) -> impl DoubleEndedIterator<Item = (usize, &[Mention])> {
        self.pieces.iter().map(move |piece| {
            let start = group.checked_sub(1).map_or(0, |before| piece.ends[before]);
            (piece.part, &piece.mentions[start as usize..piece.ends[group] as usize])
        })
    }

    /// Deals the keys of the caller's rows in `range`, leaving out padding. `part` is only passed on.
    fn deal(&self, part: usize, keys: &Keys, range: Range<usize>, scale: f32) -> Result<Dealt> {
        let span = keys.keys_of(range.clone());
        let mut groups = with_room(span.len())?;
        let mut ends = vec![0u32; self.numbers().len()];
        let is_real = |key: u64| keys.padding != Some(key);
        groups.extend(keys.ids[span.clone()].iter().map(|&key| {
            let group = if self.bits == 0 { 0 } else { self.hash(key).prefix(self.bits) };
            ends[group] += u32::from(is_real(key));
            group as u8
        }));
        // Each entry becomes its group's start, and then moves to its end as the group fills.
        let total = ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));

        let mut mentions = with_room(total as usize)?;
        mentions.resize(total as usize, Mention::default());
        keys.for_each_term(range, scale, |at, row, weight| {
            let key = keys.ids[at];
            if is_real(key) {
                let end = &mut ends[usize::from(groups[at - span.start])];
                mentions[*end as usize] = Mention { key, row: row as u32, weight };
                *end += 1;
            }
        });
        Ok(Dealt { part, mentions, ends })
    }
}

/// A run of one part's keys, sorted by group.
struct Dealt {
    part: usize,
    mentions: Vec<Mention>,
    ends: Vec<u32>,
}
