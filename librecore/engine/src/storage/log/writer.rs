//! Appending to the log, and syncing it for many writers at once.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Error, Result};

use super::frame::{FrameKind, Header, padding};
use crate::storage::{File, Files, LogPosition, Numbered, OpenMode, SpaceUse};

/// A file grows by a quarter at a time, within these limits.
const GROWTH: Range<u64> = 128 << 10..64 << 20;

#[derive(Clone)]
pub struct LogFile {
    pub number: u32,
    file: Arc<dyn File>,
}

impl LogFile {
    /// The caller is changing the catalog, so nothing takes the file for garbage before that lists it.
    pub fn create(files: &Files) -> Result<Self> {
        Self::open(files, files.take_number()?, OpenMode::Create)
    }

    pub(super) fn open(files: &Files, number: u32, mode: OpenMode) -> Result<Self> {
        let name = Numbered::Log(number).name();
        let file = files.disk.open(&name, mode).map_err(|cause| files.failed("write", &name, cause))?;
        Ok(Self { number, file })
    }

    fn failed(&self, files: &Files, verb: &str, cause: io::Error) -> Error {
        files.failed(verb, &Numbered::Log(self.number).name(), cause)
    }
}

pub struct LogWriter {
    files: Arc<Files>,
    salt: u32,
    tail: Mutex<Tail>,
    /// Held during a sync. Those who wait for it are then all served by the next.
    syncing: Mutex<()>,
}

struct Tail {
    file: LogFile,
    /// In that file: where the next frame goes, and where its space ends.
    end: u64,
    allocated: u64,
    /// The space after `end` that a transaction counts on.
    reserved: u64,
    next_lsn: u64,
    /// Listed in the catalog, and still empty.
    spare: Option<LogFile>,
    /// The files before `file` that have unsynced frames.
    earlier: Vec<LogFile>,
    /// The frames before this LSN are synced, and a frame's header says so of those before `noted`.
    synced: u64,
    noted: u64,
    /// When the oldest unsynced frame was written, or a little earlier.
    unsynced_since: Option<Instant>,
    written_bytes: u64,
    /// After a failed write or sync the file may have a gap, so nothing is appended again.
    failure: Option<Error>,
}

impl LogWriter {
    /// The file is `at.offset` bytes long, and synced.
    pub fn new(files: Arc<Files>, salt: u32, file: LogFile, at: LogPosition) -> Self {
        let tail = Tail {
            file,
            end: at.offset,
            allocated: at.offset,
            reserved: 0,
            next_lsn: at.lsn,
            spare: None,
            earlier: Vec::new(),
            synced: at.lsn,
            noted: 0,
            unsynced_since: None,
            written_bytes: 0,
            failure: None,
        };
        Self { files, salt, tail: tail.into(), syncing: Mutex::default() }
    }

    /// Goes on after these frames, in the last of the files.
    pub fn resume(
        files: Arc<Files>,
        salt: u32,
        numbers: &[u32],
        unsynced: Range<LogPosition>,
    ) -> Result<Self> {
        let (Range { start, end }, mut last) = (unsynced, None);
        for &number in numbers.iter().filter(|&&it| it >= start.file) {
            let open = |mode| LogFile::open(&files, number, mode);
            let (from, to) =
                (open(OpenMode::Read { direct: false })?, open(OpenMode::Amend { direct: false })?);
            // If the last writer's sync failed, the kernel has given up on these bytes, though it still has them.
            let rewrite = |buffer: &mut [u8]| {
                if number == end.file {
                    to.file.truncate(end.offset)?;
                }
                let first = if number == start.file { start.offset } else { 0 };
                for offset in (first..to.file.size()?).step_by(buffer.len()) {
                    let filled = from.file.read_at(buffer, offset)?;
                    to.file.write_at(&buffer[..filled], offset)?;
                }
                to.file.sync()
            };
            files.with_buffer(|buffer| rewrite(buffer).map_err(|cause| to.failed(&files, "sync", cause)))?;
            last = Some(to);
        }
        Ok(Self::new(files, salt, last.expect("the end is in a file"), end))
    }

    fn tail(&self) -> MutexGuard<'_, Tail> {
        self.tail.lock().unwrap()
    }

    pub fn end(&self) -> LogPosition {
        let tail = self.tail();
        LogPosition { file: tail.file.number, offset: tail.end, lsn: tail.next_lsn }
    }

    /// By this writer.
    pub fn written_bytes(&self) -> u64 {
        self.tail().written_bytes
    }

    pub fn check(&self) -> Result<()> {
        self.tail().failure.clone().map_or(Ok(()), Err)
    }

    pub fn unsynced_time(&self) -> Duration {
        self.tail().unsynced_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Takes space for a transaction's next frames, in place of any that it had. With `borrows`, the space may come
    /// from that share of the store's reserve.
    pub fn reserve(&self, bytes: u64, borrows: Option<SpaceUse>) -> Result<()> {
        let mut tail = self.tail();
        self.allocate(&mut tail, bytes, borrows).map(|()| tail.reserved = bytes)
    }

    pub fn release(&self) {
        self.tail().reserved = 0;
    }

    fn allocate(&self, tail: &mut Tail, bytes: u64, borrows: Option<SpaceUse>) -> Result<()> {
        tail.failure.clone().map_or(Ok(()), Err)?;
        let (from, needed, reserve) = (tail.allocated, tail.end + bytes, self.files.reserve());
        if needed <= from {
            return Ok(());
        }
        let grow = |to: u64, purpose| {
            let _permit = reserve.permit(purpose, 0, to - from)?;
            tail.file.file.allocate(from..to).map(|()| to).inspect_err(|_| _ = tail.file.file.truncate(from))
        };
        // Little of a disk that is nearly full, since a save needs it too.
        let ahead = (from / 4).clamp(GROWTH.start, GROWTH.end).min(self.files.disk.free_bytes() / 64);
        let grown = grow(needed + ahead, SpaceUse::Log).or_else(|_| match borrows {
            Some(purpose) => reserve.retry(purpose, needed - from, || grow(needed, purpose)),
            None => grow(needed, SpaceUse::Log),
        });
        tail.allocated = grown.map_err(|cause| tail.file.failed(&self.files, "write", cause))?;
        Ok(())
    }

    /// Into space that `reserve` has taken. Returns the LSN after the frame.
    pub fn append_reserved(&self, kind: FrameKind, body: &[&[u8]]) -> Result<u64> {
        let (header, mut tail) = (Header::new(kind, body), self.tail());
        tail.reserved = tail.reserved.saturating_sub(header.frame_bytes());
        self.write(&mut tail, header, body)
    }

    /// A lack of space refuses it, and harms nothing.
    pub fn append(&self, kind: FrameKind, body: &[&[u8]], borrows: Option<SpaceUse>) -> Result<u64> {
        let (header, mut tail) = (Header::new(kind, body), self.tail());
        let bytes = tail.reserved + header.frame_bytes();
        self.allocate(&mut tail, bytes, borrows)?;
        self.write(&mut tail, header, body)
    }

    fn write(&self, tail: &mut Tail, header: Header, body: &[&[u8]]) -> Result<u64> {
        tail.failure.clone().map_or(Ok(()), Err)?;
        let header = header.placed(self.salt, tail.next_lsn, tail.synced);
        let pieces = [&[bytemuck::bytes_of(&header)], body, &[padding(header.body_bytes as usize)]];
        let mut pieces = Vec::from_iter(pieces.into_iter().flatten().map(|piece| IoSlice::new(piece)));
        if let Err(cause) = tail.file.file.write_vectored_at(&mut pieces, tail.end) {
            return Err(tail.failure.insert(tail.file.failed(&self.files, "write", cause)).clone());
        }
        (tail.end, tail.next_lsn) = (tail.end + header.frame_bytes(), tail.next_lsn + 1);
        tail.allocated = tail.allocated.max(tail.end);
        tail.written_bytes += header.frame_bytes();
        if header.kind() == Some(FrameKind::Synced) {
            tail.noted = tail.next_lsn;
        } else {
            tail.unsynced_since.get_or_insert_with(Instant::now);
        }
        Ok(tail.next_lsn)
    }

    /// Returns once the frames before that LSN are synced.
    pub fn sync_before(&self, lsn: u64) -> Result<()> {
        let (_syncing, mut tail) = (self.syncing.lock().unwrap(), self.tail());
        if tail.synced >= lsn {
            return Ok(());
        }
        tail.failure.clone().map_or(Ok(()), Err)?;
        let (earlier, last) = (std::mem::take(&mut tail.earlier), tail.file.clone());
        let (next_lsn, end, began) = (tail.next_lsn, tail.end, Instant::now());
        drop(tail);
        for it in earlier.iter().chain([&last]) {
            if let Err(cause) = it.file.sync() {
                return Err(self.tail().failure.insert(it.failed(&self.files, "sync", cause)).clone());
            }
        }
        let mut tail = self.tail();
        (tail.synced, tail.unsynced_since) = (next_lsn, (tail.next_lsn > next_lsn).then_some(began));
        drop(tail);
        last.file.uncache(end);
        Ok(())
    }

    /// Syncs any new frames. Once none follow, it writes one that says so, by which a reader knows that damage to
    /// them is no torn write.
    pub fn sync(&self) -> Result<()> {
        let tail = self.tail();
        let (is_idle, next_lsn, noted) = (tail.unsynced_since.is_none(), tail.next_lsn, tail.noted);
        drop(tail);
        if is_idle && noted < next_lsn {
            _ = self.append(FrameKind::Synced, &[], None);
        }
        if is_idle { self.check() } else { self.sync_before(next_lsn) }
    }

    pub fn has_spare(&self) -> bool {
        self.tail().spare.is_some()
    }

    pub fn set_spare(&self, spare: LogFile) {
        self.tail().spare = Some(spare);
    }

    /// Goes on in the spare file, if there is one. No transaction is open.
    pub fn rotate(&self) {
        let tail = &mut *self.tail();
        let Some(spare) = tail.spare.take() else { return };
        tail.earlier.push(std::mem::replace(&mut tail.file, spare));
        (tail.end, tail.allocated) = (0, 0);
    }
}
