//! Reused buffers in a GPU's memory. Freeing one would wait for the whole device.

use std::sync::{Arc, Mutex};

use recore_common::{Error, Result, Status};
use recore_copy::gpu::{Allocation, Device};

/// When the pool grows, it frees the buffers that this many others have been taken since.
const STALE: u64 = 256;

/// A buffer is reused as soon as it is dropped, so all work on one pool's buffers must be queued in one order.
pub struct BufferPool {
    device: &'static Device,
    /// Those that are idle, and how many have been taken.
    state: Mutex<(Vec<Pooled>, u64)>,
}

struct Pooled {
    allocation: Allocation,
    bytes: usize,
    taken_at: u64,
}

pub struct Buffer {
    pool: Arc<BufferPool>,
    pooled: Option<Pooled>,
}

impl BufferPool {
    pub fn new(device: &'static Device) -> Arc<Self> {
        Arc::new(Self { device, state: Mutex::default() })
    }

    /// Its contents are arbitrary.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let (bytes, (idle, taken)) = (bytes.max(1), &mut *self.state.lock().unwrap());
        *taken += 1;
        let fitting = (0..idle.len()).filter(|&at| (bytes..=4 * bytes).contains(&idle[at].bytes));
        let pooled = match fitting.min_by_key(|&at| idle[at].bytes) {
            Some(at) => Pooled { taken_at: *taken, ..idle.swap_remove(at) },
            None => {
                idle.retain(|it| *taken - it.taken_at < STALE);
                // With room for the next batch to be a little larger.
                let bytes = bytes + bytes / 8;
                let allocation = self.device.allocate(bytes).or_else(|_| {
                    idle.clear();
                    self.device.allocate(bytes).map_err(|cause| self.explain(bytes, cause))
                })?;
                Pooled { allocation, bytes, taken_at: *taken }
            }
        };
        Ok(Buffer { pool: self.clone(), pooled: Some(pooled) })
    }

    fn explain(&self, bytes: usize, cause: Error) -> Error {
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
        self.pooled.as_ref().map_or(0, |it| it.allocation.address())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.state.lock().unwrap().0.extend(self.pooled.take());
    }
}
