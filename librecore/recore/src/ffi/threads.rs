//! Running large calls on a program's own threads.

use std::ffi::c_void;

use recore_common::{Status, workers};

use super::guard::guard;
use crate::process::fork::Generation;

/// Has this thread's large calls use a thread pool of the program's, such as OpenMP's, in place of recore's own.
/// Null undoes that, and so does a fork, in the child. `pool` must call `task(context)` on up to `threads` threads,
/// this one among them, and return true once all those calls have ended. To leave the work to recore's threads, it
/// calls nothing and returns false. It must not call recore itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_set_thread_pool(
    pool: Option<
        unsafe extern "C" fn(
            threads: usize,
            task: unsafe extern "C" fn(*mut c_void),
            context: *mut c_void,
        ) -> bool,
    >,
) -> Status {
    guard(|| {
        Generation::current(); // Forks are watched from now on.
        // SAFETY: the caller's promise.
        unsafe { workers::set_program_pool(pool) };
        Ok(())
    })
}
