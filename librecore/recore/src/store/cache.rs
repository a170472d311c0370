//! A cache with its store.

use std::io::{self, Write};
use std::sync::Arc;

use recore_cache::{Cache, Options, Stats};
use recore_common::{Result, error};

use super::{OpenTable, Store, try_map};
use crate::process::exit::{self, SaveAtExit};

/// It keeps its store open. Dropping it closes it.
pub struct OpenCache {
    store: Arc<Store>,
    cache: Arc<Cache>,
}

impl OpenCache {
    pub fn new(tables: &[&OpenTable], options: &Options) -> Result<Arc<Self>> {
        let first =
            tables.first().ok_or_else(|| error!(InvalidArgument, "a cache needs one or more tables"))?;
        let handles =
            try_map(tables, |table| first.check_same_store(table).and(table.check_alive().cloned()))?;
        let (store, cache) = (first.store().clone(), first.store().enter()?.add_cache(handles, options)?);
        let open = Arc::new(Self { store, cache });
        exit::register_before_driver(&open);
        open.store.gauge.record_now();
        Ok(open)
    }

    pub fn stats(&self) -> Stats {
        self.cache.stats()
    }

    /// Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        self.store.queue.drain();
        self.store.gauge.record_now();
        self.store.backend.remove_cache(&self.cache, true)
    }
}

/// No caller is there to hear of a failure.
fn report(result: Result<()>) -> Result<()> {
    result.inspect_err(|cause| {
        _ = writeln!(io::stderr(), "recore: as a GPU's cache was freed or saved: {cause}")
    })
}

impl SaveAtExit for OpenCache {
    fn path(&self) -> Option<String> {
        None
    }

    fn save(&self) -> Result<()> {
        let outlives_process = self.store.engine.is_none() || self.store.path().is_some();
        if outlives_process {
            report(self.cache.flush().and_then(|()| self.cache.check_refused()))
        } else {
            Ok(())
        }
    }
}

impl Drop for OpenCache {
    fn drop(&mut self) {
        _ = report(self.close());
    }
}
