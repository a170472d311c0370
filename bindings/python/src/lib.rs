//! `recore._native`: the C ABI, one to one, with the GIL released. The `recore` package is its only user.
#![allow(unsafe_code)]

/// Calls the C ABI without the GIL. After `fetch`, `fetch_text` or `fetch_bytes`, it returns the last
/// argument, which is omitted.
///
/// SAFETY, for every use: each handle is owned by a Python object that the method borrows, and each
/// pointer and length are those of an argument that outlives the call.
macro_rules! call {
    ($py:expr, $function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: see the macro.
        unsafe { $crate::convert::fetch($py, |(): &mut ()| $crate::sys::$function($($argument),*)) }
    };
    ($py:expr, $fetch:ident $function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: see the macro.
        unsafe { $crate::convert::$fetch($py, |out| $crate::sys::$function($($argument,)* out)) }
    };
}

/// Declares methods of a class that each `call!` one function, with the handle before the arguments given.
macro_rules! methods {
    (
        $class:ident:
        $($name:ident($($parameter:ident: $type:ty),*) $(-> $output:ty)?
            = $($callee:ident)+($($argument:expr),*) $(=> $wrap:ident)?;)*
    ) => {
        #[pymethods]
        #[allow(unused_parens)]
        impl $class {
            $(fn $name(&self, py: Python, $($parameter: $type),*) -> PyResult<($($output)?)> {
                call!(py, $($callee)+(self.0 $(, $argument)*))$(.map($wrap))?
            })*
        }
    };
}

/// Declares a Python class that owns a handle. Its second field, if any, is dropped after the handle is freed.
///
/// Freeing can save a store, or wait for a peer that is a thread of this interpreter, so it releases the GIL.
macro_rules! handle {
    ($name:ident($type:ident $(, $owner:ty)?), $free:ident) => {
        #[pyclass(frozen, module = "recore._native")]
        pub struct $name(pub *mut $crate::sys::$type $(, #[allow(dead_code)] pub $owner)?);

        // SAFETY: the header lets threads share handles.
        unsafe impl Send for $name {}
        // SAFETY: likewise.
        unsafe impl Sync for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                let this = &*self;
                // SAFETY: the handle is ours, and no method can be running.
                let free = move || unsafe { $crate::sys::$free({ this }.0) };
                Python::try_attach(|py| py.detach(free)).unwrap_or_else(free);
            }
        }
    };
}

mod cache;
mod call;
mod convert;
mod copy;
mod endpoint;
mod hash;
mod overlap;
mod server;
mod store;
mod sys;
mod table;
mod trace;

use std::ffi::CStr;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // SAFETY: the version is static text.
    module.add("VERSION", unsafe { CStr::from_ptr(sys::recore_version()) }.to_string_lossy())?;
    // NumPy's C interface is found at its first use, which could not import it once Python is shutting down.
    numpy::dtype::<f32>(module.py());
    server::let_ctrl_c_end_waits(module.py())?;
    module.add_function(wrap_pyfunction!(hash::hash, module)?)?;
    module.add_function(wrap_pyfunction!(hash::hash_arrow, module)?)?;
    module.add_function(wrap_pyfunction!(store::freeze, module)?)?;
    module.add_function(wrap_pyfunction!(store::list_checkpoints, module)?)?;
    module.add_function(wrap_pyfunction!(store::prepare_exit, module)?)?;
    module.add_function(wrap_pyfunction!(server::reshard, module)?)?;
    module.add_function(wrap_pyfunction!(trace::trace_start, module)?)?;
    module.add_function(wrap_pyfunction!(trace::trace_stop, module)?)?;
    module.add_class::<server::Server>()?;
    module.add_class::<store::Store>()?;
    module.add_class::<table::Table>()?;
    module.add_class::<table::Tables>()?;
    module.add_class::<table::Scan>()?;
    module.add_class::<cache::Cache>()?;
    module.add_class::<copy::Copier>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<endpoint::Region>()?;
    module.add_class::<endpoint::Listener>()?;
    module.add_class::<endpoint::Connection>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<call::Future>()
}
