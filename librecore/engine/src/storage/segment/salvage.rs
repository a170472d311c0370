//! Reading what is left of damaged records.

use std::ops::Range;

use recore_common::{Error, Result, Status};

use super::Selection;
use crate::schema::{Address, CHECKSUM_BYTES};
use crate::storage::{Flip, find_flip, leading_change};
use crate::util::PAGE;

const KEY_BYTES: usize = 8;

/// In a longer record, worse damage would too often pass for one flipped bit.
const CORRECTED_BYTES: usize = 8 << 10;

/// What became of a record.
#[derive(Clone, Copy)]
pub enum Salvaged<'a> {
    Sound(&'a [u8]),
    /// One bit had flipped.
    Corrected(&'a [u8]),
    /// With the key that it now has, which may be damaged too.
    Lost(Option<u64>),
}

impl<'a> Salvaged<'a> {
    /// The record without its checksum.
    pub fn content(self) -> Option<&'a [u8]> {
        match self {
            Self::Sound(content) | Self::Corrected(content) => Some(content),
            Self::Lost(_) => None,
        }
    }
}

pub fn key_of(content: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&content[..KEY_BYTES])
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Verdict {
    Sound,
    Corrected,
    Lost,
    /// Lost, and a change to the low bytes of its key would explain that. It may now have a neighbour's key.
    KeyLost,
}

impl Selection {
    /// As `read`, but damage is no error.
    pub fn salvage<R>(
        &self,
        batch: Range<u32>,
        body: impl FnOnce(&[(Address, Salvaged)]) -> Result<R>,
    ) -> Result<R> {
        let (segment, span) = (&*self.segment, self.segment.pages_of(batch.clone()));
        let place = |record| {
            let start = (segment.offset(record) - span.start) as usize;
            start..start + segment.record_bytes
        };
        segment.files.with_buffer(|buffer| {
            let buffer = &mut buffer[..(span.end - span.start) as usize];
            self.read_pages(buffer, span.start)?;
            let verdicts: Vec<_> =
                self.records.range(batch).map(|it| (it, self.correct(it, &mut buffer[place(it)]))).collect();
            let salvaged = |(at, &(record, verdict)): (usize, &(u32, Verdict))| {
                let content = &buffer[place(record)][..segment.record_bytes - CHECKSUM_BYTES];
                // Beside a lost record, what looks like one flipped bit is more likely the same damage.
                let mut near = verdicts[at.saturating_sub(1)..].iter().take_while(|it| it.0 <= record + 1);
                let salvaged = match verdict {
                    Verdict::Sound => Salvaged::Sound(content),
                    Verdict::KeyLost => Salvaged::Lost(None),
                    _ if !near.any(|it| it.1 >= Verdict::Lost && it.0 + 1 >= record) => {
                        Salvaged::Corrected(content)
                    }
                    // Those two are what erased sectors hold.
                    _ => Salvaged::Lost(Some(key_of(content)).filter(|key| ![0, u64::MAX].contains(key))),
                };
                (Address::new(segment.number, record), salvaged)
            };
            body(&verdicts.iter().enumerate().map(salvaged).collect::<Vec<_>>())
        })
    }

    /// Leaves zeros for what is missing, and for the pages that the disk cannot read.
    fn read_pages(&self, buffer: &mut [u8], start: u64) -> Result<()> {
        let file = match self.segment.open() {
            Ok(file) => file,
            Err(Error { status: Status::Damaged, .. }) => {
                buffer.fill(0);
                return Ok(());
            }
            Err(cause) => return Err(cause),
        };
        let read = |bytes: &mut [u8], offset| file.read_at(bytes, offset).map(|it| bytes[it..].fill(0));
        if read(buffer, start).is_err() {
            for (page, offset) in buffer.chunks_mut(PAGE).zip((start..).step_by(PAGE)) {
                read(page, offset).unwrap_or_else(|_| page.fill(0));
            }
        }
        Ok(())
    }

    fn correct(&self, record: u32, bytes: &mut [u8]) -> Verdict {
        let (content, stored) = bytes.split_last_chunk_mut().expect("a record ends with its checksum");
        let computed = self.segment.checksum(record, content);
        let syndrome = u32::from_le_bytes(*stored) ^ u32::from_le_bytes(computed);
        if syndrome == 0 {
            return Verdict::Sound;
        }
        // Erased records differ only in the salt, so a long run of them would meet every syndrome.
        if *stored == [0; CHECKSUM_BYTES] || *stored == [0xff; CHECKSUM_BYTES] {
            return Verdict::Lost;
        }
        match find_flip(content.len(), syndrome) {
            Some(Flip::Checksum) => Verdict::Corrected,
            Some(Flip::Data { byte, mask }) if byte < KEY_BYTES || content.len() <= CORRECTED_BYTES => {
                content[byte] ^= mask;
                Verdict::Corrected
            }
            None if leading_change(content.len(), syndrome) >> 24 == 0 => Verdict::KeyLost,
            _ => Verdict::Lost,
        }
    }
}
