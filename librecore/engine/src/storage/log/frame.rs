//! A frame of the log: a header, and a body that is padded to 8 bytes.

use bytemuck::{CheckedBitPattern, Pod, Zeroable, bytes_of};

/// Every frame, and every array in one, begins at a multiple of this.
pub const ALIGNMENT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, CheckedBitPattern)]
#[repr(u32)]
pub enum FrameKind {
    /// The store was equal to a checkpoint here. The body is its uid, or is empty for a store with no tables.
    Base = 1,
    /// It counts only once it is committed.
    Mutation,
    /// Commits the last mutations. The body is their number, in 8 bytes, and then any note.
    Commit,
    /// A note that belongs to no transaction.
    Note,
    /// Says only what its header does: that the frames before it are synced.
    Synced,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The log's own, so that no rows and no other log pass for its frames.
    pub salt: u32,
    kind: u32,
    pub lsn: u64,
    /// The frames before this LSN had been synced when it was written.
    pub synced: u64,
    pub body_bytes: u64,
    body_checksum: u32,
    checksum: u32,
}

/// The zeros that follow so many bytes.
pub fn padding(bytes: usize) -> &'static [u8] {
    &[0; ALIGNMENT][..bytes.wrapping_neg() % ALIGNMENT]
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    /// With no place in a log yet.
    pub fn new(kind: FrameKind, body: &[&[u8]]) -> Self {
        Self {
            kind: kind as u32,
            body_bytes: body.iter().map(|piece| piece.len() as u64).sum(),
            body_checksum: body.iter().copied().fold(0, crc32c::crc32c_append),
            ..Self::zeroed()
        }
    }

    pub fn placed(self, salt: u32, lsn: u64, synced: u64) -> Self {
        let placed = Self { salt, lsn, synced, ..self };
        Self { checksum: placed.own_checksum(), ..placed }
    }

    fn own_checksum(&self) -> u32 {
        crc32c::crc32c(&bytes_of(self)[..Self::BYTES - 4])
    }

    /// The one that the bytes begin with, if it is sound.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let header: Self = bytemuck::pod_read_unaligned(bytes.get(..Self::BYTES)?);
        let is_possible = header.body_bytes.max(header.lsn) < 1 << 62;
        (header.checksum == header.own_checksum() && is_possible).then_some(header)
    }

    pub fn kind(&self) -> Option<FrameKind> {
        bytemuck::checked::try_cast(self.kind).ok()
    }

    pub fn frame_bytes(&self) -> u64 {
        Self::BYTES as u64 + self.body_bytes.next_multiple_of(ALIGNMENT as u64)
    }

    pub fn matches(&self, body: &[u8]) -> bool {
        crc32c::crc32c(body) == self.body_checksum
    }
}
