//! The cold index's pages: all in memory, or in a scratch file with only the changed ones in memory.
//!
//! The file passes through the kernel's cache, which gathers its small writes. No checkpoint needs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use recore_common::{Error, Result};

use crate::storage::{File, Files, ReadRequest, SpaceUse};
use crate::util::{Charge, MappedVec, PAGE};

/// The first word is the page's checksum; the rest are its owner's.
pub type Page = [u64; PAGE / 8];

const NAME: &str = "(the index's scratch file)";

/// A page's share of the directory.
const OVERHEAD_BYTES: u64 = 16;

pub struct Pages {
    /// Empty if there is a scratch file.
    in_memory: MappedVec<Page>,
    scratch: Option<Scratch>,
    pub(super) free_bytes: u64,
    charge: Charge,
}

struct Scratch {
    files: Arc<Files>,
    file: Option<Arc<dyn File>>,
    len: u32,
    /// The pages that the file has.
    written: u32,
    held: BTreeMap<u32, Box<Page>>,
    /// How many of those the disk has refused.
    refused: usize,
}

fn checksum(page: &Page, number: u32) -> u64 {
    u64::from(number) << 32 | u64::from(crc32c::crc32c(bytemuck::cast_slice(&page[1..])))
}

impl Pages {
    pub fn new(on_disk: Option<Arc<Files>>, free_bytes: u64, charge: Charge) -> Self {
        let held = BTreeMap::new();
        let scratch =
            on_disk.map(|files| Scratch { files, file: None, len: 0, written: 0, held, refused: 0 });
        Self { in_memory: MappedVec::new(), scratch, free_bytes, charge }
    }

    pub fn len(&self) -> u32 {
        self.scratch.as_ref().map_or(self.in_memory.len(), |scratch| scratch.len)
    }

    pub fn is_on_disk(&self) -> bool {
        self.scratch.is_some()
    }

    pub fn bytes_for(&self, pages: u64) -> u64 {
        pages * (OVERHEAD_BYTES + if self.is_on_disk() { 0 } else { PAGE as u64 })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_for(self.len().into()) + self.scratch.as_ref().map_or(0, |it| (it.refused * PAGE) as u64)
    }

    pub fn charged_bytes(&self) -> u64 {
        self.bytes().saturating_sub(self.free_bytes)
    }

    /// Makes sure that this many can be pushed.
    pub fn reserve(&mut self, more: u32) -> Result<()> {
        if self.is_on_disk() { Ok(()) } else { self.in_memory.reserve(more) }
    }

    /// Adds an empty page, held, and returns its number.
    pub fn push(&mut self) -> u32 {
        let number = self.len();
        match &mut self.scratch {
            Some(Scratch { len, held, .. }) => {
                (*len, _) = (number + 1, held.insert(number, Box::new([0; _])))
            }
            None => self.in_memory.push_zeroed(),
        }
        self.charge.set(self.charged_bytes());
        number
    }

    #[inline]
    pub fn held(&self, number: u32) -> Option<&Page> {
        match &self.scratch {
            Some(scratch) => scratch.held.get(&number).map(|page| &**page),
            None => Some(self.in_memory.get(number)),
        }
    }

    #[inline]
    pub fn held_mut(&mut self, number: u32) -> &mut Page {
        match &mut self.scratch {
            Some(scratch) => scratch.held.get_mut(&number).expect("the page is held"),
            None => self.in_memory.get_mut(number),
        }
    }

    /// Calls `visit` with each number's position and page, in any order. The reads are in flight together.
    pub fn visit(&self, numbers: &[u32], mut visit: impl FnMut(usize, &Page) + Send) -> Result<()> {
        let mut absent = Vec::new();
        for (at, &number) in numbers.iter().enumerate() {
            match self.held(number) {
                Some(page) => visit(at, page),
                None => absent.push((number, at)),
            }
        }
        let Some(Scratch { files, file: Some(file), .. }) = &self.scratch else { return Ok(()) };
        absent.sort_unstable();
        let (reads, mut page): (Vec<_>, Page) =
            (absent.chunk_by(|one, next| one.0 == next.0).collect(), [0; _]);
        let request =
            |at: usize| Ok(ReadRequest { file: file.clone(), offset: offset(reads[at][0].0), len: PAGE });
        files.reads().run(
            reads.len(),
            PAGE,
            request,
            || {},
            |at, bytes| {
                let bytes = bytes.map_err(|cause| files.failed("read", NAME, cause))?;
                bytemuck::cast_slice_mut(&mut page)[..bytes.len()].copy_from_slice(bytes);
                if page[0] != checksum(&page, reads[at][0].0) {
                    return Err(files.damaged(NAME, "is damaged; opening the store again rebuilds it"));
                }
                reads[at].iter().for_each(|&(_, at)| visit(at, &page));
                Ok(())
            },
        )
    }

    /// Brings these pages into memory, to be changed. Changes cannot fail after that.
    pub fn hold(&mut self, numbers: impl Iterator<Item = u32>) -> Result<()> {
        if !self.is_on_disk() {
            return Ok(());
        }
        // Deleting must work on a full disk, so only `ColdIndex::insert` is stopped by a refusal.
        _ = self.flush();
        let mut numbers: Vec<u32> = numbers.filter(|&number| self.held(number).is_none()).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let mut read = Vec::new();
        self.visit(&numbers, |at, page| read.push((numbers[at], Box::new(*page))))?;
        self.scratch.iter_mut().for_each(|scratch| scratch.held.extend(read.drain(..)));
        Ok(())
    }

    /// Writes the held pages and lets them go. Those that the disk refuses stay held, and so stay right.
    pub fn flush(&mut self) -> Result<()> {
        let Some(scratch) = &mut self.scratch else { return Ok(()) };
        let result = scratch.flush();
        scratch.refused = scratch.held.len();
        self.charge.set(self.charged_bytes());
        result
    }
}

impl Scratch {
    /// In order, so that the pages which need no new space come first. Neighbours among those go in one write.
    fn flush(&mut self) -> Result<()> {
        let failed = |cause| -> Error { self.files.failed("write", NAME, cause) };
        let mut bytes = Vec::new();
        while let Some(&first) = self.held.keys().next() {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(self.files.disk().scratch().map_err(failed)?),
            };
            let run = self.held.iter_mut().zip(first..self.written.max(first + 1));
            bytes.clear();
            for ((_, page), number) in run.take_while(|((held, _), number)| *held == number) {
                page[0] = checksum(page, number);
                bytes.extend_from_slice(bytemuck::cast_slice(&page[..]));
            }
            let permit = || self.files.reserve().permit(SpaceUse::Index, 0, PAGE as u64);
            let _permit = (first >= self.written).then(permit).transpose().map_err(failed)?;
            file.write_at(&bytes, offset(first)).map_err(failed)?;
            self.written = self.written.max(first + 1);
            (0..bytes.len() / PAGE).for_each(|_| _ = self.held.pop_first());
        }
        Ok(())
    }
}

fn offset(number: u32) -> u64 {
    u64::from(number) * PAGE as u64
}
