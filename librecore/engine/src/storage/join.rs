//! The shards' parts of a checkpoint, read as one store's. No checksum depends on a segment's number, so each only
//! needs a number that no other shard's has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use recore_common::{Result, bail};

use super::{
    CheckpointReader, Files, Manifest, Numbered, OpenCheckpoint, OpenMode, RecordKind, RemoteDirectory,
    RemoteDisk, SavedTable, Segment, SegmentMeta, SegmentSet,
};
use crate::schema::Description;

/// The shards' segments, under their new names.
struct JoinedDirectory {
    path: PathBuf,
    segments: BTreeMap<String, SegmentMeta>,
}

impl RemoteDirectory for JoinedDirectory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn names(&self) -> Result<Vec<String>> {
        Ok(self.segments.keys().cloned().collect())
    }

    fn size(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.segments.get(name).map(SegmentMeta::file_bytes))
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let segment = &self.segments[name].segment;
        let file = segment.files.disk.open(&segment.name(), OpenMode::Read { direct: false });
        match file.and_then(|file| file.read_at(buffer, offset)) {
            Ok(filled) if filled < buffer.len() => Err(segment.damaged("is cut short")),
            read => read.map(drop).map_err(|cause| segment.read_failed(cause)),
        }
    }
}

impl JoinedDirectory {
    /// Gives its new number. That comes from its salt, so that the next checkpoint nearly always gives it the same.
    fn add(&mut self, meta: &SegmentMeta) -> u32 {
        let is_free = |number: &u32| !self.segments.contains_key(&Numbered::Segment(*number).name());
        let number = (meta.segment.salt / 2 + 1..).find(is_free).expect("most numbers are free");
        self.segments.insert(Numbered::Segment(number).name(), meta.clone());
        number
    }
}

impl CheckpointReader {
    /// `tables` are the whole store's, by name. Messages call the result `path`.
    pub fn join(shards: Vec<Self>, tables: Vec<Description>, path: PathBuf) -> Result<Self> {
        let mut directory = JoinedDirectory { path, segments: BTreeMap::new() };
        let mut renumbered = Vec::new();
        for (table, kind) in tables.iter().flat_map(|it| RecordKind::ALL.map(|kind| (it, kind))) {
            let parts = shards.iter().flat_map(|it| &it.manifest().tables);
            let mut metas = Vec::new();
            for part in parts.filter(|it| it.description.name == table.name) {
                if kind.bytes(&part.description) != kind.bytes(table) {
                    bail!(Damaged, "the shards disagree about table {:?}", table.name);
                }
                metas.extend(part.records(kind).segments().map(|meta| (directory.add(meta), meta)));
            }
            renumbered.push(metas);
        }

        let files = Files::new(RemoteDisk::of(directory));
        let mut sets = renumbered.into_iter().map(|metas| moved(&files, metas));
        let mut next = || sets.next().expect("each table has two");
        let saved = |description| SavedTable { description, rows: next(), counters: next() };
        let manifest = Manifest { tables: tables.into_iter().map(saved).collect() };
        let (catalog, checkpoint) = (shards[0].catalog.clone(), shards[0].checkpoint().clone());
        Ok(Self::of(files, catalog, OpenCheckpoint { checkpoint, manifest, lease: Box::new(shards) }))
    }
}

fn moved(files: &Arc<Files>, metas: Vec<(u32, &SegmentMeta)>) -> SegmentSet {
    let moved = |(number, meta): (u32, &SegmentMeta)| {
        let Segment { salt, record_bytes, .. } = *meta.segment;
        SegmentMeta {
            segment: Segment::sealed(files, number, salt, record_bytes, meta.records),
            ..meta.clone()
        }
    };
    metas.into_iter().map(moved).collect()
}
