//! How a peer names a region and the bytes in it. It is the same on every transport.

use recore_common::{Error, Result, bail, error};
use serde::{Deserialize, Serialize};

/// The most extents in a transfer.
pub const MAX_EXTENTS: usize = 1 << 16;

/// As the side that starts a transfer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the remote region to the local one.
    Read,
    /// From the local region to the remote one.
    Write,
}

/// A run of bytes, by its offset in each region.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Its offset in the local region.
    pub local: u64,
    /// Its offset in the remote one.
    pub remote: u64,
    pub len: u64,
}

/// What peers may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Nothing: it is only the local end of transfers.
    Local,
    Read,
    Write,
}

/// Whoever holds it may use the region, over any connection to its endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    /// Random, so that it cannot be guessed, and never names a later region.
    pub id: u128,
    /// The region's bytes.
    pub len: u64,
    /// Its rights. The owner checks these and the length again.
    pub access: Access,
}

const MAGIC: &[u8; 7] = b"recore\x01";

impl Descriptor {
    /// The magic and version, the access, and then the length and the id, little-endian.
    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[self.access as u8], &self.len.to_le_bytes(), &self.id.to_le_bytes()].concat()
    }

    /// The reverse of `to_bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parsed = || {
            let (access, rest) = bytes.strip_prefix(MAGIC)?.split_first()?;
            let (len, id) = rest.split_first_chunk()?;
            let (len, id) = (u64::from_le_bytes(*len), u128::from_le_bytes(id.try_into().ok()?));
            let access = *[Access::Local, Access::Read, Access::Write].get(usize::from(*access))?;
            Some(Self { id, len, access })
        };
        parsed().ok_or_else(|| {
            error!(InvalidArgument, "these {} bytes are no descriptor of this release's", bytes.len())
        })
    }

    /// Whether a peer may go that way through these ranges, each an offset and a length.
    pub(crate) fn check(
        self,
        direction: Direction,
        mut ranges: impl Iterator<Item = (u64, u64)>,
    ) -> Result<()> {
        match (self.access, direction) {
            (Access::Local, _) => bail!(Denied, "the region is not open to peers: its access is local"),
            (Access::Read, Direction::Write) => bail!(Denied, "the region is read-only"),
            _ => {}
        }
        if let Some((offset, len)) = ranges.find(|&range| !fits(range, self.len)) {
            bail!(Denied, "{len} bytes at offset {offset} lie outside the remote region of {}", self.len);
        }
        Ok(())
    }
}

pub fn fits((offset, len): (u64, u64), size: u64) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= size)
}

pub(super) fn region_closed() -> Error {
    error!(Denied, "the descriptor's region has been closed or freed, or is another endpoint's")
}
