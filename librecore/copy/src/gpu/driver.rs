//! What recore asks of a vendor's library.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;

use recore_common::{Error, Result, error};

use crate::copier::Stream;
use crate::request::Block;

// CUDA and HIP give these the same numbers.
const OUT_OF_MEMORY: u32 = 2;
pub const NO_DEVICE: u32 = 100;
pub const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;

/// Describes a call's status other than success.
pub fn failure(call: &str, status: u32, name: &str) -> Error {
    let message = format!("{call} failed with {name} ({status})");
    match status {
        OUT_OF_MEMORY => error!(OutOfMemory, "{message}"),
        NOT_SUPPORTED => error!(Unavailable, "{message}"),
        _ => error!(Device, "{message}"),
    }
}

/// What kind of memory an address is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Unknown to the driver.
    Pageable,
    /// The host's, in this range, which a GPU can reach by itself.
    Pinned(Range<usize>),
    /// A GPU's, or managed by the driver.
    Device { ordinal: usize, allocation: Range<usize> },
}

/// The vendor's handle to an event.
#[derive(Clone, Copy)]
pub struct RawEvent(pub usize);

/// A loaded library whose driver has started.
pub trait Vendor: Send + Sync {
    fn count(&self) -> Result<usize>;

    /// The calling thread's GPU, or 0 if it has chosen none.
    fn current(&self) -> Result<usize>;

    fn open(&'static self, ordinal: usize) -> Result<Box<dyn Driver>>;
}

/// One GPU. Any thread may call it, and finds its own current context or device unchanged afterwards.
///
/// The caller vouches for streams and addresses. Events are live ones from `new_event`.
pub trait Driver: Send + Sync {
    fn locate(&self, address: usize) -> Result<MemoryKind>;

    /// Gives the address of new pinned memory, aligned to a page.
    fn allocate_pinned(&self, bytes: usize) -> Result<usize>;

    /// Gives the address of new memory on the GPU.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// # Safety
    /// The address is from `allocate`, and is not used again.
    unsafe fn free(&self, address: usize) -> Result<()>;

    /// Gives a stream that the default stream does not hold up.
    fn new_stream(&self) -> Result<Stream>;

    /// Whether the stream's work is being recorded into a graph instead of run.
    fn is_capturing(&self, stream: Stream) -> Result<bool>;

    /// A thread that waits for the event spins, unless it `sleeps`.
    fn new_event(&self, sleeps: bool) -> Result<RawEvent>;
    fn destroy_event(&self, event: RawEvent) -> Result<()>;
    fn record(&self, event: RawEvent, stream: Stream) -> Result<()>;
    fn is_reached(&self, event: RawEvent) -> Result<bool>;
    fn wait(&self, event: RawEvent) -> Result<()>;

    /// Queues a copy.
    ///
    /// # Safety
    /// Each side is device or pinned memory, which is valid and left alone until the stream has passed it.
    unsafe fn copy(&self, block: Block, stream: Stream) -> Result<()>;

    /// Queues `rows` copies, of which `first` is the first, `pitch` bytes apart on both sides.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_rows(&self, first: Block, rows: usize, pitch: usize, stream: Stream) -> Result<()>;

    /// Gives a file that holds the range, and perhaps more, and the range's offset in it.
    fn export_dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)>;
}

/// A point in a stream. Until it is recorded, it counts as reached.
pub struct Event {
    driver: &'static dyn Driver,
    raw: RawEvent,
}

impl Event {
    /// For short waits, of a thread that has nothing else to do.
    pub fn spinning(driver: &'static dyn Driver) -> Result<Self> {
        Ok(Self { driver, raw: driver.new_event(false)? })
    }

    /// For waits in the background, which should leave the core to others.
    pub fn sleeping(driver: &'static dyn Driver) -> Result<Self> {
        Ok(Self { driver, raw: driver.new_event(true)? })
    }

    /// Moves it to the end of what the stream now holds.
    pub fn record(&self, stream: Stream) -> Result<()> {
        self.driver.record(self.raw, stream)
    }

    pub fn is_reached(&self) -> Result<bool> {
        self.driver.is_reached(self.raw)
    }

    pub fn wait(&self) -> Result<()> {
        self.driver.wait(self.raw)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        _ = self.driver.destroy_event(self.raw);
    }
}
