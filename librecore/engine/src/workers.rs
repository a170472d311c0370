//! The threads that help with large calls.

use std::sync::{Mutex, OnceLock};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::{Result, require};

const MAX_THREADS: usize = 1024;

/// The work, in `cost`'s units, that pays for waking one more thread: about 100 µs.
const SHARE: usize = 6 * 1024;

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

    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    /// How many threads work of this cost deserves.
    pub(crate) fn threads_for(&self, cost: usize) -> usize {
        (cost / SHARE).clamp(1, self.threads)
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
    pub(crate) fn map<T: Send, R: Send>(
        &self,
        cost: usize,
        tasks: Vec<T>,
        work: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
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
        helpers.in_place_scope(|scope| {
            for _ in 1..threads {
                scope.spawn(|_| drain());
            }
            drain();
        });
        drop(queue);
        results.into_iter().flatten().collect()
    }
}
