//! Arrays, text and statuses, between Python and C.

use std::ffi::{CStr, c_char};

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, PyArrayObject_fields};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::sys::{self, RECORE_INVALID_ARGUMENT, RECORE_OK, recore_status as Status};

pub type Array<'py> = Bound<'py, PyUntypedArray>;

pub fn error(py: Python, status: Status, message: &str) -> PyErr {
    let made =
        py.import("recore._errors").and_then(|errors| errors.call_method1("from_status", (status, message)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn check(py: Python, status: Status) -> PyResult<()> {
    if status == RECORE_OK {
        return Ok(());
    }
    // SAFETY: it is never null, and stays valid until this thread's next call; it is copied first.
    let message = unsafe { CStr::from_ptr(sys::recore_last_error()) }.to_string_lossy().into_owned();
    Err(error(py, status, &message))
}

/// Makes a call without the GIL, and returns what it wrote to its last argument.
///
/// # Safety
/// `call` uses no Python object.
pub unsafe fn fetch<T: Default>(py: Python, call: impl FnOnce(&mut T) -> Status) -> PyResult<T> {
    struct Detached<F>(F);
    // SAFETY: it stays on this thread. `detach` asks for `Send` only in order to keep Python objects out.
    unsafe impl<F> Send for Detached<F> {}

    let mut value = T::default();
    let call = Detached(|| call(&mut value));
    check(py, py.detach(move || { call }.0())).map(|()| value)
}

/// # Safety
/// As for `fetch`. If `call` succeeds, it has written text for `recore_text_free`.
pub unsafe fn fetch_text(py: Python, call: impl FnOnce(&mut *mut c_char) -> Status) -> PyResult<String> {
    // SAFETY: as the caller promises. The text is copied before it is freed.
    unsafe {
        let text = fetch(py, call)?;
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        sys::recore_text_free(text);
        Ok(copy)
    }
}

/// # Safety
/// As for `fetch`. If `call` succeeds, it has written a handle for `recore_bytes_free`.
pub unsafe fn fetch_bytes<'py>(
    py: Python<'py>,
    call: impl FnOnce(&mut *mut sys::recore_bytes) -> Status,
) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: as the caller promises. The bytes are copied before they are freed.
    unsafe {
        let (handle, mut data, mut len) = (fetch(py, call)?, std::ptr::null(), 0);
        let status = check(py, sys::recore_bytes_data(handle, &mut data, &mut len));
        let copy = status.map(|()| PyBytes::new(py, std::slice::from_raw_parts(data, len)));
        sys::recore_bytes_free(handle);
        copy
    }
}

/// An array's memory, valid while the array lives. `stride` is set for rows with gaps between them.
pub struct View<T> {
    pub start: *mut T,
    pub len: usize,
    pub stride: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Checks only what memory safety needs. The Python layer has checked and converted types and shapes.
pub fn rows<T>(array: &Array, access: Access) -> PyResult<View<T>> {
    // SAFETY: a live array points to a valid array object.
    let PyArrayObject_fields { data, flags, .. } = *unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    let size = size_of::<T>();
    let layout = match (array.shape(), array.strides()) {
        _ if array.dtype().itemsize() != size
            || (access == Access::Write && flags & NPY_ARRAY_WRITEABLE == 0) =>
        {
            None
        }
        _ if array.is_c_contiguous() => Some((array.len(), None)),
        (&[rows @ (1..), width], &[step @ (1..), inner])
            if (inner == size as isize || width == 1) && step % size as isize == 0 =>
        {
            let stride = step as usize / size;
            Some(((rows - 1) * stride + width, Some(stride)))
        }
        _ => None,
    };
    let (len, stride) = layout
        .ok_or_else(|| error(array.py(), RECORE_INVALID_ARGUMENT, "an array's layout is not usable"))?;
    Ok(View { start: data.cast(), len, stride })
}

pub fn packed<T>(array: &Array, access: Access) -> PyResult<(*mut T, usize)> {
    match rows(array, access)? {
        View { start, len, stride: None } => Ok((start, len)),
        _ => Err(error(array.py(), RECORE_INVALID_ARGUMENT, "an array is not contiguous")),
    }
}
