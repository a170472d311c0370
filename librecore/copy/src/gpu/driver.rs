//! Calls to one GPU, whoever its vendor is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_uint};
use std::ops::Range;
use std::os::fd::OwnedFd;

use recore_common::Result;

use super::vendor::{BLOCK_THREADS, Kernel, MemoryKind, NOT_READY, Program, Vendor, call};
use crate::copier::Stream;
use crate::request::Block;

// CUDA and HIP give these the same numbers.
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_PORTABLE: c_uint = 1;
/// Without it, HIP shows the host what a kernel wrote only after a wait for the whole stream.
const HOST_MAPPED: c_uint = 2;
const STREAM_NON_BLOCKING: c_uint = 1;

/// Any thread may call it, and finds its own current context or device unchanged afterwards.
///
/// The caller vouches for streams and addresses.
#[derive(Clone, Copy)]
pub struct Driver {
    vendor: &'static dyn Vendor,
    context: usize,
}

/// Calls one of the `CommonFunctions` on a driver's GPU.
macro_rules! on_gpu {
    ($driver:expr, $function:ident $arguments:tt) => {{
        let Driver { vendor, context } = $driver;
        vendor.enter(context, &mut || call!(vendor, common.$function $arguments))
    }};
}

impl Driver {
    pub(super) fn open(vendor: &'static dyn Vendor, ordinal: usize) -> Result<Self> {
        Ok(Self { vendor, context: vendor.open(ordinal)? })
    }

    /// Runs `body` with this GPU as the thread's current one.
    pub(super) fn enter(self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.vendor.enter(self.context, body)
    }

    pub(super) fn locate(self, address: usize) -> Result<MemoryKind> {
        self.vendor.locate(self.context, address)
    }

    /// Gives the address of new pinned memory, aligned to a page.
    pub(super) fn allocate_pinned(self, bytes: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: it writes one pointer.
        unsafe { on_gpu!(self, allocate_pinned(&mut start, bytes, HOST_PORTABLE | HOST_MAPPED)) }
            .map(|()| start)
    }

    /// Gives a stream that the default stream does not hold up.
    pub(super) fn new_stream(self) -> Result<Stream> {
        let mut stream = 0;
        // SAFETY: it writes one handle.
        unsafe { on_gpu!(self, new_stream(&mut stream, STREAM_NON_BLOCKING)) }.map(|()| Stream(stream))
    }

    /// Whether the stream's work is being recorded into a graph instead of run.
    pub(super) fn is_capturing(self, stream: Stream) -> Result<bool> {
        let mut capture = 0;
        if stream != Stream::default() || self.vendor.queries_default_stream() {
            // SAFETY: the stream is valid, and it writes one status.
            unsafe { on_gpu!(self, is_capturing(stream.0, &mut capture)) }?;
        }
        Ok(capture != 0)
    }

    /// Queues `rows` copies from `first` on, `pitch` bytes apart on both sides.
    ///
    /// # Safety
    /// As for `Vendor::copy`.
    pub unsafe fn copy(self, first: Block, rows: usize, pitch: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.vendor.enter(self.context, &mut || unsafe { self.vendor.copy(first, rows, pitch, stream) })
    }

    /// Gives a module, which is never unloaded.
    pub(super) fn load(self, program: &Program) -> Result<usize> {
        let (vendor, mut module) = (self.vendor, 0);
        vendor.enter(self.context, &mut || {
            let image = vendor.image(program)?.leak();
            // SAFETY: the image is whole and stays, and it writes one handle.
            unsafe { call!(vendor, common.load_module(&mut module, image.as_ptr())) }
        })?;
        Ok(module)
    }

    pub(super) fn find_kernel(self, module: usize, name: &CStr) -> Result<Kernel> {
        let mut kernel = 0;
        // SAFETY: the module is from `load`, and it writes one handle.
        unsafe { on_gpu!(self, find_kernel(&mut kernel, module, name.as_ptr())) }.map(|()| Kernel(kernel))
    }

    /// Queues the kernel on at least that many threads along x, for each of `rows` along y.
    ///
    /// # Safety
    /// The argument is the kernel's, and the memory that it uses is valid until the stream has passed it.
    pub unsafe fn launch<T>(
        self,
        kernel: Kernel,
        (threads, rows): (usize, usize),
        argument: &T,
        stream: Stream,
    ) -> Result<()> {
        let [x, y, block] = [threads.div_ceil(BLOCK_THREADS), rows, BLOCK_THREADS].map(|it| it as c_uint);
        let arguments = [std::ptr::from_ref(argument).cast()];
        if x == 0 || y == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        unsafe { on_gpu!(self, launch(kernel.0, x, y, 1, block, 1, 1, 0, stream.0, arguments.as_ptr(), 0)) }
    }

    pub(super) fn export_dmabuf(self, range: Range<usize>) -> Result<Option<(OwnedFd, u64)>> {
        self.vendor.export_dmabuf(self.context, range)
    }
}

/// A GPU's own memory. Dropping it waits for the whole device.
pub struct Allocation {
    driver: Driver,
    address: usize,
}

impl Allocation {
    pub(super) fn new(driver: Driver, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { on_gpu!(driver, allocate(&mut address, bytes)) }.map(|()| Self { driver, address })
    }

    /// Of its first byte.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `allocate`, and the caller of any request on it vouched that it outlasts that.
        _ = unsafe { on_gpu!(self.driver, free(self.address)) };
    }
}

/// A stream that the default stream does not hold up. Its work goes on after it is dropped.
pub struct OwnedStream(Driver, Stream);

impl OwnedStream {
    pub fn new(driver: Driver) -> Result<Self> {
        driver.new_stream().map(|stream| Self(driver, stream))
    }

    pub fn get(&self) -> Stream {
        self.1
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is valid.
        _ = unsafe { on_gpu!(self.0, destroy_stream(self.1.0)) };
    }
}

/// A point in a stream. Until it is recorded, it counts as reached.
pub struct Event {
    driver: Driver,
    handle: usize,
}

impl Event {
    /// A thread that waits for it spins, unless it `sleeps`, as one in the background should.
    pub fn new(driver: Driver, sleeps: bool) -> Result<Self> {
        let (mut handle, flags) = (0, EVENT_DISABLE_TIMING | if sleeps { EVENT_BLOCKING_SYNC } else { 0 });
        // SAFETY: it writes one handle.
        unsafe { on_gpu!(driver, new_event(&mut handle, flags)) }.map(|()| Self { driver, handle })
    }

    /// Moves it to the end of what the stream now holds.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are valid.
        unsafe { on_gpu!(self.driver, record_event(self.handle, stream.0)) }
    }

    /// Has the stream's later work wait for where the event is now. The host does not wait.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are valid.
        unsafe { on_gpu!(self.driver, stream_wait(stream.0, self.handle, 0)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let (Driver { vendor, context }, mut is_reached) = (self.driver, false);
        let (name, query) = vendor.common().query_event;
        // SAFETY: the event is valid.
        vendor.enter(context, &mut || match unsafe { query(self.handle) } {
            NOT_READY => {
                vendor.take_error(NOT_READY);
                Ok(())
            }
            status => vendor.check(name, status).map(|()| is_reached = true),
        })?;
        Ok(is_reached)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is valid.
        unsafe { on_gpu!(self.driver, wait_for_event(self.handle)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is valid. One that is still to be reached is released once it is.
        _ = unsafe { on_gpu!(self.driver, destroy_event(self.handle)) };
    }
}
