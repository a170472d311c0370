//! The bytes on a connection's socket. `docs/internals/endpoint-protocol.md` gives them too.

use bytemuck::{CheckedBitPattern, NoUninit};
use serde::{Deserialize, Serialize};

use crate::memory::Access;
use crate::rdma;

const _: () = assert!(cfg!(target_endian = "little"), "a header travels as it lies in memory");

#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern, NoUninit)]
#[repr(u32)]
pub enum Kind {
    /// `count` ranges follow, each an offset and a length.
    Read = 1,
    /// `count` ranges follow, and then their bytes.
    Write,
    /// Asks for a fast path to a region.
    Resolve,
    /// Replies to a read with its bytes, a write with none, and a resolve with `count` bytes of `Resolved`.
    Done,
    /// Replies to any request with `count` bytes of text. `region` is zero if the cause is a lack of rights.
    Refused,
    /// `count` bytes follow.
    Message,
    /// Gives back `count` of the window for messages.
    Credit,
    /// A region that was resolved has closed.
    Revoke,
    /// The sender is closing, having sent `ticket` messages.
    Goodbye,
}

/// Little-endian, in this order. A field that a kind does not use is zero.
#[derive(Clone, Copy, CheckedBitPattern, NoUninit)]
#[repr(C)]
pub struct Header {
    pub kind: Kind,
    pub count: u32,
    /// Pairs a request with its reply.
    pub ticket: u64,
    pub region: u128,
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    pub fn of(kind: Kind) -> Self {
        Self { kind, count: 0, ticket: 0, region: 0 }
    }

    pub fn encode(self, rest: &[u8]) -> Vec<u8> {
        [bytemuck::bytes_of(&self), rest].concat()
    }

    /// With `count` set to the length of `rest`.
    pub fn encode_counted(self, rest: &[u8]) -> Vec<u8> {
        Self { count: rest.len() as u32, ..self }.encode(rest)
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        bytemuck::checked::try_pod_read_unaligned(bytes).ok()
    }
}

pub const RANGE_BYTES: usize = 16;

pub fn encode_ranges(ranges: impl Iterator<Item = (u64, u64)>) -> Vec<u8> {
    ranges.flat_map(|(offset, len)| (u128::from(len) << 64 | u128::from(offset)).to_le_bytes()).collect()
}

pub fn ranges(bytes: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let ranges = bytes.as_chunks::<RANGE_BYTES>().0.iter().map(|range| u128::from_le_bytes(*range));
    ranges.map(|range| (range as u64, (range >> 64) as u64))
}

/// As JSON: a region's true size and rights, and how to reach it.
#[derive(Serialize, Deserialize)]
pub struct Resolved {
    pub len: u64,
    pub access: Access,
    /// That of its file, if that comes with this frame.
    pub inode: Option<u64>,
    pub rdma: Option<rdma::RemoteRegion>,
}
