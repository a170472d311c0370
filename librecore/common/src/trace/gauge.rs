//! Puts a store's memory use in the trace.

use std::sync::{Arc, Mutex};

use serde_json::{Map, Value};

use super::format::memory_line;
use super::recorder::{self, LineSource};
use crate::error::Result;

/// Has a store's memory recorded for as long as it lasts.
pub struct MemoryGauge(Arc<LineSource>);

impl MemoryGauge {
    /// `read` gives the stats of the store, or of each of its shards. It must not take long.
    pub fn new(read: impl Fn() -> Result<Vec<Map<String, Value>>> + Send + 'static) -> Self {
        let lines = move || read().into_iter().flatten().map(memory_line).collect();
        let source: Arc<LineSource> = Arc::new(Mutex::new(Some(Box::new(lines))));
        recorder::poll_regularly(&source);
        Self(source)
    }

    /// So that a store which is about to close is in the trace, however short its life.
    pub fn record_now(&self) {
        recorder::poll_now(&self.0);
    }
}

impl Drop for MemoryGauge {
    fn drop(&mut self) {
        self.record_now();
        // A reading that is under way would keep the store's directory locked.
        _ = self.0.lock().map(|mut read| read.take());
    }
}
