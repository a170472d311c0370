//! Values that are cheap to copy and to hash.

use std::fmt::{self, Debug, Formatter};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

/// Of servers, partitions or mutations, each below 8.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Set(u8);

impl Set {
    pub fn contains(self, item: usize) -> bool {
        self.0 >> item & 1 != 0
    }

    pub fn insert(&mut self, item: usize) {
        self.0 |= 1 << item;
    }

    pub fn remove(&mut self, item: usize) {
        self.0 &= !(1 << item);
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn is_subset(self, of: Self) -> bool {
        self.0 & !of.0 == 0
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..(u8::BITS - self.0.leading_zeros()) as usize).filter(move |&it| self.contains(it))
    }
}

impl FromIterator<usize> for Set {
    fn from_iter<I: IntoIterator<Item = usize>>(items: I) -> Self {
        Self(items.into_iter().fold(0, |bits, it| bits | 1 << it))
    }
}

impl Debug for Set {
    fn fmt(&self, to: &mut Formatter) -> fmt::Result {
        to.debug_set().entries(self.iter()).finish()
    }
}

/// Up to 8 items, each below 15, in order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Sequence(u32);

impl Sequence {
    pub fn len(self) -> usize {
        (u32::BITS - self.0.leading_zeros()).div_ceil(4) as usize
    }

    pub fn push(&mut self, item: usize) {
        self.0 |= (item as u32 + 1) << (4 * self.len());
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(move |at| (self.0 >> (4 * at) & 15) as usize - 1)
    }

    pub fn to_set(self) -> Set {
        self.iter().collect()
    }

    pub fn is_prefix_of(self, other: Self) -> bool {
        self.iter().eq(other.iter().take(self.len()))
    }
}

impl FromIterator<usize> for Sequence {
    fn from_iter<I: IntoIterator<Item = usize>>(items: I) -> Self {
        let mut sequence = Self::default();
        items.into_iter().for_each(|it| sequence.push(it));
        sequence
    }
}

impl Debug for Sequence {
    fn fmt(&self, to: &mut Formatter) -> fmt::Result {
        to.debug_list().entries(self.iter()).finish()
    }
}

/// An immutable value, which is hashed once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shared<T>(u64, Arc<T>);

impl<T: Hash> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish(), value.into())
    }
}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.0);
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}
