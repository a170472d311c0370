//! What damage explains a wrong CRC-32C.
//!
//! Its Hamming distance is at least 4 at these lengths, so one flipped bit has one explanation and two have
//! none. Worse damage passes for one bit about `8 * len` times in 2^32, which callers must allow for.

const POLYNOMIAL: u32 = 0x82f6_3b78;
const MAX_BYTES: usize = 128 << 20;

/// Where the bit is.
#[derive(Clone, Copy)]
pub enum Flip {
    Checksum,
    Data { byte: usize, mask: u8 },
}

/// `syndrome` is the stored checksum xor the one that `len` bytes now have. It is not zero.
pub fn find_flip(len: usize, syndrome: u32) -> Option<Flip> {
    if syndrome.is_power_of_two() {
        return Some(Flip::Checksum);
    }
    // What each bit adds to the checksum, from the last bit back.
    let shift = |term: &u32| Some((term >> 1) ^ ((term & 1) * POLYNOMIAL));
    let bits = if len <= MAX_BYTES { 8 * len } else { 0 };
    let back = std::iter::successors(shift(&1), shift).take(bits).position(|term| term == syndrome)?;
    Some(Flip::Data { byte: len - 1 - back / 8, mask: 0x80 >> (back % 8) })
}

/// The change to the first four of `len` bytes that would give this syndrome. There always is one.
pub fn leading_change(len: usize, syndrome: u32) -> u32 {
    let unshift = |term: u32, _| (term ^ ((term >> 31) * POLYNOMIAL)) << 1 | term >> 31;
    (0..8 * len).fold(syndrome, unshift)
}
