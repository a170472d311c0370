//! Exporting a GPU's memory, on the stand-in for the vendors' libraries. `tests/standin` tests the rest.
#![cfg(target_arch = "x86_64")] // Elsewhere the tests are cross-compiled, and `cc` is not.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use recore_common::{Error, Result, Status};
use recore_copy::gpu::Device;

const PAGE: usize = 4096;

fn export_dmabuf(device: &str, address: usize, len: usize) -> Result<Option<(OwnedFd, u64)>> {
    Device::open(device)?.export_dmabuf(address, len)
}

/// Loads the stand-in under the library's name, and gives four pages of each of two GPUs.
fn device_memory(vendor: &str, library: &str) -> [usize; 2] {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/standin");
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(library);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-pthread", &format!("-Wl,-soname,{library}"), "-o"]).arg(&built);
    compiler.args(["standin.c", &format!("{vendor}.c"), "kernels.cpp"].map(|name| sources.join(name)));
    assert!(compiler.status().unwrap().success());
    // SAFETY: the library has no initializers, and this is the function's type.
    unsafe {
        let standin = Box::leak(Box::new(libloading::Library::new(&built).unwrap()));
        let allocate = standin.get::<extern "C" fn(i32, usize) -> usize>(b"standin_allocate").unwrap();
        [0, 1].map(|ordinal| allocate(ordinal, 4 * PAGE))
    }
}

#[test]
fn the_offset_is_that_of_the_range_in_its_file() {
    // CUDA exports the pages around the range, and ROCm the whole allocation.
    for (vendor, library, place, size) in
        [("cuda", "libcuda.so.1", 100, 2 * PAGE), ("hip", "libamdhip64.so", PAGE + 100, 4 * PAGE)]
    {
        let ([start, on_second], on_host) = (device_memory(vendor, library), [0u8; 8]);
        let (file, offset) = export_dmabuf(vendor, start + PAGE + 100, PAGE).unwrap().unwrap();
        // The second CUDA GPU says that it has no dma-buf.
        assert_eq!(
            export_dmabuf(&format!("{vendor}:1"), on_second, PAGE).unwrap().is_none(),
            vendor == "cuda"
        );
        assert_eq!((offset, File::from(file).metadata().unwrap().len()), (place as u64, size as u64));
        for (ordinal, address, len) in [
            (0, start, 0),
            (0, start, 4 * PAGE + 1),
            (0, start, usize::MAX),
            (1, start, PAGE),
            (0, on_host.as_ptr() as usize, 8),
        ] {
            let refusal = export_dmabuf(&format!("{vendor}:{ordinal}"), address, len);
            assert!(matches!(refusal, Err(Error { status: Status::InvalidArgument, .. })), "{refusal:?}");
        }
    }
}
