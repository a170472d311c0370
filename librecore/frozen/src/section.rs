//! A run of items in a file, whose blocks are checked as they are first used.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use recore_common::{Error, Result, error};

use crate::contents::Contents;
use crate::layout::{Items, checksum};

const CHECKSUM_BYTES: usize = 4;

pub struct Section {
    salt: u64,
    bytes: Range<usize>,
    block_bytes: usize,
    block_shift: u32,
    /// A bit for each block that has passed.
    checked: Vec<AtomicU64>,
    unchecked: AtomicUsize,
}

impl Section {
    /// The one that follows the offset `end`, which it moves on. `None` if it would pass `limit`.
    pub fn after(end: &mut usize, limit: usize, salt: u64, (items, count): (Items, u64)) -> Option<Self> {
        let (start, block_shift) = (end.next_multiple_of(items.alignment), items.block_shift());
        let len = usize::try_from(count).ok()?.checked_mul(items.bytes).filter(|&len| len <= limit)?;
        let blocks = len.div_ceil(items.bytes << block_shift);
        *end = Some(start + len + blocks * CHECKSUM_BYTES).filter(|&end| end <= limit)?;
        let checked = (0..blocks.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let (bytes, block_bytes) = (start..start + len, items.bytes << block_shift);
        Some(Self { salt, bytes, block_bytes, block_shift, checked, unchecked: blocks.into() })
    }

    pub fn blocks(&self) -> usize {
        self.bytes.len().div_ceil(self.block_bytes)
    }

    /// Checked or not.
    #[inline(always)]
    pub fn bytes<'a>(&self, contents: &'a Contents) -> &'a [u8] {
        &contents.bytes()[self.bytes.clone()]
    }

    #[inline(always)]
    fn is_checked(&self, block: usize) -> bool {
        self.checked[block / 64].load(Relaxed) >> (block % 64) & 1 != 0
    }

    /// Checks the blocks of these items, which it has.
    #[inline(always)]
    pub fn check(&self, contents: &Contents, items: impl Iterator<Item = u64>) -> Result<()> {
        if self.unchecked.load(Relaxed) == 0 {
            return Ok(());
        }
        let blocks = items.map(|item| (item >> self.block_shift) as usize);
        let new = Vec::from_iter(blocks.filter(|&block| !self.is_checked(block)));
        if new.is_empty() { Ok(()) } else { self.check_new(contents, new) }
    }

    /// The disk is asked for all of them first, so that it reads them together.
    #[cold]
    fn check_new(&self, contents: &Contents, mut blocks: Vec<usize>) -> Result<()> {
        blocks.sort_unstable();
        blocks.dedup();
        for run in blocks.chunk_by(|one, next| one + 1 == *next).skip(1) {
            contents.will_need(self.block(run[0]).start..self.block(run[run.len() - 1]).end);
        }
        blocks.into_iter().try_for_each(|block| self.check_block(contents, block))
    }

    fn block(&self, block: usize) -> Range<usize> {
        let start = self.bytes.start + block * self.block_bytes;
        start..self.bytes.end.min(start + self.block_bytes)
    }

    pub fn check_block(&self, contents: &Contents, block: usize) -> Result<()> {
        let (bytes, range) = (contents.bytes(), self.block(block));
        let stored = &bytes[self.bytes.end + block * CHECKSUM_BYTES..][..CHECKSUM_BYTES];
        if stored != checksum(self.salt, range.start as u64, &bytes[range.clone()]) {
            return Err(contents
                .damaged(format!("is damaged: the block at byte {} has the wrong checksum", range.start)));
        }
        if self.checked[block / 64].fetch_or(1 << (block % 64), Relaxed) >> (block % 64) & 1 == 0 {
            self.unchecked.fetch_sub(1, Relaxed);
        }
        Ok(())
    }
}

/// A file that is written from start to end.
pub struct Output<'a> {
    /// For messages.
    pub name: &'a str,
    pub file: &'a mut dyn Write,
    pub salt: u64,
    pub offset: u64,
}

impl Output<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.offset += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|cause| cannot_write(self.name, cause))
    }

    /// A section of the items that `fill` pushes.
    pub fn section<T>(
        &mut self,
        items: Items,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        self.write(&vec![0; (self.offset.next_multiple_of(items.alignment as u64) - self.offset) as usize])?;
        let (block_bytes, mut block, mut checksums) =
            (items.bytes << items.block_shift(), Vec::new(), Vec::new());
        let mut end_block = |block: &mut Vec<u8>| {
            checksums.extend(checksum(self.salt, self.offset, block));
            self.write(block).map(|()| block.clear())
        };
        let result = fill(&mut |item| {
            block.extend_from_slice(item);
            if block.len() == block_bytes { end_block(&mut block) } else { Ok(()) }
        })?;
        if !block.is_empty() {
            end_block(&mut block)?;
        }
        self.write(&checksums).map(|()| result)
    }
}

pub fn cannot_write(name: &str, cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| error!(Disk, "cannot write {name}: {cause}"))
}
