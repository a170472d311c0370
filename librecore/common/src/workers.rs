//! The threads that help with large calls.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;
use crate::require;

const MAX_THREADS: usize = 1024;

/// The work, in `cost`'s units, that pays for waking one more thread: about 100 µs.
const COST_PER_THREAD: usize = 6 * 1024;

/// About the cache lines that `keys` rows of `width` touch.
pub fn cost(keys: usize, width: usize) -> usize {
    keys * (2 + width / 16)
}

/// A thread pool, which several engines may share.
pub struct Workers {
    threads: usize,
    /// Started by the first large call, and asleep between calls. `None` if the system refused threads.
    helpers: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    /// `threads` counts the caller's own.
    pub fn new(threads: usize) -> Result<Self> {
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Self { threads, helpers: OnceLock::new() })
    }

    /// The most that one call uses.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// How many threads work of this cost deserves.
    pub fn threads_for(&self, cost: usize) -> usize {
        (cost / COST_PER_THREAD).clamp(1, self.threads)
    }

    fn helpers(&self) -> Option<&ThreadPool> {
        let start = || {
            ThreadPoolBuilder::new()
                .num_threads(self.threads - 1)
                .thread_name(|n| format!("recore-{n}"))
                .build()
        };
        self.helpers.get_or_init(|| start().ok()).as_ref()
    }

    /// Runs `work` on every task, and returns the results in order. The caller's thread takes part.
    pub fn map<T: Send, R: Send>(&self, cost: usize, tasks: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        let threads = self.threads_for(cost).min(tasks.len());
        let Some(helpers) = (threads > 1).then(|| self.helpers()).flatten() else {
            return tasks.into_iter().map(work).collect();
        };
        let mut results: Vec<Option<R>> = tasks.iter().map(|_| None).collect();
        let queue = Mutex::new(tasks.into_iter().zip(&mut results));
        let next = || queue.lock().unwrap().next();
        let drain = || {
            while let Some((task, result)) = next() {
                *result = Some(work(task));
            }
        };
        broadcast(helpers, threads - 1, &drain);
        drop(queue);
        results.into_iter().flatten().collect()
    }
}

/// Runs `work` here and on up to `count` helpers, and returns once all that began it have ended.
///
/// Unlike a scope, it does not wait for helpers that are still busy with another call: they find that
/// the work is gone. So a short call never waits for a long one.
fn broadcast(helpers: &ThreadPool, count: usize, work: &(dyn Fn() + Sync)) {
    struct Broadcast {
        work: RwLock<Option<&'static (dyn Fn() + Sync)>>,
        panic: Mutex<Option<Box<dyn Any + Send>>>,
    }
    // SAFETY: helpers use the reference only under the read lock. Before this function returns or unwinds,
    // it takes the write lock and removes the reference.
    let erased = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let shared = Arc::new(Broadcast { work: RwLock::new(Some(erased)), panic: Mutex::default() });
    let own = catch_unwind(AssertUnwindSafe(|| {
        for shared in std::iter::repeat_n(shared.clone(), count) {
            helpers.spawn(move || {
                let work = shared.work.read().unwrap();
                if let Some(Err(panic)) = work.map(|work| catch_unwind(AssertUnwindSafe(work))) {
                    *shared.panic.lock().unwrap() = Some(panic);
                }
            });
        }
        work();
    }));
    *shared.work.write().unwrap() = None;
    let helpers_panic = shared.panic.lock().unwrap().take();
    if let Some(panic) = own.err().or(helpers_panic) {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_call_does_not_wait_for_helpers_that_are_busy_with_another() {
        let (workers, all_busy, done) = (Workers::new(2).unwrap(), Barrier::new(3), Barrier::new(3));
        std::thread::scope(|scope| {
            scope.spawn(|| workers.map(usize::MAX, vec![(); 2], |()| [&all_busy, &done].map(Barrier::wait)));
            all_busy.wait();
            assert_eq!(workers.map(usize::MAX, vec![1, 2, 3], |n| 2 * n), [2, 4, 6]);
            done.wait();
        });
    }

    #[test]
    #[should_panic(expected = "in a helper")]
    fn a_helpers_panic_reaches_the_caller() {
        let (caller, both) = (std::thread::current().id(), Barrier::new(2));
        Workers::new(2).unwrap().map(usize::MAX, vec![(); 2], |()| {
            both.wait();
            assert!(std::thread::current().id() == caller, "in a helper");
        });
    }
}
