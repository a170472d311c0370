//! AMD's HIP runtime, from release 5 on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, error};

use super::hiprtc;
use super::vendor::{
    CaptureMode, CommonFunctions, MemoryKind, NO_DEVICE, Program, Vendor, call, functions, relaxed,
};
use crate::copier::Stream;
use crate::request::Block;

const TITLE: &str = "HIP's runtime";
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

/// The version of the runtime that renumbered `hipMemoryType`.
const RELEASE_6: c_int = 60_000_000;

/// `hipPointerAttribute_t`, with room to grow.
#[repr(C)]
#[derive(Default)]
pub struct PointerAttributes {
    kind: c_uint,
    device: c_int,
    _pointers: [usize; 2],
    is_managed: c_int,
    _flags: c_uint,
    _spare: [usize; 8],
}

functions! {
    Functions:
    hipGetDevice(*mut c_int) -> u32;
    hipGetErrorName(u32) -> *const c_char;
    hipGetLastError() -> u32;
    hipMemGetAddressRange(*mut usize, *mut usize, usize) -> u32;
    hipMemcpy2DAsync(usize, usize, usize, usize, usize, usize, c_uint, usize) -> u32;
    hipMemcpyAsync(usize, usize, usize, c_uint, usize) -> u32;
    hipPointerGetAttributes(*mut PointerAttributes, usize) -> u32;
    hipRuntimeGetVersion(*mut c_int) -> u32;
    hipSetDevice(c_int) -> u32;
}

struct Hip {
    /// Never unloaded, since the runtime has threads.
    library: &'static Library,
    common: CommonFunctions,
    own: Functions,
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
    let common = CommonFunctions::find(library, TITLE, 1)?;
    let mut hip = Hip { own: Functions::find(library, TITLE, 0)?, common, library, capture_mode, version: 0 };
    let (mut count, mut version) = (0, 0);
    // SAFETY: it writes one integer.
    match hip.cleared(unsafe { (hip.common.count.1)(&mut count) }) {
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
    /// For a status that is not checked.
    fn cleared(&self, status: u32) -> u32 {
        if status != 0 {
            self.take_error(status);
        }
        status
    }
}

impl Vendor for Hip {
    fn common(&self) -> &CommonFunctions {
        &self.common
    }

    /// It cannot be captured, and early releases refuse the question.
    fn queries_default_stream(&self) -> bool {
        false
    }

    /// The thread remembers a failure, which its framework would take for that of its own next kernel.
    fn take_error(&self, status: u32) -> &CStr {
        // SAFETY: the first takes nothing, and the second gives static text for any number.
        unsafe {
            (self.own.hipGetLastError.1)();
            CStr::from_ptr((self.own.hipGetErrorName.1)(status))
        }
    }

    fn current(&self) -> Result<usize> {
        let mut ordinal = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, hipGetDevice(&mut ordinal)) }.map(|()| ordinal as usize)
    }

    fn open(&self, ordinal: usize) -> Result<usize> {
        Ok(ordinal)
    }

    fn enter(&self, ordinal: usize, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let previous = self.current()?;
        if previous == ordinal {
            return relaxed(self.capture_mode, body);
        }
        // SAFETY: it takes no pointer.
        let choose = |ordinal: usize| unsafe { call!(self, hipSetDevice(ordinal as c_int)) };
        choose(ordinal)?;
        let result = relaxed(self.capture_mode, body);
        choose(previous).and(result)
    }

    fn locate(&self, _: usize, address: usize) -> Result<MemoryKind> {
        let mut found = PointerAttributes::default();
        // SAFETY: it writes the attributes, and does not follow the address.
        match self.cleared(unsafe { (self.own.hipPointerGetAttributes.1)(&mut found, address) }) {
            INVALID_VALUE => return Ok(MemoryKind::Pageable),
            status => self.check("hipPointerGetAttributes", status)?,
        }
        // Release 6 put "unregistered" before "host" and "device".
        let kind = found.kind + c_uint::from(self.version < RELEASE_6);
        if kind == 0 {
            return Ok(MemoryKind::Pageable);
        }
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: it writes an address and a length.
        let has_range =
            unsafe { call!(self, hipMemGetAddressRange(&mut start, &mut bytes, address)) }.is_ok();
        let allocation = if has_range { start..start + bytes } else { address..address + 1 };
        Ok(match (kind, found.is_managed) {
            (1, 0) => MemoryKind::Pinned(allocation),
            _ => MemoryKind::Device {
                ordinal: found.device as usize,
                allocation,
                is_local: found.is_managed == 0,
            },
        })
    }

    unsafe fn copy(
        &self,
        Block { to, from, bytes }: Block,
        rows: usize,
        pitch: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The addresses give the direction.
        unsafe {
            match rows {
                1 => call!(self, hipMemcpyAsync(to, from, bytes, COPY_DEFAULT, stream.0)),
                _ => {
                    call!(self, hipMemcpy2DAsync(to, pitch, from, pitch, bytes, rows, COPY_DEFAULT, stream.0))
                }
            }
        }
    }

    fn image(&self, program: &Program) -> Result<Vec<u8>> {
        hiprtc::compile(self.library, self.version / 10_000_000, program.source)
    }

    /// AMD's file is a whole allocation. HIP's own export drops the offset in it, so this asks HSA.
    fn export_dmabuf(&self, _: usize, range: Range<usize>) -> Result<Option<(OwnedFd, u64)>> {
        const NAME: &str = "hsa_amd_portable_export_dmabuf";
        type Export = unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> u32;
        // SAFETY: the type is the header's. HIP has loaded and started the library, and keeps it loaded.
        let find = |library: &Library| unsafe { library.get::<Export>(NAME.as_bytes()) }.ok().map(|it| *it);
        // SAFETY: it loads nothing.
        let loaded = |name: &&str| unsafe { Library::open(Some(*name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
        let export = find(self.library).or_else(|| find(&HSA_LIBRARIES.iter().find_map(loaded)?));
        let Some(export) = export else { return Ok(None) };
        let (mut file, mut offset) = (-1, 0);
        // SAFETY: it writes a descriptor and an offset, and does not follow the address.
        match unsafe { export(range.start, range.len(), &mut file, &mut offset) } {
            // SAFETY: the descriptor is new, and so ours.
            0 => Ok(Some((unsafe { OwnedFd::from_raw_fd(file) }, offset))),
            status => Err(error!(
                Unavailable,
                "{NAME} failed with status {status:#x}; the range must lie in one allocation of hipMalloc's, \
                 so turn off PyTorch's expandable_segments, or copy through host memory"
            )),
        }
    }
}
