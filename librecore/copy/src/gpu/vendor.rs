//! What recore needs of a vendor's library. Most functions are alike in CUDA and HIP, but for their names.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::OwnedFd;

use libloading::os::unix::Library;
use recore_common::{Error, Result, Status};

use crate::copier::Stream;
use crate::request::Block;

// CUDA and HIP give these the same numbers.
const OUT_OF_MEMORY: u32 = 2;
pub const NO_DEVICE: u32 = 100;
pub const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;
const CAPTURE_RELAXED: c_uint = 2;

/// Declares a table of functions, each with its name. One that two libraries have lists CUDA's name and then
/// HIP's. Addresses and handles are declared as `usize`, which is passed as a pointer is.
macro_rules! functions {
    ($table:ident: $($field:ident $([$($name:ident),*])? ($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $field: (&'static str, unsafe extern "C" fn($($argument),*) -> $result),)*
        }

        impl $table {
            pub fn find(library: &Library, title: &str, which_name: usize) -> Result<Self> {
                Ok(Self {$($field: {
                    let name = [$($(stringify!($name),)*)? stringify!($field)][which_name];
                    let lacks = |_| recore_common::error!(Unavailable, "{title} is too old: it lacks {name}");
                    // SAFETY: the type is the one in the vendor's header.
                    (name, *unsafe { library.get(name.as_bytes()) }.map_err(lacks)?)
                },)*})
            }
        }
    };
}

/// Calls a function of the vendor's `own` table, or of the `common` one, and checks its status.
macro_rules! call {
    ($vendor:expr, common.$function:ident $arguments:tt) => {
        $vendor.check($vendor.common().$function.0, ($vendor.common().$function.1) $arguments)
    };
    ($vendor:expr, $function:ident $arguments:tt) => {
        $vendor.check($vendor.own.$function.0, ($vendor.own.$function.1) $arguments)
    };
}

pub(super) use {call, functions};

functions! {
    CommonFunctions:
    new_event[cuEventCreate, hipEventCreateWithFlags](*mut usize, c_uint) -> u32;
    destroy_event[cuEventDestroy_v2, hipEventDestroy](usize) -> u32;
    query_event[cuEventQuery, hipEventQuery](usize) -> u32;
    record_event[cuEventRecord, hipEventRecord](usize, usize) -> u32;
    wait_for_event[cuEventSynchronize, hipEventSynchronize](usize) -> u32;
    count[cuDeviceGetCount, hipGetDeviceCount](*mut c_int) -> u32;
    allocate[cuMemAlloc_v2, hipMalloc](*mut usize, usize) -> u32;
    allocate_pinned[cuMemHostAlloc, hipHostMalloc](*mut usize, usize, c_uint) -> u32;
    free[cuMemFree_v2, hipFree](usize) -> u32;
    new_stream[cuStreamCreate, hipStreamCreateWithFlags](*mut usize, c_uint) -> u32;
    destroy_stream[cuStreamDestroy_v2, hipStreamDestroy](usize) -> u32;
    stream_wait[cuStreamWaitEvent, hipStreamWaitEvent](usize, usize, c_uint) -> u32;
    load_module[cuModuleLoadData, hipModuleLoadData](*mut usize, *const u8) -> u32;
    find_kernel[cuModuleGetFunction, hipModuleGetFunction](*mut usize, usize, *const c_char) -> u32;
    launch[cuLaunchKernel, hipModuleLaunchKernel](
        usize, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, usize, *const *const c_void, usize
    ) -> u32;
    is_capturing[cuStreamIsCapturing, hipStreamIsCapturing](usize, *mut c_uint) -> u32;
}

/// What kind of memory an address is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Unknown to the driver.
    Pageable,
    /// The host's, in this range, which a GPU can reach by itself.
    Pinned(Range<usize>),
    /// A GPU's, or managed by the driver. It `is_local` if a kernel in the context that was asked can surely use it.
    Device { ordinal: usize, allocation: Range<usize>, is_local: bool },
}

/// A file of kernels. Each takes one argument, and runs in blocks of `BLOCK_THREADS`.
pub struct Program {
    /// In the C++ that both vendors compile, with no includes.
    pub source: &'static str,
    /// What `make kernels` made of it.
    pub ptx: &'static str,
}

pub const BLOCK_THREADS: usize = 256;

/// A function of a `Program`, loaded on one GPU.
#[derive(Clone, Copy)]
pub struct Kernel(pub usize);

/// A loaded library whose driver has started. A `context` is from `open`.
pub trait Vendor: Send + Sync {
    fn common(&self) -> &CommonFunctions;

    /// Whether the default stream may be asked if it is being captured.
    fn queries_default_stream(&self) -> bool;

    /// Names a failure. Every failure passes through here, so that the library can be made to forget it.
    fn take_error(&self, status: u32) -> &CStr;

    /// The calling thread's GPU, or 0 if it has chosen none.
    fn current(&self) -> Result<usize>;

    fn open(&self, ordinal: usize) -> Result<usize>;

    /// Runs `body` on that GPU, and then restores the thread's own.
    fn enter(&self, context: usize, body: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    fn locate(&self, context: usize, address: usize) -> Result<MemoryKind>;

    /// Within `enter`, queues `rows` copies from `first` on, `pitch` bytes apart on both sides.
    ///
    /// # Safety
    /// Each side is device or pinned memory, which is valid and left alone until the stream has passed it.
    unsafe fn copy(&self, first: Block, rows: usize, pitch: usize, stream: Stream) -> Result<()>;

    /// Within `enter`, gives what the driver loads the program from.
    fn image(&self, program: &Program) -> Result<Vec<u8>>;

    /// Gives a file that holds the range, and perhaps more, and the range's offset in it.
    fn export_dmabuf(&self, context: usize, range: Range<usize>) -> Result<Option<(OwnedFd, u64)>>;

    fn check(&self, function: &str, status: u32) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => Status::OutOfMemory,
            NOT_SUPPORTED => Status::Unavailable,
            _ => Status::Device,
        };
        let name = self.take_error(status).to_string_lossy();
        Err(Error::new(kind, format!("{function} failed with {name} ({status})")))
    }

    fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, common.count(&mut count)) }.map(|()| count as usize)
    }
}

/// The vendor's ThreadExchangeStreamCaptureMode.
pub type CaptureMode = unsafe extern "C" fn(*mut c_uint) -> u32;

/// By default, waiting or allocating while any thread captures a graph fails, and spoils that graph.
pub fn relaxed<T>(exchange: Option<CaptureMode>, body: impl FnOnce() -> T) -> T {
    let mut mode = CAPTURE_RELAXED;
    // SAFETY: it swaps one integer with the thread's.
    let mut swap = || exchange.is_some_and(|exchange| unsafe { exchange(&mut mode) } == 0);
    let (is_swapped, result) = (swap(), body());
    if is_swapped {
        swap();
    }
    result
}
