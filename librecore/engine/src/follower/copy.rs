//! A follower's tables, as its source fills them, and how far behind they are.
//!
//! What expires at the source comes as a deletion.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, Workers, interrupt};
use serde_json::{Value, json};

use super::FollowerOptions;
use super::spill::SpillDirectory;
use crate::backend::{Backend, Cursor};
use crate::batch::{Keys, Matrix, Mutation, TableHandle, TableMap, Write};
use crate::db::{Engine, Options};
use crate::schema::{Description, Schema, SchemaEdit};
use crate::serving::schema_of_copy;
use crate::storage::Checkpoint;
use crate::util::DType;

/// A write of this many keys needs no other thread, and so takes none from the readers.
const WRITTEN_AT_ONCE: usize = 1024;

/// Pulls must fail for this long to count. One may fail just because a table was dropped meanwhile.
const FAILING: Duration = Duration::from_millis(150);

pub struct LocalCopy {
    pub(super) engine: Engine,
    /// Those of the engine's tables that are whole, and that the source still has.
    pub(super) published: TableMap,
    only: Option<BTreeSet<String>>,
    dtype: Option<DType>,
    /// As `Source::timeout`.
    pub(super) timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
    spill: Mutex<Option<SpillDirectory>>,
}

#[derive(Default)]
struct State {
    sources: BTreeMap<String, Description>,
    /// It has every change that the source had made by then.
    as_of: Option<Instant>,
    /// For a directory: its head, as of the last save that was read whole.
    checkpoint: Option<Checkpoint>,
    /// The last pull's failure, and when pulls began to fail.
    failure: Option<(Error, Instant)>,
    pulls: u64,
    snapshots: u64,
    /// Rows written or deleted, and tables changed.
    changes: u64,
    reported_changes: u64,
    is_awaited: bool,
    is_closed: bool,
}

impl LocalCopy {
    pub(super) fn new(options: FollowerOptions, timeout: Duration, workers: Arc<Workers>) -> Result<Self> {
        let FollowerOptions { tables: only, dtype, memory, spill, index, .. } = options;
        let spill = memory.as_ref().map(|_| SpillDirectory::create(spill)).transpose()?;
        let mut options = Options::default();
        options.index = index;
        (options.memory, options.path) = (memory, spill.as_ref().map(SpillDirectory::path));
        let (engine, (published, state, changed)) = (Engine::open(&options, workers)?, Default::default());
        Ok(Self { engine, published, only, dtype, timeout, state, changed, spill: spill.into() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The tables to follow, if not all.
    pub fn only(&self) -> Option<&BTreeSet<String>> {
        self.only.as_ref()
    }

    /// Takes the source's list of tables, and gives each one's own. One that is new here has no rows.
    pub fn adopt(&self, sources: &[Description]) -> Result<Vec<Arc<TableHandle>>> {
        let by_name: BTreeMap<_, _> = sources.iter().map(|it| (it.name.clone(), it.clone())).collect();
        for table in self.engine.tables().all() {
            let width = by_name.get(table.name()).map(|it| it.width);
            if width != Some(table.width()) {
                self.retire(table, width.is_none())?;
            }
        }
        self.state().sources = by_name;
        sources.iter().map(|source| self.table_for(source)).collect()
    }

    /// If it `may_return`, as by a rollback, its handles will then work again.
    fn retire(&self, table: Arc<TableHandle>, may_return: bool) -> Result<()> {
        if self.state().sources.contains_key(table.name()) {
            self.published.remove(table.name());
            table.invalidate("dropped");
            self.engine.empty(&table)?;
            self.state().changes += 1;
        }
        // The engine's reference, and this one.
        if !may_return || Arc::strong_count(&table) == 2 {
            self.engine.apply(Mutation::DropTable(table.name()))?;
        }
        Ok(())
    }

    fn table_for(&self, source: &Description) -> Result<Arc<TableHandle>> {
        let schema @ Schema { settings, dense_keys, .. } = schema_of_copy(source, self.dtype);
        let table = match self.engine.tables().get(&source.name) {
            Some(table) => table,
            None => self.engine.create_table(&source.name, source.width, schema, false)?,
        };
        if (table.settings(), table.dense_keys()) != (settings, dense_keys) {
            let fields = json!({"init": settings.init, "dtype": settings.dtype, "dense_keys": dense_keys});
            let edit = SchemaEdit::Set(fields.as_object().expect("it is an object"));
            self.engine.apply(Mutation::Configure(&table, edit))?;
        }
        table.set_counts(source);
        Ok(table)
    }

    /// Lets readers find the table, which is whole.
    pub fn publish(&self, table: &Arc<TableHandle>) {
        if self.published.get(table.name()).is_none() && self.published.check_open().is_ok() {
            table.set_failure(None);
            self.published.replace(self.published.all().into_iter().chain([table.clone()]));
            self.state().changes += 1;
        }
    }

    pub(super) fn source_of(&self, table: &str) -> Option<Description> {
        self.state().sources.get(table).cloned()
    }

    pub fn write(&self, table: &Arc<TableHandle>, keys: &[u64], rows: &[f32]) -> Result<()> {
        for (keys, rows) in keys.chunks(WRITTEN_AT_ONCE).zip(rows.chunks(WRITTEN_AT_ONCE * table.width())) {
            let rows = Matrix::new("rows", rows, None, (keys.len(), table.width()))?;
            let write = Write::new(table.clone(), Keys::new(keys, None, None)?, rows, None)?;
            self.engine.apply(Mutation::Write(vec![write]))?;
        }
        self.state().changes += keys.len() as u64;
        Ok(())
    }

    /// A few at a time, since readers wait for a deletion.
    pub fn delete(&self, table: &TableHandle, keys: &[u64]) -> Result<()> {
        for keys in keys.chunks(WRITTEN_AT_ONCE / 4) {
            let count = self.engine.apply(Mutation::Delete(table, keys))?.count;
            self.state().changes += count;
        }
        Ok(())
    }

    /// As `Backend::list_keys`.
    pub fn list_keys(
        &self,
        table: &TableHandle,
        from: Cursor,
        keys: &mut Vec<u64>,
    ) -> Result<Option<Cursor>> {
        self.engine.list_keys(table, from, keys)
    }

    pub fn rows_in_memory(&self, table: &TableHandle) -> u64 {
        self.engine.table_stats(table).map_or(0, |it| it.rows_in_memory)
    }

    /// For each time that all of a table's rows are read.
    pub fn count_snapshot(&self) {
        self.state().snapshots += 1;
    }

    pub fn set_current_as_of(&self, time: Instant) {
        let mut state = self.state();
        state.as_of = state.as_of.max(Some(time));
    }

    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        self.state().checkpoint.clone()
    }

    pub(super) fn set_checkpoint(&self, checkpoint: Option<Checkpoint>) {
        self.state().checkpoint = checkpoint;
    }

    /// In seconds.
    pub fn lag(&self) -> Option<f64> {
        self.state().as_of.map(|time| time.elapsed().as_secs_f64())
    }

    pub(super) fn take_has_changed(&self) -> bool {
        let state = &mut *self.state();
        std::mem::replace(&mut state.reported_changes, state.changes) != state.changes
    }

    pub(super) fn stats(&self) -> Value {
        let (lag, state) = (self.lag(), self.state());
        let error = state.failure.as_ref().filter(|it| it.1.elapsed() > FAILING).map(|it| &it.0.message);
        json!({"lag": lag, "snapshots": state.snapshots, "changes": state.changes, "error": error})
    }

    /// Waits so long, unless a caller is waiting for the next pull. Says whether there is to be one.
    pub(super) fn end_pull(&self, failure: Option<Error>, pause: Duration) -> bool {
        let mut state = self.state();
        state.pulls += 1;
        let since = state.failure.as_ref().map_or_else(Instant::now, |it| it.1);
        state.failure = failure.map(|cause| (cause, since));
        self.changed.notify_all();
        let rests = |it: &mut State| !it.is_closed && (!it.is_awaited || it.failure.is_some());
        let (mut state, _) = self.changed.wait_timeout_while(state, pause, rests).unwrap();
        state.is_awaited = false;
        !state.is_closed
    }

    /// Until it has every change that the source had made by `time`. Once the copy is whole, the wait ends if it
    /// comes no nearer for as long as `patience`, and then this says false.
    pub(super) fn wait_until_current(&self, time: Instant, patience: Duration) -> Result<bool> {
        let mut state = self.state();
        let (first_pull, mut progress) = (state.pulls + 1, (state.changes, Instant::now()));
        while state.as_of < Some(time) {
            self.published.check_open()?;
            // The pull that was under way may have failed for a cause that has been mended since.
            if let Some((cause, since)) = state.failure.as_ref().filter(|_| state.pulls > first_pull) {
                let is_away = matches!(cause.status, Status::Disconnected | Status::Deadline);
                if since.elapsed() > FAILING && (!is_away || time.elapsed() > self.timeout) {
                    return Err(cause.clone());
                }
            } else if state.as_of.is_none() || state.changes != progress.0 {
                progress = (state.changes, Instant::now());
            } else if progress.1.elapsed() > patience {
                return Ok(false);
            }
            // Only at first: a source that has not saved yet is not to be asked without a pause.
            state.is_awaited = state.pulls <= first_pull;
            self.changed.notify_all();
            drop(self.changed.wait_timeout(state, interrupt::INTERVAL).unwrap());
            interrupt::check()?;
            state = self.state();
        }
        Ok(true)
    }

    pub(super) fn close(&self) {
        self.state().is_closed = true;
        self.changed.notify_all();
        self.published.close();
        _ = self.engine.close(false);
        *self.spill.lock().unwrap() = None;
    }
}
