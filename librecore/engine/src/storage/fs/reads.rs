//! Many small reads at once: through io_uring, or on threads where that is refused.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_common::{Result, bail};

use super::nvme::Namespace;
use super::{ReadRequest, Ring};
use crate::util::{AlignedBuffer, with_helpers};

const KEPT_RINGS: usize = 8;

/// Without io_uring: the most reads in flight, and how many make a thread worth starting.
const THREADS: usize = 16;
const READS_A_THREAD: usize = 16;

/// Runs batches of requests, and keeps rings between them.
#[derive(Default)]
pub struct Reads {
    rings: Mutex<Vec<Ring>>,
    is_refused: AtomicBool,
    fallbacks: Mutex<BTreeSet<String>>,
    namespace: Option<Arc<Namespace>>,
}

impl Reads {
    /// It fails if no ring can send the namespace commands.
    pub(super) fn through(namespace: Namespace) -> io::Result<Self> {
        let reads = Self { namespace: Some(namespace.into()), ..Self::default() };
        Ring::through(reads.namespace.clone()).map(|_| reads)
    }

    /// Records a slower way that had to be taken.
    pub fn note(&self, fallback: String) {
        self.fallbacks.lock().unwrap().insert(fallback);
    }

    /// All that were noted.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallbacks.lock().unwrap().iter().cloned().collect()
    }

    /// Makes a ring ahead of its use, or notes why there is none.
    pub fn probe(&self) {
        self.take_ring().into_iter().for_each(|ring| self.keep(ring));
    }

    fn take_ring(&self) -> Option<Ring> {
        if self.is_refused.load(Relaxed) {
            return None;
        }
        let kept = self.rings.lock().unwrap().pop();
        kept.or_else(|| self.new_ring())
    }

    fn new_ring(&self) -> Option<Ring> {
        let mut ring = Ring::through(self.namespace.clone()).inspect_err(|cause| self.refuse(cause)).ok()?;
        if let Err(cause) = ring.lock_buffer() {
            self.note(format!(
                "the system refuses to lock io_uring's buffers ({cause}), so each read pins its own; raise `ulimit -l`"
            ));
        }
        Some(ring)
    }

    fn refuse(&self, cause: &io::Error) {
        // A shortage may pass.
        if !matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
            self.is_refused.store(true, Relaxed);
        }
        self.note(format!("the system refuses io_uring ({cause}), so threads read the cold rows"));
    }

    fn keep(&self, ring: Ring) {
        let mut rings = self.rings.lock().unwrap();
        if rings.len() < KEPT_RINGS {
            rings.push(ring);
        }
    }

    /// Reads `request(0..count)`, none longer than `longest`, and gives each to `done` in any order.
    /// Runs `meanwhile` once the first are under way, unless it fails before then.
    pub fn run(
        &self,
        count: usize,
        longest: usize,
        request: impl Fn(usize) -> Result<ReadRequest> + Sync,
        meanwhile: impl FnOnce(),
        done: impl FnMut(usize, io::Result<&[u8]>) -> Result<()> + Send,
    ) -> Result<()> {
        self.run_located(count, longest, |at| Ok((request(at)?, None)), meanwhile, done)
    }

    /// As `run`. A request may come with the offset of its widened bytes on the namespace, to be read there. They
    /// may have moved since, so `done` must check them.
    pub(in crate::storage) fn run_located(
        &self,
        count: usize,
        longest: usize,
        request: impl Fn(usize) -> Result<(ReadRequest, Option<u64>)> + Sync,
        meanwhile: impl FnOnce(),
        mut done: impl FnMut(usize, io::Result<&[u8]>) -> Result<()> + Send,
    ) -> Result<()> {
        let Some(mut ring) = (count > 0).then(|| self.take_ring()).flatten() else {
            return without_ring(count, longest, |at| Ok(request(at)?.0), meanwhile, done);
        };
        let mut batch = ring.batch(longest);
        let (mut next, mut meanwhile) = (0, Some(meanwhile));
        while next < count || !batch.is_empty() {
            while next < count && !batch.is_full() {
                batch.push(next, request(next)?, &mut done)?;
                next += 1;
            }
            let has_other_work = meanwhile.is_some();
            if let Err(cause) = batch.submit(!has_other_work) {
                self.refuse(&cause);
                bail!(Disk, "io_uring failed ({cause}); try the call again");
            }
            meanwhile.take().into_iter().for_each(|meanwhile| meanwhile());
            batch.reap(&mut done)?;
        }
        drop(batch);
        self.keep(ring);
        Ok(())
    }
}

fn without_ring(
    count: usize,
    longest: usize,
    request: impl Fn(usize) -> Result<ReadRequest> + Sync,
    meanwhile: impl FnOnce(),
    done: impl FnMut(usize, io::Result<&[u8]>) -> Result<()> + Send,
) -> Result<()> {
    if count == 0 {
        meanwhile();
        return Ok(());
    }
    let (next, done) = (AtomicUsize::new(0), Mutex::new(done));
    let work = || {
        let mut buffer = AlignedBuffer::new(ReadRequest::widest(longest))?;
        let mut numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&at| at < count);
        let read = |at| {
            let bytes = request(at)?.read(buffer.bytes());
            done.lock().unwrap()(at, bytes)
        };
        numbers.try_for_each(read).inspect_err(|_| next.store(count, Relaxed))
    };
    with_helpers(THREADS.min(count / READS_A_THREAD), work, |_| {
        meanwhile();
        work()
    })
}
