//! Tables and scans.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::convert::Access::{Read, Write};
use crate::convert::{Array, packed};
use crate::sys;

handle!(Table(recore_table), recore_table_free);
handle!(Scan(recore_scan), recore_scan_free);

#[pymethods]
impl Table {
    fn width(&self, py: Python) -> PyResult<usize> {
        call!(py, fetch recore_table_width(self.0))
    }

    fn state_width(&self, py: Python) -> PyResult<usize> {
        call!(py, fetch recore_table_state_width(self.0))
    }

    fn settings(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_table_settings(self.0))
    }

    fn info(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_table_info(self.0))
    }

    fn configure(&self, py: Python, settings: CString) -> PyResult<()> {
        call!(py, recore_table_configure(self.0, settings.as_ptr()))
    }

    fn offer(&self, py: Python, offer: CString) -> PyResult<bool> {
        call!(py, fetch recore_table_offer(self.0, offer.as_ptr()))
    }

    fn schedule_lr(&self, py: Python, lr: f64, unscaled: f64, starts: bool) -> PyResult<()> {
        call!(py, recore_table_schedule_lr(self.0, lr, unscaled, starts))
    }

    fn gradients(&self, py: Python, keys: Array, counts: Array, grads: Array) -> PyResult<usize> {
        let (keys, counts, grads) = (packed(&keys, Write)?, packed(&counts, Write)?, packed(&grads, Write)?);
        call!(py, fetch recore_table_gradients(self.0, keys.0, keys.1, counts.0, counts.1, grads.0, grads.1))
    }

    fn stats(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_table_stats(self.0))
    }

    fn len(&self, py: Python) -> PyResult<u64> {
        call!(py, fetch recore_table_len(self.0))
    }

    fn lr(&self, py: Python) -> PyResult<f64> {
        call!(py, fetch recore_table_lr(self.0))
    }

    fn set_lr(&self, py: Python, lr: f64) -> PyResult<()> {
        call!(py, recore_table_set_lr(self.0, lr))
    }

    fn steps(&self, py: Python) -> PyResult<u64> {
        call!(py, fetch recore_table_steps(self.0))
    }

    fn set_steps(&self, py: Python, steps: u64) -> PyResult<()> {
        call!(py, recore_table_set_steps(self.0, steps))
    }

    fn contains(&self, py: Python, keys: Array, found: Array) -> PyResult<()> {
        let ((keys, count), (found, len)) = (packed(&keys, Read)?, packed(&found, Write)?);
        call!(py, recore_table_contains(self.0, keys, count, found, len))
    }

    fn delete(&self, py: Python, keys: Array) -> PyResult<u64> {
        let (keys, count) = packed(&keys, Read)?;
        call!(py, fetch recore_table_delete(self.0, keys, count))
    }

    fn prefetch(&self, py: Python, keys: Array) -> PyResult<()> {
        let (keys, count) = packed(&keys, Read)?;
        call!(py, recore_table_prefetch(self.0, keys, count))
    }

    fn clear(&self, py: Python) -> PyResult<()> {
        call!(py, recore_table_clear(self.0))
    }

    fn scan(&self, py: Python) -> PyResult<Scan> {
        call!(py, fetch recore_scan_new(self.0)).map(Scan)
    }
}

#[pymethods]
impl Scan {
    fn next(&self, py: Python, keys: Array, rows: Array, state: Array) -> PyResult<usize> {
        let (keys, rows, state) = (packed(&keys, Write)?, packed(&rows, Write)?, packed(&state, Write)?);
        call!(py, fetch recore_scan_next(self.0, keys.0, keys.1, rows.0, rows.1, state.0, state.1))
    }
}

/// Several tables, for the calls on pending gradients.
#[pyclass(frozen, module = "recore._native")]
pub struct Tables {
    handles: Vec<*const sys::recore_table>,
    _owners: Vec<Py<Table>>,
}

// SAFETY: the header lets threads share handles.
unsafe impl Send for Tables {}
// SAFETY: likewise.
unsafe impl Sync for Tables {}

#[pymethods]
impl Tables {
    #[new]
    fn new(tables: Vec<Py<Table>>) -> Self {
        Self { handles: tables.iter().map(|table| table.get().0.cast_const()).collect(), _owners: tables }
    }

    fn step(&self, py: Python) -> PyResult<()> {
        call!(py, recore_step(self.handles.as_ptr(), self.handles.len()))
    }

    fn apply_gradients(&self, py: Python) -> PyResult<()> {
        call!(py, recore_apply_gradients(self.handles.as_ptr(), self.handles.len()))
    }

    fn discard(&self, py: Python) -> PyResult<()> {
        call!(py, recore_discard(self.handles.as_ptr(), self.handles.len()))
    }

    fn scale_gradients(&self, py: Python, factor: f64) -> PyResult<()> {
        call!(py, recore_scale_gradients(self.handles.as_ptr(), self.handles.len(), factor))
    }

    fn gradient_norm(&self, py: Python, order: f64) -> PyResult<f64> {
        call!(py, fetch recore_gradient_norm(self.handles.as_ptr(), self.handles.len(), order))
    }
}
