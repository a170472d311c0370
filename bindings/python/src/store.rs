//! Stores.

use std::ffi::CString;

use pyo3::prelude::*;

use crate::call::Future;
use crate::table::Table;

handle!(Store(recore_store), recore_store_free);

methods! {
    Store:
    flush() = recore_store_flush();
    close() = recore_store_close();
    abandon() = recore_store_abandon();
    checkpoints() -> String = fetch_text recore_store_checkpoints();
    current_checkpoint() -> String = fetch_text recore_store_current_checkpoint();
    rollback(checkpoint: CString) = recore_store_rollback(checkpoint.as_ptr());
    refresh() -> bool = fetch recore_store_refresh();
    drop_checkpoint(checkpoint: CString) = recore_store_drop_checkpoint(checkpoint.as_ptr());
    copy_checkpoint(path: CString, checkpoint: CString)
        = recore_store_copy_checkpoint(path.as_ptr(), checkpoint.as_ptr());
    freeze(options: CString) -> String = fetch_text recore_store_freeze(options.as_ptr());
    compact() = recore_store_compact();
    stats() -> String = fetch_text recore_store_stats();
    create_table(name: CString, width: usize, settings: CString, exist_ok: bool) -> Table
        = fetch recore_store_create_table(name.as_ptr(), width, settings.as_ptr(), exist_ok) => Table;
    table(name: CString) -> Table = fetch recore_store_table(name.as_ptr()) => Table;
    drop_table(name: CString) = recore_store_drop_table(name.as_ptr());
}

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
    fn follow(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_follow(options.as_ptr())).map(Self)
    }

    #[staticmethod]
    fn find(py: Python, name: CString) -> PyResult<Self> {
        call!(py, fetch recore_store_find(name.as_ptr())).map(Self)
    }

    fn checkpoint_start(&self, py: Python, label: CString) -> PyResult<(Future, String)> {
        let mut future = std::ptr::null_mut();
        let json = call!(py, fetch_text recore_store_checkpoint_start(self.0, label.as_ptr(), &mut future))?;
        Ok((Future(future, None), json))
    }
}

#[pyfunction]
pub fn prepare_exit(py: Python) -> PyResult<()> {
    call!(py, recore_prepare_exit())
}

#[pyfunction]
pub fn freeze(py: Python, options: CString) -> PyResult<String> {
    call!(py, fetch_text recore_freeze(options.as_ptr()))
}

#[pyfunction]
pub fn list_checkpoints(py: Python, path: CString) -> PyResult<String> {
    call!(py, fetch_text recore_list_checkpoints(path.as_ptr()))
}
