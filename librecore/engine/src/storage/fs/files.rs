//! The numbered files of a directory: their names, their errors, and which are in use.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use recore_common::{Error, Result, error};
use serde::Serialize;

use super::dax::is_dax;
use super::passthrough::passthrough_under;
use super::{Disk, Lock, OpenMode, Reads, Reserve};
use crate::util::{AlignedBuffer, PAGE};

/// The bytes of one sequential read or write.
pub const BUFFER_BYTES: usize = 2 << 20;
const KEPT_BUFFERS: usize = 4;

pub const LOCK_FILE: &str = "lock";
/// A store with a log has it. Followers hold a shared lock on it.
pub const FOLLOWERS_FILE: &str = "followers";
const REPORT: &str = ".damaged";

/// Callers list a batch's records, which for narrow ones would take more than the buffer.
const MAX_BATCH: usize = 16 * 1024;

/// How many records to take at once: they fit in one buffer, wherever in a page they start.
pub fn batch_records(record_bytes: usize) -> usize {
    ((BUFFER_BYTES - 2 * PAGE) / record_bytes).min(MAX_BATCH)
}

/// A segment's number and salt.
pub type SegmentId = (u32, u32);

/// A file named by a number, which no other file of the store has had or will have in a checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbered {
    Segment(u32),
    Manifest(u32),
    Log(u32),
}

impl Numbered {
    pub fn parse(name: &str) -> Option<Self> {
        let number = name.split_once('.')?.0.parse().ok()?;
        [Self::Segment(number), Self::Manifest(number), Self::Log(number)]
            .into_iter()
            .find(|file| file.name() == name)
    }

    pub fn name(self) -> String {
        match self {
            Self::Segment(number) => format!("{number:08}.segment"),
            Self::Manifest(number) => format!("{number:08}.manifest"),
            Self::Log(number) => format!("{number:08}.log"),
        }
    }

    pub fn number(self) -> u32 {
        let (Self::Segment(number) | Self::Manifest(number) | Self::Log(number)) = self;
        number
    }
}

/// How a store reaches its disk.
#[derive(Clone, Debug, Serialize)]
pub struct IoStats {
    /// How cold rows are read: "file", "nvme" or "dax".
    pub io: &'static str,
    /// One sentence for each faster way that the system has refused.
    pub fallbacks: Vec<String>,
    /// Bytes of segments written since the store was opened.
    pub written_bytes: u64,
}

/// A way to read records that goes round the file system. Only a checksum says that it has found the right bytes.
pub enum Bypass {
    Dax,
    Nvme(Reads),
}

pub struct Files {
    pub(in crate::storage) disk: Arc<dyn Disk>,
    pub(in crate::storage) reads: Reads,
    pub(in crate::storage) bypass: OnceLock<Bypass>,
    pub(in crate::storage) reserve: Reserve,
    /// Whether this process has the writer's lock.
    pub(in crate::storage) is_writer: AtomicBool,
    /// Whether bytes after the end of a catalog or a manifest are ignored.
    pub(in crate::storage) is_salvaging: AtomicBool,
    /// The files that were read with a flipped bit, which their checksums have corrected.
    pub(in crate::storage) corrected: Mutex<BTreeSet<String>>,
    /// The segments that the disk has failed on.
    poisoned: Mutex<BTreeSet<SegmentId>>,
    pub(in crate::storage) written_bytes: AtomicU64,
    /// Whether some file may have become obsolete.
    pub(in crate::storage) may_have_garbage: AtomicBool,
    next_number: AtomicU64,
    most_segment_bytes: OnceLock<u64>,
    /// For each segment in use: how many `Segment`s stand for it, and its bytes.
    segments: Mutex<HashMap<SegmentId, (usize, u64)>>,
    buffers: Mutex<Vec<AlignedBuffer>>,
}

impl Files {
    pub fn new(disk: Arc<dyn Disk>) -> Arc<Self> {
        Arc::new(Self {
            reserve: Reserve::new(disk.clone()),
            disk,
            is_writer: false.into(),
            is_salvaging: false.into(),
            corrected: Mutex::default(),
            poisoned: Mutex::default(),
            reads: Reads::default(),
            bypass: OnceLock::new(),
            written_bytes: AtomicU64::new(0),
            may_have_garbage: false.into(),
            next_number: AtomicU64::new(1),
            most_segment_bytes: OnceLock::new(),
            segments: Mutex::default(),
            buffers: Mutex::default(),
        })
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub fn reads(&self) -> &Reads {
        &self.reads
    }

    pub fn reserve(&self) -> &Reserve {
        &self.reserve
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    /// The size at which a table of this many bytes ends a segment: small enough to reclaim a little space
    /// at a time, and large enough to need few files.
    pub fn segment_bytes(&self, table_bytes: u64) -> u64 {
        // On a tiny disk, the room to compact one must not be much of it.
        let most =
            *self.most_segment_bytes.get_or_init(|| (self.disk.total_bytes() / 128).clamp(32 << 10, 1 << 30));
        (table_bytes / 32).max(1 << 20).min(most)
    }

    /// The most records to append at once, so that a segment ends near that size.
    pub fn batch_records(&self, record_bytes: usize, table_bytes: u64) -> usize {
        batch_records(record_bytes).min((self.segment_bytes(table_bytes) as usize / record_bytes).max(1))
    }

    pub fn next_number(&self) -> u64 {
        self.next_number.load(Relaxed)
    }

    pub fn skip_to(&self, number: u64) {
        self.next_number.fetch_max(number, Relaxed);
    }

    pub fn take_number(&self) -> Result<u32> {
        u32::try_from(self.next_number.fetch_add(1, Relaxed)).map_err(|_| {
            error!(
                Disk,
                "{} has used all its file numbers; copy its checkpoint out",
                self.disk.path().display()
            )
        })
    }

    /// Keeps a segment's file from being removed, until as many calls of `release`.
    pub fn retain(&self, id: SegmentId) {
        self.segments.lock().unwrap().entry(id).or_default().0 += 1;
    }

    pub fn release(&self, id: SegmentId) {
        let mut segments = self.segments.lock().unwrap();
        segments.entry(id).and_modify(|(users, _)| *users -= 1);
        if segments[&id].0 == 0 {
            segments.remove(&id);
        }
        self.may_have_garbage.store(true, Relaxed);
    }

    pub fn set_size(&self, id: SegmentId, bytes: u64) {
        self.segments.lock().unwrap().entry(id).and_modify(|(_, size)| *size = bytes);
    }

    /// Their sizes, by number.
    pub fn segments_in_use(&self) -> HashMap<u32, u64> {
        self.segments.lock().unwrap().iter().map(|(id, (_, bytes))| (id.0, *bytes)).collect()
    }

    pub fn poison(&self, id: SegmentId) {
        self.poisoned.lock().unwrap().insert(id);
    }

    pub fn is_poisoned(&self, id: SegmentId) -> bool {
        self.poisoned.lock().unwrap().contains(&id)
    }

    /// None if the directory is missing.
    pub fn names(&self) -> Result<Vec<String>> {
        match self.disk.list() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|cause| self.failed("list", "", cause)),
        }
    }

    pub fn numbered(&self) -> Result<Vec<Numbered>> {
        Ok(self.names()?.iter().filter_map(|name| Numbered::parse(name)).collect())
    }

    /// Tells a writer in another process, if there is one, that a segment is damaged.
    pub fn report(&self, segment: u32) {
        if matches!(self.disk.lock(LOCK_FILE, Lock::Shared), Ok(None)) {
            _ = self.disk.open(&(Numbered::Segment(segment).name() + REPORT), OpenMode::Create);
        }
    }

    /// For the writer: poisons the segments that have been reported.
    pub fn take_reports(&self) {
        for name in self.names().unwrap_or_default() {
            if let Some(Numbered::Segment(number)) = name.strip_suffix(REPORT).and_then(Numbered::parse) {
                let segments = self.segments.lock().unwrap();
                self.poisoned.lock().unwrap().extend(segments.keys().filter(|id| id.0 == number));
                _ = self.disk.remove(&name);
            }
        }
    }

    /// Whether the last write of rows, or a later one, found no space.
    pub fn is_disk_full(&self) -> bool {
        self.reserve.is_disk_full.load(Relaxed)
    }

    /// Lends `BUFFER_BYTES`, aligned for direct reads and writes.
    pub fn with_buffer<R>(&self, body: impl FnOnce(&mut [u8]) -> Result<R>) -> Result<R> {
        let kept = self.buffers.lock().unwrap().pop();
        let mut buffer = kept.map_or_else(|| AlignedBuffer::new(BUFFER_BYTES), Ok)?;
        let result = body(buffer.bytes());
        let mut kept = self.buffers.lock().unwrap();
        if kept.len() < KEPT_BUFFERS {
            kept.push(buffer);
        }
        result
    }

    /// Finds out now, on a file that exists, which of the fast ways to read the system allows.
    pub fn probe(&self, name: &str, needs_nvme: bool) -> Result<()> {
        self.reads.probe();
        let file = match self.disk.open(name, OpenMode::Read { direct: true }) {
            Err(_) if !needs_nvme => return Ok(()),
            opened => opened.map_err(|cause| self.failed("read", name, cause))?,
        };
        if needs_nvme {
            _ = self.bypass.set(Bypass::Nvme(passthrough_under(file)?));
        } else if file.descriptor().is_some_and(is_dax) {
            _ = self.bypass.set(Bypass::Dax);
        } else if file.alignment() == 1 {
            self.reads
                .note("the file system refuses O_DIRECT, so rows pass through the kernel's cache".into());
        }
        Ok(())
    }

    pub fn stats(&self) -> IoStats {
        let (io, more) = match self.bypass.get() {
            None => ("file", Vec::new()),
            Some(Bypass::Dax) => ("dax", Vec::new()),
            Some(Bypass::Nvme(passthrough)) => ("nvme", passthrough.fallbacks()),
        };
        let fallbacks = BTreeSet::from_iter(self.reads.fallbacks().into_iter().chain(more));
        IoStats { io, fallbacks: fallbacks.into_iter().collect(), written_bytes: self.written_bytes() }
    }

    /// The bytes of all segments, manifests and logs.
    pub fn disk_bytes(&self) -> u64 {
        let size = |name: &String| self.disk.open(name, OpenMode::Read { direct: false })?.size();
        self.numbered().unwrap_or_default().iter().filter_map(|file| size(&file.name()).ok()).sum()
    }

    pub fn damaged(&self, name: &str, fault: impl Display) -> Error {
        let path = self.disk.path().join(name);
        error!(Damaged, "{} {fault}; `recore repair` recovers every intact row", path.display())
    }

    /// `verb` is what could not be done to the file, or with an empty name, to the directory.
    pub fn failed(&self, verb: &str, name: &str, cause: io::Error) -> Error {
        let (path, cause) = match cause.downcast() {
            Ok(remote) => return remote,
            Err(cause) => (self.disk.path().join(name), cause),
        };
        match cause.kind() {
            ErrorKind::NotFound if verb == "read" => self.damaged(name, "is missing"),
            ErrorKind::FileTooLarge => {
                error!(Disk, "cannot {verb} {}: {cause}; raise `ulimit -f` and try again", path.display())
            }
            // The kernel's own words for it, "No data available", mislead.
            _ if cause.raw_os_error() == Some(libc::ENODATA) => {
                error!(Disk, "cannot {verb} {}: the disk reports a media error", path.display())
            }
            _ if is_full(&cause) => {
                self.reserve.is_disk_full.store(true, Relaxed);
                error!(Disk, "cannot {verb} {}: {cause}; free some space and try again", path.display())
            }
            _ => error!(Disk, "cannot {verb} {}: {cause}", path.display()),
        }
    }

    pub fn write_synced(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let write = || {
            let file = self.disk.open(name, OpenMode::Create)?;
            file.write_at(bytes, 0).and_then(|()| file.sync())
        };
        write().map_err(|cause| {
            _ = self.disk.remove(name);
            self.failed("write", name, cause)
        })
    }

    pub fn sync(&self) -> Result<()> {
        self.disk.sync().map_err(|cause| self.failed("sync", "", cause))
    }
}

/// A write refused for lack of space has harmed none of the file's earlier bytes.
pub fn is_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
}
