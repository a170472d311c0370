//! Traces.

use std::ffi::CString;

use pyo3::prelude::*;

#[pyfunction]
pub fn trace_start(py: Python, options: CString) -> PyResult<()> {
    call!(py, recore_trace_start(options.as_ptr()))
}

#[pyfunction]
pub fn trace_stop(py: Python) -> PyResult<()> {
    call!(py, recore_trace_stop())
}
