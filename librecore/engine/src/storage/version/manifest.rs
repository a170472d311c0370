//! What one checkpoint holds: each table's settings and counts, and which records are its rows.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Result, error};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{Checkpoint, envelope};
use crate::schema::{CHECKSUM_BYTES, Description, MAX_RECORDS};
use crate::storage::{Files, Numbered, OpenMode, Segment, SegmentMeta, SegmentSet, SpaceUse};
use crate::util::PAGE;

/// An admission counter's record: a key, a word of count and generation, and the checksum.
pub const COUNTER_BYTES: usize = 8 + 4 + CHECKSUM_BYTES;

/// A table has records of two kinds. Each begins with its key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordKind {
    /// With their state and stamps.
    Rows,
    /// Admission counts.
    Counters,
}

impl RecordKind {
    pub const ALL: [Self; 2] = [Self::Rows, Self::Counters];

    /// The bytes of one, without its checksum.
    pub fn bytes(self, table: &Description) -> usize {
        match self {
            Self::Rows => table.layout().content_bytes(),
            Self::Counters => COUNTER_BYTES - CHECKSUM_BYTES,
        }
    }
}

pub struct SavedTable {
    pub description: Description,
    pub rows: SegmentSet,
    pub counters: SegmentSet,
}

impl SavedTable {
    pub fn records(&self, kind: RecordKind) -> &SegmentSet {
        if kind == RecordKind::Rows { &self.rows } else { &self.counters }
    }
}

#[derive(Default)]
pub struct Manifest {
    /// By name.
    pub tables: Vec<SavedTable>,
}

/// What a manifest keeps on the disk.
pub struct Summary {
    pub segments: Vec<u32>,
    pub largest_segment: u64,
    pub file_bytes: u64,
}

impl Summary {
    /// `checksum` is the catalog's, if that lists the manifest.
    pub fn read(files: &Files, number: u32, checksum: Option<u32>) -> Result<Self> {
        let envelope::Opened { body, digest, .. } = open(files, number, checksum)?;
        let file_bytes = digest.file_bytes.next_multiple_of(PAGE as u64) + PAGE as u64;
        let mut summary = Self { segments: Vec::new(), largest_segment: 0, file_bytes };
        for TableEntry { table, rows, counters } in &body.tables {
            table.check()?;
            for (entries, record_bytes) in [(rows, table.layout().record_bytes()), (counters, COUNTER_BYTES)]
            {
                summary.segments.extend(entries.iter().map(|it| it.file));
                let sizes = entries.iter().map(|it| u64::from(it.records) * record_bytes as u64);
                summary.largest_segment = sizes.fold(summary.largest_segment, u64::max);
            }
        }
        Ok(summary)
    }
}

#[derive(Serialize, Deserialize)]
struct Body {
    /// As in the catalog, so that a lost catalog can be made again.
    store: String,
    checkpoint: Checkpoint,
    tables: Vec<TableEntry>,
}

#[derive(Serialize, Deserialize)]
struct TableEntry {
    table: Description,
    rows: Vec<SegmentEntry>,
    counters: Vec<SegmentEntry>,
}

#[derive(Serialize, Deserialize)]
struct SegmentEntry {
    file: u32,
    salt: u32,
    records: u32,
    /// The length of its bitmap of dead records, which is the next among the attached bytes.
    dead_bytes: usize,
}

impl Manifest {
    pub fn segments(&self) -> impl Iterator<Item = &SegmentMeta> {
        self.tables.iter().flat_map(|table| table.rows.segments().chain(table.counters.segments()))
    }

    /// The position of the table with that name, if its records of that kind have this many bytes.
    pub fn position(&self, name: &str, kind: RecordKind, record_bytes: usize) -> Option<usize> {
        let at = self.tables.binary_search_by(|it| it.description.name.as_str().cmp(name)).ok()?;
        (kind.bytes(&self.tables[at].description) + CHECKSUM_BYTES == record_bytes).then_some(at)
    }

    /// Writes a new file, and points the checkpoint at it.
    pub fn write(&self, files: &Files, store: &str, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.manifest = files.take_number()?;
        let (bytes, _) = self.encode(store, checkpoint);
        envelope::write(files, SpaceUse::Manifests, &Numbered::Manifest(checkpoint.manifest).name(), &bytes)
    }

    /// Its file, and the checksum of that, which the checkpoint takes.
    pub fn encode(&self, store: &str, checkpoint: &mut Checkpoint) -> (Vec<u8>, u32) {
        checkpoint.checksum = 0;
        let mut attached = Vec::new();
        let mut entries = |set: &SegmentSet| {
            let entry = |SegmentMeta { segment, records, dead, .. }: &SegmentMeta| {
                let mut dead = dead.clone();
                dead.optimize();
                dead.serialize_into(&mut attached).expect("a vector takes any write");
                let (file, salt) = (segment.number, segment.salt);
                SegmentEntry { file, salt, records: *records, dead_bytes: dead.serialized_size() }
            };
            set.segments().map(entry).collect()
        };
        let entry = |table: &SavedTable| TableEntry {
            table: table.description.clone(),
            rows: entries(&table.rows),
            counters: entries(&table.counters),
        };
        let tables = self.tables.iter().map(entry).collect();
        let body = Body { store: store.into(), checkpoint: checkpoint.clone(), tables };
        let encoded = envelope::encode_envelope(&body, &attached);
        checkpoint.checksum = encoded.1;
        encoded
    }

    /// The store and the checkpoint that a manifest says it is of.
    pub fn identify(files: &Files, number: u32) -> Result<(String, Checkpoint)> {
        let envelope::Opened { body, digest, .. } = open(files, number, None)?;
        Ok((body.store, Checkpoint { manifest: number, checksum: digest.checksum, ..body.checkpoint }))
    }

    pub fn read(files: &Arc<Files>, checkpoint: &Checkpoint) -> Result<Self> {
        let name = Numbered::Manifest(checkpoint.manifest).name();
        let opened = open(files, checkpoint.manifest, Some(checkpoint.checksum))?;
        let mut parser =
            Parser { files, attached: &opened.attached, below: checkpoint.manifest, seen: HashSet::new() };
        let tables =
            opened.body.tables.into_iter().map(|entry| parser.table(entry)).collect::<Result<Vec<_>>>();
        let tables = tables.map_err(|cause| files.damaged(&name, format!("is malformed: {cause}")))?;
        if !tables.is_sorted_by(|one, next| one.description.name < next.description.name) {
            return Err(files.damaged(&name, "is malformed: its tables are out of order"));
        }
        Ok(Self { tables })
    }
}

fn open(files: &Files, number: u32, checksum: Option<u32>) -> Result<envelope::Opened<Body>> {
    let name = Numbered::Manifest(number).name();
    let opened = envelope::read(files, &name)?;
    if checksum.is_some_and(|listed| listed != opened.digest.checksum) {
        return Err(files.damaged(&name, "is not the file that the catalog lists: it is from another store"));
    }
    if let Some((offset, byte)) = opened.correction.filter(|_| files.is_writer.load(Relaxed)) {
        let file = files.disk.open(&name, OpenMode::Amend { direct: false });
        _ = file.and_then(|file| file.write_at(&[byte], offset).and_then(|()| file.sync()));
    }
    Ok(opened)
}

struct Parser<'a> {
    files: &'a Arc<Files>,
    attached: &'a [u8],
    /// A manifest is numbered after all its segments.
    below: u32,
    seen: HashSet<u32>,
}

impl Parser<'_> {
    fn table(&mut self, entry: TableEntry) -> Result<SavedTable> {
        entry.table.check()?;
        let rows = self.set(&entry.rows, entry.table.layout().record_bytes())?;
        Ok(SavedTable { description: entry.table, rows, counters: self.set(&entry.counters, COUNTER_BYTES)? })
    }

    fn set(&mut self, entries: &[SegmentEntry], record_bytes: usize) -> Result<SegmentSet> {
        entries.iter().map(|entry| self.segment(entry, record_bytes)).collect()
    }

    fn segment(&mut self, entry: &SegmentEntry, record_bytes: usize) -> Result<SegmentMeta> {
        let &SegmentEntry { file, salt, records, dead_bytes } = entry;
        let is_possible = (1..self.below).contains(&file) && records <= MAX_RECORDS && self.seen.insert(file);
        let bitmap = self
            .attached
            .split_off(..dead_bytes)
            .and_then(|bytes| RoaringBitmap::deserialize_from(bytes).ok());
        let dead =
            bitmap.filter(|dead| is_possible && dead.max() < Some(records) && dead.len() < records.into());
        let mut dead = dead.ok_or_else(|| error!(Damaged, "its entry for segment {file} is impossible"))?;
        dead.remove_run_compression();
        let segment = Segment::sealed(self.files, file, salt, record_bytes, records);
        Ok(SegmentMeta { segment, records, dead_at_checkpoint: Some(dead.len()), dead })
    }
}
