//! One checkpoint as the files of a store that has no other. Its segments stay as they are, dead records included,
//! so a later checkpoint shares most of them.

use std::collections::BTreeMap;

use recore_common::{Result, error};
use serde::{Deserialize, Serialize};

use super::{CATALOG, CheckpointReader, Numbered, OpenMode, SegmentMeta, encode_envelope};

/// Two that are equal have the same bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedFile {
    pub name: String,
    /// A segment's salt, or another file's checksum.
    pub tag: u32,
    pub bytes: u64,
}

pub struct SavedFiles {
    reader: CheckpointReader,
    contents: BTreeMap<String, Content>,
}

enum Content {
    Encoded { bytes: Vec<u8>, checksum: u32 },
    Segment(SegmentMeta),
}

impl SavedFiles {
    pub fn new(reader: CheckpointReader) -> Self {
        let segments = || reader.manifest().segments();
        let mut checkpoint = reader.checkpoint().clone();
        checkpoint.manifest = segments().map(|it| it.segment.number() + 1).max().unwrap_or(1);
        let (manifest, checksum) = reader.manifest().encode(&reader.catalog.store, &mut checkpoint);
        let name = Numbered::Manifest(checkpoint.manifest).name();
        let mut contents = BTreeMap::from([(name, Content::Encoded { bytes: manifest, checksum })]);

        let (bytes, checksum) = encode_envelope(&reader.catalog.with_only(checkpoint), &[]);
        contents.insert(CATALOG.into(), Content::Encoded { bytes, checksum });
        contents.extend(segments().map(|it| (it.segment.name(), Content::Segment(it.clone()))));
        Self { reader, contents }
    }

    pub fn reader(&self) -> &CheckpointReader {
        &self.reader
    }

    /// The catalog comes last.
    pub fn list(&self) -> Vec<SavedFile> {
        let describe = |(name, content): (&String, &Content)| {
            let (tag, bytes) = match content {
                Content::Encoded { bytes, checksum } => (*checksum, bytes.len() as u64),
                Content::Segment(meta) => (meta.segment.salt, meta.file_bytes()),
            };
            SavedFile { name: name.clone(), tag, bytes }
        };
        self.contents.iter().map(describe).collect()
    }

    fn content(&self, name: &str) -> Result<&Content> {
        let id = self.reader.checkpoint().id;
        self.contents.get(name).ok_or_else(|| error!(NotFound, "checkpoint {id} has no file {name:?}"))
    }

    /// Gives `take` all of a file, a few megabytes at a time. It fails at a live record that is damaged.
    pub fn read(&self, name: &str, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self.content(name)? {
            Content::Encoded { bytes, .. } => take(bytes),
            Content::Segment(meta) => meta.read_file(take),
        }
    }

    /// At most `len` bytes of a file, for a reader that checks them itself.
    pub fn read_at(&self, name: &str, offset: u64, len: usize) -> Result<Vec<u8>> {
        match self.content(name)? {
            Content::Encoded { bytes, .. } => {
                let rest = bytes.get(offset as usize..).unwrap_or_default();
                Ok(rest[..len.min(rest.len())].into())
            }
            Content::Segment(SegmentMeta { segment, .. }) => {
                let (file, mut bytes) =
                    (segment.files.disk.open(name, OpenMode::Read { direct: false }), vec![0; len]);
                let filled = file.and_then(|file| file.read_at(&mut bytes, offset));
                bytes.truncate(filled.map_err(|cause| segment.read_failed(cause))?);
                Ok(bytes)
            }
        }
    }
}
