//! Arrays, text and statuses, between Python and C.

use std::ffi::{CStr, CString, c_char};

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, PyArrayObject_fields};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::sys::{self, Ptr, Status};

pub type Array<'py> = Bound<'py, PyUntypedArray>;

const INVALID_ARGUMENT: Status = 1;

fn error(py: Python, status: Status, message: &str) -> PyErr {
    let made =
        py.import("recore._errors").and_then(|errors| errors.call_method1("from_status", (status, message)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn check(py: Python, status: Status) -> PyResult<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: it is never null, and stays valid until this thread's next call; it is copied first.
    let message = unsafe { CStr::from_ptr(sys::recore_last_error()) }.to_string_lossy().into_owned();
    Err(error(py, status, &message))
}

/// Makes a call without the GIL, and returns what it wrote to its last argument.
pub fn fetch<T: Default + Send>(py: Python, call: impl FnOnce(&mut T) -> Status + Send) -> PyResult<T> {
    let mut value = T::default();
    check(py, py.detach(|| call(&mut value))).map(|()| value)
}

pub fn fetch_text(py: Python, call: impl FnOnce(&mut Ptr<c_char>) -> Status + Send) -> PyResult<String> {
    let text = fetch(py, call)?;
    // SAFETY: the call succeeded, so this is text that we own, and free once it is copied.
    unsafe {
        let copy = CStr::from_ptr(text.0).to_string_lossy().into_owned();
        sys::recore_text_free(text);
        Ok(copy)
    }
}

pub fn text(owner: &CString) -> Ptr<c_char> {
    Ptr::new(owner.as_ptr())
}

/// An array's memory, valid while the array lives. `stride` is set for rows with gaps between them.
pub struct View<T> {
    pub start: Ptr<T>,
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
    let (len, stride) =
        layout.ok_or_else(|| error(array.py(), INVALID_ARGUMENT, "an array's layout is not usable"))?;
    Ok(View { start: Ptr::new(data.cast()), len, stride })
}

pub fn packed<T>(array: &Array, access: Access) -> PyResult<(Ptr<T>, usize)> {
    match rows(array, access)? {
        View { start, len, stride: None } => Ok((start, len)),
        _ => Err(error(array.py(), INVALID_ARGUMENT, "an array is not contiguous")),
    }
}
