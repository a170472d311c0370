//! Threads for work that waits on the disk, and so should not hold up the pool.

use std::panic::resume_unwind;
use std::thread;

use recore_common::Result;
use rustix::process::nice;

/// Beside a busy thread, one this much nicer gets about a tenth of the core.
const NICENESS: i32 = 10;

/// Runs `work` on up to `count` new threads, and `own` here, which is told how many the system gave.
pub fn with_helpers(
    count: usize,
    work: impl Fn() -> Result<()> + Sync,
    own: impl FnOnce(usize) -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("recore-disk".into()).spawn_scoped(scope, &work).ok();
        let helpers: Vec<_> = (0..count).filter_map(start).collect();
        let own = own(helpers.len());
        let results =
            helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        results.fold(own, Result::and)
    })
}

/// Runs `work` on up to `count` threads, this one among them.
pub fn on_threads(count: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    with_helpers(count.saturating_sub(1), &work, |_| work())
}

/// Runs `work` on up to `count` threads that give way to the callers', or with none, here.
pub fn on_nice_threads(count: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    let nicely = || {
        // On Linux it applies to one thread.
        _ = nice(NICENESS);
        work()
    };
    with_helpers(count, nicely, |started| if started == 0 { work() } else { Ok(()) })
}
