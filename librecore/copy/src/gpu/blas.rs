//! Matrix multiplication by the vendor's BLAS, for measuring a GPU.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, bail, error};

use super::device::{Device, VENDORS};
use super::driver::{Allocation, Event};
use super::vendor::functions;
use crate::copier::Stream;

functions! {
    Functions:
    create[cublasCreate_v2, rocblas_create_handle](*mut usize) -> u32;
    destroy[cublasDestroy_v2, rocblas_destroy_handle](usize) -> u32;
    sgemm[cublasSgemm_v2, rocblas_sgemm](
        usize, c_int, c_int, c_int, c_int, c_int, *const f32, usize, c_int, usize, c_int, *const f32, usize, c_int
    ) -> u32;
}

struct Blas {
    title: &'static str,
    files: &'static [&'static str],
    not_transposed: c_int,
}

/// In the order of `VENDORS`.
static LIBRARIES: [Blas; 2] = [
    Blas {
        title: "cuBLAS",
        files: &[
            "libcublas.so.13",
            "libcublas.so.12",
            "libcublas.so.11",
            "/usr/local/cuda/lib64/libcublas.so",
        ],
        not_transposed: 0,
    },
    Blas {
        title: "rocBLAS",
        files: &["librocblas.so", "librocblas.so.5", "librocblas.so.4", "/opt/rocm/lib/librocblas.so"],
        not_transposed: 111,
    },
];

/// The first library that gives a handle: one may be too new for the driver.
fn open(device: &Device, vendor: usize) -> Result<(Functions, usize)> {
    let Blas { title, files, .. } = &LIBRARIES[vendor];
    let mut opened = Err(error!(Unavailable, "{title} was not found; add its folder to LD_LIBRARY_PATH"));
    // SAFETY: loading runs only the library's own initializers.
    for library in files.iter().filter_map(|file| unsafe { Library::open(Some(*file), RTLD_LAZY) }.ok()) {
        // It may have threads, so it is never unloaded.
        opened = Functions::find(&ManuallyDrop::new(library), title, vendor).and_then(|functions| {
            let ((name, create), mut handle) = (functions.create, 0);
            // SAFETY: it writes one handle.
            device.driver.enter(&mut || check(name, unsafe { create(&mut handle) }))?;
            Ok((functions, handle))
        });
        if opened.is_ok() {
            break;
        }
    }
    opened
}

fn check(function: &str, status: u32) -> Result<()> {
    if status != 0 {
        bail!(Device, "{function} failed with status {status}");
    }
    Ok(())
}

/// Three square matrices of float32 on a GPU, whose contents are arbitrary at first.
pub struct Matmul {
    device: &'static Device,
    functions: Functions,
    not_transposed: c_int,
    handle: usize,
    side: u16,
    /// The two factors, and their product.
    pub matrices: [Allocation; 3],
}

impl Matmul {
    pub fn new(device: &'static Device, side: u16) -> Result<Self> {
        let vendor = VENDORS.iter().position(|&it| it == device.vendor).expect("a device has a vendor");
        let matrix = || device.allocate(usize::from(side).pow(2) * size_of::<f32>());
        let matrices = [matrix()?, matrix()?, matrix()?];
        let (functions, handle) = open(device, vendor)?;
        Ok(Self {
            device,
            functions,
            not_transposed: LIBRARIES[vendor].not_transposed,
            handle,
            side,
            matrices,
        })
    }

    /// Computes the product on the default stream, and waits for it.
    pub fn run(&self) -> Result<()> {
        let ((name, sgemm), plain, n) = (self.functions.sgemm, self.not_transposed, self.side.into());
        let [a, b, c] = self.matrices.each_ref().map(Allocation::address);
        let mut queue = || {
            // SAFETY: each matrix has that side, and is freed only after a wait for the whole device. The scalars
            // are read before it returns.
            check(name, unsafe { sgemm(self.handle, plain, plain, n, n, n, &1.0, a, n, b, n, &0.0, c, n) })
        };
        let end = Event::new(self.device.driver, false)?;
        self.device.driver.enter(&mut queue)?;
        end.record(Stream::default()).and_then(|()| end.wait())
    }
}

impl Drop for Matmul {
    fn drop(&mut self) {
        let (name, destroy) = self.functions.destroy;
        // SAFETY: the handle is valid, and is not used again.
        _ = self.device.driver.enter(&mut || check(name, unsafe { destroy(self.handle) }));
    }
}
