//! Calls and futures, which keep alive the arrays that the library points into.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use numpy::PyUntypedArrayMethods;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::Access::{self, Read, Write};
use crate::convert::{Array, View, check, error, packed, rows};
use crate::overlap::{Footprint, any_overlap};
use crate::sys;
use crate::table::Table;

/// As `call!`, but keeps the GIL: these calls only record their arguments.
macro_rules! record {
    ($py:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: as for `call!`; the arrays are kept for as long as the handle.
        check($py, unsafe { sys::$function($($argument),*) })
    };
}

#[pyclass(frozen, module = "recore._native")]
pub struct Call {
    handle: *mut sys::recore_call,
    /// Its arrays and tables. They outlive the handle, so freeing that never saves a store, and can keep the GIL.
    owners: Mutex<Vec<Py<PyAny>>>,
    /// Only a read has outputs, and so needs footprints.
    is_read: AtomicBool,
    footprints: Mutex<Vec<Footprint>>,
}

// SAFETY: the header lets threads share handles.
unsafe impl Send for Call {}
// SAFETY: likewise.
unsafe impl Sync for Call {}

impl Call {
    fn keep<T>(&self, array: Array, access: Access) -> PyResult<(*mut T, usize)> {
        packed(&array, access)
            .inspect(|&(start, len)| self.own(array, &View { start, len, stride: None }, access))
    }

    fn own<T>(&self, array: Array, view: &View<T>, access: Access) {
        if self.is_read.load(Relaxed) && !array.is_empty() {
            let (rows, stride) = view.stride.map_or((1, view.len), |stride| (array.shape()[0], stride));
            let (row_bytes, stride) = (array.len() / rows * size_of::<T>(), stride * size_of::<T>());
            let (start, is_written) = (view.start.addr(), access == Write);
            self.footprints.lock().unwrap().push(Footprint { start, rows, row_bytes, stride, is_written });
        }
        self.owners.lock().unwrap().push(array.into_any().unbind());
    }

    fn check_overlap(&self, py: Python) -> PyResult<()> {
        let message = "out must not overlap the call's keys, offsets or weights, or another out";
        let overlaps = any_overlap(&mut self.footprints.lock().unwrap());
        if overlaps { Err(error(py, sys::RECORE_INVALID_ARGUMENT, message)) } else { Ok(()) }
    }
}

#[pymethods]
impl Call {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        // There is room for one pooled part.
        let (mut handle, owners) = (std::ptr::null_mut(), Mutex::new(Vec::with_capacity(8)));
        record!(py, recore_call_new(&mut handle))?;
        Ok(Self { handle, owners, is_read: false.into(), footprints: Mutex::default() })
    }

    fn add(&self, py: Python, kind: &str, table: Py<Table>, keys: Array, matrix: Array) -> PyResult<()> {
        self.is_read.store(kind == "read", Relaxed);
        let ((keys, count), call, handle) = (self.keep(keys, Read)?, self.handle, table.get().0);
        let access = if kind == "read" { Write } else { Read };
        let view @ View { start, len, stride } = rows(&matrix, access)?;
        self.own(matrix, &view, access);
        self.owners.lock().unwrap().push(table.into_any());
        match kind {
            "read" => record!(py, recore_call_add_read(call, handle, keys, count, start, len)),
            "write" => record!(py, recore_call_add_write(call, handle, keys, count, start, len)),
            "update" => record!(py, recore_call_add_update(call, handle, keys, count, start, len)),
            "accumulate" => record!(py, recore_call_add_accumulate(call, handle, keys, count, start, len)),
            _ => Err(PyValueError::new_err(format!("no such kind of call: {kind}"))),
        }?;
        stride.map_or(Ok(()), |stride| record!(py, recore_call_set_stride(call, stride)))
    }

    fn set_bags(&self, py: Python, offsets: Array, pooling: u32) -> PyResult<()> {
        let (offsets, count) = self.keep(offsets, Read)?;
        record!(py, recore_call_set_bags(self.handle, offsets, count, pooling))
    }

    fn set_weights(&self, py: Python, weights: Array) -> PyResult<()> {
        let (weights, count) = self.keep(weights, Read)?;
        record!(py, recore_call_set_weights(self.handle, weights, count))
    }

    fn set_padding(&self, py: Python, key: u64) -> PyResult<()> {
        record!(py, recore_call_set_padding(self.handle, key))
    }

    fn set_missing_zeros(&self, py: Python) -> PyResult<()> {
        record!(py, recore_call_set_missing_zeros(self.handle))
    }

    fn set_found(&self, py: Python, found: Array) -> PyResult<()> {
        let (found, len) = self.keep(found, Write)?;
        record!(py, recore_call_set_found(self.handle, found, len))
    }

    fn set_state_out(&self, py: Python, state: Array) -> PyResult<()> {
        let (state, len) = self.keep(state, Write)?;
        record!(py, recore_call_set_state_out(self.handle, state, len))
    }

    fn set_state_in(&self, py: Python, state: Array) -> PyResult<()> {
        let (state, len) = self.keep(state, Read)?;
        record!(py, recore_call_set_state_in(self.handle, state, len))
    }

    fn run(&self, py: Python) -> PyResult<()> {
        self.check_overlap(py)?;
        call!(py, recore_call_run(self.handle))
    }

    fn start(this: Py<Self>, py: Python) -> PyResult<Future> {
        this.get().check_overlap(py)?;
        let handle = call!(py, fetch recore_call_start(this.get().handle))?;
        Ok(Future(handle, Some(this.into_any())))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no method can be running.
        unsafe { sys::recore_call_free(self.handle) }
    }
}

// The second field keeps alive any memory that the work uses. Freeing the handle waits for that work.
handle!(Future(recore_future, Option<Py<PyAny>>), recore_future_free);

methods! {
    Future:
    done() -> bool = fetch recore_future_done();
    wait(seconds: f64) = recore_future_wait(seconds);
}
