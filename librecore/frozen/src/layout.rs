//! Where everything is in a file: a header, each table's three sections, a footer, and a trailer.
//!
//! The footer has only counts. Every offset follows from them, so no two sections can overlap.

use recore_common::{Result, bail};
use recore_engine::{DType, Description, Format};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::buckets::{BUCKET_BYTES, Hashing, MAX_DISTANCE};
use crate::contents::Contents;
use crate::dense::{KEYS_PER_WORD, MAX_DENSE_KEYS, WORD_BYTES};

/// What a frozen file starts and ends with.
pub const MARK: [u8; 8] = *b"\x89frozen\n";
const VERSION: u32 = 1;
pub const HEADER_BYTES: usize = MARK.len() + 4;
/// The footer's length and checksum, and the mark.
pub const TRAILER_BYTES: usize = 4 + 4 + MARK.len();
const MAX_FOOTER_BYTES: usize = 64 << 20;

const PAGE: usize = 4096;
/// So that the checksums of wide rows take little for each.
const LEAST_BLOCK_ITEMS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Footer {
    /// Of the hashes and the checksums.
    pub salt: u64,
    /// The one that it was made from, if any.
    pub checkpoint: Option<Box<RawValue>>,
    /// By name.
    pub tables: Vec<TableEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct TableEntry {
    /// As it was in its store.
    pub source: Description,
    pub dtype: DType,
    pub rows: u64,
    /// The keys below this are dense. Their rows come first.
    pub dense_keys: u64,
    pub dense_rows: u64,
    pub buckets: u64,
}

/// What a section holds: items of one size, in blocks of a power of two of them. Each block's checksum follows
/// the last block.
#[derive(Clone, Copy)]
pub struct Items {
    pub bytes: usize,
    pub alignment: usize,
}

impl Items {
    pub const WORDS: Self = Self { bytes: WORD_BYTES, alignment: BUCKET_BYTES };
    pub const BUCKETS: Self = Self { bytes: BUCKET_BYTES, alignment: BUCKET_BYTES };

    pub fn rows(format: Format) -> Self {
        Self { bytes: format.bytes(), alignment: PAGE }
    }

    /// The logarithm of the items in a block.
    pub fn block_shift(self) -> u32 {
        PAGE.div_ceil(self.bytes).max(LEAST_BLOCK_ITEMS).next_power_of_two().ilog2()
    }
}

/// A block passes only at its own offset in its own file.
pub fn checksum(salt: u64, offset: u64, block: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(&(salt ^ offset).to_le_bytes()), block).to_le_bytes()
}

impl TableEntry {
    pub fn format(&self) -> Format {
        Format::new(self.dtype, self.source.width)
    }

    /// Its rows, its dense keys' words, and its buckets, with how many there are of each.
    pub fn sections(&self) -> [(Items, u64); 3] {
        let words =
            if self.dense_rows < self.dense_keys { self.dense_keys.div_ceil(KEYS_PER_WORD) } else { 0 };
        [(Items::rows(self.format()), self.rows), (Items::WORDS, words), (Items::BUCKETS, self.buckets)]
    }

    pub fn hashing(&self, salt: u64) -> Hashing {
        Hashing::new(salt, self.rows - self.dense_rows)
    }

    fn is_possible(&self) -> bool {
        let has_its_buckets = || {
            let homes = self.hashing(0).homes;
            (homes..=homes + homes.min(1) * MAX_DISTANCE).contains(&self.buckets)
        };
        self.source.check().is_ok()
            && self.rows < 1 << 56
            && self.dense_keys <= MAX_DENSE_KEYS
            && self.dense_rows <= self.rows.min(self.dense_keys)
            && has_its_buckets()
    }
}

pub fn header() -> Vec<u8> {
    [&MARK[..], &VERSION.to_le_bytes()].concat()
}

impl Footer {
    /// With the trailer.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).expect("it has only text keys");
        if json.len() > MAX_FOOTER_BYTES {
            bail!(InvalidArgument, "{} tables are too many for one frozen file", self.tables.len());
        }
        let trailer = [json.len() as u32, crc32c::crc32c(&json)].map(u32::to_le_bytes);
        Ok([&json, trailer.as_flattened(), &MARK].concat())
    }

    /// Also gives its offset.
    pub fn read(contents: &Contents) -> Result<(Self, usize)> {
        let Some(rest) = contents.bytes().strip_prefix(&MARK) else {
            return Err(contents.damaged("is damaged, or is no frozen file: it starts with the wrong bytes"));
        };
        let cut_short = || contents.damaged("is cut short, or its end is damaged");
        let (version, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
        match u32::from_le_bytes(*version) {
            0 => return Err(contents.damaged("is damaged: it has no version")),
            1..=VERSION => {}
            later => bail!(
                NewerFormat,
                "{} has format version {later}, but this release reads only up to {VERSION}; upgrade recore",
                contents.name()
            ),
        }
        let (rest, trailer) =
            rest.strip_suffix(&MARK).and_then(<[u8]>::split_last_chunk::<8>).ok_or_else(cut_short)?;
        let [len, checksum]: [u32; 2] = bytemuck::pod_read_unaligned(trailer);
        let start = rest.len().checked_sub(len as usize).filter(|_| len as usize <= MAX_FOOTER_BYTES);
        // A copy, since the parser relies on its text not changing.
        let json = rest[start.ok_or_else(cut_short)?..].to_vec();
        if crc32c::crc32c(&json) != checksum {
            return Err(contents.damaged("is damaged: its footer has the wrong checksum"));
        }
        let footer: Self = serde_json::from_slice(&json)
            .map_err(|cause| contents.damaged(format!("is malformed: {cause}")))?;
        let tables = &footer.tables;
        if !tables.iter().all(TableEntry::is_possible)
            || !tables.is_sorted_by(|a, b| a.source.name < b.source.name)
        {
            return Err(contents.damaged("is malformed: its tables are impossible"));
        }
        Ok((footer, contents.len() - TRAILER_BYTES - json.len()))
    }
}
