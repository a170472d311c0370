//! The keys of a call, alone or in bags.

use std::borrow::Cow;
use std::ops::Range;

use recore_common::{Result, require};

use crate::memory::with_room;

/// The most keys, and the most bags, that one table takes in one call or step.
pub const MAX_KEYS: usize = i32::MAX as usize;

/// How a bag's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The weighted sum.
    Sum,
    /// The weighted sum over the number of keys.
    Mean,
}

/// Bag `b` holds the keys from `offsets[b]` up to `offsets[b + 1]`.
#[derive(Clone)]
pub struct Bags<'a> {
    /// One more than there are bags: from 0, never falling, to the number of keys.
    pub offsets: Cow<'a, [i64]>,
    /// One for each key.
    pub weights: Option<Cow<'a, [f32]>>,
    /// Sum or mean.
    pub pooling: Pooling,
}

impl Bags<'_> {
    fn check(&self, keys: usize) -> Result<()> {
        let offsets = &*self.offsets;
        require!(!offsets.is_empty(), "offsets is empty; it needs one entry more than there are bags");
        require!(offsets.len() <= MAX_KEYS, "a call takes at most {MAX_KEYS} offsets; got {}", offsets.len());
        require!(offsets[0] == 0, "offsets must start at 0, not {}", offsets[0]);
        let fall = offsets.windows(2).position(|pair| pair[1] < pair[0]);
        require!(fall.is_none(), "{}", describe_fall(offsets, fall.unwrap_or(0)));
        let last = offsets[offsets.len() - 1];
        require!(
            last == keys as i64,
            "offsets must end at the number of keys, {keys}, not {last}; it has one entry more than there are bags"
        );
        let weights = self.weights.as_ref().map_or(keys, |weights| weights.len());
        require!(weights == keys, "there are {weights} weights for {keys} keys; give one a key");
        Ok(())
    }

    /// The keys of these bags.
    #[inline(always)]
    pub fn keys_of(&self, bags: Range<usize>) -> Range<usize> {
        self.offsets[bags.start] as usize..self.offsets[bags.end] as usize
    }

    /// Whether each of these bags is one key, with no weight.
    pub fn are_single_keys(&self, bags: Range<usize>) -> bool {
        self.weights.is_none()
            && self.offsets[bags.start..=bags.end].windows(2).all(|pair| pair[1] - pair[0] == 1)
    }

    /// The bag that holds key number `key`.
    pub(crate) fn bag_of(&self, key: usize) -> usize {
        self.offsets.partition_point(|&offset| offset as usize <= key) - 1
    }

    /// Of key number `key`.
    #[inline(always)]
    pub fn weight(&self, key: usize) -> f32 {
        self.weights.as_ref().map_or(1.0, |weights| weights[key])
    }
}

fn describe_fall(offsets: &[i64], at: usize) -> String {
    format!("offsets must never fall, but entry {} is {} after {}", at + 1, offsets[at + 1], offsets[at])
}

/// Checked keys. Each key, or with bags each bag, matches one row of the caller's.
#[derive(Clone)]
#[non_exhaustive]
pub struct Keys<'a> {
    /// The keys themselves.
    pub ids: Cow<'a, [u64]>,
    /// Their bags, if they are in any.
    pub bags: Option<Bags<'a>>,
    /// The key that is left out.
    pub padding: Option<u64>,
}

impl<'a> Keys<'a> {
    /// The `padding` key reads as zeros, takes no gradient, and does not count in a mean.
    pub fn new(ids: &'a [u64], bags: Option<Bags<'a>>, padding: Option<u64>) -> Result<Self> {
        require!(ids.len() <= MAX_KEYS, "a call takes at most {MAX_KEYS} keys; got {}", ids.len());
        bags.as_ref().map_or(Ok(()), |bags| bags.check(ids.len()))?;
        Ok(Self { ids: ids.into(), bags, padding })
    }

    /// The number of bags, or of keys if there are no bags.
    pub fn rows(&self) -> usize {
        self.bags.as_ref().map_or(self.ids.len(), |bags| bags.offsets.len() - 1)
    }

    /// The keys that these rows stand for.
    pub(crate) fn keys_of(&self, rows: Range<usize>) -> Range<usize> {
        self.bags.as_ref().map_or(rows.clone(), |bags| bags.keys_of(rows))
    }

    /// What a bag's sum is divided by, if anything.
    #[inline(always)]
    pub fn divisor(&self, bags: &Bags, keys: Range<usize>) -> Option<f32> {
        if bags.pooling == Pooling::Sum {
            return None;
        }
        let count = match self.padding {
            None => keys.len(),
            Some(padding) => self.ids[keys].iter().filter(|&&key| key != padding).count(),
        };
        (count > 1).then_some(count as f32)
    }

    /// Calls `visit` with each key's number, its row of the caller's, and what a step multiplies that row by.
    #[inline(always)]
    pub fn for_each_term(&self, rows: Range<usize>, scale: f32, mut visit: impl FnMut(usize, usize, f32)) {
        let Some(bags) = &self.bags else { return rows.for_each(|row| visit(row, row, scale)) };
        for bag in rows {
            let members = bags.keys_of(bag..bag + 1);
            let share = self.divisor(bags, members.clone()).map_or(scale, |divisor| scale / divisor);
            members.for_each(|at| visit(at, bag, share * bags.weight(at)));
        }
    }

    /// Cuts the rows into runs of at most `rows` rows and about `size` keys, never through a bag.
    pub(crate) fn pieces(&self, rows: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = next;
            next = match &self.bags {
                None => start + size,
                Some(bags) => {
                    let limit = *bags.offsets.get(start)? + size as i64;
                    start + bags.offsets[start..].partition_point(|&offset| offset < limit)
                }
            };
            next = next.min(start + rows);
            (start < self.rows()).then(|| start..next.min(self.rows()))
        })
    }

    pub(crate) fn into_owned(self) -> Result<Keys<'static>> {
        let bags = match self.bags {
            None => None,
            Some(Bags { offsets, weights, pooling }) => {
                Some(Bags { offsets: owned(offsets)?, weights: weights.map(owned).transpose()?, pooling })
            }
        };
        Ok(Keys { ids: owned(self.ids)?, bags, padding: self.padding })
    }
}

fn owned<T: Clone>(items: Cow<[T]>) -> Result<Cow<'static, [T]>> {
    let mut copy = with_room(items.len())?;
    copy.extend_from_slice(&items);
    Ok(copy.into())
}
