//! NVIDIA's driver API.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, error};

use super::vendor::{CommonFunctions, MemoryKind, NO_DEVICE, Program, Vendor, call, functions, relaxed};
use crate::copier::Stream;
use crate::request::Block;

const TITLE: &str = "NVIDIA's driver";
/// Not libcuda.so, which may be the toolkit's stub.
const LIBRARY: &str = "libcuda.so.1";

const DEVICE_HAS_DMA_BUF: c_uint = 124;
const HANDLE_DMA_BUF: c_uint = 1;
const MEMORY_HOST: c_uint = 1;
const MEMORY_UNIFIED: c_uint = 4;
const POINTER_CONTEXT: c_uint = 1;
const POINTER_MEMORY_TYPE: c_uint = 2;
const POINTER_IS_MANAGED: c_uint = 8;
const POINTER_DEVICE_ORDINAL: c_uint = 9;
const POINTER_RANGE_START: c_uint = 11;
const POINTER_RANGE_SIZE: c_uint = 12;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Memcpy2D {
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
    Functions:
    cuInit(c_uint) -> u32;
    cuCtxGetCurrent(*mut usize) -> u32;
    cuCtxGetDevice(*mut c_int) -> u32;
    cuCtxPopCurrent_v2(*mut usize) -> u32;
    cuCtxPushCurrent_v2(usize) -> u32;
    cuDeviceGet(*mut c_int, c_int) -> u32;
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int) -> u32;
    cuDevicePrimaryCtxRetain(*mut usize, c_int) -> u32;
    cuGetErrorName(u32, *mut *const c_char) -> u32;
    cuMemcpy2DAsync_v2(*const Memcpy2D, usize) -> u32;
    cuMemcpyAsync(usize, usize, usize, usize) -> u32;
    cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, usize) -> u32;
    cuThreadExchangeStreamCaptureMode(*mut c_uint) -> u32;
}

struct Cuda {
    /// Never unloaded, since the driver has threads.
    library: &'static Library,
    common: CommonFunctions,
    own: Functions,
}

pub fn load() -> Result<Box<dyn Vendor>> {
    let missing =
        |_| error!(Unavailable, "CUDA's library, {LIBRARY}, was not found; install NVIDIA's driver");
    // SAFETY: loading runs only the library's own initializers.
    let library = Box::leak(Box::new(unsafe { Library::open(Some(LIBRARY), RTLD_LAZY) }.map_err(missing)?));
    let own = Functions::find(library, TITLE, 0)?;
    let cuda = Cuda { common: CommonFunctions::find(library, TITLE, 0)?, own, library };
    // SAFETY: it takes no pointer.
    match unsafe { (cuda.own.cuInit.1)(0) } {
        NO_DEVICE => Err(error!(Unavailable, "CUDA found no GPU")),
        status => cuda
            .check("cuInit", status)
            .map_err(|cause| error!(Unavailable, "NVIDIA's driver did not start: {cause}")),
    }?;
    Ok(Box::new(cuda))
}

impl Vendor for Cuda {
    fn common(&self) -> &CommonFunctions {
        &self.common
    }

    fn queries_default_stream(&self) -> bool {
        true
    }

    fn take_error(&self, status: u32) -> &CStr {
        let mut name = std::ptr::null();
        // SAFETY: it gives static text, or null.
        unsafe {
            (self.own.cuGetErrorName.1)(status, &mut name);
            if name.is_null() { c"an unknown status" } else { CStr::from_ptr(name) }
        }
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

    /// Gives the primary context, which the runtime API and so the frameworks use. It is never released.
    fn open(&self, ordinal: usize) -> Result<usize> {
        let (mut device, mut context) = (0, 0);
        // SAFETY: each writes one value of its type.
        unsafe {
            call!(self, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(context)
    }

    fn enter(&self, context: usize, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(self, cuCtxPushCurrent_v2(context)) }?;
        let result = relaxed(Some(self.own.cuThreadExchangeStreamCaptureMode.1), body);
        // SAFETY: it writes one handle.
        unsafe { call!(self, cuCtxPopCurrent_v2(&mut 0)) }.and(result)
    }

    fn locate(&self, context: usize, address: usize) -> Result<MemoryKind> {
        let (mut kind, mut is_managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
        let (mut owner, mut start, mut bytes) = (0usize, 0usize, 0usize);
        let mut names = [
            POINTER_CONTEXT,
            POINTER_MEMORY_TYPE,
            POINTER_IS_MANAGED,
            POINTER_DEVICE_ORDINAL,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
        ];
        let mut values = [
            (&raw mut owner).cast(),
            (&raw mut kind).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut bytes).cast(),
        ];
        // SAFETY: each value has its attribute's type. For an unknown address it succeeds, with a kind of 0.
        self.enter(context, &mut || unsafe {
            call!(self, cuPointerGetAttributes(6, names.as_mut_ptr(), values.as_mut_ptr(), address))
        })?;
        // Memory from a pool, or that was mapped by hand, belongs to no context.
        let (allocation, is_local) = (start..start + bytes, is_managed == 0 && [0, context].contains(&owner));
        Ok(match (kind, is_managed) {
            (0, _) => MemoryKind::Pageable,
            (MEMORY_HOST, 0) => MemoryKind::Pinned(allocation),
            _ => MemoryKind::Device { ordinal: ordinal as usize, allocation, is_local },
        })
    }

    unsafe fn copy(
        &self,
        Block { to, from, bytes }: Block,
        rows: usize,
        pitch: usize,
        stream: Stream,
    ) -> Result<()> {
        let side = |start| Memcpy2DSide { kind: MEMORY_UNIFIED, start, pitch, ..Memcpy2DSide::default() };
        let strided = Memcpy2D { from: side(from), to: side(to), bytes, rows };
        // SAFETY: the caller's promise. With unified addressing, the addresses give the direction.
        unsafe {
            match rows {
                1 => call!(self, cuMemcpyAsync(to, from, bytes, stream.0)),
                _ => call!(self, cuMemcpy2DAsync_v2(&strided, stream.0)),
            }
        }
    }

    /// The driver compiles it for the GPU at hand.
    fn image(&self, program: &Program) -> Result<Vec<u8>> {
        Ok([program.ptx.as_bytes(), b"\0"].concat())
    }

    /// The driver takes whole pages of the host's, and its file starts at the first.
    fn export_dmabuf(&self, context: usize, range: Range<usize>) -> Result<Option<(OwnedFd, u64)>> {
        const NAME: &str = "cuMemGetHandleForAddressRange";
        type Export = unsafe extern "C" fn(*mut c_int, usize, usize, c_uint, u64) -> u32;
        // SAFETY: the type is the header's.
        let Ok(export) = (unsafe { self.library.get::<Export>(NAME.as_bytes()) }) else { return Ok(None) };
        let (page, mut device, mut is_supported, mut file) = (rustix::param::page_size(), 0, 0, -1);
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        // SAFETY: each writes one value of its type.
        self.enter(context, &mut || unsafe {
            call!(self, cuCtxGetDevice(&mut device))?;
            call!(self, cuDeviceGetAttribute(&mut is_supported, DEVICE_HAS_DMA_BUF, device))?;
            match is_supported {
                0 => Ok(()),
                _ => self.check(NAME, export(&mut file, pages.start, pages.len(), HANDLE_DMA_BUF, 0)),
            }
        })?;
        // SAFETY: the descriptor is new, and so ours.
        Ok((is_supported != 0)
            .then(|| (unsafe { OwnedFd::from_raw_fd(file) }, (range.start - pages.start) as u64)))
    }
}
