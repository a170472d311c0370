//! The keys of a call, alone or in bags.

use std::borrow::Cow;
use std::ops::Range;

use recore_common::{Result, require};

use super::MatrixMut;
use crate::util::{DType, Format, Kernels, add_scaled, try_to_vec};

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
    pub fn keys_of(&self, rows: Range<usize>) -> Range<usize> {
        self.bags.as_ref().map_or(rows.clone(), |bags| bags.keys_of(rows))
    }

    /// The bags among these rows, unless each is one key as it stands. Most features of a click model are such,
    /// and copying is a shorter loop than summing.
    pub fn bags_to_pool(&self, rows: Range<usize>) -> Option<&Bags<'a>> {
        let are_single_keys =
            |bags: &Bags| bags.offsets[rows.start..=rows.end].windows(2).all(|pair| pair[1] - pair[0] == 1);
        self.bags.as_ref().filter(|bags| bags.weights.is_some() || !are_single_keys(bags))
    }

    /// Sets `sum` to one bag's row. `add` gets it with each key's number and weight, and adds nothing for padding.
    #[inline(always)]
    pub fn pool(
        &self,
        bags: &Bags,
        bag: usize,
        sum: &mut [f32],
        mut add: impl FnMut(&mut [f32], usize, f32),
    ) {
        sum.fill(0.0);
        let members = bags.keys_of(bag..bag + 1);
        // Two loops, so that the usual one multiplies by nothing.
        if let Some(weights) = &bags.weights {
            for at in members {
                add(sum, at, weights[at]);
            }
        } else {
            for at in members {
                add(sum, at, 1.0);
            }
        }
        self.average(bags, bag, sum);
    }

    /// Pools every bag from each key's row, which is `None` for padding.
    pub fn pool_rows(&self, kernels: Kernels, bags: &Bags, rows: &[Option<&[f32]>], out: &mut MatrixMut) {
        inlined!(kernels.run_at(Format::new(DType::F32, out.shape().1)), |Format { width, .. }| {
            for bag in 0..self.rows() {
                inlined!(self.pool(bags, bag, out.row(bag, width)), |sum, at, weight| {
                    if let Some(row) = rows[at] {
                        add_scaled(sum, weight, &row[..width]);
                    }
                });
            }
        });
    }

    /// Turns a bag's sum into its mean, if that is what it pools to.
    #[inline(always)]
    pub fn average(&self, bags: &Bags, bag: usize, sum: &mut [f32]) {
        if let Some(divisor) = self.divisor(bags, bags.keys_of(bag..bag + 1)) {
            sum.iter_mut().for_each(|value| *value /= divisor);
        }
    }

    /// Each key, or `None` for padding.
    pub fn without_padding(&self) -> impl Iterator<Item = Option<u64>> {
        self.ids.iter().map(|&key| Some(key).filter(|_| self.padding != Some(key)))
    }

    #[inline(always)]
    fn divisor(&self, bags: &Bags, keys: Range<usize>) -> Option<f32> {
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
            match bags.weights.as_deref() {
                Some(weights) => members.for_each(|at| visit(at, bag, share * weights[at])),
                None => members.for_each(|at| visit(at, bag, share)),
            }
        }
    }

    /// Cuts `rows` into runs of at most `most_rows` rows and about `keys` keys, never through a bag.
    pub fn split(
        &self,
        mut rows: Range<usize>,
        most_rows: usize,
        keys: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let start = rows.clone().next()?;
            let count = self.bags.as_ref().map_or(keys, |bags| {
                let limit = bags.offsets[start] + keys as i64;
                bags.offsets[rows.clone()].partition_point(|&offset| offset < limit)
            });
            rows.start += count.min(most_rows).min(rows.len());
            Some(start..rows.start)
        })
    }

    /// Copies the arrays.
    pub fn into_owned(self) -> Result<Keys<'static>> {
        let bags = match self.bags {
            None => None,
            Some(Bags { offsets, weights, pooling }) => Some(Bags {
                offsets: try_to_vec(&offsets)?.into(),
                weights: weights.map(|it| try_to_vec(&it)).transpose()?.map(Cow::Owned),
                pooling,
            }),
        };
        Ok(Keys { ids: try_to_vec(&self.ids)?.into(), bags, padding: self.padding })
    }
}

/// Of one table's parts of a call.
pub fn count_keys<'a>(parts: impl Iterator<Item = &'a Keys<'a>>) -> Result<usize> {
    let count = parts.map(|part| part.ids.len()).sum();
    require!(count <= MAX_KEYS, "a call or step takes at most {MAX_KEYS} keys for one table; got {count}");
    Ok(count)
}

/// For a mask that says which of that many keys have a row.
pub fn check_mask(found: &[u8], keys: usize) -> Result<()> {
    require!(found.len() == keys, "found has {} entries for {keys} keys", found.len());
    Ok(())
}
