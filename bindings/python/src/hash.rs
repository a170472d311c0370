//! The keys of strings, and Arrow's streams in capsules.

use std::ffi::{CStr, c_void};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyList, PyString};

use crate::convert::Access::Write;
use crate::convert::{Array, error, packed};
use crate::sys::RECORE_INVALID_ARGUMENT;
use crate::table::Table;

/// What Arrow calls a capsule that holds a stream.
const STREAM: &CStr = c"arrow_array_stream";

/// Errors number the strings from `first`.
#[pyfunction]
pub fn hash(py: Python, strings: Bound<PyList>, first: usize, keys: Array) -> PyResult<()> {
    let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
    for (at, string) in (first..).zip(&strings) {
        let utf8 = match string.cast::<PyString>() {
            Ok(text) => text.to_str().ok().map(str::as_bytes),
            Err(_) => string.cast::<PyBytes>().ok().map(|it| it.as_bytes()),
        };
        let Some(utf8) = utf8 else {
            let message = format!(
                "id {at} must be Unicode text or bytes to be hashed; got {:.80}",
                string.repr()?.to_string()
            );
            return Err(error(py, RECORE_INVALID_ARGUMENT, &message));
        };
        bytes.extend_from_slice(utf8);
        offsets.push(bytes.len() as i64);
    }
    let (keys, count) = packed(&keys, Write)?;
    call!(py, recore_hash(bytes.as_ptr(), bytes.len(), offsets.as_ptr(), offsets.len(), keys, count))
}

#[pyfunction]
pub fn hash_arrow(py: Python, stream: Bound<PyCapsule>, keys: Array) -> PyResult<()> {
    let (stream, (keys, count)) = (stream.pointer_checked(Some(STREAM))?, packed(&keys, Write)?);
    call!(py, recore_hash_arrow(stream.as_ptr().cast(), keys, count))
}

/// Arrow's `ArrowArrayStream`. A consumer that takes it leaves `release` null.
#[derive(Default)]
#[repr(C)]
struct Stream {
    callbacks: [usize; 3],
    release: Option<unsafe extern "C" fn(*mut Stream)>,
    private_data: *mut c_void,
}

// SAFETY: Arrow lets a stream move between threads.
unsafe impl Send for Stream {}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: no consumer has taken it. Releasing may close a store, which must not hold the GIL.
        let mut release = || _ = self.release.map(|release| unsafe { release(self) });
        if Python::try_attach(|py| py.detach(&mut release)).is_none() {
            release();
        }
    }
}

#[pymethods]
impl Table {
    fn arrow_stream<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let mut stream = Stream::default();
        call!(py, recore_table_arrow_stream(self.0, (&raw mut stream).cast()))?;
        PyCapsule::new_with_value(py, stream, STREAM)
    }
}
