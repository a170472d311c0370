//! The CPU's copier: small requests run on the caller's thread, and others in the background.

use std::sync::Arc;

use recore_common::{Future, Queue, Result, Workers, require};
use serde_json::{Value, json};

use super::parallel;
use crate::copier::{Copier, Stream};
use crate::request::{CopyRequest, SpareLists};

/// About 3 MiB, or 150 µs. Waking a thread and being woken by it would add much to a smaller request's time.
const INLINE_COST: usize = 12_000;

pub struct CpuCopier {
    workers: Arc<Workers>,
    queue: Queue,
    spare: Arc<SpareLists>,
}

impl CpuCopier {
    pub fn new(workers: Arc<Workers>) -> Self {
        Self { workers, queue: Queue::default(), spare: Arc::default() }
    }
}

impl Copier for CpuCopier {
    fn submit(&self, request: CopyRequest, stream: Stream) -> Result<Arc<Future>> {
        require!(stream == Stream::default(), "the CPU's copier takes no stream");
        if parallel::cost(request.count(), request.bytes()) <= INLINE_COST && self.queue.is_idle() {
            parallel::run(&self.workers, &request);
            return Ok(Arc::new(Future::finished()));
        }
        let (request, workers, spare) =
            (request.into_owned(&self.spare)?, self.workers.clone(), self.spare.clone());
        self.queue.submit(move || {
            parallel::run(&workers, &request);
            spare.keep(request);
            Ok(())
        })
    }

    fn info(&self) -> Value {
        json!({"device": "cpu", "threads": self.workers.threads()})
    }
}
