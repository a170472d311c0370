//! Stores.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::call::Future;
use crate::table::Table;

handle!(Store(recore_store), recore_store_free);

#[pymethods]
impl Store {
    #[staticmethod]
    fn open(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_open(options.as_ptr())).map(Self)
    }

    #[staticmethod]
    fn connect(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_connect(options.as_ptr())).map(Self)
    }

    #[staticmethod]
    fn find(py: Python, name: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_find(name.as_ptr())).map(Self)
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
        let mut future = std::ptr::null_mut();
        let json = call!(py, fetch_text recore_store_checkpoint_start(self.0, label.as_ptr(), &mut future))?;
        Ok((Future(future, None), json))
    }

    fn checkpoints(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_store_checkpoints(self.0))
    }

    fn current_checkpoint(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_store_current_checkpoint(self.0))
    }

    fn rollback(&self, py: Python, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_rollback(self.0, checkpoint.as_ptr()))
    }

    fn refresh(&self, py: Python) -> PyResult<bool> {
        call!(py, fetch recore_store_refresh(self.0))
    }

    fn drop_checkpoint(&self, py: Python, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_drop_checkpoint(self.0, checkpoint.as_ptr()))
    }

    fn copy_checkpoint(&self, py: Python, path: CString, checkpoint: CString) -> PyResult<()> {
        call!(py, recore_store_copy_checkpoint(self.0, path.as_ptr(), checkpoint.as_ptr()))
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
        call!(py, fetch recore_store_create_table(self.0, name.as_ptr(), width, settings.as_ptr(), exist_ok))
            .map(Table)
    }

    fn table(&self, py: Python, name: CString) -> PyResult<Table> {
        call!(py, fetch recore_store_table(self.0, name.as_ptr())).map(Table)
    }

    fn drop_table(&self, py: Python, name: CString) -> PyResult<()> {
        call!(py, recore_store_drop_table(self.0, name.as_ptr()))
    }
}

#[pyfunction]
pub fn prepare_exit(py: Python) -> PyResult<()> {
    call!(py, recore_prepare_exit())
}

#[pyfunction]
pub fn list_checkpoints(py: Python, path: CString) -> PyResult<String> {
    call!(py, fetch_text recore_list_checkpoints(path.as_ptr()))
}
