//! Lets a program end its own waits for servers, as Python does at Ctrl-C.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::bail;
use crate::error::Result;

/// The longest that such a wait goes without a `check`.
pub const INTERVAL: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: OnceLock<extern "C" fn() -> bool> = OnceLock::new();

/// While any `join` has been interrupted, every thread's `check` fails.
static INTERRUPTED_JOINS: AtomicUsize = AtomicUsize::new(0);

/// Only the first call has an effect. Returns whether this was it.
pub fn set(is_interrupted: extern "C" fn() -> bool) -> bool {
    IS_INTERRUPTED.set(is_interrupted).is_ok()
}

/// A child has none of the waits that its parent had.
pub fn after_fork() {
    INTERRUPTED_JOINS.store(0, Relaxed);
}

/// Fails with `Status::Interrupted` if the program wants this thread's wait to end.
pub fn check() -> Result<()> {
    if INTERRUPTED_JOINS.load(Relaxed) > 0
        || IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted())
    {
        bail!(Interrupted, "the wait was interrupted");
    }
    Ok(())
}

/// Waits for other threads' work, which cannot be abandoned. An interrupt is passed on to their waits.
pub(crate) fn join(mut has_ended_within: impl FnMut(Duration) -> bool) {
    while !has_ended_within(INTERVAL) {
        if check().is_err() {
            INTERRUPTED_JOINS.fetch_add(1, Relaxed);
            has_ended_within(Duration::MAX);
            INTERRUPTED_JOINS.fetch_sub(1, Relaxed);
        }
    }
}
