//! Tables and scans.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::cache::Cache;
use crate::convert::Access::{Read, Write};
use crate::convert::{Array, packed};
use crate::sys;

handle!(Table(recore_table), recore_table_free);
handle!(Scan(recore_scan), recore_scan_free);

methods! {
    Table:
    width() -> usize = fetch recore_table_width();
    state_width() -> usize = fetch recore_table_state_width();
    settings() -> String = fetch_text recore_table_settings();
    info() -> String = fetch_text recore_table_info();
    configure(settings: CString) = recore_table_configure(settings.as_ptr());
    offer(offer: CString) -> bool = fetch recore_table_offer(offer.as_ptr());
    schedule_lr(lr: f64, unscaled: f64, starts: bool) = recore_table_schedule_lr(lr, unscaled, starts);
    stats() -> String = fetch_text recore_table_stats();
    len() -> u64 = fetch recore_table_len();
    lr() -> f64 = fetch recore_table_lr();
    set_lr(lr: f64) = recore_table_set_lr(lr);
    steps() -> u64 = fetch recore_table_steps();
    set_steps(steps: u64) = recore_table_set_steps(steps);
    clear() = recore_table_clear();
    scan() -> Scan = fetch recore_scan_new() => Scan;
}

#[pymethods]
impl Table {
    fn gradients(&self, py: Python, keys: Array, counts: Array, grads: Array) -> PyResult<usize> {
        let (keys, counts, grads) = (packed(&keys, Write)?, packed(&counts, Write)?, packed(&grads, Write)?);
        call!(py, fetch recore_table_gradients(self.0, keys.0, keys.1, counts.0, counts.1, grads.0, grads.1))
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
}

#[pymethods]
impl Scan {
    fn next(&self, py: Python, keys: Array, rows: Array, state: Array) -> PyResult<usize> {
        let (keys, rows, state) = (packed(&keys, Write)?, packed(&rows, Write)?, packed(&state, Write)?);
        call!(py, fetch recore_scan_next(self.0, keys.0, keys.1, rows.0, rows.1, state.0, state.1))
    }
}

/// Several tables, for the calls that take a list of them.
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

    fn new_cache(&self, py: Python, options: CString) -> PyResult<Cache> {
        call!(py, fetch recore_cache_new(self.handles.as_ptr(), self.handles.len(), options.as_ptr()))
            .map(Cache)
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
