//! Which records of which segments are a table's rows. No key has two live records.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::Result;
use roaring::RoaringBitmap;

use super::{Appended, Segment, Selection};
use crate::schema::{Address, MAX_RECORDS};

/// A segment, and which of its records are dead in one set.
#[derive(Clone)]
pub struct SegmentMeta {
    pub segment: Arc<Segment>,
    pub records: u32,
    pub dead: RoaringBitmap,
    /// How many were dead in the last checkpoint, if that holds the segment.
    pub dead_at_checkpoint: Option<u64>,
}

impl SegmentMeta {
    pub fn live_count(&self) -> u64 {
        u64::from(self.records) - self.dead.len()
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_count() * self.segment.record_bytes as u64
    }

    pub fn file_bytes(&self) -> u64 {
        self.segment.offset(self.records)
    }

    /// Gives `take` all of its file, a batch at a time, once that batch's live records have been checked.
    pub fn read_file(&self, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let segment = &*self.segment;
        self.all().batches().try_for_each(|batch| {
            segment.read_span(batch.clone(), |bytes| {
                for (record, offset) in batch.zip((0..).step_by(segment.record_bytes)) {
                    let rest = bytes.get(offset..).unwrap_or_default();
                    if rest.len() < segment.record_bytes || !self.dead.contains(record) {
                        segment.content(record, rest)?;
                    }
                }
                take(bytes)
            })
        })
    }

    /// Whether merging such segments would give much larger ones.
    pub fn is_small(&self, table_bytes: u64) -> bool {
        let full = (self.segment.files.segment_bytes(table_bytes) / self.segment.record_bytes as u64)
            .min(MAX_RECORDS.into());
        u64::from(self.records) < full / 4
    }

    /// Moving a segment that the last checkpoint holds frees nothing yet, so only its deaths up to then count.
    pub fn waste(&self) -> u64 {
        self.dead_at_checkpoint.unwrap_or(self.dead.len())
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
pub struct SegmentSet(BTreeMap<u32, SegmentMeta>);

impl FromIterator<SegmentMeta> for SegmentSet {
    fn from_iter<I: IntoIterator<Item = SegmentMeta>>(metas: I) -> Self {
        Self(metas.into_iter().map(|meta| (meta.segment.number, meta)).collect())
    }
}

impl Extend<SegmentMeta> for SegmentSet {
    fn extend<I: IntoIterator<Item = SegmentMeta>>(&mut self, metas: I) {
        self.0.extend(Self::from_iter(metas).0);
    }
}

impl SegmentSet {
    /// The records that are live in any of these, which may have several for one key.
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = BTreeMap::<u32, SegmentMeta>::new();
        for meta in sets.into_iter().flat_map(Self::segments) {
            all.entry(meta.segment.number)
                .and_modify(|it| it.dead &= &meta.dead)
                .or_insert_with(|| meta.clone());
        }
        Self(all)
    }

    pub fn segments(&self) -> impl Iterator<Item = &SegmentMeta> {
        self.0.values()
    }

    pub fn segment(&self, segment: u32) -> Option<&SegmentMeta> {
        self.0.get(&segment)
    }

    pub fn live_count(&self) -> u64 {
        self.segments().map(SegmentMeta::live_count).sum()
    }

    pub fn live_bytes(&self) -> u64 {
        self.segments().map(SegmentMeta::live_bytes).sum()
    }

    pub fn is_live(&self, address: Address) -> bool {
        let is_live =
            |meta: &SegmentMeta| address.record() < meta.records && !meta.dead.contains(address.record());
        self.segment(address.segment()).is_some_and(is_live)
    }

    /// Takes in new records, as live. Earlier ones of their segment that it has not heard of are dead.
    pub fn add(&mut self, run: &Appended) {
        let meta = self.0.entry(run.segment.number).or_insert_with(|| SegmentMeta {
            segment: run.segment.clone(),
            records: 0,
            dead: RoaringBitmap::new(),
            dead_at_checkpoint: None,
        });
        meta.dead.extend(meta.records..run.records.start);
        meta.records = run.records.end;
    }

    pub fn kill(&mut self, address: Address) {
        if let Some(meta) = self.0.get_mut(&address.segment()) {
            meta.dead.insert(address.record());
        }
    }

    /// Makes a record live that is so in `other`.
    pub fn revive(&mut self, address: Address, other: &Self) {
        let meta = other.segment(address.segment()).expect("the record is live there");
        let all_dead = || SegmentMeta { dead: (0..meta.records).collect(), ..meta.clone() };
        self.0.entry(address.segment()).or_insert_with(all_dead).dead.remove(address.record());
    }

    /// Lets go of the segments that have no live record, and says whether there were any.
    pub fn prune(&mut self) -> bool {
        let before = self.0.len();
        self.0.retain(|_, meta| meta.live_count() > 0);
        self.0.len() < before
    }

    pub fn note_checkpoint(&mut self, saved: &Self) {
        for (&number, meta) in &mut self.0 {
            meta.dead_at_checkpoint = saved.segment(number).map(|saved| saved.dead.len());
        }
    }
}
