//! Servers, and Ctrl-C while one is awaited.

use std::ffi::CString;
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;

handle!(Server(recore_server), recore_server_free);

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_server_start(options.as_ptr())).map(Self)
    }

    fn address(&self, py: Python) -> PyResult<String> {
        call!(py, fetch_text recore_server_address(self.0))
    }

    fn close(&self, py: Python, save: bool) -> PyResult<()> {
        if save { call!(py, recore_server_close(self.0)) } else { call!(py, recore_server_abandon(self.0)) }
    }
}

#[pyfunction]
pub fn reshard(py: Python, options: CString) -> PyResult<String> {
    call!(py, fetch_text recore_reshard(options.as_ptr()))
}

/// `getsignal` and `default_int_handler`, in the forms that run no Python code.
static SIGNAL: OnceLock<(Py<PyAny>, Py<PyAny>)> = OnceLock::new();

pub fn let_ctrl_c_end_waits(py: Python) -> PyResult<()> {
    let signal = py.import("_signal")?;
    _ = SIGNAL.set((signal.getattr("getsignal")?.unbind(), signal.getattr("default_int_handler")?.unbind()));
    // SAFETY: it is a function of this module, which Python never unloads. A program that has its own keeps it.
    unsafe { crate::sys::recore_set_interrupt(Some(is_interrupted)) };
    Ok(())
}

/// Whether a `KeyboardInterrupt` awaits this thread. No handler runs here, since one might call the store.
extern "C" fn is_interrupted() -> bool {
    let awaits = |py: Python| {
        let (getsignal, default) = SIGNAL.get()?;
        let raises = getsignal.call1(py, (libc::SIGINT,)).ok()?.is(default);
        // SAFETY: the thread is attached. Asking takes the signal, so it is given back.
        (raises && unsafe { ffi::PyOS_InterruptOccurred() } != 0)
            .then(|| unsafe { ffi::PyErr_SetInterrupt() })
    };
    // SAFETY: neither call has arguments, or can fail.
    let is_main_thread = unsafe { libc::syscall(libc::SYS_gettid) == i64::from(libc::getpid()) };
    is_main_thread && Python::try_attach(awaits).flatten().is_some()
}
