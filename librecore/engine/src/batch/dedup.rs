//! Bringing together the occurrences of equal keys.

use recore_common::Result;

use super::{Batch, Keys, RadixPartitions, count_keys};
use crate::util::{add_scaled, map_columns, mix, prefetch_floats, set_scaled, try_filled, try_with_capacity};

const NONE: u32 = u32::MAX;

/// Links each occurrence of a key to the next one.
pub struct Dedup {
    /// The distinct keys, in the order of their first occurrences.
    keys: Vec<u64>,
    ends: Vec<Ends>,
    /// For each occurrence.
    next: Vec<u32>,
}

/// A distinct key's first and last occurrence.
struct Ends {
    first: u32,
    last: u32,
}

impl Dedup {
    /// Of runs with `count` occurrences in all, at most `MAX_KEYS`. Those that are `None` are numbered, but left out.
    fn new(runs: impl Iterator<Item: Iterator<Item = Option<u64>>>, count: usize, salt: u64) -> Result<Self> {
        // Sparse for a small call, where a mispredicted branch costs more than the memory does.
        let places = match count {
            ..=1024 => 8 * count,
            1025..8192 => 4 * count,
            _ => 2 * count,
        };
        let places = places.next_power_of_two();
        let (mut numbers, mut next) = (try_filled(NONE, places)?, try_filled(NONE, count)?);
        let (mut keys, mut ends, mut at) = (try_with_capacity(count)?, try_with_capacity::<Ends>(count)?, 0);
        for run in runs {
            for key in run {
                if let Some(key) = key {
                    let mut place = mix(key ^ salt) as usize & (places - 1);
                    while numbers[place] != NONE && keys[numbers[place] as usize] != key {
                        place = (place + 1) & (places - 1);
                    }
                    match ends.get_mut(numbers[place] as usize) {
                        Some(ends) => next[std::mem::replace(&mut ends.last, at) as usize] = at,
                        None => {
                            numbers[place] = keys.len() as u32;
                            keys.push(key);
                            ends.push(Ends { first: at, last: at });
                        }
                    }
                }
                at += 1;
            }
        }
        Ok(Self { keys, ends, next })
    }

    /// Of several parts' keys, one after another, without their padding.
    pub fn of_parts(parts: &[&Keys], salt: u64) -> Result<Self> {
        Self::new(parts.iter().map(|part| part.without_padding()), count_keys(parts.iter().copied())?, salt)
    }

    /// The distinct keys, in the order of their first occurrences.
    #[inline(always)]
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    /// The first occurrence of distinct key number `number`.
    #[inline(always)]
    pub fn first(&self, number: usize) -> usize {
        self.ends[number].first as usize
    }

    /// That occurrence, and the later ones of its key, in order.
    #[inline(always)]
    pub fn starting_at(&self, occurrence: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(occurrence), |&at| {
            (self.next[at] != NONE).then_some(self.next[at] as usize)
        })
    }

    /// Sums the terms of the key whose first occurrence is `first`, in input order.
    #[inline(always)]
    pub fn sum(&self, first: usize, terms: &[Term], sum: &mut [f32]) {
        let (mut at, (grad, weight)) = (first, terms[first]);
        set_scaled(sum, weight, &grad[..sum.len()]);
        while self.next[at] != NONE {
            at = self.next[at] as usize;
            add_scaled(sum, terms[at].1, &terms[at].0[..sum.len()]);
        }
    }
}

/// One occurrence's gradient, and what that is multiplied by.
pub type Term<'a> = (&'a [f32], f32);

/// The term of each of the batches' keys, padding included.
pub fn terms_of<'a>(batches: &[&'a Batch], scale: f32) -> Result<Vec<Term<'a>>> {
    let mut terms = try_with_capacity(batches.iter().map(|batch| batch.keys.ids.len()).sum())?;
    for Batch { keys, grads, scale: own } in batches {
        keys.for_each_term(0..keys.rows(), own * scale, |_, row, weight| {
            terms.push((grads.row(row, grads.shape().1), weight))
        });
    }
    Ok(terms)
}

/// One radix partition's distinct keys, each with its gradients, which are not copied.
pub struct Coalesced<'a> {
    dedup: Dedup,
    terms: Vec<Term<'a>>,
}

impl<'a> Coalesced<'a> {
    pub fn new(batches: &[&'a Batch], partitions: &RadixPartitions, partition: usize) -> Result<Self> {
        let runs = || partitions.runs(partition);
        let mut terms = try_with_capacity(runs().map(|(_, run)| run.len()).sum())?;
        for (Batch { grads, .. }, run) in runs().map(|(part, run)| (batches[part], run)) {
            terms.extend(run.iter().map(|it| (grads.row(it.row as usize, grads.shape().1), it.weight)));
        }
        Ok(Self {
            dedup: Dedup::new(
                runs().map(|(_, run)| run.iter().map(|it| Some(it.key))),
                terms.len(),
                partitions.salt(),
            )?,
            terms,
        })
    }

    #[inline(always)]
    pub fn keys(&self) -> &[u64] {
        &self.dedup.keys
    }

    /// Starts fetching the first gradient of key number `at`, if there is such a key.
    #[inline(always)]
    pub fn prefetch(&self, at: usize, width: usize) {
        if let Some(&Ends { first, .. }) = self.dedup.ends.get(at) {
            prefetch_floats(self.terms[first as usize].0.as_ptr(), width);
        }
    }

    /// The gradient of key number `at`, if it is one of the caller's rows just as it stands.
    #[inline(always)]
    pub fn lone(&self, at: usize, width: usize) -> Option<&'a [f32]> {
        let first = self.dedup.first(at);
        let (grad, weight) = self.terms[first];
        (self.dedup.next[first] == NONE && weight == 1.0).then(|| &grad[..width])
    }

    /// Sums the squares of the gradients of key number `at`.
    #[inline(always)]
    pub fn sum_squares(&self, at: usize, sum: &mut [f32]) {
        sum.fill(0.0);
        for occurrence in self.dedup.starting_at(self.dedup.first(at)) {
            let (grad, weight) = (&self.terms[occurrence].0[..sum.len()], self.terms[occurrence].1);
            map_columns([&mut *sum], grad, |[sum], value| [sum + (weight * value) * (weight * value)]);
        }
    }

    /// Sums the gradients of key number `at`.
    #[inline(always)]
    pub fn sum(&self, at: usize, sum: &mut [f32]) {
        self.dedup.sum(self.dedup.first(at), &self.terms, sum);
    }
}
