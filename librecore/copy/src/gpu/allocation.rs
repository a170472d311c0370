//! A GPU's own memory, for measuring copies without a framework.
#![allow(unsafe_code)]

use recore_common::Result;

use super::device::Device;

/// Dropping it frees the memory, which waits for the whole device.
pub struct Allocation {
    device: &'static Device,
    address: usize,
}

impl Allocation {
    /// Its contents are arbitrary.
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        Ok(Self { device, address: device.driver.allocate(bytes)? })
    }

    /// Of its first byte.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `allocate`, and the caller of any request on it vouched that it outlasts that.
        _ = unsafe { self.device.driver.free(self.address) };
    }
}
