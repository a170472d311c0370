//! AMD's HIP runtime, from release 5 on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, error};

use super::driver::{Driver, MemoryKind, NO_DEVICE, NOT_READY, RawEvent, Vendor, failure};
use super::library::{CaptureMode, functions, relaxed};
use crate::copier::Stream;
use crate::request::Block;

const LIBRARIES: [&str; 5] = [
    "libamdhip64.so",
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
    "/opt/rocm/lib/libamdhip64.so",
];
/// HIP links the runtime below it, or in later releases opens it.
const HSA_LIBRARIES: [&str; 2] = ["libhsa-runtime64.so.1", "libhsa-runtime64.so"];

const INVALID_VALUE: u32 = 1;
const COPY_DEFAULT: c_uint = 4;
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_PORTABLE: c_uint = 1;
const STREAM_NON_BLOCKING: c_uint = 1;

/// The version of the runtime that renumbered `hipMemoryType`.
const RELEASE_6: c_int = 60_000_000;

/// `hipPointerAttribute_t`, with room to grow.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: c_uint,
    device: c_int,
    _pointers: [usize; 2],
    is_managed: c_int,
    _flags: c_uint,
    _spare: [usize; 8],
}

functions! {
    "HIP's runtime":
    hipEventCreateWithFlags(*mut usize, c_uint) -> u32;
    hipEventDestroy(usize) -> u32;
    hipEventQuery(usize) -> u32;
    hipEventRecord(usize, usize) -> u32;
    hipEventSynchronize(usize) -> u32;
    hipFree(usize) -> u32;
    hipGetDevice(*mut c_int) -> u32;
    hipGetDeviceCount(*mut c_int) -> u32;
    hipGetErrorName(u32) -> *const c_char;
    hipGetLastError() -> u32;
    hipHostMalloc(*mut usize, usize, c_uint) -> u32;
    hipMalloc(*mut usize, usize) -> u32;
    hipMemGetAddressRange(*mut usize, *mut usize, usize) -> u32;
    hipMemcpy2DAsync(usize, usize, usize, usize, usize, usize, c_uint, usize) -> u32;
    hipMemcpyAsync(usize, usize, usize, c_uint, usize) -> u32;
    hipPointerGetAttributes(*mut Attributes, usize) -> u32;
    hipRuntimeGetVersion(*mut c_int) -> u32;
    hipSetDevice(c_int) -> u32;
    hipStreamCreateWithFlags(*mut usize, c_uint) -> u32;
    hipStreamIsCapturing(usize, *mut c_uint) -> u32;
}

macro_rules! status {
    ($hip:expr, $function:ident $arguments:tt) => {
        $hip.cleared(($hip.functions.$function) $arguments)
    };
}

macro_rules! call {
    ($hip:expr, $function:ident $arguments:tt) => {
        $hip.check(stringify!($function), status!($hip, $function $arguments))
    };
}

struct Hip {
    /// Never unloaded, since the runtime has threads.
    library: &'static Library,
    functions: Functions,
    capture_mode: Option<CaptureMode>,
    version: c_int,
}

pub fn load() -> Result<Box<dyn Vendor>> {
    // SAFETY: loading runs only the library's own initializers.
    let open = |flags| LIBRARIES.iter().find_map(|name| unsafe { Library::open(Some(*name), flags) }.ok());
    // PyTorch brings its own copy, whose streams and addresses a second one would not know.
    let library = open(RTLD_LAZY | libc::RTLD_NOLOAD)
        .or_else(|| open(RTLD_LAZY))
        .ok_or_else(|| error!(Unavailable, "HIP's library, libamdhip64.so, was not found; install ROCm"))?;
    let library = Box::leak(Box::new(library));
    // SAFETY: the type is the header's.
    let capture_mode = unsafe { library.get(&b"hipThreadExchangeStreamCaptureMode"[..]) }.ok().map(|it| *it);
    let mut hip = Hip { functions: Functions::find(library)?, library, capture_mode, version: 0 };
    let (mut count, mut version) = (0, 0);
    // SAFETY: it writes one integer.
    match unsafe { status!(hip, hipGetDeviceCount(&mut count)) } {
        NO_DEVICE => Err(error!(Unavailable, "HIP found no GPU, or no amdgpu driver")),
        status => hip
            .check("hipGetDeviceCount", status)
            .map_err(|cause| error!(Unavailable, "AMD's driver did not start: {cause}")),
    }?;
    // SAFETY: it writes one integer.
    unsafe { call!(hip, hipRuntimeGetVersion(&mut version)) }?;
    hip.version = version;
    Ok(Box::new(hip))
}

impl Hip {
    /// The thread remembers a failure, which its framework would take for that of its own next kernel.
    fn cleared(&self, status: u32) -> u32 {
        if status != 0 {
            // SAFETY: it takes nothing.
            unsafe { (self.functions.hipGetLastError)() };
        }
        status
    }

    fn check(&self, call: &str, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives static text for any number.
        let name = unsafe { CStr::from_ptr((self.functions.hipGetErrorName)(status)) };
        Err(failure(call, status, &name.to_string_lossy()))
    }
}

impl Vendor for Hip {
    fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, hipGetDeviceCount(&mut count)) }.map(|()| count as usize)
    }

    fn current(&self) -> Result<usize> {
        let mut ordinal = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, hipGetDevice(&mut ordinal)) }.map(|()| ordinal as usize)
    }

    fn open(&'static self, ordinal: usize) -> Result<Box<dyn Driver>> {
        Ok(Box::new(Gpu { hip: self, ordinal }))
    }
}

struct Gpu {
    hip: &'static Hip,
    ordinal: usize,
}

impl Gpu {
    fn enter<T>(&self, body: impl FnOnce(&Hip) -> Result<T>) -> Result<T> {
        let (hip, previous) = (self.hip, self.hip.current()?);
        let body = || relaxed(hip.capture_mode, || body(hip));
        if previous == self.ordinal {
            return body();
        }
        // SAFETY: it takes no pointer.
        let choose = |ordinal: usize| unsafe { call!(hip, hipSetDevice(ordinal as c_int)) };
        choose(self.ordinal)?;
        let result = body();
        choose(previous).and(result)
    }
}

impl Driver for Gpu {
    fn locate(&self, address: usize) -> Result<MemoryKind> {
        let (hip, mut found) = (self.hip, Attributes::default());
        // SAFETY: it writes the attributes, and does not follow the address.
        match unsafe { status!(hip, hipPointerGetAttributes(&mut found, address)) } {
            INVALID_VALUE => return Ok(MemoryKind::Pageable),
            status => hip.check("hipPointerGetAttributes", status)?,
        }
        // Release 6 put "unregistered" before "host" and "device".
        let kind = found.kind + c_uint::from(hip.version < RELEASE_6);
        if kind == 0 {
            return Ok(MemoryKind::Pageable);
        }
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: it writes an address and a length.
        let has_range = unsafe { status!(hip, hipMemGetAddressRange(&mut start, &mut bytes, address)) } == 0;
        let allocation = if has_range { start..start + bytes } else { address..address + 1 };
        Ok(match (kind, found.is_managed) {
            (1, 0) => MemoryKind::Pinned(allocation),
            _ => MemoryKind::Device { ordinal: found.device as usize, allocation },
        })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: it writes one pointer.
        self.enter(|hip| unsafe { call!(hip, hipHostMalloc(&mut start, bytes, HOST_PORTABLE)) })?;
        Ok(start)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut start = 0;
        // SAFETY: it writes one pointer.
        self.enter(|hip| unsafe { call!(hip, hipMalloc(&mut start, bytes)) })?;
        Ok(start)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enter(|hip| unsafe { call!(hip, hipFree(address)) })
    }

    fn new_stream(&self) -> Result<Stream> {
        let mut stream = 0;
        // SAFETY: it writes one handle.
        self.enter(|hip| unsafe { call!(hip, hipStreamCreateWithFlags(&mut stream, STREAM_NON_BLOCKING)) })?;
        Ok(Stream(stream))
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut capture = 0;
        // The default stream cannot be captured, and early releases refuse the question.
        if stream != Stream::default() {
            // SAFETY: the stream is valid, and it writes one status.
            self.enter(|hip| unsafe { call!(hip, hipStreamIsCapturing(stream.0, &mut capture)) })?;
        }
        Ok(capture != 0)
    }

    fn new_event(&self, sleeps: bool) -> Result<RawEvent> {
        let (mut event, flags) = (0, EVENT_DISABLE_TIMING | if sleeps { EVENT_BLOCKING_SYNC } else { 0 });
        // SAFETY: it writes one handle.
        self.enter(|hip| unsafe { call!(hip, hipEventCreateWithFlags(&mut event, flags)) })?;
        Ok(RawEvent(event))
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the event is valid. One that is still to be reached is released once it is.
        self.enter(|hip| unsafe { call!(hip, hipEventDestroy(event.0)) })
    }

    fn record(&self, event: RawEvent, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are valid.
        self.enter(|hip| unsafe { call!(hip, hipEventRecord(event.0, stream.0)) })
    }

    fn is_reached(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is valid.
        self.enter(|hip| match unsafe { status!(hip, hipEventQuery(event.0)) } {
            NOT_READY => Ok(false),
            status => hip.check("hipEventQuery", status).map(|()| true),
        })
    }

    fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the event is valid.
        self.enter(|hip| unsafe { call!(hip, hipEventSynchronize(event.0)) })
    }

    unsafe fn copy(&self, Block { to, from, bytes }: Block, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise. The addresses give the direction.
        self.enter(|hip| unsafe { call!(hip, hipMemcpyAsync(to, from, bytes, COPY_DEFAULT, stream.0)) })
    }

    unsafe fn copy_rows(&self, first: Block, rows: usize, pitch: usize, stream: Stream) -> Result<()> {
        let Block { to, from, bytes } = first;
        // SAFETY: the caller's promise.
        self.enter(|hip| unsafe {
            call!(hip, hipMemcpy2DAsync(to, pitch, from, pitch, bytes, rows, COPY_DEFAULT, stream.0))
        })
    }

    /// AMD's file is a whole allocation. HIP's own export drops the offset in it, so this asks the runtime below.
    fn export_dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        const NAME: &str = "hsa_amd_portable_export_dmabuf";
        type Export = unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> u32;
        // SAFETY: the type is the header's. HIP has loaded and started the library, and keeps it loaded.
        let find = |library: &Library| unsafe { library.get::<Export>(NAME.as_bytes()) }.ok().map(|it| *it);
        // SAFETY: it loads nothing.
        let loaded = |name: &&str| unsafe { Library::open(Some(*name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
        let export = find(self.hip.library).or_else(|| find(&HSA_LIBRARIES.iter().find_map(loaded)?));
        let export =
            export.ok_or_else(|| error!(Unavailable, "ROCm is too old for dma-buf: it lacks {NAME}"))?;
        let (mut file, mut offset) = (-1, 0);
        // SAFETY: it writes a descriptor and an offset, and does not follow the address.
        match unsafe { export(range.start, range.len(), &mut file, &mut offset) } {
            // SAFETY: the descriptor is new, and so ours.
            0 => Ok((unsafe { OwnedFd::from_raw_fd(file) }, offset)),
            status => Err(error!(
                Unavailable,
                "{NAME} failed with status {status:#x}; the range must lie in one allocation of hipMalloc's, \
                 so turn off PyTorch's expandable_segments, or copy through host memory"
            )),
        }
    }
}
