//! Checks of a header's claims against the size of its file.

use std::io::Read;

use anyhow::{Result, ensure};

/// Reads the `length` bytes of a header that starts at `at`.
pub fn read_header(file: &mut impl Read, at: u64, length: u64, most: u64, size: u64) -> Result<Vec<u8>> {
    ensure!(length <= most, "its header claims {length} bytes, and at most {most} are allowed");
    ensure!(
        at + length <= size,
        "it is cut short: it has {size} bytes, and its header needs {}",
        at + length
    );
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    Ok(header)
}

/// Bytes left over may be more rows, which must not be lost in silence.
pub fn check_size(size: u64, needed: u128) -> Result<()> {
    ensure!(u128::from(size) >= needed, "it is cut short: it has {size} of {needed} bytes");
    ensure!(u128::from(size) == needed, "it has {size} bytes, but its header accounts for only {needed}");
    Ok(())
}
