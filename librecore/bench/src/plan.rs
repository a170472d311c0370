//! What to measure, and how.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use recore_common::{Result, error};
use recore_engine::JsonObject;

use crate::pattern::Pattern;

/// The flags of `recore bench`. No number is zero.
#[allow(missing_docs)]
pub struct Plan {
    /// None chooses every case.
    pub only: Vec<Pattern>,
    /// For each case.
    pub time: Duration,
    /// Of each array, region or file. Each part has a default of its own.
    pub size: Option<usize>,
    pub rows: u64,
    pub width: usize,
    pub batch: usize,
    pub threads: usize,
    pub disk: Option<PathBuf>,
    /// With none, the store is embedded.
    pub servers: Vec<String>,
    pub connect: JsonObject,
    /// Setting it ends the run, once its table has been dropped.
    pub stop: Arc<AtomicBool>,
}

impl Plan {
    pub(crate) fn chooses(&self, case: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|pattern| pattern.matches(case))
    }

    pub(crate) fn check_going(&self) -> Result<()> {
        if self.stop.load(Relaxed) { Err(error!(Interrupted, "interrupted")) } else { Ok(()) }
    }

    /// Tells whether one of `parts` equal parts of a case's time, from now, is over.
    pub(crate) fn timer(&self, parts: usize) -> impl Fn() -> bool + Sync {
        let end = Instant::now() + self.time / parts as u32;
        move || Instant::now() >= end || self.stop.load(Relaxed)
    }

    /// Does `work` for such a part, and at least once.
    pub(crate) fn repeat(&self, parts: usize, mut work: impl FnMut() -> Result<()>) -> Result<()> {
        let is_over = self.timer(parts);
        loop {
            work()?;
            if is_over() {
                return Ok(());
            }
        }
    }
}
