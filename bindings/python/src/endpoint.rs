//! Endpoints, their regions, and connections.

use std::ffi::{CString, c_void};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::call::Future;
use crate::convert::{Access, Array, packed};

handle!(Endpoint(recore_endpoint), recore_endpoint_free);
// The second field keeps registered memory alive. Freeing the handle waits for the transfers in flight.
handle!(Region(recore_region, Option<Py<PyAny>>), recore_region_free);
handle!(Listener(recore_listener), recore_listener_free);
handle!(Connection(recore_connection), recore_connection_free);

methods! {
    Endpoint:
    info() -> String = fetch_text recore_endpoint_info();
    listen(address: CString) -> Listener = fetch recore_endpoint_listen(address.as_ptr()) => Listener;
    connect(address: CString) -> Connection = fetch recore_endpoint_connect(address.as_ptr()) => Connection;
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(py: Python, options: CString) -> PyResult<Self> {
        call!(py, fetch recore_endpoint_new(options.as_ptr())).map(Self)
    }

    /// The Python layer has checked that `owner` keeps `bytes` writable bytes at `address`.
    fn register(
        &self,
        py: Python,
        device: Option<CString>,
        address: usize,
        bytes: usize,
        access: u32,
        owner: Py<PyAny>,
    ) -> PyResult<Region> {
        let data = address as *mut c_void;
        let handle = match device {
            Some(device) => {
                call!(py, fetch recore_endpoint_register_device(self.0, device.as_ptr(), data, bytes, access))
            }
            None => call!(py, fetch recore_endpoint_register(self.0, data, bytes, access)),
        };
        Ok(Region(handle?, Some(owner)))
    }

    fn allocate(&self, py: Python, bytes: usize, access: u32) -> PyResult<(Region, usize)> {
        let mut data = std::ptr::null_mut();
        let handle = call!(py, fetch recore_endpoint_allocate(self.0, bytes, access, &mut data))?;
        Ok((Region(handle, None), data as usize))
    }
}

#[pymethods]
impl Region {
    fn descriptor<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        call!(py, fetch_bytes recore_region_descriptor(self.0))
    }

    #[staticmethod]
    fn size_in(py: Python, descriptor: &[u8]) -> PyResult<u64> {
        call!(py, fetch recore_descriptor_size(descriptor.as_ptr(), descriptor.len()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        call!(py, recore_region_close(self.0))
    }
}

methods! {
    Listener:
    address() -> String = fetch_text recore_listener_address();
    accept(seconds: f64) -> Connection = fetch recore_listener_accept(seconds) => Connection;
    close() = recore_listener_close();
}

methods! {
    Connection:
    info() -> String = fetch_text recore_connection_info();
    send(message: &[u8], seconds: f64) = recore_connection_send(message.as_ptr(), message.len(), seconds);
    close() = recore_connection_close();
}

#[pymethods]
impl Connection {
    /// `pieces` has the local offsets, then the remote ones, and then the sizes.
    fn transfer(
        &self,
        py: Python,
        is_write: bool,
        local: &Region,
        descriptor: &[u8],
        pieces: Array,
    ) -> PyResult<Future> {
        let (start, len) = packed::<u64>(&pieces, Access::Read)?;
        if len % 3 != 0 {
            return Err(PyValueError::new_err("each piece needs three numbers"));
        }
        let count = len / 3;
        let [near, far, sizes] = [0, 1, 2].map(|row| start.wrapping_add(row * count));
        let (remote, len) = (descriptor.as_ptr(), descriptor.len());
        let future = if is_write {
            call!(py, fetch recore_connection_write(self.0, local.0, remote, len, near, far, sizes, count))
        } else {
            call!(py, fetch recore_connection_read(self.0, local.0, remote, len, near, far, sizes, count))
        };
        Ok(Future(future?, None))
    }

    fn receive<'py>(&self, py: Python<'py>, seconds: f64) -> PyResult<Bound<'py, PyBytes>> {
        call!(py, fetch_bytes recore_connection_receive(self.0, seconds))
    }
}
