//! A GPU's copier.
//!
//! `submit` puts all of a request's transfers on the caller's stream before it returns, so the request has
//! its place there as a kernel would. A thread waits for them, drains the last chunks, and ends the future.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use recore_common::{Future, Queue, Result, Workers};
use serde_json::{Value, json};

use super::blocks::copy_all;
use super::device::Device;
use super::driver::Event;
use super::pinned::PinnedBuffer;
use super::plan::{Chunk, CopyPlan};
use super::vendor::Kernel;
use crate::copier::{Copier, Stream};
use crate::cpu::parallel;
use crate::request::{Block, CopyRequest, IndexedRows};

pub struct GpuCopier {
    device: &'static Device,
    kernel: Option<Kernel>,
    workers: Arc<Workers>,
    completions: Queue,
    /// The last request that writes to host memory. No stream orders the host's reads and writes after it.
    last_download: Mutex<Arc<Future>>,
}

impl GpuCopier {
    pub fn open(device: &str, workers: Arc<Workers>) -> Result<Self> {
        let (device, completions) = (Device::open(device)?, Queue::default());
        // Starts the thread, so that no request is queued and then left with none to wait for it.
        let last_download = Mutex::new(completions.submit(|| Ok(()))?);
        Ok(Self { device, kernel: device.copy_kernel(), workers, completions, last_download })
    }

    /// Leaves in `arriving` the last two chunks that are on their way to the host.
    fn queue(&self, plan: CopyPlan, stream: Stream, arriving: &mut VecDeque<StagedChunk>) -> Result<()> {
        let kernel = self.kernel.filter(|_| plan.is_local);
        // SAFETY: each side is a buffer that its event protects, or the request's. Its caller vouches for that until
        // the future ends, and the plan found it to be device or pinned memory. The plan repeats no destination.
        let copy = |kernel, blocks: &mut dyn ExactSizeIterator<Item = Block>| unsafe {
            copy_all(self.device, kernel, blocks, stream)
        };
        // A kernel cannot reach all the memory that a caller may have pinned.
        copy(kernel.filter(|_| !plan.reads_host && !plan.writes_host), &mut plan.direct.into_iter())?;
        for chunk in plan.uploads {
            let mut staged = StagedChunk::new(self.device, chunk, stream)?;
            staged.fill(&self.workers);
            let (at, gpu_side) = (staged.buffer.address(), &staged.chunk.device);
            staged
                .buffer
                .queue(stream, || copy(kernel, &mut gpu_side.iter().map(|it| it.out_of_chunk(at))))?;
        }
        for chunk in plan.downloads {
            if arriving.len() == 2 {
                arriving.pop_front().map_or(Ok(()), |oldest| oldest.drain(&self.workers))?;
            }
            let mut staged = StagedChunk::new(self.device, chunk, stream)?;
            let (at, gpu_side) = (staged.buffer.address(), &staged.chunk.device);
            staged.buffer.queue(stream, || copy(kernel, &mut gpu_side.iter().map(|it| it.to_chunk(at))))?;
            arriving.push_back(staged);
        }
        Ok(())
    }
}

impl Copier for GpuCopier {
    fn submit(&self, request: CopyRequest, stream: Stream) -> Result<Arc<Future>> {
        self.device.check_stream(stream)?;
        let (plan, end) =
            (CopyPlan::new(self.device, request.kind())?, Event::new(self.device.driver, true)?);
        // Copies may be taken on another GPU's stream, but not the event that says when they have ended.
        end.record(stream)?;
        let (writes_host, mut last_download) = (plan.writes_host, self.last_download.lock().unwrap());
        if plan.reads_host || writes_host {
            last_download.join();
        }
        // From here on, a failure is the future's, which must not end while any copy is in flight.
        let (workers, mut arriving) = (self.workers.clone(), VecDeque::new());
        let queued = self.queue(plan, stream, &mut arriving).and(end.record(stream));
        let future = self.completions.submit(move || {
            let drained = queued.and_then(|()| arriving.into_iter().try_for_each(|it| it.drain(&workers)));
            drained.and(end.wait())
        })?;
        if writes_host {
            *last_download = future.clone();
        }
        Ok(future)
    }

    fn info(&self) -> Value {
        json!({"device": self.device.to_string(), "threads": self.workers.threads(), "kernel": self.kernel.is_some()})
    }
}

/// A chunk with its buffer.
struct StagedChunk {
    chunk: Chunk,
    buffer: PinnedBuffer,
}

impl StagedChunk {
    fn new(device: &'static Device, chunk: Chunk, stream: Stream) -> Result<Self> {
        Ok(Self { buffer: device.pinned_buffer(chunk.bytes, stream)?, chunk })
    }

    fn fill(&mut self, workers: &Workers) {
        let packed = self.buffer.address();
        let blocks: Vec<Block> = self.chunk.host.iter().map(|it| it.to_chunk(packed)).collect();
        // SAFETY: the request's caller vouches for its host memory. The buffer is ours, and holds the chunk.
        unsafe {
            match &self.chunk.host_rows {
                Some((rows, indices)) => parallel::gather(workers, IndexedRows { packed, ..*rows }, indices),
                None => parallel::copy(workers, &blocks),
            }
        }
    }

    fn drain(self, workers: &Workers) -> Result<()> {
        let packed = self.buffer.address();
        let blocks: Vec<Block> = self.chunk.host.iter().map(|it| it.out_of_chunk(packed)).collect();
        self.buffer.wait()?;
        // SAFETY: as in `fill`, now that the GPU has written the buffer.
        unsafe {
            match &self.chunk.host_rows {
                Some((rows, indices)) => parallel::scatter(workers, IndexedRows { packed, ..*rows }, indices),
                None => parallel::copy(workers, &blocks),
            }
        }
        Ok(())
    }
}
