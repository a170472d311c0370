//! Reused buffers in a GPU's memory. Freeing one would wait for the whole device.

use std::sync::{Arc, Mutex};

use recore_common::{Result, Status};
use recore_copy::gpu::{Allocation, Device};

/// A buffer is reused as soon as it is dropped, so all work on one pool's buffers must be queued in one order.
pub struct BufferPool {
    device: &'static Device,
    idle: Mutex<Vec<(usize, Allocation)>>,
}

pub struct Buffer {
    pool: Arc<BufferPool>,
    /// With its size.
    allocation: Option<(usize, Allocation)>,
}

impl BufferPool {
    pub fn new(device: &'static Device) -> Arc<Self> {
        Arc::new(Self { device, idle: Mutex::default() })
    }

    /// Its contents are arbitrary.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let (bytes, mut idle) = (bytes.max(1), self.idle.lock().unwrap());
        let fitting = (0..idle.len()).filter(|&at| (bytes..=4 * bytes).contains(&idle[at].0));
        let allocation = match fitting.min_by_key(|&at| idle[at].0) {
            Some(at) => idle.swap_remove(at),
            None => {
                // With room for the next batch to be a little larger.
                let size = bytes + bytes / 8;
                let allocation = self.device.allocate(size).or_else(|_| {
                    idle.clear();
                    self.device.allocate(size)
                });
                (size, allocation.map_err(|cause| self.explain(size, cause))?)
            }
        };
        Ok(Buffer { pool: self.clone(), allocation: Some(allocation) })
    }

    fn explain(&self, bytes: usize, cause: recore_common::Error) -> recore_common::Error {
        if cause.status != Status::OutOfMemory {
            return cause;
        }
        cause.within(&format!(
            "{} has no room for {bytes} bytes of the cache's working space, so nothing was changed; use a smaller \
             cache or smaller batches",
            self.device
        ))
    }
}

impl Buffer {
    pub fn address(&self) -> usize {
        self.allocation.as_ref().map_or(0, |(_, allocation)| allocation.address())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.idle.lock().unwrap().extend(self.allocation.take());
    }
}
