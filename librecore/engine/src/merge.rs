//! Brings together the gradients of equal keys, without copying them.

use recore_common::Result;

use crate::gradients::Batch;
use crate::groups::Groups;
use crate::kernels::math::{add_scaled, map_columns, set_scaled};
use crate::kernels::prefetch::prefetch_floats;
use crate::memory::with_room;

const NONE: u32 = u32::MAX;

/// One weighted gradient, in a list of those for the same key.
struct Term<'a> {
    grad: &'a [f32],
    weight: f32,
    next: u32,
}

/// A group's distinct keys, each with its gradients in input order.
pub struct Merged<'a> {
    pub keys: Vec<u64>,
    firsts: Vec<u32>,
    terms: Vec<Term<'a>>,
}

impl<'a> Merged<'a> {
    pub fn new(batches: &[&'a Batch], groups: &Groups, group: usize) -> Result<Self> {
        let count: usize = groups.group(group).map(|(_, mentions)| mentions.len()).sum();
        let (mut keys, mut firsts, mut terms) = (with_room(count)?, with_room(count)?, with_room(count)?);
        let places = (count * 4).next_power_of_two();
        let mut seen = with_room(places)?;
        seen.resize(places, NONE);
        // Backwards, so that adding to the front of each list leaves it in input order.
        for (part, mentions) in groups.group(group).rev() {
            let grads = &batches[part].grads;
            for mention in mentions.iter().rev() {
                let mut at = groups.hash(mention.key).home(seen.len());
                while seen[at] != NONE && keys[seen[at] as usize] != mention.key {
                    at = (at + 1) & (seen.len() - 1);
                }
                if seen[at] == NONE {
                    seen[at] = keys.len() as u32;
                    keys.push(mention.key);
                    firsts.push(NONE);
                }
                let next = std::mem::replace(&mut firsts[seen[at] as usize], terms.len() as u32);
                terms.push(Term {
                    grad: grads.row(mention.row as usize, grads.shape().1),
                    weight: mention.weight,
                    next,
                });
            }
        }
        keys.reverse();
        firsts.reverse();
        Ok(Self { keys, firsts, terms })
    }

    /// Starts fetching the first gradient of key number `at`, if there is such a key.
    #[inline(always)]
    pub fn prefetch(&self, at: usize, width: usize) {
        if let Some(&first) = self.firsts.get(at) {
            prefetch_floats(self.terms[first as usize].grad.as_ptr(), width);
        }
    }

    /// The gradient of key number `at`, if it is one of the caller's rows just as it stands.
    #[inline(always)]
    pub fn lone(&self, at: usize, width: usize) -> Option<&'a [f32]> {
        let term = &self.terms[self.firsts[at] as usize];
        (term.next == NONE && term.weight == 1.0).then(|| &term.grad[..width])
    }

    /// How often key number `at` occurs.
    pub fn count(&self, at: usize) -> u32 {
        let next = |&term: &u32| Some(self.terms[term as usize].next).filter(|&next| next != NONE);
        std::iter::successors(Some(self.firsts[at]), next).count() as u32
    }

    /// Sums the squares of the gradients of key number `at`.
    #[inline(always)]
    pub fn sum_squares(&self, at: usize, sum: &mut [f32]) {
        sum.fill(0.0);
        let mut next = self.firsts[at];
        while let Some(term) = self.terms.get(next as usize) {
            let (grad, weight) = (&term.grad[..sum.len()], term.weight);
            map_columns([&mut *sum], grad, |[sum], value| [sum + (weight * value) * (weight * value)]);
            next = term.next;
        }
    }

    /// Sums the gradients of key number `at`.
    #[inline(always)]
    pub fn sum(&self, at: usize, sum: &mut [f32]) {
        let mut term = &self.terms[self.firsts[at] as usize];
        set_scaled(sum, term.weight, &term.grad[..sum.len()]);
        while term.next != NONE {
            term = &self.terms[term.next as usize];
            add_scaled(sum, term.weight, &term.grad[..sum.len()]);
        }
    }
}
