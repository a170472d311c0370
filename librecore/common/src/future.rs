//! The outcome of work that goes on in the background.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::error::Result;
use crate::{error, interrupt};

/// Completed once, by whoever does the work.
#[derive(Default)]
pub struct Future {
    result: Mutex<Option<Result<()>>>,
    finished: Condvar,
    reported: AtomicBool,
}

impl Future {
    /// For work that has already succeeded.
    pub fn finished() -> Self {
        Self { result: Mutex::new(Some(Ok(()))), ..Self::default() }
    }

    /// Only the first result counts. The work must no longer touch its caller's memory.
    pub fn complete(&self, result: Result<()>) {
        self.result.lock().unwrap().get_or_insert(result);
        self.finished.notify_all();
    }

    /// Returns the work's result, or `Status::Pending` if it is still running after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let result =
            self.result_within(timeout).ok_or_else(|| error!(Pending, "the call is still running"))?;
        self.reported.store(true, Relaxed);
        result
    }

    /// Whether a wait has returned the result.
    pub fn is_reported(&self) -> bool {
        self.reported.load(Relaxed)
    }

    /// Whether there is a result.
    pub fn is_done(&self) -> bool {
        self.result.lock().unwrap().is_some()
    }

    /// Waits for the work to end, and leaves any error for `wait` to report.
    pub fn join(&self) {
        interrupt::join(|time| self.result_within(time).is_some());
    }

    pub(crate) fn result_within(&self, timeout: Duration) -> Option<Result<()>> {
        let result = self.result.lock().unwrap();
        self.finished.wait_timeout_while(result, timeout, |result| result.is_none()).unwrap().0.clone()
    }
}
