//! The NVMe namespace under a file system, and read commands for it. No other command is ever made.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use io_uring::{opcode, squeue, types};
use recore_common::{Error, Result, error};
use rustix::fs::{fstat, fstatfs, major, minor};

/// Their extents are offsets on the one device that they are mounted from, and they overwrite in place.
const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;

const NVME_URING_CMD_IO: u32 = rustix::ioctl::opcode::read_write::<[u64; 9]>(b'N', 0x80);
const READ: u32 = 2;

/// The unit of a partition's start in sysfs.
const SECTOR: u64 = 512;

pub fn refused(why: impl std::fmt::Display) -> Error {
    error!(Unavailable, "io=\"nvme\" cannot be used here: {why}; leave that option out")
}

pub struct Namespace {
    /// Its character device, open only for reading.
    device: fs::File,
    id: u32,
    block_bytes: u64,
    max_read_bytes: usize,
    /// Of the file system's partition.
    start: u64,
}

impl Namespace {
    /// The one that holds the file.
    pub fn under(file: BorrowedFd) -> Result<Self> {
        if ![EXT4, XFS].contains(&(fstatfs(file).map_err(refused)?.f_type as u32)) {
            return Err(refused("the store is not on ext4 or XFS, so its files' blocks cannot be located"));
        }
        let number = fstat(file).map_err(refused)?.st_dev;
        let volume = fs::canonicalize(format!("/sys/dev/block/{}", in_sysfs(number)))
            .map_err(|cause| refused(format!("/sys does not show the store's disk ({cause})")))?;
        let (disk, start) = match attribute(&volume, "start") {
            Ok(sector) => (volume.parent().unwrap_or(&volume), sector * SECTOR),
            Err(_) => (&*volume, 0),
        };
        let name = disk.file_name().unwrap_or_default().to_string_lossy();
        let Some(generic) = name.strip_prefix("nvme").map(|numbers| format!("ng{numbers}")) else {
            return Err(refused(format!(
                "the store is on {name}, which is no NVMe namespace or partition of one"
            )));
        };
        // The drive would write each block's metadata too, for which no buffer has room.
        let too_old =
            |_| refused(format!("Linux says only from 6.8 on whether {name} has metadata in its blocks"));
        if attribute(disk, "metadata_bytes").map_err(too_old)? > 0 {
            return Err(refused(format!("{name} is formatted with metadata in each block")));
        }
        let device = fs::File::open(format!("/dev/{generic}"))
            .map_err(|cause| refused(format!("cannot open /dev/{generic} for reading ({cause})")))?;
        let (opened, listed) = (device.metadata().map_err(refused)?, Path::new("/sys/class/nvme-generic"));
        if !opened.file_type().is_char_device()
            || text(&listed.join(&generic), "dev")? != in_sysfs(opened.rdev())
        {
            return Err(refused(format!("/dev/{generic} is not the device of {name}")));
        }
        Ok(Self {
            device,
            id: attribute(disk, "nsid")? as u32,
            block_bytes: attribute(disk, "queue/logical_block_size")?,
            max_read_bytes: attribute(disk, "queue/max_hw_sectors_kb")? as usize * 1024,
            start,
        })
    }

    /// A command that reads `len` bytes at that offset of the partition, if one can. The ring's first buffer holds
    /// the target if it `is_fixed`.
    pub(super) fn read(
        &self,
        offset: u64,
        len: usize,
        target: *mut u8,
        is_fixed: bool,
    ) -> Option<squeue::Entry128> {
        let (offset, bytes) = (self.start + offset, len as u64);
        let is_whole = offset.is_multiple_of(self.block_bytes) && bytes.is_multiple_of(self.block_bytes);
        if !is_whole || !(1..=self.max_read_bytes).contains(&len) {
            return None;
        }
        // `struct nvme_uring_cmd`. The count of blocks is less one.
        let (mut words, block, address) =
            ([0; 20], offset / self.block_bytes, target.expose_provenance() as u64);
        words[..2].copy_from_slice(&[READ, self.id]);
        words[6..8].copy_from_slice(&[address as u32, (address >> 32) as u32]);
        words[9] = len as u32;
        words[10..13].copy_from_slice(&[
            block as u32,
            (block >> 32) as u32,
            (bytes / self.block_bytes - 1) as u32,
        ]);
        let command = opcode::UringCmd80::new(types::Fd(self.device.as_raw_fd()), NVME_URING_CMD_IO);
        Some(command.cmd(bytemuck::cast(words)).buf_index(is_fixed.then_some(0)).build())
    }
}

fn in_sysfs(device: u64) -> String {
    format!("{}:{}", major(device), minor(device))
}

fn text(folder: &Path, name: &str) -> Result<String> {
    let path = folder.join(name);
    let text = fs::read_to_string(&path)
        .map_err(|cause| refused(format!("cannot read {} ({cause})", path.display())));
    Ok(text?.trim().into())
}

fn attribute(folder: &Path, name: &str) -> Result<u64> {
    text(folder, name)?.parse().map_err(refused)
}
