//! A read at any offset of a file that may need aligned ones.

use std::io;
use std::sync::Arc;

use super::File;
use crate::util::PAGE;

/// One read, which need not be aligned.
pub struct ReadRequest {
    pub file: Arc<dyn File>,
    pub offset: u64,
    pub len: usize,
}

impl ReadRequest {
    /// The most that a request for `len` bytes reads.
    pub fn widest(len: usize) -> usize {
        len.next_multiple_of(PAGE) + PAGE
    }

    /// The offset and length to read, for the file's alignment.
    pub fn widened(&self) -> (u64, usize) {
        let skipped = self.skipped();
        (self.offset - skipped as u64, (skipped + self.len).next_multiple_of(self.file.alignment()))
    }

    fn skipped(&self) -> usize {
        (self.offset % self.file.alignment() as u64) as usize
    }

    /// The requested bytes among those read: fewer at the end of the file.
    pub fn within<'a>(&self, read: &'a [u8]) -> &'a [u8] {
        let rest = read.get(self.skipped()..).unwrap_or_default();
        &rest[..rest.len().min(self.len)]
    }

    /// Does the read, and waits for it.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let (offset, len) = self.widened();
        let filled = self.file.read_at(&mut buffer[..len], offset)?;
        Ok(self.within(&buffer[..filled]))
    }
}
