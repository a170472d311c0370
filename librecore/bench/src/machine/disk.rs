//! A disk, past the kernel's cache, through the engine's own files and reads.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use recore_common::{Error, Result, Status, bail, error, random, require};
use recore_engine::{AlignedBuffer, Disk, File, LocalDisk, OpenMode, ReadRequest, Reads, mix};
use rustix::fs::{FallocateFlags, fallocate, statfs, statvfs};
use rustix::io::Errno;

use crate::case::{Case, Column, Unit, size_name};
use crate::plan::Plan;
use crate::timing::{bandwidth, together};

const COLUMNS: &[Column] = &[("iops", Unit::Operations), ("bandwidth", Unit::Bandwidth)];

const FILE_BYTES: usize = 1 << 30;
/// Sequential work is in blocks of this size, so many at once.
const BLOCK: usize = 1 << 20;
const DEPTH: usize = 8;
const TMPFS_MAGIC: u32 = 0x0102_1994;

/// The file that the cases share.
struct Target {
    file: Arc<dyn File>,
    blocks: usize,
    /// How long it took to write, unless it is the user's.
    written_in: Option<Duration>,
}

type Measure = fn(&Target, &Plan, usize) -> Result<(usize, Duration)>;

pub fn cases(plan: &Plan) -> Result<Vec<Case<'_>>> {
    if let Some(path) = &plan.disk {
        let found = fs::metadata(path).map_err(|cause| failed(path, cause))?;
        let is_usable = found.is_dir() || found.is_file() && found.len() >= BLOCK as u64;
        require!(is_usable, "{} must be a directory, or a file of at least 1 MiB", path.display());
    }
    let target = Rc::new(RefCell::new(None));
    let case = |(kind, bytes, measure): (&'static str, usize, Measure)| {
        let target = target.clone();
        Case::new(format!("disk/{kind}_{}", size_name(bytes)), COLUMNS, move |_| {
            let mut target = target.borrow_mut();
            // Each round of writes makes the file anew, once the last has given its space back.
            target.take_if(|_| kind == "write");
            let target = target.get_or_insert_with(|| Target::open(plan)).as_ref().map_err(Error::clone)?;
            let (count, time) = measure(target, plan, bytes)?;
            Ok(vec![count as f64 / time.as_secs_f64(), bandwidth(count * bytes, time.as_secs_f64())])
        })
    };
    let all: [(_, _, Measure); 4] = [
        ("write", BLOCK, Target::writes),
        ("read", BLOCK, Target::sequential_reads),
        ("random", 4096, Target::random_reads),
        ("random", 512, Target::random_reads),
    ];
    Ok(all.map(case).into())
}

/// A look at a disk that takes under a second.
pub struct DiskProbe {
    pub reads_a_second: f64,
    /// In bytes.
    pub written_a_second: f64,
}

impl DiskProbe {
    pub fn run(directory: &Path) -> Result<Self> {
        let (disk, seconds) = (Some(directory.into()), Duration::from_millis(200));
        let plan = Plan { disk, seconds, size: Some(64 * BLOCK), rounds: 1, ..Plan::default() };
        let (target, rate) =
            (Target::open(&plan)?, |(count, time): (usize, Duration)| count as f64 / time.as_secs_f64());
        Ok(Self {
            reads_a_second: rate(target.random_reads(&plan, 4096)?),
            written_a_second: rate(target.writes(&plan, BLOCK)?) * BLOCK as f64,
        })
    }
}

impl Target {
    fn open(plan: &Plan) -> Result<Self> {
        let path = plan.disk.as_ref().ok_or_else(|| error!(Unavailable, "name a directory with --disk"))?;
        if statfs(path).is_ok_and(|found| found.f_type as u32 == TMPFS_MAGIC) {
            bail!(Unavailable, "{} is in memory, not on a disk", path.display());
        }
        if path.is_dir() { Self::create(plan, path) } else { Self::existing(path) }
    }

    fn existing(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = LocalDisk::new(Path::new(".").join(path).with_file_name(""))
            .open(&name, OpenMode::Read { direct: true });
        let file = direct(path, file)?;
        let bytes = file.size().map_err(|cause| failed(path, cause))?;
        Ok(Self { file, blocks: bytes as usize / BLOCK, written_in: None })
    }

    fn create(plan: &Plan, path: &Path) -> Result<Self> {
        let (disk, name) = (LocalDisk::new(path), format!("recore-bench-{:016x}", random()));
        let (blocks, failed) = (plan.size.unwrap_or(FILE_BYTES).div_ceil(BLOCK), |cause| failed(path, cause));
        // Others' writes would fail if it filled the disk. Some network file systems report no size at all.
        let room =
            statvfs(path).ok().filter(|it| it.f_blocks > 0).map(|it| it.f_bavail.saturating_mul(it.f_frsize));
        let fits = room.is_none_or(|room| (blocks * BLOCK) as u64 <= room / 2);
        require!(fits, "{blocks} MiB is over half of the free space in {}; lower --size", path.display());

        disk.open(&name, OpenMode::Create).map_err(failed)?;
        let [writer, file] = [OpenMode::Amend { direct: true }, OpenMode::Read { direct: true }]
            .map(|access| disk.open(&name, access));
        // With no name, it goes even if the process is killed.
        disk.remove(&name).map_err(failed)?;
        let (writer, file) = (direct(path, writer)?, direct(path, file)?);
        // Writes that make a file longer take turns.
        match fallocate(
            writer.descriptor().expect("it is local"),
            FallocateFlags::empty(),
            0,
            (blocks * BLOCK) as u64,
        ) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(cause) => return Err(failed(cause.into())),
        }
        let write = |block: usize, bytes: &mut [u8]| {
            // No two pages are equal, in case the disk stores such pages once.
            bytes.chunks_mut(4096).for_each(|page| page[..8].copy_from_slice(&(block as u64).to_le_bytes()));
            writer.write_at(bytes, (block * BLOCK) as u64)
        };
        let (_, time) = in_order(|block| block >= blocks || plan.check_going().is_err(), write)?;
        let begun = Instant::now();
        writer.sync().map_err(failed)?;
        Ok(Self { file, blocks, written_in: Some(time + begun.elapsed()) })
    }

    fn writes(&self, _: &Plan, _: usize) -> Result<(usize, Duration)> {
        let time =
            self.written_in.ok_or_else(|| error!(Unavailable, "a file that --disk names is only read"))?;
        Ok((self.blocks, time))
    }

    fn sequential_reads(&self, plan: &Plan, _: usize) -> Result<(usize, Duration)> {
        let is_over = plan.timer(1);
        let read = |block, bytes: &mut [u8]| {
            self.file.read_at(bytes, (block % self.blocks * BLOCK) as u64).map(drop)
        };
        in_order(|block| block >= DEPTH && is_over(), read)
    }

    fn random_reads(&self, plan: &Plan, len: usize) -> Result<(usize, Duration)> {
        if len < self.file.alignment() {
            bail!(Unavailable, "direct reads here are of at least {} bytes", self.file.alignment());
        }
        let (reads, seed, places) = (Reads::default(), random(), (self.blocks * BLOCK / len) as u64);
        reads.probe();
        let (begun, is_over) = (Instant::now(), plan.timer(1));
        let (mut count, mut ended) = (0, begun);
        let request = |number: usize| {
            Ok(ReadRequest {
                file: self.file.clone(),
                offset: mix(seed ^ number as u64) % places * len as u64,
                len,
            })
        };
        // One endless run keeps the queue full, and only an error ends it.
        let done = |_, read: io::Result<&[u8]>| {
            read.map_err(|cause| error!(Disk, "a read failed: {cause}"))?;
            (count, ended) = (count + 1, Instant::now());
            if is_over() { Err(error!(Pending, "the time is up")) } else { Ok(()) }
        };
        match reads.run(isize::MAX as usize, len, request, || (), done) {
            Ok(()) | Err(Error { status: Status::Pending, .. }) => Ok((count, ended - begun)),
            Err(cause) => Err(cause),
        }
    }
}

/// Works on blocks 0, 1, 2 and so on, `DEPTH` at a time. Gives how many it did, and how long they took.
fn in_order(
    is_past_end: impl Fn(usize) -> bool + Sync,
    work: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
) -> Result<(usize, Duration)> {
    // Apart, they are on small pages, as fio's are. A device takes huge ones in fewer pieces.
    let mut buffers = (0..DEPTH).map(|_| AlignedBuffer::new(BLOCK)).collect::<Result<Vec<_>>>()?;
    buffers.iter_mut().for_each(|buffer| SmallRng::seed_from_u64(random()).fill_bytes(buffer.bytes()));
    let (next, begun) = (AtomicUsize::new(0), Instant::now());
    let counts = together(buffers.iter_mut().map(AlignedBuffer::bytes), |bytes| {
        let blocks =
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&block| !is_past_end(block));
        let count: io::Result<usize> = blocks.map(|block| work(block, bytes).map(|()| 1)).sum();
        count.map_err(|cause| error!(Disk, "the disk failed: {cause}"))
    })?;
    Ok((counts.iter().sum(), begun.elapsed()))
}

/// The engine falls back on the kernel's cache, whose speed is not the disk's.
fn direct(path: &Path, opened: io::Result<Arc<dyn File>>) -> Result<Arc<dyn File>> {
    match opened.map_err(|cause| failed(path, cause))? {
        file if file.alignment() > 1 => Ok(file),
        _ => Err(error!(Unavailable, "the file system of {} has no direct I/O", path.display())),
    }
}

fn failed(path: &Path, cause: io::Error) -> Error {
    error!(Disk, "cannot use {}: {cause}", path.display())
}
