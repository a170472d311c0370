//! An io_uring, with the buffer that the kernel reads into.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::{IoUring, Probe, Submitter, cqueue, opcode, squeue, types};
use recore_common::Result;

use super::ReadRequest;
use super::nvme::Namespace;
use crate::util::AlignedBuffer;

const DEPTH: usize = 128;
/// Room for `DEPTH` reads of up to a page, or for one of the widest record.
const BUFFER_BYTES: usize = 1 << 20;

/// The most files that are open only for the sake of reads in flight.
const BORROWED_FILES: usize = 16;

enum Uring {
    Plain(IoUring),
    /// NVMe's commands need longer entries.
    Nvme(IoUring<squeue::Entry128, cqueue::Entry32>, Arc<Namespace>),
}

impl Uring {
    fn build<S: squeue::EntryMarker, C: cqueue::EntryMarker>() -> io::Result<IoUring<S, C>> {
        // Since Linux 5.19, completions need not interrupt the thread.
        let quiet = IoUring::builder().dontfork().setup_coop_taskrun().build(DEPTH as u32);
        quiet.or_else(|_| IoUring::builder().dontfork().build(DEPTH as u32))
    }

    fn submitter(&self) -> Submitter<'_> {
        match self {
            Self::Plain(uring) => uring.submitter(),
            Self::Nvme(uring, _) => uring.submitter(),
        }
    }

    /// The cell and the result of a read that has ended.
    fn complete(&mut self) -> Option<(usize, i32)> {
        match self {
            Self::Plain(uring) => uring.completion().next().map(|it| (it.user_data() as usize, it.result())),
            Self::Nvme(uring, _) => {
                uring.completion().next().map(|it| (it.user_data() as usize, it.result()))
            }
        }
    }
}

/// An io_uring for reads.
pub struct Ring {
    uring: Uring,
    buffer: ManuallyDrop<AlignedBuffer>,
    is_locked: bool,
    /// While this is not zero the kernel may write to the buffer, which then must not be freed or reused.
    in_flight: usize,
}

impl Ring {
    /// Fails if the system lacks or forbids what reads need.
    pub fn new() -> io::Result<Self> {
        Self::through(None)
    }

    /// With a namespace, it can also send that read commands.
    pub(super) fn through(namespace: Option<Arc<Namespace>>) -> io::Result<Self> {
        let uring = match namespace {
            Some(namespace) => Uring::Nvme(Uring::build()?, namespace),
            None => Uring::Plain(Uring::build()?),
        };
        let mut probe = Probe::new();
        if uring.submitter().register_probe(&mut probe).is_ok() && !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Some sandboxes allow a ring to be made, but not entered.
        uring.submitter().submit()?;
        let buffer =
            AlignedBuffer::new(BUFFER_BYTES).map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
        Ok(Self { uring, buffer: ManuallyDrop::new(buffer), is_locked: false, in_flight: 0 })
    }

    /// Pins the buffer once, which spares each read doing so.
    pub fn lock_buffer(&mut self) -> io::Result<()> {
        let whole = libc::iovec { iov_base: self.buffer.start().cast(), iov_len: BUFFER_BYTES };
        // SAFETY: the kernel writes to the buffer only for reads in flight, and it is not freed before they end.
        unsafe { self.uring.submitter().register_buffers(&[whole]) }?;
        self.is_locked = true;
        Ok(())
    }

    /// For reads of at most `longest` bytes.
    pub(super) fn batch(&mut self, longest: usize) -> Submission<'_> {
        let cell_bytes = ReadRequest::widest(longest);
        let cells = DEPTH.min(BUFFER_BYTES / cell_bytes);
        assert!(cells > 0 && self.in_flight == 0);
        Submission {
            ring: self,
            cell_bytes,
            free: (0..cells).collect(),
            borrowed: Vec::new(),
            owners: (0..cells).map(|_| None).collect(),
        }
    }

    fn enter(&self, wanted: usize) -> io::Result<()> {
        match self.uring.submitter().submit_and_wait(wanted) {
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)) => {
                Err(cause)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if self.in_flight == 0 {
            // SAFETY: it is not used again, by us or by the kernel.
            unsafe { ManuallyDrop::drop(&mut self.buffer) };
        }
    }
}

/// Reads in flight, each into its own cell of the buffer. Dropping it waits for them.
pub struct Submission<'a> {
    ring: &'a mut Ring,
    cell_bytes: usize,
    free: Vec<usize>,
    /// The cells whose requests alone hold their files.
    borrowed: Vec<usize>,
    /// By cell.
    owners: Vec<Option<InFlight>>,
}

struct InFlight {
    number: usize,
    /// It keeps the file open.
    request: ReadRequest,
    is_command: bool,
}

impl Submission<'_> {
    pub fn is_empty(&self) -> bool {
        self.ring.in_flight == 0
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty() || self.borrowed.len() >= BORROWED_FILES
    }

    /// # Safety
    /// No read into the cell is in flight.
    unsafe fn cell(&mut self, cell: usize) -> &mut [u8] {
        // SAFETY: the cells lie within the buffer, and the caller keeps the kernel out of this one.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.ring.buffer.start().add(cell * self.cell_bytes),
                self.cell_bytes,
            )
        }
    }

    /// Queues a read. One of a file that has no descriptor is done at once. A ring with a namespace reads the widened
    /// bytes `on_device`, if it can.
    pub fn push(
        &mut self,
        number: usize,
        (request, on_device): (ReadRequest, Option<u64>),
        done: &mut impl FnMut(usize, io::Result<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        let (cell, (offset, len)) = (*self.free.last().expect("the batch is not full"), request.widened());
        // SAFETY: the cell is free.
        let target = &mut unsafe { self.cell(cell) }[..len];
        let Some(file) = request.file.descriptor().map(|file| types::Fd(file.as_raw_fd())) else {
            return done(number, request.read(target));
        };
        let target = target.as_mut_ptr();
        let entry = match self.ring.is_locked {
            true => opcode::ReadFixed::new(file, target, len as u32, 0).offset(offset).build(),
            false => opcode::Read::new(file, target, len as u32).offset(offset).build(),
        };
        let (mut is_command, is_locked) = (false, self.ring.is_locked);
        let pushed = match &mut self.ring.uring {
            // SAFETY: the cell and the file are held for this read until it is reaped.
            Uring::Plain(uring) => unsafe { uring.submission().push(&entry.user_data(cell as u64)) },
            Uring::Nvme(uring, namespace) => {
                let command = on_device.and_then(|offset| namespace.read(offset, len, target, is_locked));
                is_command = command.is_some();
                let entry = command.unwrap_or_else(|| entry.into());
                // SAFETY: likewise, and the ring holds the namespace. A command fills just `len` bytes of the cell.
                unsafe { uring.submission().push(&entry.user_data(cell as u64)) }
            }
        };
        pushed.expect("there is an entry for each cell");
        self.free.pop();
        self.borrowed.extend((Arc::strong_count(&request.file) == 1).then_some(cell));
        self.owners[cell] = Some(InFlight { number, request, is_command });
        self.ring.in_flight += 1;
        Ok(())
    }

    /// Starts the queued reads. If it `waits`, it does so for a quarter of all: each entry into the kernel,
    /// and each notice to the device, then serves many.
    pub fn submit(&mut self, waits: bool) -> io::Result<()> {
        self.ring.enter(if waits { self.ring.in_flight.div_ceil(4) } else { 0 })
    }

    /// Gives `done` the reads that have ended.
    pub fn reap(&mut self, done: &mut impl FnMut(usize, io::Result<&[u8]>) -> Result<()>) -> Result<()> {
        loop {
            let Some((cell, result)) = self.ring.uring.complete() else { return Ok(()) };
            let InFlight { number, request, is_command } =
                self.owners[cell].take().expect("each entry is for a read in flight");
            self.ring.in_flight -= 1;
            self.free.push(cell);
            self.borrowed.retain(|&other| other != cell);
            // SAFETY: its read has just ended.
            let bytes = unsafe { self.cell(cell) };
            if is_command {
                // A positive result is the drive's status, and no count of bytes.
                let read = match result {
                    0 => Ok(request.within(bytes)),
                    ..0 => Err(io::Error::from_raw_os_error(-result)),
                    status => Err(io::Error::other(format!("NVMe status {status:#x}"))),
                };
                done(number, read)?;
                continue;
            }
            let filled = usize::try_from(result).unwrap_or(0);
            // A plain read finishes one that was cut short or interrupted, or else says what is wrong.
            let is_whole = request.within(&bytes[..filled]).len() == request.len;
            done(number, if is_whole { Ok(request.within(&bytes[..filled])) } else { request.read(bytes) })?;
        }
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        while self.ring.in_flight > 0 && self.ring.enter(1).is_ok() {
            self.ring.in_flight -= std::iter::from_fn(|| self.ring.uring.complete()).count();
        }
    }
}
