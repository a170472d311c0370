//! The map from keys to records: extendible hashing over pages, so that a lookup on SSD is one read.
//!
//! It hashes as the index of the rows in memory does, so a scan's position means the same in both.

use std::sync::Arc;

use recore_common::Result;

use super::Heat;
use super::pages::{Page, Pages};
use crate::home::Home;
use crate::index::Hash;
use crate::kernels::prefetch::prefetch;
use crate::memory::{Charge, PAGE};
use crate::rows::Ages;
use crate::storage::Address;

/// A page's words: its checksum, its number of entries, and the bits of position that they all share.
const COUNT: usize = 1;
const DEPTH: usize = 2;
const FIRST_ENTRY: usize = 4;

/// An entry's second word holds the address, the count of uses, and the low bits of that count's era.
const ERA_SHIFT: u32 = Address::BITS + Heat::COUNT_BITS;

/// Keys whose pages are fetched together, and on SSD, held together.
const BATCH: usize = 256;

/// What the index of each of a store's first tables may take without being charged.
const FREE_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Entry {
    pub key: u64,
    pub address: Address,
    pub heat: Heat,
    pub ages: Ages,
}

pub struct Cold {
    places: Places,
    home: Arc<Home>,
    /// For each prefix of a position, its page. Empty until there is an entry.
    directory: Vec<u32>,
    pages: Pages,
    entries: u64,
}

/// Where entries lie within a page: linear probing, with an address of zero for a gap.
#[derive(Clone, Copy)]
struct Places {
    salt: u64,
    words: usize,
    count: usize,
}

impl Places {
    fn hash(self, key: u64) -> Hash {
        Hash::new(key, self.salt)
    }

    fn home(self, key: u64) -> usize {
        (self.hash(key).home(1 << 16) * self.count) >> 16
    }

    fn words(self, place: usize) -> std::ops::Range<usize> {
        FIRST_ENTRY + place * self.words..FIRST_ENTRY + (place + 1) * self.words
    }

    /// The entries at which a page splits.
    fn limit(self) -> usize {
        self.count * 7 / 8
    }

    fn next(self, place: usize) -> usize {
        if place + 1 == self.count { 0 } else { place + 1 }
    }

    /// The key's place, or else the gap where it would go.
    fn find(self, page: &Page, key: u64) -> Result<usize, usize> {
        let mut place = self.home(key);
        loop {
            match page[self.words(place)] {
                [_, 0, ..] => return Err(place),
                [held, ..] if held == key => return Ok(place),
                _ => place = self.next(place),
            }
        }
    }

    fn entries(self, page: &Page) -> impl Iterator<Item = &[u64]> {
        page[FIRST_ENTRY..].chunks_exact(self.words).filter(|words| words[1] != 0)
    }

    fn put(self, page: &mut Page, words: &[u64]) {
        let found = self.find(page, words[0]);
        page[COUNT] += u64::from(found.is_err());
        page[self.words(found.unwrap_or_else(|gap| gap))].copy_from_slice(&words[..self.words]);
    }

    /// Moves back the later entries that would be cut off from their homes.
    fn remove(self, page: &mut Page, mut gap: usize) {
        let mut place = self.next(gap);
        while page[self.words(place)][1] != 0 {
            let distance = |from: usize| (place + self.count - from) % self.count;
            if distance(self.home(page[self.words(place)][0])) >= distance(gap) {
                page.copy_within(self.words(place), self.words(gap).start);
                gap = place;
            }
            place = self.next(place);
        }
        page[self.words(gap)].fill(0);
        page[COUNT] -= 1;
    }
}

fn decode(words: &[u64], era: u64) -> Entry {
    let eras = era.wrapping_sub(words[1] >> ERA_SHIFT) % (1 << (u64::BITS - ERA_SHIFT));
    Entry {
        key: words[0],
        address: Address::from_word(words[1]),
        heat: Heat::with_count((words[1] >> Address::BITS) as u8).after_eras(eras as u32),
        ages: std::array::from_fn(|at| words.get(2 + at).copied().unwrap_or(0)),
    }
}

fn encode(entry: Entry, era: u64) -> [u64; 4] {
    let place = era << ERA_SHIFT | u64::from(entry.heat.count()) << Address::BITS | entry.address.word();
    [entry.key, place, entry.ages[0], entry.ages[1]]
}

impl Cold {
    pub fn new(salt: u64, ages: usize, home: &Arc<Home>) -> Self {
        let free_bytes = if home.has_few_tables() { FREE_BYTES } else { 2 * PAGE as u64 };
        Self::with_free_bytes(salt, ages, home, free_bytes)
    }

    fn with_free_bytes(salt: u64, ages: usize, home: &Arc<Home>, free_bytes: u64) -> Self {
        let words = 2 + ages;
        Self {
            places: Places { salt, words, count: (size_of::<Page>() / 8 - FIRST_ENTRY) / words },
            home: home.clone(),
            directory: Vec::new(),
            entries: 0,
            pages: Pages::new(
                home.files.clone().filter(|_| home.index_on_ssd),
                free_bytes,
                Charge::new(home.budget.clone()),
            ),
        }
    }

    /// Whether it has never had an entry.
    pub fn is_unused(&self) -> bool {
        self.directory.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.pages.bytes()
    }

    pub fn charged_bytes(&self) -> u64 {
        self.pages.charged_bytes()
    }

    /// About what it would be charged for this many entries.
    pub fn charge_for(&self, entries: u64) -> u64 {
        // The pages of one depth fill at nearly one rate, so they split within a few deviations of the limit.
        let limit = self.places.limit() as f64;
        let splits = |depth: i32| {
            let pages = 2f64.powi(depth);
            pages * ((entries as f64 / pages - limit) / (3.5 * limit.sqrt()) + 0.5).clamp(0.0, 1.0)
        };
        self.pages
            .bytes_for(1 + (0..32).map(splits).sum::<f64>() as u64)
            .saturating_sub(self.pages.free_bytes)
    }

    fn bits(&self) -> u32 {
        self.directory.len().ilog2()
    }

    fn page_of(&self, key: u64) -> u32 {
        self.directory[self.places.hash(key).prefix(self.bits())]
    }

    fn pages_of(&self, keys: impl Iterator<Item = u64>) -> Vec<u32> {
        let fetch = |key| {
            let number = self.page_of(key);
            if let Some(page) = self.pages.held(number) {
                prefetch(&page[COUNT]);
                prefetch(&page[self.places.words(self.places.home(key)).start]);
            }
            number
        };
        keys.map(fetch).collect()
    }

    /// Calls `found` with the position and entry of each key that has one, in any order.
    pub fn find(&self, keys: &[u64], mut found: impl FnMut(usize, Entry) + Send) -> Result<()> {
        let (places, era) = (self.places, self.home.traffic.era());
        let size = if self.pages.is_on_disk() { keys.len().max(1) } else { BATCH };
        for (first, keys) in (0..).step_by(size).zip(keys.chunks(size)).filter(|_| !self.is_unused()) {
            self.pages.visit(&self.pages_of(keys.iter().copied()), |at, page| {
                if let Ok(place) = places.find(page, keys[at]) {
                    found(first + at, decode(&page[places.words(place)], era));
                }
            })?;
        }
        Ok(())
    }

    /// Gives each key the entry that `change` returns for its position and its entry now. Equal keys go in
    /// order. If the disk fails, exactly the keys that `change` has seen are changed.
    pub fn change(
        &mut self,
        keys: &[u64],
        mut change: impl FnMut(usize, Option<Entry>) -> Option<Entry>,
    ) -> Result<()> {
        if self.is_unused() && !keys.is_empty() {
            self.pages.reserve(1)?;
            self.directory.push(self.pages.push());
        }
        let (places, era) = (self.places, self.home.traffic.era());
        let mut order: Vec<usize> = (0..keys.len()).collect();
        if self.pages.is_on_disk() {
            order.sort_by_cached_key(|&at| (self.page_of(keys[at]), places.hash(keys[at]).position()));
        }
        for batch in order.chunks(BATCH) {
            self.pages.reserve(2 * BATCH as u32)?;
            self.pages.hold(self.pages_of(batch.iter().map(|&at| keys[at])).into_iter())?;
            for &at in batch {
                let page = self.pages.held_mut(self.page_of(keys[at]));
                let place = places.find(page, keys[at]).ok();
                let new = change(at, place.map(|place| decode(&page[places.words(place)], era)));
                self.entries = self.entries + u64::from(new.is_some()) - u64::from(place.is_some());
                match (new, place) {
                    (Some(entry), Some(_)) => places.put(page, &encode(entry, era)),
                    (Some(entry), None) => places.put(self.page_with_room(entry.key), &encode(entry, era)),
                    (None, Some(place)) => places.remove(page, place),
                    (None, None) => {}
                }
            }
        }
        // The next insertion reports a failure, before it has any effect.
        _ = self.pages.flush();
        Ok(())
    }

    /// Removes the entries for which `goes` says so.
    pub fn remove(&mut self, keys: &[u64], mut goes: impl FnMut(usize, &Entry) -> bool) -> Result<()> {
        if self.is_unused() {
            return Ok(());
        }
        self.change(keys, |at, entry| entry.filter(|entry| !goes(at, entry)))
    }

    /// Pages never merge, so an index that deletions have left under a quarter full is built again.
    pub fn shrink_if_sparse(&mut self) -> Result<()> {
        if self.charged_bytes() == 0
            || self.entries * 4 >= u64::from(self.pages.len()) * self.places.count as u64
        {
            return Ok(());
        }
        let mut new =
            Self::with_free_bytes(self.places.salt, self.places.words - 2, &self.home, self.pages.free_bytes);
        for numbers in Vec::from_iter(0..self.pages.len()).chunks(BATCH) {
            let mut entries = Vec::new();
            self.visit_pages(numbers, |entry| entries.push(entry))?;
            new.insert(&entries)?;
        }
        *self = new;
        Ok(())
    }

    /// Fails if pages that the disk has refused take more than the whole budget.
    pub fn check_written(&mut self) -> Result<()> {
        let result = self.pages.flush();
        if self.home.budget.limit() < Some(self.charged_bytes()) { result } else { Ok(()) }
    }

    pub fn insert(&mut self, entries: &[Entry]) -> Result<()> {
        self.pages.flush()?;
        self.change(&Vec::from_iter(entries.iter().map(|entry| entry.key)), |at, _| Some(entries[at]))
    }

    fn page_with_room(&mut self, key: u64) -> &mut Page {
        while self.pages.held_mut(self.page_of(key))[COUNT] as usize >= self.places.limit() {
            self.split(key);
        }
        self.pages.held_mut(self.page_of(key))
    }

    fn split(&mut self, key: u64) {
        let (places, low) = (self.places, self.page_of(key));
        let old = std::mem::replace(self.pages.held_mut(low), [0; _]);
        let depth = old[DEPTH] as u32 + 1;
        if depth > self.bits() {
            self.directory = self.directory.iter().flat_map(|&page| [page, page]).collect();
        }
        let (high, half) = (self.pages.push(), 1 << (self.bits() - depth));
        self.directory[(places.hash(key).prefix(depth) | 1) * half..][..half].fill(high);
        for page in [low, high] {
            self.pages.held_mut(page)[DEPTH] = depth.into();
        }
        for words in places.entries(&old) {
            places.put(self.pages.held_mut(self.page_of(words[0])), words);
        }
    }

    pub fn for_each(&self, visit: impl FnMut(Entry) + Send) -> Result<()> {
        self.visit_pages(&(0..self.pages.len()).collect::<Vec<_>>(), visit)
    }

    fn visit_pages(&self, numbers: &[u32], mut visit: impl FnMut(Entry) + Send) -> Result<()> {
        let (places, era) = (self.places, self.home.traffic.era());
        self.pages.visit(numbers, |_, page| places.entries(page).for_each(|words| visit(decode(words, era))))
    }

    /// Appends the keys of a few pages, from `start` and before `end`, and returns the position after them.
    pub fn keys_from(&self, start: u32, end: Option<u32>, keys: &mut Vec<u64>) -> Result<Option<u32>> {
        if self.is_unused() {
            return Ok(end);
        }
        let first = Hash::at(start).prefix(self.bits());
        let mut numbers: Vec<u32> = self.directory[first..].iter().copied().take(64).collect();
        let after = u32::try_from(((first + numbers.len()) as u64) << (u32::BITS - self.bits())).ok();
        let end = end.into_iter().chain(after).min();
        numbers.dedup();
        self.visit_pages(&numbers, |entry| {
            let position = self.places.hash(entry.key).position();
            keys.extend((position >= start && end.is_none_or(|end| position < end)).then_some(entry.key));
        })?;
        Ok(end)
    }
}
