//! What one checkpoint holds: each table's settings and counts, and which records are its rows.

use std::collections::HashSet;
use std::sync::Arc;

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::files::Numbered;
use super::layout::MAX_RECORDS;
use super::{CHECKSUM_BYTES, Checkpoint, Files, Layout, Part, Segment, envelope};
use crate::{Description, Error, Result};

/// An admission counter's record: a key, a word of count and generation, and the checksum.
pub const COUNTER_BYTES: usize = 8 + 4 + CHECKSUM_BYTES;

pub struct SavedTable {
    pub description: Description,
    pub rows: Layout,
    pub counters: Layout,
}

#[derive(Default)]
pub struct Manifest {
    pub tables: Vec<SavedTable>,
}

#[derive(Serialize, Deserialize)]
struct Body {
    /// As in the catalog, so that a lost catalog can be made again by hand.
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
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.tables.iter().flat_map(|table| table.rows.parts().chain(table.counters.parts()))
    }

    /// Returns the file's checksum.
    pub fn write(&self, files: &Files, store: &str, checkpoint: &Checkpoint) -> Result<u32> {
        let mut attached = Vec::new();
        let mut entries = |layout: &Layout| {
            let entry = |Part { segment, records, dead, .. }: &Part| {
                let mut dead = dead.clone();
                dead.optimize();
                dead.serialize_into(&mut attached).expect("a vector takes any write");
                let (file, salt) = (segment.number, segment.salt);
                SegmentEntry { file, salt, records: *records, dead_bytes: dead.serialized_size() }
            };
            layout.parts().map(entry).collect()
        };
        let entry = |table: &SavedTable| TableEntry {
            table: table.description.clone(),
            rows: entries(&table.rows),
            counters: entries(&table.counters),
        };
        let tables = self.tables.iter().map(entry).collect();
        let body = Body {
            store: store.into(),
            checkpoint: Checkpoint { checksum: 0, ..checkpoint.clone() },
            tables,
        };
        envelope::write(files, &Numbered::Manifest(checkpoint.manifest).name(), &body, &attached)
    }

    /// The segments that a manifest names.
    pub fn segment_numbers(files: &Files, number: u32, checksum: Option<u32>) -> Result<Vec<u32>> {
        let Body { tables, .. } = open(files, number, checksum)?.body;
        Ok(tables
            .iter()
            .flat_map(|table| table.rows.iter().chain(&table.counters))
            .map(|it| it.file)
            .collect())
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
    if checksum.is_some_and(|listed| listed != opened.checksum) {
        return Err(files.damaged(&name, "is not the file that the catalog lists: it is from another store"));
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
        let rows = self.layout(&entry.rows, entry.table.shape().record_bytes())?;
        Ok(SavedTable {
            description: entry.table,
            rows,
            counters: self.layout(&entry.counters, COUNTER_BYTES)?,
        })
    }

    fn layout(&mut self, entries: &[SegmentEntry], record_bytes: usize) -> Result<Layout> {
        entries.iter().map(|entry| self.part(entry, record_bytes)).collect()
    }

    fn part(&mut self, entry: &SegmentEntry, record_bytes: usize) -> Result<Part> {
        let &SegmentEntry { file, salt, records, dead_bytes } = entry;
        let is_possible = (1..self.below).contains(&file) && records <= MAX_RECORDS && self.seen.insert(file);
        let bitmap = self
            .attached
            .split_off(..dead_bytes)
            .and_then(|bytes| RoaringBitmap::deserialize_from(bytes).ok());
        let dead =
            bitmap.filter(|dead| is_possible && dead.max() < Some(records) && dead.len() < records.into());
        let mut dead =
            dead.ok_or_else(|| Error::Damaged(format!("its entry for segment {file} is impossible")))?;
        dead.remove_run_compression();
        let segment = Segment::sealed(self.files, file, salt, record_bytes);
        Ok(Part { segment, records, dead_at_checkpoint: Some(dead.len()), dead })
    }
}
