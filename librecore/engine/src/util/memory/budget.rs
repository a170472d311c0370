//! The bytes that a store's tables may take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::{Result, error};

pub struct Budget {
    limit: Option<u64>,
    used: AtomicU64,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, used: AtomicU64::new(0) }
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The bytes by which forced charges have passed the limit.
    pub fn excess(&self) -> u64 {
        self.limit.map_or(0, |limit| self.used.load(Relaxed).saturating_sub(limit))
    }

    pub fn available(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.used.load(Relaxed)))
    }
}

/// Bytes counted against a budget until this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Charge {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, bytes: 0 }
    }

    /// Changes the charge if the budget allows it.
    pub fn try_set(&mut self, bytes: u64) -> Result<()> {
        let (Some(limit), Some(more @ 1..)) = (self.budget.limit, bytes.checked_sub(self.bytes)) else {
            self.set(bytes);
            return Ok(());
        };
        let grow = |used: u64| used.checked_add(more).filter(|&total| total <= limit);
        self.budget.used.fetch_update(Relaxed, Relaxed, grow).map_err(|used| {
            error!(
                OutOfMemory,
                "the new rows need {more} bytes, beyond the store's budget of {limit} ({used} in use); \
                 raise `memory`, give the store a `path` to keep cold rows in, or delete rows"
            )
        })?;
        self.bytes = bytes;
        Ok(())
    }

    /// Changes the charge even past the limit, for memory that is already in use.
    pub fn set(&mut self, bytes: u64) {
        self.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
