//! Bringing together the occurrences of equal keys.

use std::hint::select_unpredictable;
use std::ops::Range;

use recore_common::Result;

use super::{Batch, Keys, RadixPartitions, count_keys};
use crate::util::{
    add_scaled, map_columns, prefetch_floats, prefetch_near, set_scaled, try_filled, try_with_capacity,
};

const NONE: u32 = u32::MAX;

/// The widest sum that is kept in registers.
const REGISTER_WIDTH: usize = 128;

/// How many occurrences ahead a gradient is fetched.
const AHEAD: usize = 8;

/// Groups the occurrences of each distinct key. The keys are numbered in the order of their first occurrences.
pub struct Dedup {
    keys: Vec<u64>,
    /// For each occurrence, its key's number.
    numbers: Vec<u32>,
    /// The occurrences, key by key.
    grouped: Vec<u32>,
    /// Where each key's begin in that, and then where the last key's end.
    starts: Vec<u32>,
}

impl Dedup {
    /// Of at most `MAX_KEYS` occurrences. Those whose key is `None` are numbered, but left out.
    ///
    /// Whether a key is a repeat cannot be predicted, so no branch depends on that.
    #[inline(always)]
    fn new<T>(all: &[T], key_of: impl Fn(&T) -> Option<u64>, salt: u64) -> Result<Self> {
        let count = all.len();
        // Sparse for a small call, where a mispredicted branch costs more than the memory does.
        let places = (count * if count < 8192 { 6 } else { 2 }).next_power_of_two();
        let (mut table, mut numbers) = (try_filled(NONE, places)?, try_filled(NONE, count)?);
        let (mut keys, mut starts, mut distinct) = (try_filled(0, count)?, try_filled(0u32, count + 2)?, 0);
        for (item, own) in all.iter().zip(&mut numbers) {
            let Some(key) = key_of(item) else { continue };
            let mut place = folded_multiply(key ^ salt) as usize & (places - 1);
            keys[distinct as usize] = key;
            let number_or_next = |seen: u32| select_unpredictable(seen == NONE, distinct, seen);
            while keys[number_or_next(table[place]) as usize] != key {
                place = (place + 1) & (places - 1);
            }
            *own = number_or_next(table[place]);
            distinct += u32::from(std::mem::replace(&mut table[place], *own) == NONE);
            starts[*own as usize + 2] += 1;
        }
        keys.truncate(distinct as usize);
        starts.truncate(keys.len() + 2);
        // Entry n + 1 becomes key n's start, and then moves to its end, which is the next key's start.
        let total = starts.iter_mut().fold(0, |total, start| {
            *start += total;
            *start
        });
        let mut grouped = table;
        grouped.truncate(total as usize);
        for (at, &number) in numbers.iter().enumerate().filter(|(_, number)| **number != NONE) {
            let end = &mut starts[number as usize + 1];
            grouped[*end as usize] = at as u32;
            *end += 1;
        }
        Ok(Self { keys, numbers, grouped, starts })
    }

    /// Of several parts' keys, one after another, without their padding.
    pub fn of_parts(parts: &[&Keys], salt: u64) -> Result<Self> {
        if let [Keys { ids, padding, .. }] = parts {
            return Self::new(ids, |&key| Some(key).filter(|_| *padding != Some(key)), salt);
        }
        let mut all = try_with_capacity(count_keys(parts.iter().copied())?)?;
        parts.iter().for_each(|part| all.extend(part.without_padding()));
        Self::new(&all, |&key| key, salt)
    }

    /// The distinct keys, in the order of their first occurrences.
    #[inline(always)]
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }

    /// The first occurrence of distinct key number `number`.
    #[inline(always)]
    pub fn first(&self, number: usize) -> usize {
        self.grouped[self.starts[number] as usize] as usize
    }

    #[inline(always)]
    fn group(&self, number: usize) -> Range<usize> {
        self.starts[number] as usize..self.starts[number + 1] as usize
    }

    /// The occurrences of the key whose first is `first`, in order.
    #[inline(always)]
    pub fn starting_at(&self, first: usize) -> impl Iterator<Item = usize> {
        self.grouped[self.group(self.numbers[first] as usize)].iter().map(|&at| at as usize)
    }

    /// Sums the terms of that key, in input order.
    #[inline(always)]
    pub fn sum(&self, first: usize, terms: &[Term], sum: &mut [f32]) {
        inlined!(sum_terms(self.group(self.numbers[first] as usize), sum), |at| terms
            [self.grouped[at] as usize]);
    }
}

/// There is at least one.
#[inline(always)]
fn sum_terms<'a>(terms: Range<usize>, out: &mut [f32], term: impl Fn(usize) -> Term<'a>) {
    let (width, mut registers, (grad, weight)) = (out.len(), [0.0; REGISTER_WIDTH], term(terms.start));
    let sum = registers.get_mut(..width).unwrap_or(&mut *out);
    set_scaled(sum, weight, &grad[..width]);
    for at in terms.start + 1..terms.end {
        let (grad, weight) = term(at);
        add_scaled(sum, weight, &grad[..width]);
    }
    if let Some(sum) = registers.get(..width) {
        out.copy_from_slice(sum);
    }
}

/// A hash in one multiplication.
#[inline(always)]
fn folded_multiply(word: u64) -> u64 {
    let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ (product as u64).rotate_left(32)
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
    slots: Vec<u32>,
}

impl<'a> Coalesced<'a> {
    pub fn new(batches: &[&'a Batch], partitions: &RadixPartitions, partition: usize) -> Result<Self> {
        let runs = || partitions.runs(partition);
        let count = runs().map(|(_, run)| run.len()).sum();
        let (mut keys, mut slots, mut terms) =
            (try_with_capacity(count)?, try_with_capacity(count)?, try_with_capacity(count)?);
        for (part, run) in runs() {
            let grads = &batches[part].grads;
            keys.extend(run.iter().map(|it| it.key));
            slots.extend(run.iter().map(|it| it.slot));
            terms.extend(run.iter().map(|it| (grads.row(it.row as usize, grads.shape().1), it.weight)));
        }
        Ok(Self { dedup: Dedup::new(&keys, |&key| Some(key), partitions.salt())?, terms, slots })
    }

    #[inline(always)]
    pub fn keys(&self) -> &[u64] {
        &self.dedup.keys
    }

    /// The keys' slots, as far as they are known.
    pub fn slots(&self) -> impl Iterator<Item = u32> {
        (0..self.keys().len()).map(|number| self.slots[self.dedup.first(number)])
    }

    /// The term at that place among the grouped occurrences. It starts fetching a later one.
    #[inline(always)]
    fn term(&self, at: usize, width: usize) -> Term<'a> {
        if let Some(&later) = self.dedup.grouped.get(at + AHEAD) {
            let start = self.terms[later as usize].0.as_ptr();
            prefetch_floats(start, width);
            // A caller's rows need not start on a line.
            prefetch_near(start.wrapping_add(width - 1));
        }
        self.terms[self.dedup.grouped[at] as usize]
    }

    /// The gradient of key number `at`: one of the caller's rows if that is all of it, or else `sum`, which it sets.
    #[inline(always)]
    pub fn gradient<'s>(&'s self, at: usize, sum: &'s mut [f32]) -> &'s [f32] {
        let (group, width) = (self.dedup.group(at), sum.len());
        if group.len() == 1 && self.terms[self.dedup.grouped[group.start] as usize].1 == 1.0 {
            return &self.term(group.start, width).0[..width];
        }
        self.sum(at, sum);
        sum
    }

    /// Sums the gradients of key number `at`.
    #[inline(always)]
    pub fn sum(&self, at: usize, sum: &mut [f32]) {
        let width = sum.len();
        inlined!(sum_terms(self.dedup.group(at), sum), |at| self.term(at, width));
    }

    /// Sums their squares.
    #[inline(always)]
    pub fn sum_squares(&self, at: usize, sum: &mut [f32]) {
        sum.fill(0.0);
        for &occurrence in &self.dedup.grouped[self.dedup.group(at)] {
            let (grad, weight) = self.terms[occurrence as usize];
            let grad = &grad[..sum.len()];
            map_columns([&mut *sum], grad, |[sum], value| [sum + (weight * value) * (weight * value)]);
        }
    }
}
