//! Hashes and random streams. Initial rows and shards depend on them, so they never change.

/// Scrambles all 64 bits, one to one (SplitMix64's finalizer).
#[inline(always)]
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The inverse of `mix`.
pub fn unmix(mut x: u64) -> u64 {
    x = (x ^ (x >> 31) ^ (x >> 62)).wrapping_mul(0x3196_42b2_d24d_8ec3);
    x = (x ^ (x >> 27) ^ (x >> 54)).wrapping_mul(0x96de_1b17_3f11_9089);
    x ^ (x >> 30) ^ (x >> 60)
}

/// The key that a string id stands for: XXH3-64, with seed 0.
#[inline]
pub fn key_of_text(utf8: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(utf8)
}

/// MurmurHash3's 32-bit finalizer.
#[inline(always)]
fn mix32(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// A row's random stream.
#[inline(always)]
pub fn random_stream(seed: u64, key: u64) -> u64 {
    mix(key ^ seed)
}

/// Draw number `counter` of a stream.
#[inline(always)]
pub fn random_bits(stream: u64, counter: u32) -> u32 {
    mix32(mix32((stream as u32).wrapping_add(counter.wrapping_mul(0x9e37_79b9))) ^ (stream >> 32) as u32)
}
