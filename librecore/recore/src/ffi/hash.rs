//! The keys of string ids.

use recore_common::{Status, error, require};
use recore_engine::key_of_text;

use super::guard::guard;
use super::pointers::{In, Out, borrow};

/// Gives the key of each string: XXH3-64 of its UTF-8 bytes, with seed 0. That never changes. String `i` is the
/// bytes from `offsets[i]` up to `offsets[i + 1]`, so there is one more offset than there are keys.
#[unsafe(no_mangle)]
pub extern "C" fn recore_hash(
    bytes: In<u8>,
    bytes_len: usize,
    offsets: In<i64>,
    offset_count: usize,
    keys: Out<u64>,
    key_count: usize,
) -> Status {
    guard(|| {
        let (bytes, offsets) = (borrow!(bytes, bytes_len)?, borrow!(offsets, offset_count)?);
        let keys = borrow!(keys, key_count)?;
        require!(
            offsets.len() == keys.len() + 1,
            "{key_count} keys need one more offset; got {offset_count}"
        );
        for (at, (key, pair)) in keys.iter_mut().zip(offsets.windows(2)).enumerate() {
            let (start, end) = (pair[0], pair[1]);
            let outside =
                || error!(InvalidArgument, "string {at} is from {start} to {end}, of {bytes_len} bytes");
            *key = key_of_text(bytes.get(start as usize..end as usize).ok_or_else(outside)?);
        }
        Ok(())
    })
}
