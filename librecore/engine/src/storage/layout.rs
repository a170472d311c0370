//! Which records of which segments are a table's rows. No key has two live records.

use std::collections::BTreeMap;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::{Run, Segment, Selection};

const RECORD_BITS: u32 = 22;
pub const MAX_RECORDS: u32 = 1 << RECORD_BITS;

/// A segment's number and a record's place in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u64);

impl Address {
    pub const BITS: u32 = u32::BITS + RECORD_BITS;
    /// No segment has the number zero.
    pub const NONE: Self = Self(0);

    pub fn new(segment: u32, record: u32) -> Self {
        Self(u64::from(segment) << RECORD_BITS | u64::from(record))
    }

    /// From the word's low `BITS`.
    #[inline(always)]
    pub fn from_word(word: u64) -> Self {
        Self(word & ((1 << Self::BITS) - 1))
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        self.0
    }

    pub fn segment(self) -> u32 {
        (self.0 >> RECORD_BITS) as u32
    }

    pub fn record(self) -> u32 {
        self.0 as u32 % MAX_RECORDS
    }
}

/// One segment, as a layout sees it.
#[derive(Clone)]
pub struct Part {
    pub segment: Arc<Segment>,
    pub records: u32,
    pub dead: RoaringBitmap,
    /// How many were dead in the last checkpoint, if that holds the segment.
    pub dead_at_checkpoint: Option<u64>,
}

impl Part {
    pub fn live_count(&self) -> u64 {
        u64::from(self.records) - self.dead.len()
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_count() * self.segment.record_bytes as u64
    }

    pub fn all(&self) -> Selection {
        let mut records = RoaringBitmap::new();
        records.insert_range(0..self.records);
        Selection { segment: self.segment.clone(), records }
    }

    pub fn live(&self) -> Selection {
        let mut live = self.all();
        live.records.remove_run_compression();
        live.records -= &self.dead;
        live
    }
}

#[derive(Clone, Default)]
pub struct Layout(BTreeMap<u32, Part>);

impl FromIterator<Part> for Layout {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| (part.segment.number, part)).collect())
    }
}

impl Extend<Part> for Layout {
    fn extend<I: IntoIterator<Item = Part>>(&mut self, parts: I) {
        self.0.extend(Self::from_iter(parts).0);
    }
}

impl Layout {
    /// The records that are live in any of these, which may have several for one key.
    pub fn union<'a>(layouts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = BTreeMap::<u32, Part>::new();
        for part in layouts.into_iter().flat_map(Self::parts) {
            all.entry(part.segment.number)
                .and_modify(|it| it.dead &= &part.dead)
                .or_insert_with(|| part.clone());
        }
        Self(all)
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.0.values()
    }

    pub fn part(&self, segment: u32) -> Option<&Part> {
        self.0.get(&segment)
    }

    pub fn live_count(&self) -> u64 {
        self.parts().map(Part::live_count).sum()
    }

    pub fn live_bytes(&self) -> u64 {
        self.parts().map(Part::live_bytes).sum()
    }

    pub fn is_live(&self, address: Address) -> bool {
        let is_live = |part: &Part| address.record() < part.records && !part.dead.contains(address.record());
        self.part(address.segment()).is_some_and(is_live)
    }

    /// Takes in new records, as live. Earlier ones of their segment that it has not heard of are dead.
    pub fn add(&mut self, run: &Run) {
        let part = self.0.entry(run.segment.number).or_insert_with(|| Part {
            segment: run.segment.clone(),
            records: 0,
            dead: RoaringBitmap::new(),
            dead_at_checkpoint: None,
        });
        part.dead.extend(part.records..run.records.start);
        part.records = run.records.end;
    }

    pub fn kill(&mut self, address: Address) {
        if let Some(part) = self.0.get_mut(&address.segment()) {
            part.dead.insert(address.record());
        }
    }

    /// Makes a record live that is so in `other`.
    pub fn revive(&mut self, address: Address, other: &Self) {
        let part = other.part(address.segment()).expect("the record is live there");
        let all_dead = || Part { dead: (0..part.records).collect(), ..part.clone() };
        self.0.entry(address.segment()).or_insert_with(all_dead).dead.remove(address.record());
    }

    /// Lets go of the segments that have no live record, and says whether there were any.
    pub fn prune(&mut self) -> bool {
        let before = self.0.len();
        self.0.retain(|_, part| part.live_count() > 0);
        self.0.len() < before
    }

    pub fn note_checkpoint(&mut self, saved: &Self) {
        for (&number, part) in &mut self.0 {
            part.dead_at_checkpoint = saved.part(number).map(|saved| saved.dead.len());
        }
    }
}
