//! A GPU's pool of pinned buffers.
//!
//! Each buffer has an event that follows its last copy, and is not leased again before that is reached.
//! None is ever freed, since freeing pinned memory waits for the whole device.

use std::sync::Mutex;

use recore_common::{Result, error};

use super::driver::{Driver, Event};
use crate::copier::Stream;

const SMALLEST: usize = 64 << 10;

/// A stream that has this much in two or more buffers of one size waits for one instead of making more.
const IN_FLIGHT: usize = 8 << 20;

struct PoolEntry {
    address: usize,
    bytes: usize,
    event: Event,
    stream: Stream,
}

/// The buffers that are not leased, oldest first.
#[derive(Default)]
pub struct PinnedPool(Mutex<Vec<PoolEntry>>);

impl PinnedPool {
    pub fn lease(&'static self, driver: Driver, bytes: usize, stream: Stream) -> Result<PinnedBuffer> {
        let bytes = bytes.max(SMALLEST).next_power_of_two();
        let buffer = match self.take(bytes, stream)? {
            Some(buffer) => buffer,
            None => {
                let event = Event::new(driver, false)?;
                PoolEntry { address: driver.allocate_pinned(bytes)?, bytes, event, stream }
            }
        };
        let leased = PinnedBuffer { pool: self, address: buffer.address, buffer: Some(buffer) };
        leased.wait().map(|()| leased)
    }

    /// Gives one that is free, or else one that is worth waiting for.
    fn take(&self, bytes: usize, stream: Stream) -> Result<Option<PoolEntry>> {
        let (mut buffers, mut busy) = (self.0.lock().unwrap(), Vec::new());
        for at in 0..buffers.len() {
            if buffers[at].bytes != bytes {
                continue;
            }
            if buffers[at].event.is_reached()? {
                return Ok(Some(buffers.remove(at)));
            }
            // Another stream may be waiting for work that this caller has yet to queue.
            if buffers[at].stream == stream {
                busy.push(at);
            }
        }
        Ok((busy.len() >= (IN_FLIGHT / bytes).max(2)).then(|| buffers.remove(busy[0])))
    }
}

/// A leased buffer, aligned to a page. It holds whatever its last user left.
pub struct PinnedBuffer {
    pool: &'static PinnedPool,
    /// Lost for good if its event could not be recorded, since a copy may still be using it.
    buffer: Option<PoolEntry>,
    address: usize,
}

impl PinnedBuffer {
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its memory, once the copies have ended.
    #[allow(unsafe_code)]
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        let buffer = self.buffer.as_ref().ok_or_else(|| error!(Device, "a copy on the GPU has failed"))?;
        buffer.event.wait()?;
        // SAFETY: it is leased to this alone, and no copy is using it.
        Ok(unsafe { std::slice::from_raw_parts_mut(buffer.address as *mut u8, buffer.bytes) })
    }

    /// Whether the copies have ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.buffer.as_ref().map_or(Ok(true), |buffer| buffer.event.is_reached())
    }

    /// Every copy to or from the buffer is queued on `stream` by `copies`, which may fail after queuing some.
    pub fn queue(&mut self, stream: Stream, copies: impl FnOnce() -> Result<()>) -> Result<()> {
        let queued = copies();
        if let Some(buffer) = self.buffer.take() {
            buffer.event.record(stream)?;
            self.buffer = Some(PoolEntry { stream, ..buffer });
        }
        queued
    }

    /// Waits for the copies, and so for all that the stream held before them.
    pub fn wait(&self) -> Result<()> {
        self.buffer.as_ref().map_or(Ok(()), |buffer| buffer.event.wait())
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        self.pool.0.lock().unwrap().extend(self.buffer.take());
    }
}
