//! Copiers. Memory comes as addresses, since it may be a device's, with the objects that own it.
//!
//! A batch's future keeps those owners alive.

use std::ffi::{CString, c_void};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call::Future;
use crate::convert::Access::Read;
use crate::convert::{Array, packed};

/// An address and a length in bytes.
type AddressRange = (usize, usize);

handle!(Copier(recore_copier), recore_copier_free);

#[pymethods]
impl Copier {
    #[new]
    fn new(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_copier_new(options.as_ptr())).map(Self)
    }

    fn info(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_copier_info(self.0))
    }

    /// Each block is (to, from, bytes).
    fn copy(
        &self,
        py: Python,
        blocks: Vec<[usize; 3]>,
        stream: usize,
        owners: Py<PyAny>,
    ) -> PyResult<Future> {
        let columns = [0, 1, 2].map(|field| Vec::from_iter(blocks.iter().map(|block| block[field])));
        let ([to, from, bytes], stream) = (columns.each_ref().map(Vec::as_ptr), stream as *mut c_void);
        call!(py, fetch recore_copier_copy(self.0, to.cast(), from.cast(), bytes, blocks.len(), stream))
            .map(|future| Future(future, Some(owners)))
    }

    #[allow(clippy::too_many_arguments)]
    fn move_rows(
        &self,
        kind: &str,
        table: AddressRange,
        row_bytes: usize,
        indices: Array,
        rows: AddressRange,
        stream: usize,
        owners: Py<PyAny>,
    ) -> PyResult<Future> {
        let (py, (indices, count)) = (indices.py(), packed(&indices, Read)?);
        let [table_start, rows_start, stream] = [table.0, rows.0, stream].map(|it| it as *mut c_void);
        let future = match kind {
            "gather" => call!(py, fetch recore_copier_gather(
                self.0, table_start, table.1, row_bytes, indices, count, rows_start, rows.1, stream
            )),
            "scatter" => call!(py, fetch recore_copier_scatter(
                self.0, table_start, table.1, row_bytes, indices, count, rows_start, rows.1, stream
            )),
            _ => Err(PyValueError::new_err(format!("no such kind of batch: {kind}"))),
        };
        Ok(Future(future?, Some(owners)))
    }
}
