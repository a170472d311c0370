//! A store, whatever its backend: its name, and the order of the calls on it.

mod cache;
mod call;
pub mod checkpoints;
mod offer;
mod table;

pub use cache::OpenCache;
pub use call::{Call, try_map};
pub use table::OpenTable;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_cache::CachedBackend;
use recore_common::trace::{self, Layer, MemoryGauge, Span};
use recore_common::{Error, Future, Queue, Result, bail, error, interrupt};
use recore_engine::{Backend, Directory, Engine, JsonObject, Mutation};
use serde_json::json;

use crate::process::exit::{self, SaveAtExit, Stage};
use crate::process::registry::Registry;

static OPEN_STORES: Registry<Store> = Registry::new();

pub struct Store {
    name: String,
    backend: Arc<CachedBackend>,
    /// The backend within that, if its rows are in this process.
    engine: Option<Arc<Engine>>,
    queue: Queue,
    /// Apart from the calls, which go on while one is written.
    checkpoints: Queue,
    closed: AtomicBool,
    closing: Mutex<()>,
    gauge: MemoryGauge,
}

impl Store {
    pub fn new(name: String, backend: Arc<dyn Backend>, engine: Option<Arc<Engine>>) -> Result<Arc<Self>> {
        let backend = Arc::new(CachedBackend::new(backend));
        let (watched, label, is_local) = (backend.clone(), name.clone(), engine.is_some());
        let gauge = MemoryGauge::new(move || {
            watched.tables().check_open()?;
            let mut shards = watched.shards().map_or_else(Vec::new, |it| it.poll_stats());
            shards.extend(is_local.then(|| watched.inner().stats()).transpose()?);
            // Apart from the shards, which all their clients report.
            let caches = watched
                .totals()
                .map(|it| json!({"store": format!("caches of {label}"), "tables": {}, "gpu_cache": it}));
            shards.extend(caches.and_then(|line| line.as_object().cloned()));
            for stats in &mut shards {
                let label = stats.get("path").cloned().unwrap_or(label.as_str().into());
                stats.entry("store").or_insert(label);
            }
            Ok(shards)
        });
        let store = Arc::new(Self {
            gauge,
            name,
            backend,
            engine,
            queue: Queue::default(),
            checkpoints: Queue::default(),
            closed: AtomicBool::new(false),
            closing: Mutex::default(),
        });
        Self::claim_name(&store.name, Some(&store))?;
        exit::register(Stage::Stores, &store);
        Ok(store)
    }

    /// Fails if an open store has the name. Otherwise `store`, if there is one yet, takes it.
    pub fn claim_name(name: &str, store: Option<&Arc<Self>>) -> Result<()> {
        if !OPEN_STORES.try_insert(name, store) {
            bail!(AlreadyExists, "a store named {name:?} is already open");
        }
        Ok(())
    }

    pub fn find(name: &str) -> Result<Arc<Self>> {
        let store = OPEN_STORES.get(name)?;
        store.ok_or_else(|| error!(NotFound, "no store named {name:?} is open in this process"))
    }

    /// For calls that need not wait for the asynchronous ones.
    pub fn backend(&self) -> &Arc<CachedBackend> {
        &self.backend
    }

    fn check_open(&self) -> Result<()> {
        if self.closed.load(Relaxed) {
            bail!(Closed, "store {:?} is closed", self.name);
        }
        Ok(())
    }

    /// Every call that reads or changes rows comes through here, after the asynchronous ones before it.
    pub fn enter(&self) -> Result<&CachedBackend> {
        self.drain(&self.queue)?;
        self.check_open().map(|()| &*self.backend)
    }

    fn drain(&self, queue: &Queue) -> Result<()> {
        let _span =
            (trace::context().is_some() && !queue.is_idle()).then(|| Span::child(Layer::Client, "wait"));
        queue.drain_unless(|| self.check_interrupt())
    }

    /// Only a wait for servers may be interrupted.
    fn check_interrupt(&self) -> Result<()> {
        if self.engine.is_none() { interrupt::check() } else { Ok(()) }
    }

    /// `then` follows the call if it succeeds, before the future ends.
    pub fn start(
        &self,
        call: Call<'_, 'static>,
        then: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Arc<Future>> {
        self.check_open()?;
        let mutates = !matches!(call, Call::Read(_));
        if mutates {
            self.backend.check_writable()?;
        }
        let (call, backend, context) = (call.into_owned()?, self.backend.clone(), trace::context());
        self.queue.submit(move || {
            let span = Span::deferred(context, Layer::Client, "queue");
            // It was made before any failure was known, so it must not be taken for a retry.
            if let Some(shards) = backend.shards().filter(|_| mutates) {
                shards.check_finished()?;
            }
            span.around(|| call.run(&backend).and_then(|()| then()))
        })
    }

    /// Runs `wait` in order with the asynchronous calls.
    pub fn start_waiting(&self, wait: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Arc<Future>> {
        self.queue.submit(wait)
    }

    pub fn flush(&self) -> Result<()> {
        self.check_open()?;
        self.drain(&self.queue).and_then(|()| self.drain(&self.checkpoints))?;
        self.flush_queues()?;
        self.backend.shards().map_or(Ok(()), |shards| shards.flush())?;
        self.backend.flush_caches().and_then(|()| self.backend.check_refused())
    }

    /// Waits for both, and returns the first failure.
    fn flush_queues(&self) -> Result<()> {
        self.queue.flush().and(self.checkpoints.flush())
    }

    /// Finishes the asynchronous calls, checkpoints any changes if it `saves`, and frees the tables. If that
    /// checkpoint fails, the store stays open. Closing again does nothing.
    pub fn close(&self, saves: bool) -> Result<()> {
        let _closing = self.closing.lock().unwrap();
        if self.closed.swap(true, Relaxed) {
            return Ok(());
        }
        self.queue.drain();
        self.checkpoints.drain();
        self.gauge.record_now();
        // Should the flush fail, so does closing.
        let refused =
            if saves && self.backend.flush_caches().is_ok() { self.backend.check_refused() } else { Ok(()) };
        self.backend.close(saves).inspect_err(|_| self.closed.store(false, Relaxed))?;
        OPEN_STORES.remove(&self.name);
        self.flush_queues().and(refused)
    }

    fn written_directory(&self) -> Option<&Directory> {
        self.engine.as_ref().filter(|engine| engine.check_writable().is_ok())?.directory().ok()
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        let dropped = self.enter()?.apply(Mutation::DropTable(name))?.count;
        if dropped > 0 { Ok(()) } else { Err(self.no_table(name)) }
    }

    fn no_table(&self, name: &str) -> Error {
        error!(NotFound, "store {:?} has no table named {name:?}", self.name)
    }

    pub fn stats(&self) -> Result<JsonObject> {
        let mut stats = self.enter()?.stats()?;
        stats.insert("name".into(), self.name.clone().into());
        Ok(stats)
    }
}

impl SaveAtExit for Store {
    fn path(&self) -> Option<String> {
        self.check_open().ok().and(self.written_directory()).map(Directory::path)
    }

    /// Finishes the asynchronous calls, and checkpoints any changes to a directory. The store stays open.
    fn save(&self) -> Result<()> {
        self.check_open()?;
        let flushed = self.flush_queues();
        let save = |directory: &Directory| self.backend.with_all_rows(|| directory.save_changes());
        self.written_directory().map_or(Ok(()), save).and(flushed)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(path) = self.path() {
            let (backend, ended) = (self.backend.clone(), self.flush_queues());
            _ = exit::save(Some(path), move || backend.close(true).and(ended));
        }
    }
}
