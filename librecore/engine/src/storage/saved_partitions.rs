//! Some partitions' records in checkpoints: leaving them out, sending them, and taking them in.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Result, error};
use roaring::RoaringBitmap;

use super::{
    CheckpointReader, Files, Manifest, RecordKind, SegmentMeta, SegmentSet, SharedAppender, SpaceUse, key_of,
    streams_of,
};
use crate::schema::{Address, CHECKSUM_BYTES, PartitionSet};

/// A record's content, and a bit for each of some checkpoints that says whether it has the record.
pub type SharedRecord<'a> = (u64, &'a [u8]);

/// Takes records out of manifests. It reads each record at most once, however many manifests have it.
pub struct PartitionFilter {
    unwanted: PartitionSet,
    /// By segment: the records that it has read, and those of them that are unwanted.
    segments: BTreeMap<u32, (RoaringBitmap, RoaringBitmap)>,
}

impl PartitionFilter {
    pub fn new(unwanted: PartitionSet) -> Self {
        Self { unwanted, segments: BTreeMap::new() }
    }

    pub fn apply(&mut self, manifest: &mut Manifest) -> Result<()> {
        if self.unwanted.is_empty() {
            return Ok(());
        }
        for set in manifest.tables.iter_mut().flat_map(|it| [&mut it.rows, &mut it.counters]) {
            *set = set.segments().map(|meta| self.filter(meta)).collect::<Result<_>>()?;
            set.prune();
        }
        Ok(())
    }

    fn filter(&mut self, meta: &SegmentMeta) -> Result<SegmentMeta> {
        let ((read, unwanted), mut unread) =
            (self.segments.entry(meta.segment.number).or_default(), meta.live());
        unread.records -= &*read;
        unread.read_all(|records| {
            unwanted.extend(
                records.iter().filter(|it| self.unwanted.has_key(key_of(it.1))).map(|it| it.0.record()),
            );
            Ok(())
        })?;
        *read |= unread.records;
        let mut dead = &meta.dead | &*unwanted;
        dead.remove_range(meta.records..);
        Ok(SegmentMeta { dead, ..meta.clone() })
    }
}

impl CheckpointReader {
    /// Leaves out the other partitions' records, for which it reads them all.
    pub fn only(mut self, partitions: PartitionSet) -> Result<Self> {
        let mut filter = PartitionFilter::new(PartitionSet::ALL.without(partitions));
        filter.apply(self.manifest_mut()).map(|()| self)
    }
}

/// Gives `take` these partitions' records, with their table's name, in batches that may be empty. The readers are at
/// most 64 of one directory, and what they share comes once.
pub fn export_partitions(
    readers: &[&CheckpointReader],
    partitions: PartitionSet,
    mut take: impl FnMut(&str, RecordKind, &[SharedRecord]) -> Result<()>,
) -> Result<()> {
    for ((table, kind, _), sets) in streams_of(readers) {
        let mask = |address: Address| {
            let is_live = |set: &Option<&SegmentSet>| set.is_some_and(|it| it.is_live(address));
            sets.iter().rev().fold(0, |mask, set| mask << 1 | u64::from(is_live(set)))
        };
        for meta in SegmentSet::union(sets.iter().flatten().copied()).segments() {
            meta.live().read_all(|records| {
                let wanted = records.iter().filter(|it| partitions.has_key(key_of(it.1)));
                take(
                    &table,
                    kind,
                    &Vec::from_iter(wanted.map(|&(address, content)| (mask(address), content))),
                )
            })?;
        }
    }
    Ok(())
}

/// Records that are to join some checkpoints. Unless they do, their files go with it.
pub struct SavedImport {
    files: Arc<Files>,
    checkpoints: usize,
    /// By table, kind and size.
    streams: BTreeMap<(String, RecordKind, usize), SharedAppender>,
}

impl SavedImport {
    pub(crate) fn new(files: Arc<Files>, checkpoints: usize) -> Self {
        Self { files, checkpoints, streams: BTreeMap::new() }
    }

    /// The records are equally long.
    pub fn append(&mut self, table: &str, kind: RecordKind, mut records: &[SharedRecord]) -> Result<()> {
        let Some(record_bytes) = records.first().map(|it| it.1.len() + CHECKSUM_BYTES) else { return Ok(()) };
        let new = || SharedAppender::new(SpaceUse::Rows);
        let output = self.streams.entry((table.into(), kind, record_bytes)).or_insert_with(new);
        while !records.is_empty() {
            // The table's final size is not known, so its segments grow with it.
            let table_bytes = 4 * output.records() * record_bytes as u64;
            let batch;
            (batch, records) =
                records.split_at(records.len().min(self.files.batch_records(record_bytes, table_bytes)));
            let (contents, has) =
                (Vec::from_iter(batch.iter().map(|it| it.1)), |n, at: usize| batch[at].0 >> n & 1 != 0);
            output.append(&self.files, (record_bytes, table_bytes), &contents, self.checkpoints, has)?;
        }
        Ok(())
    }

    pub(crate) fn seal(&self) -> Result<()> {
        self.streams.values().try_for_each(SharedAppender::seal)
    }

    /// Adds the records of checkpoint `n`.
    pub(crate) fn add_to(&self, n: usize, manifest: &mut Manifest) -> Result<()> {
        for ((table, kind, bytes), output) in
            self.streams.iter().filter(|it| it.1.segments(n).next().is_some())
        {
            let misfit = || error!(Damaged, "the records do not fit table {table:?} of their checkpoint");
            let at = manifest.position(table, *kind, *bytes).ok_or_else(misfit)?;
            let saved = &mut manifest.tables[at];
            if *kind == RecordKind::Rows { &mut saved.rows } else { &mut saved.counters }
                .extend(output.segments(n));
        }
        Ok(())
    }
}
