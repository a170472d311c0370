//! Stores.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::call::Future;
use crate::convert::text;
use crate::sys::Ptr;
use crate::table::Table;

handle!(Store, recore_store_free, may_wait);

#[pymethods]
impl Store {
    #[staticmethod]
    fn open(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_open(text(&options))).map(Self)
    }

    #[staticmethod]
    fn connect(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_connect(text(&options))).map(Self)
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

    fn abandon(&self, py: Python) -> PyResult<()> {
        call!(py, recore_store_abandon(self.0))
    }

    fn checkpoint_start(&self, py: Python, label: CString) -> PyResult<(Future, String)> {
        let mut future = Ptr::default();
        let json = call!(py, fetch_text recore_store_checkpoint_start(self.0, text(&label), &mut future))?;
        Ok((Future::detached(future), json))
    }

    fn checkpoints(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_store_checkpoints(self.0))
    }

    fn current_checkpoint(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_store_current_checkpoint(self.0))
    }

    fn rollback(&self, py: Python, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_rollback(self.0, text(&checkpoint)))
    }

    fn refresh(&self, py: Python) -> PyResult<bool> {
        call!(py, fetch recore_store_refresh(self.0))
    }

    fn drop_checkpoint(&self, py: Python, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_drop_checkpoint(self.0, text(&checkpoint)))
    }

    fn copy_checkpoint(&self, py: Python, path: CString, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_copy_checkpoint(self.0, text(&path), text(&checkpoint)))
    }

    fn compact(&self, py: Python) -> PyResult<()> {
        call!(py, recore_store_compact(self.0))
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

#[pyfunction]
pub fn prepare_exit(py: Python) -> PyResult<()> {
    call!(py, recore_prepare_exit())
}

#[pyfunction]
pub fn list_checkpoints(py: Python, path: CString) -> PyResult<String> {
    call!(py, fetch_text recore_list_checkpoints(text(&path)))
}
