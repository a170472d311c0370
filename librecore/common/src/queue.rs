//! Runs asynchronous calls one after another, in the order they were made.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::Result;
use crate::future::Future;
use crate::interrupt::INTERVAL;
use crate::{contain_panic, spawn};

/// The most calls that are queued, which bounds the memory of their copies.
const DEPTH: usize = 64;

/// Failures kept for `flush` to report.
const MAX_FAILURES: usize = 1024;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

struct Worker {
    jobs: SyncSender<(Job, Arc<Future>)>,
    thread: JoinHandle<()>,
    last: Arc<Future>,
}

#[derive(Default)]
struct Progress {
    unfinished: AtomicUsize,
    failures: Mutex<Vec<Arc<Future>>>,
}

/// A thread that runs jobs in order. Dropping it waits for them all.
#[derive(Default)]
pub struct Queue {
    /// Started by the first call.
    worker: Mutex<Option<Worker>>,
    progress: Arc<Progress>,
}

impl Queue {
    /// Blocks if the queue is full.
    pub fn submit(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Arc<Future>> {
        let mut worker = self.worker.lock().unwrap();
        let worker = match &mut *worker {
            Some(worker) => worker,
            none => none.insert(self.start()?),
        };
        worker.last = Arc::default();
        self.progress.unfinished.fetch_add(1, AcqRel);
        worker.jobs.send((Box::new(job), worker.last.clone())).expect("the worker outlives its sender");
        Ok(worker.last.clone())
    }

    fn start(&self) -> Result<Worker> {
        let (jobs, received) = sync_channel::<(Job, Arc<Future>)>(DEPTH);
        let progress = self.progress.clone();
        let work = move || received.into_iter().for_each(|(job, future)| progress.run(job, future));
        Ok(Worker { jobs, thread: spawn("recore-queue", work)?, last: Arc::default() })
    }

    /// Whether the calls submitted so far have all ended.
    pub fn is_idle(&self) -> bool {
        // The count falls only after the last call's waiter has been woken.
        self.progress.unfinished.load(Acquire) == 0
            || self.worker.lock().unwrap().as_ref().is_none_or(|worker| worker.last.is_done())
    }

    /// Waits for the calls submitted so far.
    pub fn drain(&self) {
        self.last_unfinished().inspect(|last| last.join());
    }

    /// As `drain`, but stops if `check` fails, which it calls now and then.
    pub fn drain_unless(&self, check: impl Fn() -> Result<()>) -> Result<()> {
        let Some(last) = self.last_unfinished() else { return Ok(()) };
        while last.result_within(INTERVAL).is_none() {
            check()?;
        }
        Ok(())
    }

    fn last_unfinished(&self) -> Option<Arc<Future>> {
        let last = || self.worker.lock().unwrap().as_ref().map(|worker| worker.last.clone());
        (self.progress.unfinished.load(Acquire) > 0).then(last).flatten()
    }

    /// Drains, and reports the first failure that no wait or flush has reported.
    pub fn flush(&self) -> Result<()> {
        self.drain();
        let mut failures = self.progress.failures.lock().unwrap();
        failures.retain(|future| !future.is_reported());
        failures.first().map_or(Ok(()), |future| future.wait(Duration::MAX))
    }
}

impl Progress {
    fn run(&self, job: Job, future: Arc<Future>) {
        let result = contain_panic(job);
        if result.is_err() {
            let mut failures = self.failures.lock().unwrap();
            failures.retain(|future| !future.is_reported());
            failures.truncate(MAX_FAILURES - 1);
            failures.push(future.clone());
        }
        future.complete(result);
        self.unfinished.fetch_sub(1, AcqRel);
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok(Some(Worker { jobs, thread, last })) = self.worker.get_mut().map(Option::take) {
            drop(jobs);
            last.join();
            _ = thread.join();
        }
    }
}
