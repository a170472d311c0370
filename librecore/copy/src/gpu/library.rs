//! What the vendors' libraries are called through alike.
#![allow(unsafe_code)]

use std::ffi::c_uint;

/// Declares `Functions`. Addresses and handles are given as `usize`, which is passed as a pointer is.
macro_rules! functions {
    ($library:literal: $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn find(library: &Library) -> Result<Self> {
                let lacks = |name| recore_common::error!(Unavailable, "{} is too old: it lacks {name}", $library);
                Ok(Self {
                    // SAFETY: the type is the one in the vendor's header.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| lacks(stringify!($name)))?,)*
                })
            }
        }
    };
}

pub(super) use functions;

/// The vendor's ThreadExchangeStreamCaptureMode.
pub type CaptureMode = unsafe extern "C" fn(*mut c_uint) -> u32;

const CAPTURE_RELAXED: c_uint = 2;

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
