//! A store: named tables, and the order of the calls on them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use recore_cluster::{Client, JsonObject};
use recore_common::trace::{self, Layer, MemoryGauge, Span};
use recore_common::{Error, Future, Queue, Result, bail, error, interrupt, require};
use recore_engine::{
    Backend, Description, Directory, Engine, Mutation, Offer, Options, Schema, SchemaEdit, TableHandle,
};
use serde::Serialize;
use serde_json::Value;

use crate::call::Call;
use crate::{exit, offer, registry};

pub struct Store {
    name: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The backend, if its rows are in this process.
    pub(crate) engine: Option<Arc<Engine>>,
    queue: Queue,
    /// Apart from the calls, which go on while one is written.
    pub(crate) checkpoints: Queue,
    closed: AtomicBool,
    closing: Mutex<()>,
    watch: MemoryGauge,
}

/// A table, which keeps its store open.
#[derive(Clone)]
pub struct Table {
    pub store: Arc<Store>,
    pub local: Arc<TableHandle>,
}

impl Store {
    pub fn open(mut options: JsonObject) -> Result<Arc<Self>> {
        let name = take_name(&mut options)?;
        let options: Options = serde_json::from_value(options.into())
            .map_err(|cause| error!(InvalidArgument, "bad options: {cause}"))?;
        let engine = Arc::new(Engine::open(&options, registry::workers(options.threads())?)?);
        Self::new(name, engine.clone(), Some(engine))
    }

    pub fn connect(mut options: JsonObject) -> Result<Arc<Self>> {
        let (name, workers) = (take_name(&mut options)?, registry::workers(Options::default().threads())?);
        if options.get("transport").is_some_and(|transport| transport == "grpc") {
            return Self::new(name, Arc::new(recore_recstore::Client::connect(options, workers)?), None);
        }
        Self::new(name, Arc::new(Client::connect(options, workers)?), None)
    }

    pub fn new(name: String, backend: Arc<dyn Backend>, engine: Option<Arc<Engine>>) -> Result<Arc<Self>> {
        let (watched, label, is_local) = (backend.clone(), name.clone(), engine.is_some());
        let watch = MemoryGauge::new(move || {
            watched.tables().check_open()?;
            let mut shards = watched.shards().map_or_else(Vec::new, |it| it.poll_stats());
            shards.extend(is_local.then(|| watched.stats()).transpose()?);
            for stats in &mut shards {
                let label = stats.get("path").cloned().unwrap_or(label.as_str().into());
                stats.entry("store").or_insert(label);
            }
            Ok(shards)
        });
        let store = Arc::new(Self {
            watch,
            name,
            backend,
            engine,
            queue: Queue::default(),
            checkpoints: Queue::default(),
            closed: AtomicBool::new(false),
            closing: Mutex::default(),
        });
        registry::add(&store)?;
        Ok(store)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.closed.load(Relaxed) {
            bail!(Closed, "store {:?} is closed", self.name);
        }
        Ok(())
    }

    /// Every call that reads or changes rows comes through here, after the asynchronous ones before it.
    pub fn enter(&self) -> Result<&dyn Backend> {
        self.drain(&self.queue)?;
        self.check_open().map(|()| &*self.backend)
    }

    pub(crate) fn drain(&self, queue: &Queue) -> Result<()> {
        let _span =
            (trace::context().is_some() && !queue.is_idle()).then(|| Span::child(Layer::Client, "wait"));
        queue.drain_unless(|| self.check_interrupt())
    }

    /// Only a wait for servers may be interrupted.
    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.engine.is_none() { interrupt::check() } else { Ok(()) }
    }

    pub fn run(&self, call: Call) -> Result<()> {
        call.run(self.enter()?)
    }

    /// `then` follows the call if it succeeds, before the future ends.
    pub fn start(
        &self,
        call: Call<'_, 'static>,
        then: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Arc<Future>> {
        self.check_open()?;
        let changes = !matches!(call, Call::Read(_));
        if changes {
            self.backend.check_writable()?;
        }
        let (call, backend, context) = (call.into_owned()?, self.backend.clone(), trace::context());
        self.queue.submit(move || {
            let span = Span::resume(context, Layer::Client, "queue");
            // It was made before any failure was known, so it must not pass for a second try.
            if let Some(shards) = backend.shards().filter(|_| changes) {
                shards.check_finished()?;
            }
            span.around(|| call.run(&*backend).and_then(|()| then()))
        })
    }

    pub fn flush(&self) -> Result<()> {
        self.check_open()?;
        self.drain(&self.queue).and_then(|()| self.drain(&self.checkpoints))?;
        let calls = self.queue.flush();
        calls
            .and(self.checkpoints.flush())
            .and_then(|()| self.backend.shards().map_or(Ok(()), |it| it.flush()))
    }

    /// Finishes the asynchronous calls, checkpoints any changes if it `saves`, and frees the tables. If that
    /// checkpoint fails, the store stays open. Closing again does nothing.
    pub fn close(&self, saves: bool) -> Result<()> {
        let _alone = self.closing.lock().unwrap();
        if self.closed.swap(true, Relaxed) {
            return Ok(());
        }
        self.queue.drain();
        self.checkpoints.drain();
        self.watch.record_now();
        self.backend.close(saves).inspect_err(|_| self.closed.store(false, Relaxed))?;
        registry::remove(&self.name);
        self.queue.flush().and(self.checkpoints.flush())
    }

    fn written_directory(&self) -> Option<&Directory> {
        self.engine.as_ref().filter(|engine| engine.check_writable().is_ok())?.directory().ok()
    }

    /// The directory that it writes to, if it is embedded and has one.
    pub fn path(&self) -> Option<String> {
        self.written_directory().map(Directory::path)
    }

    /// Finishes the asynchronous calls, and checkpoints any changes to a directory. The store stays open.
    pub fn save_changes(&self) -> Result<()> {
        self.check_open()?;
        let (calls, checkpoints) = (self.queue.flush(), self.checkpoints.flush());
        self.written_directory().map_or(Ok(()), Directory::save_changes).and(calls).and(checkpoints)
    }

    pub fn create_table(
        self: &Arc<Self>,
        name: &str,
        width: usize,
        schema: Schema,
        exist_ok: bool,
    ) -> Result<Table> {
        self.check_open()?;
        Ok(Table { store: self.clone(), local: self.backend.create_table(name, width, schema, exist_ok)? })
    }

    pub fn table(self: &Arc<Self>, name: &str) -> Result<Table> {
        self.check_open()?;
        Ok(Table {
            store: self.clone(),
            local: self.backend.open_table(name)?.ok_or_else(|| self.no_table(name))?,
        })
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        (self.enter()?.apply(Mutation::DropTable(name))?.count > 0)
            .then_some(())
            .ok_or_else(|| self.no_table(name))
    }

    fn no_table(&self, name: &str) -> Error {
        error!(NotFound, "store {:?} has no table named {name:?}", self.name)
    }

    pub fn stats(&self) -> Result<JsonObject> {
        let mut stats = self.enter()?.stats()?;
        stats.insert("name".into(), self.name().into());
        Ok(stats)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(path) = self.path().filter(|_| self.check_open().is_ok()) {
            let (backend, ended) = (self.backend.clone(), self.queue.flush().and(self.checkpoints.flush()));
            _ = exit::save(Some(path), move || backend.close(true).and(ended));
        }
    }
}

/// It is checked before a directory is read or changed.
fn take_name(options: &mut JsonObject) -> Result<String> {
    crate::tracing::prepare()?;
    let name = match options.remove("name").unwrap_or_default() {
        Value::Null => registry::fresh_name(),
        Value::String(name) => name,
        other => bail!(InvalidArgument, "a store's name must be text; got {other}"),
    };
    require!(!name.is_empty() && !name.contains('\0'), "a store's name must not be empty or hold NUL");
    require!(
        name != crate::recstore::NAME,
        "the name {name:?} is taken by the store of RecStore's operators"
    );
    registry::check_free(&name).map(|()| name)
}

impl Table {
    /// Runs `body` once the asynchronous calls before this one have run.
    pub fn enter<R>(&self, body: impl FnOnce(&dyn Backend, &TableHandle) -> Result<R>) -> Result<R> {
        body(self.store.enter()?, self.check_alive()?)
    }

    /// As it is now, or as it last was if it has gone.
    pub fn describe(&self) -> Result<Description> {
        self.check_alive().map_or_else(
            |_| Ok(self.local.describe_without_rows()),
            |table| self.store.backend.describe(table),
        )
    }

    pub fn configure(&self, fields: &JsonObject) -> Result<()> {
        self.enter(|store, table| store.apply(Mutation::Configure(table, SchemaEdit::Set(fields))).map(drop))
    }

    pub fn offer(&self, offer: Offer) -> Result<bool> {
        self.enter(|store, table| offer::take(store, table, offer))
    }

    /// Begins a trace of a call with only keys.
    pub fn span(&self, name: &'static str, keys: &[u64]) -> Span {
        Span::call(Layer::Binding, name).with(|it| it.tables = vec![self.local.part(keys.len(), keys.len())])
    }

    pub fn prefetch(&self, keys: &[u64]) -> Result<()> {
        self.span("prefetch", keys).around(|| self.store.backend.prefetch(self.check_alive()?, keys))
    }

    /// The table, for calls that need not wait their turn.
    pub fn check_alive(&self) -> Result<&Arc<TableHandle>> {
        self.store.check_open()?;
        self.local.check_alive().map(|()| &self.local)
    }

    pub fn check_same_store(&self, other: &Self) -> Result<()> {
        let names = (self.local.name(), other.local.name());
        require!(
            Arc::ptr_eq(&self.store, &other.store),
            "one call serves one store, but tables {names:?} are in two"
        );
        Ok(())
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("settings and stats have only text keys")
}
