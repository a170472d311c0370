//! Which shard has each of a call's keys, and which of them are equal.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use recore_common::Result;
use recore_engine::{Dedup, Keys, count_keys, mix, shard_of, try_filled, try_with_capacity};

const PADDING: u16 = u16::MAX;

/// A bag with more keys than this for one shard travels as several.
const BAG_KEYS: usize = 8192;

/// How many mentions' routings are kept for the steps that may follow their reads, and in how many routings.
const KEPT: (usize, usize) = (4 << 20, 1024);

/// A *mention* is a key's place in the call. A *slot* is a place in `keys`.
pub struct Routing {
    /// Each shard's, in the order of their first mentions. Padding is left out.
    pub keys: Vec<u64>,
    /// Where each shard's keys begin, and then where the last end.
    starts: Vec<usize>,
    /// For each slot.
    first: Vec<u32>,
    /// `None` if equal keys were kept apart.
    pub dedup: Option<Dedup>,
    /// For each mention.
    shards: Vec<u16>,
}

impl Routing {
    /// Of several parts' keys, one after another. With a `salt` to hash by, equal keys share a slot.
    pub fn new(parts: &[&Keys], shard_count: usize, salt: Option<u64>) -> Result<Self> {
        let mut shards = try_with_capacity(count_keys(parts.iter().copied())?)?;
        for part in parts {
            shards.extend(
                part.without_padding()
                    .map(|key| key.map_or(PADDING, |key| shard_of(key, shard_count) as u16)),
            );
        }
        let dedup = salt.map(|salt| Dedup::of_parts(parts, salt)).transpose()?;
        let (starts, keys, first) = match &dedup {
            Some(dedup) => by_shard(&shards, shard_count, || {
                dedup.keys().iter().enumerate().map(|(at, &key)| (dedup.first(at), key))
            }),
            None => by_shard(&shards, shard_count, || {
                parts
                    .iter()
                    .flat_map(|part| part.without_padding())
                    .enumerate()
                    .filter_map(|(at, key)| Some((at, key?)))
            }),
        }?;
        Ok(Self { keys, starts, first, dedup, shards })
    }

    pub fn slots(&self, shard: usize) -> Range<usize> {
        self.starts[shard]..self.starts[shard + 1]
    }

    #[inline(always)]
    pub fn first(&self, slot: usize) -> usize {
        self.first[slot] as usize
    }

    /// In input order.
    #[inline(always)]
    pub fn mentions(&self, slot: usize) -> impl Iterator<Item = usize> {
        self.dedup.as_ref().expect("equal keys share a slot").starting_at(self.first(slot))
    }

    /// `None` for padding.
    #[inline(always)]
    pub fn shard(&self, mention: usize) -> Option<usize> {
        Some(self.shards[mention]).filter(|&shard| shard != PADDING).map(usize::from)
    }

    fn is_of(&self, keys: &Keys) -> bool {
        let is_real = |at: usize| keys.padding != Some(keys.ids[at]);
        self.shards.len() == keys.ids.len()
            && (0..self.keys.len()).all(|slot| self.mentions(slot).all(|at| keys.ids[at] == self.keys[slot]))
            && (0..keys.ids.len()).all(|at| self.shard(at).is_some() == is_real(at))
    }
}

/// A counting sort of mentions and their keys. Gives `Routing`'s `starts`, `keys` and `first`.
fn by_shard<I: Iterator<Item = (usize, u64)>>(
    shards: &[u16],
    shard_count: usize,
    firsts: impl Fn() -> I,
) -> Result<(Vec<usize>, Vec<u64>, Vec<u32>)> {
    let mut starts = vec![0; shard_count + 2];
    firsts().for_each(|(at, _)| starts[usize::from(shards[at]) + 2] += 1);
    (2..starts.len()).for_each(|shard| starts[shard] += starts[shard - 1]);
    let distinct = starts.pop().unwrap_or_default();
    let (mut keys, mut first) = (try_filled(0, distinct)?, try_filled(0, distinct)?);
    firsts().for_each(|(at, key)| {
        let slot = &mut starts[usize::from(shards[at]) + 1];
        (keys[*slot], first[*slot]) = (key, at as u32);
        *slot += 1;
    });
    Ok((starts, keys, first))
}

/// The routings of the latest reads, for the backward pass.
#[derive(Default)]
pub struct Routings(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// Each with its `glance`, oldest first.
    routings: VecDeque<(u64, Arc<Routing>)>,
    mentions: usize,
    /// A client that has never taken a step keeps none.
    is_training: bool,
}

impl Routings {
    /// Tells most calls apart at a glance.
    fn glance(ids: &[u64]) -> u64 {
        ids.iter().step_by(ids.len() / 8 + 1).fold(ids.len() as u64, |glance, &key| mix(glance ^ key))
    }

    pub fn keep(&self, keys: &Keys, routing: &Arc<Routing>) {
        let Kept { routings, mentions, is_training: true } = &mut *self.0.lock().unwrap() else { return };
        routings.push_back((Self::glance(&keys.ids), routing.clone()));
        *mentions += routing.shards.len();
        while *mentions > KEPT.0 || routings.len() > KEPT.1 {
            *mentions -= routings.pop_front().map_or(0, |(_, oldest)| oldest.shards.len());
        }
    }

    pub fn take(&self, keys: &Keys) -> Option<Arc<Routing>> {
        let (glance, mut kept) = (Self::glance(&keys.ids), self.0.lock().unwrap());
        kept.is_training = true;
        let at = kept.routings.iter().rposition(|it| it.0 == glance)?;
        let (_, routing) = kept.routings.remove(at)?;
        kept.mentions -= routing.shards.len();
        drop(kept);
        routing.is_of(keys).then_some(routing)
    }
}

/// One shard's keys, still in their bags. Bags that have none of them are left out.
#[derive(Clone)]
pub struct Bagged {
    pub keys: Vec<u64>,
    pub offsets: Vec<i64>,
    pub weights: Vec<f32>,
    /// For each bag: the caller's row that it stands for.
    pub rows: Vec<usize>,
}

impl Bagged {
    pub fn for_shards(count: usize) -> Vec<Self> {
        vec![Self { keys: Vec::new(), offsets: vec![0], weights: Vec::new(), rows: Vec::new() }; count]
    }

    /// Rows come in order.
    #[inline(always)]
    pub fn push(&mut self, key: u64, row: usize, weight: f32) {
        let start = self.offsets[self.rows.len().saturating_sub(1)] as usize;
        if self.rows.last() != Some(&row) || self.keys.len() - start == BAG_KEYS {
            self.rows.push(row);
            self.offsets.push(0);
        }
        self.keys.push(key);
        self.weights.push(weight);
        self.offsets[self.rows.len()] = self.keys.len() as i64;
    }

    /// The most rows that would travel, if the keys stayed in their bags over that many shards.
    pub fn rows_of(keys: &Keys, shards: usize) -> usize {
        let spread = |pair: &[i64]| shards.min((pair[1] - pair[0]) as usize);
        keys.bags.as_ref().map_or(keys.ids.len(), |bags| bags.offsets.windows(2).map(spread).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_gets_the_routing_of_its_read_and_no_other() {
        let (routings, ids): (_, Vec<u64>) = (Routings::default(), (0..100).map(|at| at % 30).collect());
        let keys = Keys::new(&ids, None, None).unwrap();
        let read = Arc::new(Routing::new(&[&keys], 3, Some(1)).unwrap());
        assert_eq!(read.keys.len(), 30);
        assert!(routings.take(&keys).is_none());

        let mut other = ids.clone();
        other[1] = 2;
        for step in [Keys::new(&other, None, None).unwrap(), Keys::new(&ids, None, Some(7)).unwrap()] {
            routings.keep(&keys, &read);
            assert!(routings.take(&step).is_none());
        }
        routings.keep(&keys, &read);
        assert!(Arc::ptr_eq(&routings.take(&keys).unwrap(), &read));
    }
}
