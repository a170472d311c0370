//! The real file system.

use std::fs::{self, TryLockError};
use std::io::{self, ErrorKind, IoSlice};
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use recore_common::random;
use rustix::fs::{
    Advice, AtFlags, CWD, Dir, FallocateFlags, FileType, Mode, OFlags, StatVfs, StatxFlags, fadvise,
    fallocate, fstatvfs, fsync, openat, renameat, statat, statx, unlinkat,
};
use rustix::io::{Errno, pwritev, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::{Disk, File, Lease, Lock, OpenMode, is_url};
use crate::util::{HUGE_PAGE, Mapping, PAGE};

/// A directory of the operating system's.
pub struct LocalDisk {
    path: PathBuf,
    /// A writer keeps to the directory that it locked. Were that moved or removed, another store might
    /// take its path, and must not be written to.
    pinned: OnceLock<OwnedFd>,
}

impl LocalDisk {
    /// A relative path is taken from the working directory as it is now. A URL stays one, to be refused.
    pub fn new(path: impl AsRef<Path>) -> Arc<Self> {
        let absolute = std::path::absolute(&path).ok().filter(|_| !is_url(&path));
        let path = absolute.unwrap_or_else(|| path.as_ref().into());
        Arc::new(Self { path, pinned: OnceLock::new() })
    }

    /// A directory, and the name as a path from there.
    fn locate(&self, name: &str) -> (BorrowedFd<'_>, PathBuf) {
        self.pinned.get().map_or_else(|| (CWD, self.path.join(name)), |pinned| (pinned.as_fd(), name.into()))
    }

    fn open_any(&self, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let (directory, path) = self.locate(name);
        Ok(retry_on_intr(|| openat(directory, &path, flags | OFlags::CLOEXEC, Mode::from(0o666)))?)
    }

    fn open_directory(&self) -> io::Result<OwnedFd> {
        self.open_any(".", OFlags::DIRECTORY)
    }

    /// No limit, if the file system does not say.
    fn bytes_of(&self, blocks: impl FnOnce(&StatVfs) -> u64) -> u64 {
        let found = self.open_directory().and_then(|directory| Ok(fstatvfs(directory)?));
        found.ok().filter(|it| it.f_blocks > 0).map_or(u64::MAX, |it| blocks(&it).saturating_mul(it.f_frsize))
    }

    /// Refuses a pipe or a device, which could block for ever.
    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<fs::File> {
        let (directory, path) = self.locate(name);
        let kind =
            statat(directory, &path, AtFlags::empty()).map(|found| FileType::from_raw_mode(found.st_mode));
        if kind.is_ok_and(|kind| kind != FileType::RegularFile) {
            return Err(io::Error::other("it is not a regular file"));
        }
        self.open_any(name, flags).map(Into::into)
    }

    fn open_direct(&self, name: &str, flags: OFlags) -> io::Result<Option<LocalFile>> {
        let file = match self.open_file(name, flags | OFlags::DIRECT) {
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => return Ok(None),
            opened => opened?,
        };
        let alignment = match statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
            Ok(found) if found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
                found.stx_dio_offset_align.max(found.stx_dio_mem_align) as usize
            }
            _ => PAGE,
        };
        Ok((2..=PAGE).contains(&alignment).then_some(LocalFile { file, alignment }))
    }
}

impl Disk for LocalDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn make(&self) -> io::Result<()> {
        let missing: Vec<_> = self.path.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(&self.path)?;
        for parent in missing.iter().filter_map(|path| path.parent()) {
            fs::File::open(parent)?.sync_all()?;
        }
        self.open_directory().map(|directory| _ = self.pinned.set(directory))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let entries = Dir::new(self.open_directory()?)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str, access: OpenMode) -> io::Result<Arc<dyn File>> {
        let (flags, direct) = match access {
            OpenMode::Read { direct } => (OFlags::RDONLY, direct),
            OpenMode::Create => (OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC, false),
            OpenMode::Amend { direct } => (OFlags::WRONLY, direct),
        };
        if direct && let Some(file) = self.open_direct(name, flags)? {
            return Ok(Arc::new(file));
        }
        Ok(Arc::new(LocalFile { file: self.open_file(name, flags)?, alignment: 1 }))
    }

    fn scratch(&self) -> io::Result<Arc<dyn File>> {
        let name = format!(".scratch-{:016x}", random());
        let file = self.open_file(&name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        self.remove(&name)?;
        Ok(Arc::new(LocalFile { file, alignment: 1 }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let ((directory, from), (_, to)) = (self.locate(from), self.locate(to));
        Ok(renameat(directory, from, directory, to)?)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let (directory, path) = self.locate(name);
        Ok(unlinkat(directory, path, AtFlags::empty())?)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(fsync(self.open_directory()?)?)
    }

    fn free_bytes(&self) -> u64 {
        self.bytes_of(|it| it.f_bavail)
    }

    fn total_bytes(&self) -> u64 {
        self.bytes_of(|it| it.f_blocks)
    }

    fn lock(&self, name: &str, lock: Lock) -> io::Result<Option<Lease>> {
        // NFS gives an exclusive lock only on a file that is open for writing.
        let file = self.open_file(name, if lock == Lock::Shared { OFlags::RDONLY } else { OFlags::RDWR })?;
        match if lock == Lock::Shared { file.try_lock_shared() } else { file.try_lock() } {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        if file.metadata()?.nlink() == 0 {
            return Err(ErrorKind::NotFound.into());
        }
        // A forked child would inherit the descriptor, and hold the lock after its parent had died. A
        // mapping keeps the lock just as well, and is not inherited.
        Ok(Some(match Mapping::holding(file.as_fd()) {
            Some(mapping) => Box::new(mapping),
            None => Box::new(file),
        }))
    }
}

struct LocalFile {
    file: fs::File,
    alignment: usize,
}

/// Past `ulimit -f` the kernel sends SIGXFSZ, which would end the process and lose its rows.
fn check_size_limit(size: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if size > limit => Err(Errno::FBIG.into()),
        _ => Ok(()),
    }
}

impl File for LocalFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        // A direct read that ends off the alignment has met the end, and could not go on from there.
        while filled < buffer.len() && filled.is_multiple_of(self.alignment) {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        check_size_limit(offset + bytes.len() as u64)?;
        self.file.write_all_at(bytes, offset)
    }

    fn write_vectored_at(&self, mut pieces: &mut [IoSlice], mut offset: u64) -> io::Result<()> {
        let end = offset + pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        check_size_limit(end)?;
        while offset < end {
            let written = retry_on_intr(|| pwritev(&self.file, pieces, offset))?;
            offset += NonZero::new(written).ok_or(ErrorKind::WriteZero)?.get() as u64;
            IoSlice::advance_slices(&mut pieces, written);
        }
        Ok(())
    }

    fn uncache(&self, end: u64) {
        // The last pages stay, since an append to one that had gone would have to read it.
        let whole = NonZero::new(end - end % HUGE_PAGE as u64);
        whole.inspect(|&len| _ = fadvise(&self.file, 0, Some(len), Advice::DontNeed));
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn allocate(&self, bytes: Range<u64>) -> io::Result<()> {
        check_size_limit(bytes.end)?;
        match fallocate(&self.file, FallocateFlags::empty(), bytes.start, bytes.end - bytes.start) {
            Err(Errno::OPNOTSUPP) => {
                bytes.step_by(PAGE).try_for_each(|offset| self.write_at(&[0; PAGE], offset))
            }
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
