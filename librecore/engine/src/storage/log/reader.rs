//! Reading the log, and telling a torn tail from damage.
//!
//! A crash can spoil only frames that were not synced, and only by leaving sectors as they were: zero, or past the
//! file's end. So a bad frame is the log's end if no frame follows it, or if it has such a sector and no later frame
//! says that it was synced. Any other is damage.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::{Error, Result};

use super::frame::{ALIGNMENT, FrameKind, Header};
use crate::storage::{File, Files, LogMeta, LogPosition, Numbered, OpenMode};

const SECTOR: u64 = 512;
/// What it has read leaves the kernel's cache this much at a time, so that the next reads reuse those pages.
const CACHED_BYTES: u64 = 16 << 20;
const SCAN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Frame {
    pub kind: FrameKind,
    pub position: LogPosition,
    pub(super) header: Header,
}

/// A buffer that is aligned for the arrays in a body.
#[derive(Default)]
pub struct FrameBody {
    words: Vec<u64>,
    len: usize,
}

impl FrameBody {
    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len]
    }

    fn resize(&mut self, len: usize) -> Result<&mut [u8]> {
        let words = len.div_ceil(ALIGNMENT).max(self.words.len());
        self.words.try_reserve_exact(words - self.words.len())?;
        self.words.resize(words, 0);
        self.len = len;
        Ok(&mut cast_slice_mut(&mut self.words)[..len])
    }
}

struct OpenFile {
    number: u32,
    file: Arc<dyn File>,
    size: u64,
}

pub struct LogReader<'a> {
    files: &'a Files,
    log: &'a LogMeta,
    open: Vec<OpenFile>,
    next: LogPosition,
    /// Those that it has read, and that no later one says were synced.
    unsynced: VecDeque<LogPosition>,
}

impl<'a> LogReader<'a> {
    /// A file that is missing is damage, once the reader gets there.
    pub fn new(files: &'a Files, log: &'a LogMeta) -> Result<Self> {
        let (present, mut open) = (files.numbered()?, Vec::new());
        for &number in log.files.iter().filter(|&&it| present.contains(&Numbered::Log(it))) {
            let name = Numbered::Log(number).name();
            let failed = |cause| files.failed("read", &name, cause);
            let file = files.disk.open(&name, OpenMode::Read { direct: false }).map_err(failed)?;
            open.push(OpenFile { number, size: file.size().map_err(failed)?, file });
        }
        Ok(Self { files, log, open, next: log.start(), unsynced: VecDeque::new() })
    }

    /// After the last frame that it has read.
    pub fn position(&self) -> LogPosition {
        self.next
    }

    /// The frames that may not be on the disk yet.
    pub fn unsynced(&self) -> Range<LogPosition> {
        self.unsynced.front().copied().unwrap_or(self.next)..self.next
    }

    /// `None` at the end of the log.
    pub fn next(&mut self, body: &mut FrameBody) -> Result<Option<Frame>> {
        if self.log.files.is_empty() {
            return Ok(None);
        }
        let later = self.log.files.iter().filter(|&&file| file > self.next.file);
        let starts = later.map(|&file| LogPosition { file, offset: 0, ..self.next });
        for position in [self.next].into_iter().chain(starts) {
            if let Some(frame) = self.read_frame(position, body)? {
                let (offset, lsn) = (position.offset + frame.header.frame_bytes(), position.lsn + 1);
                self.next = LogPosition { offset, lsn, ..position };
                self.unsynced.drain(..self.unsynced.partition_point(|it| it.lsn < frame.header.synced));
                self.unsynced.push_back(position);
                if position.offset / CACHED_BYTES != offset / CACHED_BYTES {
                    self.file(self.unsynced[0].file)?.file.uncache(self.unsynced[0].offset);
                }
                return Ok(Some(frame));
            }
        }
        self.check_is_end().map(|()| None)
    }

    /// Whether a mutation follows, by the headers alone. The writer may be running.
    pub fn finds_mutation(mut self) -> Result<bool> {
        for &file in &self.log.files {
            self.next.offset = if file == self.next.file { self.next.offset } else { 0 };
            self.next.file = file;
            while let Some(header) = self.read_header(self.next)? {
                if header.kind() == Some(FrameKind::Mutation) {
                    return Ok(true);
                }
                (self.next.offset, self.next.lsn) =
                    (self.next.offset + header.frame_bytes(), self.next.lsn + 1);
            }
        }
        Ok(false)
    }

    /// For a frame that `next` has given.
    pub fn read_again(&self, frame: &Frame, body: &mut FrameBody) -> Result<()> {
        let changed = || self.damaged(frame.position, "changed as it was read");
        self.read_frame(frame.position, body)?.map(drop).ok_or_else(changed)
    }

    pub fn damaged(&self, at: LogPosition, fault: impl std::fmt::Display) -> Error {
        let fault = format!("is damaged: the frame at byte {} {fault}", at.offset);
        self.files.damaged(&Numbered::Log(at.file).name(), fault)
    }

    fn file(&self, number: u32) -> Result<&OpenFile> {
        let missing = || self.files.damaged(&Numbered::Log(number).name(), "is missing");
        self.open.iter().find(|it| it.number == number).ok_or_else(missing)
    }

    /// Reads less only at the end of the file.
    fn read<'b>(&self, from: &OpenFile, offset: u64, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let filled = if offset < from.size { from.file.read_at(buffer, offset) } else { Ok(0) };
        let failed = |cause| self.files.failed("read", &Numbered::Log(from.number).name(), cause);
        Ok(&buffer[..filled.map_err(failed)?])
    }

    fn read_header(&self, at: LogPosition) -> Result<Option<Header>> {
        let header = Header::parse(self.read(self.file(at.file)?, at.offset, &mut [0; Header::BYTES])?);
        Ok(header.filter(|it| it.salt == self.log.salt && it.lsn == at.lsn))
    }

    fn read_frame(&self, position: LogPosition, body: &mut FrameBody) -> Result<Option<Frame>> {
        let (file, offset) = (self.file(position.file)?, position.offset);
        let header = self.read_header(position)?.filter(|it| offset + it.frame_bytes() <= file.size);
        let Some(header) = header else { return Ok(None) };
        let buffer = body.resize(header.body_bytes as usize)?;
        let len = buffer.len();
        let bytes = self.read(file, offset + Header::BYTES as u64, buffer)?;
        if bytes.len() < len || !header.matches(bytes) {
            return Ok(None);
        }
        let kind = header.kind().ok_or_else(|| self.damaged(position, "is of no known kind"))?;
        Ok(Some(Frame { kind, position, header }))
    }

    fn check_is_end(&self) -> Result<()> {
        let (mut has_later, mut was_synced) = (None, self.next.lsn == self.log.lsn);
        self.visit_later(|file, header| {
            has_later.get_or_insert(file);
            was_synced |= header.synced > self.next.lsn;
            !was_synced
        })?;
        let is_torn = match has_later {
            _ if was_synced => false,
            None => true,
            Some(_) => self.has_unwritten_sector()?,
        };
        if is_torn { Ok(()) } else { Err(self.damaged(self.next, "is cut short, or has the wrong checksum")) }
    }

    /// Gives `visit` each sound header after the bad frame, with its file, until it says to stop.
    pub(super) fn visit_later(&self, mut visit: impl FnMut(u32, Header) -> bool) -> Result<()> {
        let (mut buffer, salt) = (vec![0; SCAN_BYTES + Header::BYTES], self.log.salt.to_le_bytes());
        for file in self.open.iter().filter(|it| it.number >= self.next.file) {
            let start = if file.number == self.next.file { self.next.offset } else { 0 };
            for offset in (start..file.size).step_by(SCAN_BYTES) {
                let bytes = self.read(file, offset, &mut buffer)?;
                let places = (0..bytes.len().min(SCAN_BYTES)).step_by(ALIGNMENT).map(|at| &bytes[at..]);
                let headers = places.filter(|it| it.starts_with(&salt)).filter_map(Header::parse);
                if !headers.filter(|it| it.lsn > self.next.lsn).all(|it| visit(file.number, it)) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Whether the bad frame is zero from its start, or a sector's, to the end of that sector.
    fn has_unwritten_sector(&self) -> Result<bool> {
        let (file, mut offset) = (self.file(self.next.file)?, self.next.offset);
        let end = offset + self.read_header(self.next)?.map_or(Header::BYTES as u64, |it| it.frame_bytes());
        while offset < end.min(file.size) {
            let (buffer, len) = (&mut [0; SECTOR as usize], SECTOR - offset % SECTOR);
            if self.read(file, offset, &mut buffer[..len as usize])?.iter().all(|&byte| byte == 0) {
                return Ok(true);
            }
            offset += len;
        }
        Ok(end > file.size)
    }
}
