//! The parts of a row, and their order in a record: key, stamps, values, optimizer state.

use super::Settings;
use crate::util::Format;

pub const CHECKSUM_BYTES: usize = 4;

/// What decides when a row is dropped: one word if `ttl_steps` is set, then one if `max_rows` is.
pub type Stamps = [u64; 2];

#[derive(Clone, Copy)]
pub struct RowLayout {
    pub format: Format,
    pub state_width: usize,
    /// How many of the `Stamps` are kept.
    pub stamps: usize,
}

/// A record without its checksum.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub key: u64,
    pub stamps: Stamps,
    pub values: &'a [u8],
    pub state: &'a [u8],
}

impl RowLayout {
    pub fn new(width: usize, settings: &Settings) -> Self {
        Self {
            format: Format::new(settings.dtype, width),
            state_width: settings.optimizer.state_width(width),
            stamps: usize::from(settings.ttl_steps.is_some()) + usize::from(settings.max_rows.is_some()),
        }
    }

    pub fn state_bytes(&self) -> usize {
        self.state_width * size_of::<f32>()
    }

    /// The bytes of a record's key and stamps.
    pub fn head_bytes(&self) -> usize {
        (1 + self.stamps) * size_of::<u64>()
    }

    pub fn content_bytes(&self) -> usize {
        self.head_bytes() + self.format.bytes() + self.state_bytes()
    }

    pub fn record_bytes(&self) -> usize {
        self.content_bytes() + CHECKSUM_BYTES
    }

    pub fn append(&self, record: &Record, contents: &mut Vec<u8>) {
        let head = [record.key, record.stamps[0], record.stamps[1]];
        contents.extend_from_slice(&bytemuck::bytes_of(&head)[..self.head_bytes()]);
        contents.extend_from_slice(record.values);
        contents.extend_from_slice(record.state);
    }

    #[inline(always)]
    pub fn parse<'a>(&self, content: &'a [u8]) -> Record<'a> {
        let (head, rest) = content.split_at(self.head_bytes());
        let word = |at: usize| head.as_chunks().0.get(at).map_or(0, |&word| u64::from_le_bytes(word));
        let (values, state) = rest.split_at(self.format.bytes());
        Record { key: word(0), stamps: [word(1), word(2)], values, state }
    }
}
