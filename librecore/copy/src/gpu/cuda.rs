//! NVIDIA's driver API.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, error};

use super::driver::{Driver, MemoryKind, NO_DEVICE, NOT_READY, RawEvent, Vendor, failure};
use super::library::{functions, relaxed};
use crate::copier::Stream;
use crate::request::Block;

/// Not libcuda.so, which may be the toolkit's stub.
const LIBRARY: &str = "libcuda.so.1";

const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HANDLE_DMA_BUF: c_uint = 1;
const HOST_PORTABLE: c_uint = 1;
const MEMORY_HOST: c_uint = 1;
const MEMORY_UNIFIED: c_uint = 4;
const POINTER_MEMORY_TYPE: c_uint = 2;
const POINTER_IS_MANAGED: c_uint = 8;
const POINTER_DEVICE_ORDINAL: c_uint = 9;
const POINTER_RANGE_START: c_uint = 11;
const POINTER_RANGE_SIZE: c_uint = 12;
const STREAM_NON_BLOCKING: c_uint = 1;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Memcpy2D {
    from: Memcpy2DSide,
    to: Memcpy2DSide,
    bytes: usize,
    rows: usize,
}

#[repr(C)]
#[derive(Default)]
struct Memcpy2DSide {
    _corner: [usize; 2],
    kind: c_uint,
    _on_host: usize,
    start: usize,
    _array: usize,
    pitch: usize,
}

functions! {
    "NVIDIA's driver":
    cuInit(c_uint) -> u32;
    cuCtxGetCurrent(*mut usize) -> u32;
    cuCtxGetDevice(*mut c_int) -> u32;
    cuCtxPopCurrent_v2(*mut usize) -> u32;
    cuCtxPushCurrent_v2(usize) -> u32;
    cuDeviceGet(*mut c_int, c_int) -> u32;
    cuDeviceGetCount(*mut c_int) -> u32;
    cuDevicePrimaryCtxRetain(*mut usize, c_int) -> u32;
    cuEventCreate(*mut usize, c_uint) -> u32;
    cuEventDestroy_v2(usize) -> u32;
    cuEventQuery(usize) -> u32;
    cuEventRecord(usize, usize) -> u32;
    cuEventSynchronize(usize) -> u32;
    cuGetErrorName(u32, *mut *const c_char) -> u32;
    cuMemAlloc_v2(*mut usize, usize) -> u32;
    cuMemFree_v2(usize) -> u32;
    cuMemHostAlloc(*mut usize, usize, c_uint) -> u32;
    cuMemcpy2DAsync_v2(*const Memcpy2D, usize) -> u32;
    cuMemcpyAsync(usize, usize, usize, usize) -> u32;
    cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, usize) -> u32;
    cuStreamCreate(*mut usize, c_uint) -> u32;
    cuStreamIsCapturing(usize, *mut c_uint) -> u32;
    cuThreadExchangeStreamCaptureMode(*mut c_uint) -> u32;
}

macro_rules! call {
    ($cuda:expr, $function:ident $arguments:tt) => {
        $cuda.check(stringify!($function), ($cuda.functions.$function) $arguments)
    };
}

struct Cuda {
    /// Never unloaded, since the driver has threads.
    library: &'static Library,
    functions: Functions,
}

pub fn load() -> Result<Box<dyn Vendor>> {
    let missing =
        |_| error!(Unavailable, "CUDA's library, {LIBRARY}, was not found; install NVIDIA's driver");
    // SAFETY: loading runs only the library's own initializers.
    let library = Box::leak(Box::new(unsafe { Library::open(Some(LIBRARY), RTLD_LAZY) }.map_err(missing)?));
    let cuda = Cuda { functions: Functions::find(library)?, library };
    // SAFETY: it takes no pointer.
    match unsafe { (cuda.functions.cuInit)(0) } {
        NO_DEVICE => Err(error!(Unavailable, "CUDA found no GPU")),
        status => cuda
            .check("cuInit", status)
            .map_err(|cause| error!(Unavailable, "NVIDIA's driver did not start: {cause}")),
    }?;
    Ok(Box::new(cuda))
}

impl Cuda {
    fn check(&self, call: &str, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: it gives static text, or null.
        let name = unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an unknown status" } else { CStr::from_ptr(name) }
        };
        Err(failure(call, status, &name.to_string_lossy()))
    }
}

impl Vendor for Cuda {
    fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
    }

    fn current(&self) -> Result<usize> {
        let (mut context, mut device) = (0, 0);
        // SAFETY: each writes one value of its type.
        unsafe {
            call!(self, cuCtxGetCurrent(&mut context))?;
            if context != 0 {
                call!(self, cuCtxGetDevice(&mut device))?;
            }
        }
        Ok(device as usize)
    }

    fn open(&'static self, ordinal: usize) -> Result<Box<dyn Driver>> {
        let (mut device, mut context) = (0, 0);
        // SAFETY: each writes one value of its type.
        unsafe {
            call!(self, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Box::new(Gpu { cuda: self, context }))
    }
}

struct Gpu {
    cuda: &'static Cuda,
    /// The primary one, which the runtime API and so the frameworks use. It is never released.
    context: usize,
}

impl Gpu {
    fn enter<T>(&self, body: impl FnOnce(&Cuda) -> Result<T>) -> Result<T> {
        let cuda = self.cuda;
        // SAFETY: the context is retained.
        unsafe { call!(cuda, cuCtxPushCurrent_v2(self.context)) }?;
        let result = relaxed(Some(cuda.functions.cuThreadExchangeStreamCaptureMode), || body(cuda));
        // SAFETY: it writes one handle.
        unsafe { call!(cuda, cuCtxPopCurrent_v2(&mut 0)) }.and(result)
    }
}

impl Driver for Gpu {
    fn locate(&self, address: usize) -> Result<MemoryKind> {
        let (mut kind, mut is_managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
        let (mut start, mut bytes) = (0usize, 0usize);
        let mut names = [
            POINTER_MEMORY_TYPE,
            POINTER_IS_MANAGED,
            POINTER_DEVICE_ORDINAL,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
        ];
        let mut values = [
            (&raw mut kind).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut bytes).cast(),
        ];
        // SAFETY: each value has its attribute's type. For an unknown address it succeeds, with a kind of 0.
        self.enter(|cuda| unsafe {
            call!(cuda, cuPointerGetAttributes(5, names.as_mut_ptr(), values.as_mut_ptr(), address))
        })?;
        let allocation = start..start + bytes;
        Ok(match (kind, is_managed) {
            (0, _) => MemoryKind::Pageable,
            (MEMORY_HOST, 0) => MemoryKind::Pinned(allocation),
            _ => MemoryKind::Device { ordinal: ordinal as usize, allocation },
        })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: it writes one pointer.
        self.enter(|cuda| unsafe { call!(cuda, cuMemHostAlloc(&mut start, bytes, HOST_PORTABLE)) })?;
        Ok(start)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: it writes one address.
        self.enter(|cuda| unsafe { call!(cuda, cuMemAlloc_v2(&mut start, bytes)) })?;
        Ok(start)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enter(|cuda| unsafe { call!(cuda, cuMemFree_v2(address)) })
    }

    fn new_stream(&self) -> Result<Stream> {
        let mut stream = 0;
        // SAFETY: it writes one handle.
        self.enter(|cuda| unsafe { call!(cuda, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)) })?;
        Ok(Stream(stream))
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut capture = 0;
        // SAFETY: the stream is valid, and it writes one status.
        self.enter(|cuda| unsafe { call!(cuda, cuStreamIsCapturing(stream.0, &mut capture)) })?;
        Ok(capture != 0)
    }

    fn new_event(&self, sleeps: bool) -> Result<RawEvent> {
        let (mut event, flags) = (0, EVENT_DISABLE_TIMING | if sleeps { EVENT_BLOCKING_SYNC } else { 0 });
        // SAFETY: it writes one handle.
        self.enter(|cuda| unsafe { call!(cuda, cuEventCreate(&mut event, flags)) })?;
        Ok(RawEvent(event))
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the event is valid. One that is still to be reached is released once it is.
        self.enter(|cuda| unsafe { call!(cuda, cuEventDestroy_v2(event.0)) })
    }

    fn record(&self, event: RawEvent, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are valid.
        self.enter(|cuda| unsafe { call!(cuda, cuEventRecord(event.0, stream.0)) })
    }

    fn is_reached(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is valid.
        self.enter(|cuda| match unsafe { (cuda.functions.cuEventQuery)(event.0) } {
            NOT_READY => Ok(false),
            status => cuda.check("cuEventQuery", status).map(|()| true),
        })
    }

    fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the event is valid.
        self.enter(|cuda| unsafe { call!(cuda, cuEventSynchronize(event.0)) })
    }

    unsafe fn copy(&self, Block { to, from, bytes }: Block, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise. With unified addressing, the addresses give the direction.
        self.enter(|cuda| unsafe { call!(cuda, cuMemcpyAsync(to, from, bytes, stream.0)) })
    }

    unsafe fn copy_rows(&self, first: Block, rows: usize, pitch: usize, stream: Stream) -> Result<()> {
        let side = |start| Memcpy2DSide { kind: MEMORY_UNIFIED, start, pitch, ..Memcpy2DSide::default() };
        let copy = Memcpy2D { from: side(first.from), to: side(first.to), bytes: first.bytes, rows };
        // SAFETY: the caller's promise.
        self.enter(|cuda| unsafe { call!(cuda, cuMemcpy2DAsync_v2(&copy, stream.0)) })
    }

    /// The driver takes whole pages of the host's, and its file starts at the first.
    fn export_dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        const NAME: &str = "cuMemGetHandleForAddressRange";
        type Export = unsafe extern "C" fn(*mut c_int, usize, usize, c_uint, u64) -> u32;
        let lacks = |_| error!(Unavailable, "NVIDIA's driver is too old for dma-buf: it lacks {NAME}");
        let page = rustix::param::page_size();
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        // SAFETY: the type is the header's. A handle of this kind is a new descriptor, and so ours.
        self.enter(|cuda| unsafe {
            let (export, mut file) = (cuda.library.get::<Export>(NAME.as_bytes()).map_err(lacks)?, -1);
            cuda.check(NAME, export(&mut file, pages.start, pages.len(), HANDLE_DMA_BUF, 0))?;
            Ok((OwnedFd::from_raw_fd(file), (range.start - pages.start) as u64))
        })
    }
}
