//! The map from keys to records: extendible hashing over pages, so that a lookup on SSD is one read.
//!
//! It hashes as the index of the rows in memory does, so a scan's position means the same in both.

use std::sync::Arc;

use recore_common::Result;

use super::{Page, Pages};
use crate::memtable::Frequency;
use crate::resources::Resources;
use crate::schema::{Address, Stamps};
use crate::util::{Hash, prefetch};

/// A page's words: its checksum, its number of entries, and the bits of position that they all share.
const COUNT: usize = 1;
const DEPTH: usize = 2;
const FIRST_ENTRY: usize = 4;

/// An entry's second word holds the address, the count of uses, and the low bits of that count's epoch.
const EPOCH_SHIFT: u32 = Address::BITS + Frequency::COUNT_BITS;

/// Keys whose pages are fetched together, and on SSD, held together.
const BATCH: usize = 256;

#[derive(Clone, Copy)]
pub struct ColdEntry {
    pub key: u64,
    pub address: Address,
    pub frequency: Frequency,
    pub stamps: Stamps,
}

pub struct ColdIndex {
    layout: PageLayout,
    resources: Arc<Resources>,
    /// For each prefix of a position, its page. Empty until there is an entry.
    directory: Vec<u32>,
    pages: Pages,
    entries: u64,
}

/// Where entries lie within a page: linear probing, with an address of zero for a gap.
#[derive(Clone, Copy)]
struct PageLayout {
    salt: u64,
    words: usize,
    count: usize,
}

impl PageLayout {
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

fn decode(words: &[u64], epoch: u64) -> ColdEntry {
    let epochs = epoch.wrapping_sub(words[1] >> EPOCH_SHIFT) % (1 << (u64::BITS - EPOCH_SHIFT));
    ColdEntry {
        key: words[0],
        address: Address::from_word(words[1]),
        frequency: Frequency::with_count((words[1] >> Address::BITS) as u8).after_epochs(epochs as u32),
        stamps: std::array::from_fn(|at| words.get(2 + at).copied().unwrap_or(0)),
    }
}

fn encode(entry: ColdEntry, epoch: u64) -> [u64; 4] {
    let place =
        epoch << EPOCH_SHIFT | u64::from(entry.frequency.count()) << Address::BITS | entry.address.word();
    [entry.key, place, entry.stamps[0], entry.stamps[1]]
}

impl ColdIndex {
    /// It may take `free_bytes` without being charged, so that a very small budget still works.
    pub fn new(salt: u64, stamps: usize, resources: &Arc<Resources>, free_bytes: u64) -> Self {
        let (words, files) = (2 + stamps, resources.is_index_on_ssd().then(|| resources.files().clone()));
        Self {
            layout: PageLayout { salt, words, count: (size_of::<Page>() / 8 - FIRST_ENTRY) / words },
            resources: resources.clone(),
            directory: Vec::new(),
            entries: 0,
            pages: Pages::new(files, free_bytes, resources.charge()),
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
        let limit = self.layout.limit() as f64;
        let splits = |depth: i32| {
            let pages = 2f64.powi(depth);
            pages * ((entries as f64 / pages - limit) / (3.5 * limit.sqrt()) + 0.5).clamp(0.0, 1.0)
        };
        self.pages
            .bytes_for(1 + (0..32).map(splits).sum::<f64>() as u64)
            .saturating_sub(self.pages.free_bytes)
    }

    /// As `charge_for`, but exact for the entries that it has.
    pub fn charge_if_grown_to(&self, entries: u64) -> u64 {
        self.charged_bytes() + self.charge_for(entries).saturating_sub(self.charge_for(self.entries))
    }

    fn bits(&self) -> u32 {
        self.directory.len().ilog2()
    }

    fn page_of(&self, key: u64) -> u32 {
        self.directory[self.layout.hash(key).prefix(self.bits())]
    }

    fn pages_of(&self, keys: impl Iterator<Item = u64>) -> Vec<u32> {
        let fetch = |key| {
            let number = self.page_of(key);
            if let Some(page) = self.pages.held(number) {
                prefetch(&page[COUNT]);
                prefetch(&page[self.layout.words(self.layout.home(key)).start]);
            }
            number
        };
        keys.map(fetch).collect()
    }

    /// Calls `found` with the position and entry of each key that has one, in any order.
    pub fn find(&self, keys: &[u64], mut found: impl FnMut(usize, ColdEntry) + Send) -> Result<()> {
        let (layout, epoch) = (self.layout, self.resources.cache_stats().epoch());
        let size = if self.pages.is_on_disk() { keys.len().max(1) } else { BATCH };
        for (first, keys) in (0..).step_by(size).zip(keys.chunks(size)).filter(|_| !self.is_unused()) {
            self.pages.visit(&self.pages_of(keys.iter().copied()), |at, page| {
                if let Ok(place) = layout.find(page, keys[at]) {
                    found(first + at, decode(&page[layout.words(place)], epoch));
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
        mut change: impl FnMut(usize, Option<ColdEntry>) -> Option<ColdEntry>,
    ) -> Result<()> {
        if self.is_unused() && !keys.is_empty() {
            self.pages.reserve(1)?;
            self.directory.push(self.pages.push());
        }
        let (layout, epoch) = (self.layout, self.resources.cache_stats().epoch());
        let mut order: Vec<usize> = (0..keys.len()).collect();
        if self.pages.is_on_disk() {
            order.sort_by_cached_key(|&at| (self.page_of(keys[at]), layout.hash(keys[at]).position()));
        }
        for batch in order.chunks(BATCH) {
            self.pages.reserve(2 * BATCH as u32)?;
            self.pages.hold(self.pages_of(batch.iter().map(|&at| keys[at])).into_iter())?;
            for &at in batch {
                let page = self.pages.held_mut(self.page_of(keys[at]));
                let place = layout.find(page, keys[at]).ok();
                let new = change(at, place.map(|place| decode(&page[layout.words(place)], epoch)));
                self.entries = self.entries + u64::from(new.is_some()) - u64::from(place.is_some());
                match (new, place) {
                    (Some(entry), Some(_)) => layout.put(page, &encode(entry, epoch)),
                    (Some(entry), None) => layout.put(self.page_with_room(entry.key), &encode(entry, epoch)),
                    (None, Some(place)) => layout.remove(page, place),
                    (None, None) => {}
                }
            }
        }
        // The next insertion reports a failure, before it has any effect.
        _ = self.pages.flush();
        Ok(())
    }

    /// Removes the entries for which `goes` says so.
    pub fn remove(&mut self, keys: &[u64], mut goes: impl FnMut(usize, &ColdEntry) -> bool) -> Result<()> {
        if self.is_unused() {
            return Ok(());
        }
        self.change(keys, |at, entry| entry.filter(|entry| !goes(at, entry)))
    }

    /// Pages never merge, so an index that deletions have left under a quarter full is built again.
    pub fn shrink_if_sparse(&mut self) -> Result<()> {
        if self.charged_bytes() == 0
            || self.entries * 4 >= u64::from(self.pages.len()) * self.layout.count as u64
        {
            return Ok(());
        }
        let mut new =
            Self::new(self.layout.salt, self.layout.words - 2, &self.resources, self.pages.free_bytes);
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
        if self.resources.budget().limit() < Some(self.charged_bytes()) { result } else { Ok(()) }
    }

    pub fn insert(&mut self, entries: &[ColdEntry]) -> Result<()> {
        self.pages.flush()?;
        self.change(&Vec::from_iter(entries.iter().map(|entry| entry.key)), |at, _| Some(entries[at]))
    }

    fn page_with_room(&mut self, key: u64) -> &mut Page {
        while self.pages.held_mut(self.page_of(key))[COUNT] as usize >= self.layout.limit() {
            self.split(key);
        }
        self.pages.held_mut(self.page_of(key))
    }

    fn split(&mut self, key: u64) {
        let (layout, low) = (self.layout, self.page_of(key));
        let old = std::mem::replace(self.pages.held_mut(low), [0; _]);
        let depth = old[DEPTH] as u32 + 1;
        if depth > self.bits() {
            self.directory = self.directory.iter().flat_map(|&page| [page, page]).collect();
        }
        let (high, half) = (self.pages.push(), 1 << (self.bits() - depth));
        self.directory[(layout.hash(key).prefix(depth) | 1) * half..][..half].fill(high);
        for page in [low, high] {
            self.pages.held_mut(page)[DEPTH] = depth.into();
        }
        for words in layout.entries(&old) {
            layout.put(self.pages.held_mut(self.page_of(words[0])), words);
        }
    }

    pub fn for_each(&self, visit: impl FnMut(ColdEntry) + Send) -> Result<()> {
        self.visit_pages(&(0..self.pages.len()).collect::<Vec<_>>(), visit)
    }

    fn visit_pages(&self, numbers: &[u32], mut visit: impl FnMut(ColdEntry) + Send) -> Result<()> {
        let (layout, epoch) = (self.layout, self.resources.cache_stats().epoch());
        self.pages
            .visit(numbers, |_, page| layout.entries(page).for_each(|words| visit(decode(words, epoch))))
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
            let position = self.layout.hash(entry.key).position();
            keys.extend((position >= start && end.is_none_or(|end| position < end)).then_some(entry.key));
        })?;
        Ok(end)
    }
}
