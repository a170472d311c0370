//! How keys are spread over servers, and the metadata in which each server records its part.

use std::fmt;

use recore_common::{Result, require};
use serde::{Deserialize, Serialize};

/// The metadata key of a server's `Placement`.
pub const PLACEMENT: u64 = u64::from_be_bytes(*b"recore:1");

/// The numbers are stored, in a `Placement`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    #[default]
    CityHash = 0,
    SimpleMod = 1,
}

impl Hash {
    pub fn shard_of(self, key: u64, count: usize) -> usize {
        let hash = if self == Self::CityHash { city_hash(key) } else { key };
        (hash % count as u64) as usize
    }
}

/// CityHash64 v1.1 of the key's 8 bytes.
fn city_hash(key: u64) -> u64 {
    const SEED: u64 = 0x9ae1_6a3b_2f90_404f;
    let times = |word: u64| word.wrapping_mul(SEED + 16);
    let fold = |word: u64| word ^ word >> 47;
    let shifted = key.wrapping_add(SEED);
    let first = times(key.rotate_right(37)).wrapping_add(shifted);
    let second = times(shifted.rotate_right(25).wrapping_add(key));
    times(fold(times(second ^ fold(times(first ^ second)))))
}

/// A server's share of the keys, as its metadata holds it: 16 bits each for the hash, the shard and the count.
#[derive(Clone, Copy, PartialEq)]
pub struct Placement(pub u64);

impl Placement {
    /// Of a server that no client of ours has changed.
    pub const NONE: Self = Self(0);
    /// With one shard, all hashes are the same.
    pub const UNSHARDED: Self = Self(1);

    pub fn new(hash: Hash, shard: usize, count: usize) -> Self {
        if count == 1 {
            Self::UNSHARDED
        } else {
            Self((hash as u64) << 32 | (shard as u64) << 16 | count as u64)
        }
    }

    fn parts(self) -> (Hash, usize, usize) {
        let hash = if self.0 >> 32 == Hash::CityHash as u64 { Hash::CityHash } else { Hash::SimpleMod };
        (hash, ((self.0 >> 16) as u16).into(), (self.0 as u16).into())
    }

    /// The first of the keys that belongs on another server.
    pub fn stray(self, keys: impl IntoIterator<Item = u64>) -> Option<u64> {
        let (hash, shard, count @ 2..) = self.parts() else { return None };
        keys.into_iter().find(|&key| hash.shard_of(key, count) != shard)
    }

    /// Another server has the row of a stray key, so this one would give zeros for it, or keep a second.
    pub fn check(self, keys: impl IntoIterator<Item = u64>) -> Result<()> {
        let stray = self.stray(keys);
        require!(
            stray.is_none(),
            "the key {} is on another server, since this one is {self}. RecStore's operators send every key to \
             the `client` server: load the library that `python -m recstore` prints in their place, or set \
             \"num_shards\": 1 in distributed_client and start with empty servers",
            stray.unwrap_or(0)
        );
        Ok(())
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.parts() {
            (_, _, 1) => write!(out, "the only shard"),
            (Hash::CityHash, shard, count) => write!(out, "shard {shard} of {count} by city_hash"),
            (Hash::SimpleMod, shard, count) => write!(out, "shard {shard} of {count} by simple_mod"),
        }
    }
}

#[test]
fn hashes_are_recstores() {
    assert_eq!(
        [0, 1, 42, 3221225477, u64::MAX].map(city_hash),
        [0x14397a23417af284, 0x523be90bb03b5a61, 0xd8606f799f5834b6, 0xf4a0ae21b294e6f9, 0x2fffe7a41fb59155]
    );
}
