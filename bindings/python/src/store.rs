//! Stores.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::convert::text;
use crate::table::Table;

handle!(Store, recore_store_free);

#[pymethods]
impl Store {
    #[staticmethod]
    fn open(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_open(text(&options))).map(Self)
    }

    #[staticmethod]
    fn find(py: Python, name: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_find(text(&name))).map(Self)
    }

    fn flush(&self, py: Python) -> PyResult<()> {
        call!(py, recore_store_flush(self.0))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        call!(py, recore_store_close(self.0))
    }

    fn stats(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_store_stats(self.0))
    }

    fn create_table(
        &self,
        py: Python,
        name: CString,
        width: usize,
        settings: CString,
        exist_ok: bool,
    ) -> PyResult<Table> {
        call!(py, fetch recore_store_create_table(self.0, text(&name), width, text(&settings), exist_ok))
            .map(Table)
    }

    fn table(&self, py: Python, name: CString) -> PyResult<Table> {
        call!(py, fetch recore_store_table(self.0, text(&name))).map(Table)
    }

    fn drop_table(&self, py: Python, name: CString) -> PyResult<()> {
        call!(py, recore_store_drop_table(self.0, text(&name)))
    }
}
