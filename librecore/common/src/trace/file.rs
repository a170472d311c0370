//! A trace's file, which processes that overlap in time share.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, fcntl_setfl};
use serde_json::Value;

use super::format::Line;

/// So that a trace that was left on does not fill the disk.
const MAX_BYTES: usize = 4 << 30;
const LOCK_TRIES: usize = 100;

/// Its shared lock tells later processes to append to it.
pub struct TraceFile {
    file: File,
    written: usize,
}

impl TraceFile {
    /// Truncates it, unless another process has it open.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe that no one reads would otherwise wait for ever.
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let trace = Self { file: rustix::fs::open(path, flags, Mode::from(0o666))?.into(), written: 0 };
        fcntl_setfl(&trace.file, OFlags::APPEND)?;
        if !trace.file.metadata()?.is_file() {
            return Ok(trace);
        }
        let (is_only_user, mut first) = (trace.file.try_lock().is_ok(), Vec::new());
        BufReader::new(File::open(path)?.take(4096)).read_until(b'\n', &mut first)?;
        if !first.is_empty()
            && !serde_json::from_slice(&first).is_ok_and(|line: Value| line["kind"] == "process")
        {
            return Err(io::Error::other("it exists and is not a trace"));
        }
        if is_only_user {
            trace.file.set_len(0)?;
        }
        for _ in 0..LOCK_TRIES {
            match trace.file.try_lock_shared() {
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
                // Where there are no locks, every process appends to the file.
                _ => return Ok(trace),
            }
        }
        Err(io::Error::other("something else has it locked"))
    }

    /// One write of whole lines, so that those of other processes come only between them.
    pub fn append(&mut self, lines: impl IntoIterator<Item = Line>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, &line)?;
            bytes.push(b'\n');
        }
        self.written += bytes.len();
        if self.written > MAX_BYTES {
            return Err(io::Error::other("it has reached 4 GiB"));
        }
        self.file.write_all(&bytes)
    }
}

impl Drop for TraceFile {
    /// A forked child's copy of it would keep the lock.
    fn drop(&mut self) {
        _ = self.file.unlock();
    }
}
