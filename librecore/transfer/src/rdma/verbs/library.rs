//! libibverbs, loaded on first use and never unloaded.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use recore_common::{Error, Result, bail, error};

use super::abi::*;

/// Most functions also exist in an incompatible version 1.0, so each is asked for by version.
macro_rules! functions {
    ($($version:literal $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Since rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
            /// Since rdma-core 35.
            pub ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> u32>,
        }

        impl Library {
            fn find_functions(handle: NonNull<c_void>) -> Result<Self> {
                Ok(Self {
                    // SAFETY: these are the header's signatures, which a version fixes.
                    $($name: unsafe { function(handle, stringify!($name), $version) }?,)*
                    // SAFETY: likewise.
                    ibv_reg_dmabuf_mr: unsafe { function(handle, "ibv_reg_dmabuf_mr", "1.12") }.ok(),
                    // SAFETY: likewise.
                    ibv_is_fork_initialized: unsafe { function(handle, "ibv_is_fork_initialized", "1.13") }.ok(),
                })
            }
        }
    };
}

type RegisterDmaBuf = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

functions! {
    "1.1" ibv_fork_init() -> c_int;
    "1.1" ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    "1.1" ibv_free_device_list(*mut *mut ibv_device);
    "1.1" ibv_get_device_name(*mut ibv_device) -> *const c_char;
    "1.1" ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    "1.1" ibv_close_device(*mut ibv_context) -> c_int;
    "1.1" ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    "1.1" ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    "1.11" _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    "1.1" ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    "1.1" ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    "1.7" ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    "1.1" ibv_dereg_mr(*mut ibv_mr) -> c_int;
    "1.0" ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    "1.0" ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    "1.1" ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    "1.1" ibv_destroy_cq(*mut ibv_cq) -> c_int;
    "1.1" ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    "1.1" ibv_ack_cq_events(*mut ibv_cq, u32);
    "1.1" ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    "1.1" ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    "1.1" ibv_destroy_qp(*mut ibv_qp) -> c_int;
    "1.1" ibv_wc_status_str(u32) -> *const c_char;
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY
            .get_or_init(|| Self::load(c"libibverbs.so.1")?.guard_against_forks())
            .as_ref()
            .map_err(Error::clone)
    }

    /// Before Linux 5.12, a fork would otherwise take the queues away from the adapter. The guard keeps registered
    /// pages from children, and many releases of the library apply it even where it is not needed.
    pub fn guard_against_forks(self) -> Result<Self> {
        // SAFETY: it takes no argument, and may be called at any time.
        if self.ibv_is_fork_initialized.is_some_and(|status| unsafe { status() } == IBV_FORK_UNNEEDED) {
            return Ok(self);
        }
        // SAFETY: likewise.
        check(unsafe { (self.ibv_fork_init)() }).map(|()| self).map_err(|cause| {
            error!(
                Unavailable,
                "on this kernel a fork would break RDMA, and libibverbs cannot prevent that ({cause}), perhaps \
                 since another library has used it first; set RDMAV_FORK_SAFE=1"
            )
        })
    }

    pub fn load(file: &CStr) -> Result<Self> {
        // SAFETY: the name is a C string, and the library's initializers ask nothing of us.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        Self::find_functions(NonNull::new(handle).ok_or_else(|| {
            // SAFETY: after a failure, `dlerror` returns this thread's message.
            let cause = unsafe { text(libc::dlerror()) };
            error!(
                Unavailable,
                "RDMA needs libibverbs, which is missing ({cause}); install rdma-core, or on Debian and \
                 Ubuntu ibverbs-providers"
            )
        })?)
    }
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F>(library: NonNull<c_void>, name: &str, version: &str) -> Result<F> {
    let (symbol, version) = (format!("{name}\0"), format!("IBVERBS_{version}\0"));
    // SAFETY: the library is open, and both strings end in a zero.
    let address = unsafe { libc::dlvsym(library.as_ptr(), symbol.as_ptr().cast(), version.as_ptr().cast()) };
    if address.is_null() {
        bail!(Unavailable, "libibverbs lacks {name}; install rdma-core 32 or later");
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// `string` must be null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promised.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// An object of the library, destroyed on drop. Its holder keeps alive whatever it was made from.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
}

// SAFETY: the verbs are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must have just come from the call that `destroy` undoes.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy, process: std::process::id() })
    }

    pub fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares the device's file, and would destroy its parent's object.
        if self.process == std::process::id() {
            // SAFETY: the object is ours, and nothing that was made from it is left.
            unsafe { (self.destroy)(self.get()) };
        }
    }
}

/// For the verbs that return an error number. Some providers negate it, or return -1 and set `errno`.
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}
