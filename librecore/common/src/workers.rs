//! The threads that help with large calls.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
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

/// Calls `task(context)` on up to `threads` threads, the caller's among them, and returns true once all those calls
/// have ended. Or it calls nothing, and returns false.
pub type ProgramPool = unsafe extern "C" fn(
    threads: usize,
    task: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
) -> bool;

thread_local!(static PROGRAM_POOL: Cell<Option<ProgramPool>> = const { Cell::new(None) });

/// Offers this thread's large calls to a pool of the program's. While its threads spin, ours would get no core.
///
/// # Safety
/// The pool does as its type says, and can be called for as long as it is set.
pub unsafe fn set_program_pool(pool: Option<ProgramPool>) {
    PROGRAM_POOL.set(pool);
}

/// A child has none of that pool's threads.
pub fn after_fork() {
    PROGRAM_POOL.set(None);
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
        if threads <= 1 {
            return tasks.into_iter().map(work).collect();
        }
        let mut results: Vec<Option<R>> = tasks.iter().map(|_| None).collect();
        let queue = Mutex::new(tasks.into_iter().zip(&mut results));
        let next = || queue.lock().unwrap().next();
        let drain = || {
            while let Some((task, result)) = next() {
                *result = Some(work(task));
            }
        };
        let first_panic = Mutex::<Option<Box<dyn Any + Send>>>::default();
        let callers = FloatEnvironment::current();
        let share = || {
            if let Err(panic) = callers.around(|| catch_unwind(AssertUnwindSafe(drain))) {
                first_panic.lock().unwrap().get_or_insert(panic);
            }
        };
        if offer(threads, &share) {
            share(); // Nothing is left, unless the program's pool is faulty.
        } else {
            self.helpers().map_or_else(share, |helpers| broadcast(helpers, threads - 1, &share));
        }
        if let Some(panic) = first_panic.into_inner().unwrap() {
            resume_unwind(panic);
        }
        drop(queue);
        results.into_iter().flatten().collect()
    }
}

/// A thread's `fenv_t`, with room to spare. A program may have its own threads flush subnormal numbers to zero, and
/// a result must not depend on which thread computes it.
#[derive(Default)]
#[repr(C)]
struct FloatEnvironment([u64; 8]);

unsafe extern "C" {
    safe fn fegetenv(environment: &mut FloatEnvironment) -> c_int;
    fn fesetenv(environment: &FloatEnvironment) -> c_int;
}

impl FloatEnvironment {
    fn current() -> Self {
        let mut environment = Self::default();
        fegetenv(&mut environment);
        environment
    }

    /// `body` does not unwind.
    fn around<R>(&self, body: impl FnOnce() -> R) -> R {
        let own = Self::current();
        // SAFETY: it came from `fegetenv`, on the thread whose call this is, which runs the same work in it.
        unsafe { fesetenv(self) };
        let result = body();
        // SAFETY: it is the one that this thread had.
        unsafe { fesetenv(&own) };
        result
    }
}

/// Says whether the program's pool ran `work`, which does not unwind.
fn offer<Work: Fn() + Sync>(threads: usize, work: &Work) -> bool {
    unsafe extern "C" fn task<Work: Fn()>(work: *mut c_void) {
        // SAFETY: it is the reference below, which outlasts the pool's call.
        unsafe { (*work.cast::<Work>())() }
    }
    let context = std::ptr::from_ref(work).cast_mut().cast();
    // SAFETY: as was promised to `set_program_pool`, and the work is `Sync`.
    PROGRAM_POOL.get().is_some_and(|pool| unsafe { pool(threads, task::<Work>, context) })
}

/// Runs `work` here and on up to `count` helpers, and returns once all that began it have ended.
///
/// Unlike a scope, it does not wait for helpers that are still busy with another call: they find that
/// the work is gone. So a short call never waits for a long one.
fn broadcast(helpers: &ThreadPool, count: usize, work: &(dyn Fn() + Sync)) {
    type Shared = Arc<RwLock<Option<&'static (dyn Fn() + Sync)>>>;
    struct Revoke(Shared);
    impl Drop for Revoke {
        fn drop(&mut self) {
            *self.0.write().unwrap() = None;
        }
    }
    // SAFETY: helpers use the reference only under the read lock. Before this function returns or unwinds,
    // `Revoke` takes the write lock and removes the reference.
    let erased = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let own = Revoke(Arc::new(RwLock::new(Some(erased))));
    for shared in std::iter::repeat_n(own.0.clone(), count) {
        helpers.spawn(move || _ = shared.read().unwrap().map(|work| work()));
    }
    work();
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
    fn the_programs_pool_takes_the_place_of_the_helpers_unless_it_declines() {
        unsafe extern "C" fn only_pairs(
            threads: usize,
            task: unsafe extern "C" fn(*mut c_void),
            context: *mut c_void,
        ) -> bool {
            let context = context.expose_provenance();
            // SAFETY: the task gets its own context, within this call.
            let run = || unsafe { task(std::ptr::with_exposed_provenance_mut(context)) };
            if threads == 2 {
                std::thread::scope(|scope| (scope.spawn(run), run()).1);
            }
            threads == 2
        }
        // SAFETY: it does as the type says.
        unsafe { set_program_pool(Some(only_pairs)) };
        for (threads, helpers) in [(2, 0), (3, 2)] {
            let all = Barrier::new(threads);
            let is_helper =
                |()| (all.wait(), std::thread::current().name().unwrap_or("").starts_with("recore-")).1;
            let ran_on = Workers::new(threads).unwrap().map(usize::MAX, vec![(); threads], is_helper);
            assert_eq!(ran_on.into_iter().filter(|&it| it).count(), helpers);
        }
    }

    #[test]
    fn the_caller_does_what_the_programs_pool_leaves_undone() {
        extern "C" fn idle(_: usize, _: unsafe extern "C" fn(*mut c_void), _: *mut c_void) -> bool {
            true
        }
        // SAFETY: it leaves no call running.
        unsafe { set_program_pool(Some(idle)) };
        assert_eq!(Workers::new(2).unwrap().map(usize::MAX, vec![1, 2, 3], |n| 2 * n), [2, 4, 6]);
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
