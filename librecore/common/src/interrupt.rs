//! Lets a program end its own waits for servers, as Python does at Ctrl-C.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::{Result, bail};

/// The longest that such a wait goes without a `check`.
pub const INTERVAL: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: OnceLock<extern "C" fn() -> bool> = OnceLock::new();

static INSISTING: AtomicUsize = AtomicUsize::new(0);

/// Says whether it is the first, and so counts.
pub fn set(is_interrupted: extern "C" fn() -> bool) -> bool {
    IS_INTERRUPTED.set(is_interrupted).is_ok()
}

/// A child has none of the waits that its parent had.
pub fn after_fork() {
    INSISTING.store(0, Relaxed);
}

/// Fails with `Status::Interrupted` if the program wants this thread's wait to end.
pub fn check() -> Result<()> {
    if INSISTING.load(Relaxed) > 0 || IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        bail!(Interrupted, "the wait was interrupted");
    }
    Ok(())
}

/// For a wait that cannot be left before other threads' work ends. If it is interrupted, so are they.
pub(crate) fn wait_out(mut has_ended_within: impl FnMut(Duration) -> bool) {
    while !has_ended_within(INTERVAL) {
        if check().is_err() {
            INSISTING.fetch_add(1, Relaxed);
            has_ended_within(Duration::MAX);
            INSISTING.fetch_sub(1, Relaxed);
        }
    }
}
