//! hipRTC, which comes with HIP's runtime. AMD has nothing like PTX, so kernels are compiled for the GPU at hand.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};
use recore_common::{Result, error};

use super::vendor::functions;

functions! {
    Functions:
    hiprtcCreateProgram(*mut usize, *const c_char, *const c_char, c_int, usize, usize) -> u32;
    hiprtcCompileProgram(usize, c_int, *const *const c_char) -> u32;
    hiprtcDestroyProgram(*mut usize) -> u32;
    hiprtcGetCode(usize, *mut u8) -> u32;
    hiprtcGetCodeSize(usize, *mut usize) -> u32;
    hiprtcGetProgramLog(usize, *mut u8) -> u32;
    hiprtcGetProgramLogSize(usize, *mut usize) -> u32;
}

/// Early releases have it within the `runtime`, and later ones beside it.
fn find(runtime: &Library, release: c_int) -> Result<Functions> {
    Functions::find(runtime, "hipRTC", 0).or_else(|_| {
        let names = [format!("libhiprtc.so.{release}"), "libhiprtc.so".into()];
        let paths =
            ["", "/opt/rocm/lib"].iter().flat_map(|dir| names.iter().map(|it| PathBuf::from(*dir).join(it)));
        // SAFETY: loading runs only the library's own initializers.
        let library =
            paths.into_iter().find_map(|path| unsafe { Library::open(Some(&path), RTLD_LAZY) }.ok());
        let missing = || error!(Unavailable, "HIP's compiler, libhiprtc.so, was not found; install ROCm's");
        Functions::find(Box::leak(Box::new(library.ok_or_else(missing)?)), "hipRTC", 0)
    })
}

/// Gives a code object for the thread's current GPU.
pub fn compile(runtime: &Library, release: c_int, source: &str) -> Result<Vec<u8>> {
    let (own, source) = (find(runtime, release)?, CString::new(source).expect("a source has no NUL"));
    // A fused multiply-add would round otherwise than the host does.
    let (options, mut program) = ([c"-ffp-contract=off".as_ptr(), c"-std=c++17".as_ptr()], 0);
    // SAFETY: the texts end in a zero, the program is used only once it is made, and each buffer has the size that
    // the library asks for.
    unsafe {
        if (own.hiprtcCreateProgram.1)(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, 0, 0) != 0 {
            return Err(error!(Device, "{} failed", own.hiprtcCreateProgram.0));
        }
        let is_compiled =
            (own.hiprtcCompileProgram.1)(program, options.len() as c_int, options.as_ptr()) == 0;
        let (size, get) = match is_compiled {
            true => (own.hiprtcGetCodeSize.1, own.hiprtcGetCode.1),
            false => (own.hiprtcGetProgramLogSize.1, own.hiprtcGetProgramLog.1),
        };
        let mut len = 0;
        size(program, &mut len);
        let mut bytes = vec![0; len + 1];
        let is_read = get(program, bytes.as_mut_ptr()) == 0;
        (own.hiprtcDestroyProgram.1)(&mut program);
        match is_compiled && is_read {
            true => Ok(bytes),
            false => Err(error!(
                Device,
                "hipRTC cannot compile recore's kernels: {}",
                String::from_utf8_lossy(&bytes)
            )),
        }
    }
}
