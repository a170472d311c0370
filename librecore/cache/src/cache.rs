//! One cache: the calls that it runs on its GPU, and what it does before the backend runs any other.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use recore_common::{Result, require};
use recore_copy::Stream;
use recore_copy::gpu::{Device, Event};
use recore_engine::{Backend, TableHandle};
use serde_json::Value;

use crate::context::{Context, Options};
use crate::gradients::MAX_STEP_KEYS;
use crate::layout::{Layout, Policy};
use crate::plan::{Part, Plan};
use crate::planner::Planner;
use crate::queue::Queue;
use crate::stats::Stats;

/// After this many reads with no gradients, training is taken to have stopped, and the dirty rows go back.
const IDLE_READS: usize = 64;

/// Any number of threads may use it at once. A method that gives `false` has left the call to the backend.
pub struct Cache {
    context: Arc<Context>,
    /// `None` once the cache is closed.
    planner: Mutex<Option<Planner>>,
    queue: Arc<Mutex<Queue>>,
    /// False only while the backend has every row and step, so that its calls then need no lock.
    may_be_dirty: AtomicBool,
}

/// While it is held, the backend has all of the cache's rows, and gets no others from it.
pub struct Paused<'a>(MutexGuard<'a, Option<Planner>>);

impl Paused<'_> {
    /// For when the backend's rows have been replaced.
    pub fn discard(&mut self) {
        self.0.iter_mut().for_each(Planner::discard);
    }
}

/// From a store's stats, or a shard's. A budget with no directory must be able to refuse the step that would pass it.
fn may_refuse_rows(stats: &Value) -> bool {
    match stats["shards"].as_array() {
        Some(shards) => shards.iter().any(may_refuse_rows),
        None => !stats["memory"].is_null() && stats["path"].is_null(),
    }
}

impl Cache {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        tables: Vec<Arc<TableHandle>>,
        options: &Options,
    ) -> Result<Self> {
        let is_alone = backend.shards().is_none_or(|it| !it.is_rank() && it.gradient_scale() == 1.0);
        require!(
            is_alone || !options.exclusive,
            "one of several ranks cannot be exclusive, nor a client that scales gradients; leave that option out"
        );
        let stats = backend.stats()?.into();
        // A log promises that a step which has returned outlasts a crash.
        let may_write_back = backend.check_writable().is_ok()
            && (options.exclusive || backend.shards().is_none())
            && !may_refuse_rows(&stats)
            && stats["log"].is_null();
        let (context, policy) =
            (Context::new(backend, tables, options)?, Policy { may_write_back, has_trained: false });
        let layout = Arc::new(Layout::new(&context, policy));
        require!(
            layout.slots > 0,
            "a cache whose size in bytes is {} has no room for a row of its widest table",
            context.size
        );
        let (queue, context) = (Arc::new(Mutex::new(Queue::new(&context, layout)?)), Arc::new(context));
        let planner = Mutex::new(Some(Planner::new(context.clone(), queue.clone(), policy)?));
        Ok(Self { context, planner, queue, may_be_dirty: false.into() })
    }

    pub fn device(&self) -> &'static Device {
        self.context.device
    }

    pub fn stats(&self) -> Stats {
        self.context.counters.get()
    }

    pub fn has(&self, table: &TableHandle) -> bool {
        self.context.number_of(table).is_some()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap()
    }

    /// The numbers of those of the tables that are here, once each.
    fn own<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<TableHandle>>) -> Vec<usize> {
        let mut numbers =
            Vec::from_iter(tables.into_iter().filter_map(|table| self.context.number_of(table)));
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// The number of each part's table, which must be here.
    fn tables_of(&self, parts: &[Part]) -> Result<Vec<usize>> {
        let number =
            |part: &Part| self.context.number_of(part.table).expect("a cache is given only its own tables");
        parts.iter().map(|part| part.table.check_alive().map(|()| number(part))).collect()
    }

    /// Runs `body` once the slots are up to date. If it `trains`, the write-back tables then take their steps here.
    fn with_planner(&self, trains: bool, body: impl FnOnce(&mut Planner) -> Result<bool>) -> Result<bool> {
        let Some(planner) = &mut *self.planner.lock().unwrap() else { return Ok(false) };
        planner.check_exclusive()?;
        if !trains && self.queue().plans.reads_since_gradients > IDLE_READS {
            planner.flush()?;
        }
        planner.follow_changes()?;
        if trains {
            self.may_be_dirty.store(true, SeqCst);
            planner.begin_training()?;
        }
        body(planner)
    }

    /// Finds or makes the parts' plan, and has `launch` queue their kernels.
    fn run(
        &self,
        parts: &[Part],
        trains: bool,
        launch: impl FnOnce(&mut Queue, &Arc<Plan>) -> Result<()>,
    ) -> Result<bool> {
        let (tables, candidates) = (self.tables_of(parts)?, self.queue().plans.candidates(trains));
        if parts.iter().map(|part| part.keys.ids.len().max(part.keys.rows())).sum::<usize>() > MAX_STEP_KEYS {
            return Ok(false);
        }
        let found = candidates.into_iter().find(|plan| plan.is_for(self.context.workers(), &tables, parts));
        let mut queue = self.queue();
        if let Some(plan) = found.as_ref().filter(|plan| queue.trains(&tables) && queue.is_current(plan)) {
            return launch(&mut queue, plan).map(|()| true);
        }
        drop(queue);
        let start = std::time::Instant::now();
        self.with_planner(trains, |planner| {
            if trains && !self.queue().trains(&tables) {
                return Ok(false);
            }
            let found = found.filter(|plan| self.queue().is_current(plan));
            let plan = found.map_or_else(|| planner.plan(&tables, parts, false), |plan| Ok(Some(plan)))?;
            self.context.counters.update(|stats| stats.wait_seconds += start.elapsed().as_secs_f64());
            plan.map_or(Ok(false), |plan| launch(&mut self.queue(), &plan).map(|()| true))
        })
    }

    /// Plans a read that is to come.
    pub fn prefetch(&self, parts: &[Part]) -> Result<bool> {
        let tables = self.tables_of(parts)?;
        if parts.iter().map(|part| part.keys.ids.len()).sum::<usize>() > MAX_STEP_KEYS {
            return Ok(false);
        }
        self.with_planner(false, |planner| {
            Ok(planner
                .plan(&tables, parts, true)?
                .map(|plan| self.queue().plans.add_prefetched(plan))
                .is_some())
        })
    }

    pub fn read(&self, parts: &[Part], stream: Stream) -> Result<bool> {
        let keys = parts.iter().map(|part| part.keys.ids.len() as u64).sum::<u64>();
        let (mut misses, mut is_prefetched) = (keys, false);
        let is_done = self.run(parts, false, |queue, plan| {
            (misses, is_prefetched) = (plan.misses as u64, plan.is_prefetched);
            queue.read(&self.context, plan, parts, stream)
        })?;
        self.context.counters.update(|stats| {
            (stats.reads, stats.hits, stats.misses) =
                (stats.reads + 1, stats.hits + keys - misses, stats.misses + misses);
            stats.prefetched_reads += u64::from(is_prefetched);
            stats.oversized_reads += u64::from(!is_done);
        });
        Ok(is_done)
    }

    fn writes_back(&self, tables: &[usize]) -> bool {
        let queue = self.queue();
        tables.iter().all(|&table| queue.layout.tables[table].writes_back)
    }

    /// Takes one step on each table named.
    pub fn update(&self, parts: &[Part], stream: Stream) -> Result<bool> {
        let update = |queue: &mut Queue, plan: &Arc<Plan>| {
            queue
                .update(&self.context, plan, parts, stream)
                .and_then(|()| queue.steps.check_refused(&self.context))
        };
        Ok(self.takes_gradients(&self.tables_of(parts)?) && self.run(parts, true, update)?)
    }

    /// If not, the reads so far need keep their slots no longer.
    fn takes_gradients(&self, tables: &[usize]) -> bool {
        let writes_back = self.writes_back(tables);
        if !writes_back {
            self.queue().plans.clear_read();
        }
        writes_back
    }

    /// Keeps the gradients for each table's next step.
    pub fn accumulate(&self, parts: &[Part], stream: Stream) -> Result<bool> {
        let (tables, mut is_done) = (self.tables_of(parts)?, false);
        let keys: usize = parts.iter().map(|part| part.keys.ids.len()).sum();
        // Planning may hand earlier gradients to the host, and then these must follow them.
        let fits = |queue: &Queue| {
            parts.iter().all(|part| part.table.pending_keys() == 0)
                && queue.pending_keys(0..queue.pending.len()) + keys <= MAX_STEP_KEYS
        };
        if self.takes_gradients(&tables) && fits(&self.queue()) {
            self.run(parts, true, |queue, plan| {
                is_done = fits(queue);
                if is_done { queue.accumulate(&self.context, plan, parts, stream) } else { Ok(()) }
            })?;
        }
        Ok(is_done)
    }

    /// Steps those of the tables that it can, and takes them out of the list.
    pub(crate) fn step(&self, tables: &mut Vec<Arc<TableHandle>>, keeps: bool) -> Result<()> {
        let (own, mut stepped) = (self.own(&*tables), Vec::new());
        let mut step = |queue: &mut Queue| {
            let is_here = |&&at: &&usize| queue.trains(&[at]) && self.context.tables[at].pending_keys() == 0;
            stepped = own.iter().filter(is_here).copied().collect();
            if stepped.is_empty() { Ok(()) } else { queue.step(&self.context, &stepped, keeps) }
        };
        let mut queue = self.queue();
        if queue.is_training {
            step(&mut queue)?;
        } else if own.iter().any(|&table| !queue.pending[table].is_empty()) {
            drop(queue);
            self.with_planner(true, |_| step(&mut self.queue()).map(|()| true))?;
        }
        tables.retain(|table| self.context.number_of(table).is_none_or(|number| !stepped.contains(&number)));
        Ok(())
    }

    /// Of the gradients that those of the tables have here, if they have any.
    pub(crate) fn norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<Option<f64>> {
        let (mut own, mut queue) = (self.own(tables), self.queue());
        own.retain(|&table| !queue.pending[table].is_empty());
        let norm = (!own.is_empty()).then(|| queue.norm(&self.context, &own, order)).transpose()?;
        drop(queue);
        norm.map(|wait| self.context.counters.time(|stats| &mut stats.wait_seconds, wait)).transpose()
    }

    pub(crate) fn scale_gradients(&self, tables: &[Arc<TableHandle>], factor: f64) {
        let mut queue = self.queue();
        for table in self.own(tables) {
            queue.pending[table].iter_mut().for_each(|batch| batch.part.scale *= factor as f32);
        }
    }

    pub(crate) fn discard_gradients(&self, table: &TableHandle) {
        self.context.number_of(table).inspect(|&table| self.queue().pending[table].clear());
    }

    pub(crate) fn move_gradients_to_host(&self, table: &TableHandle) -> Result<()> {
        self.context.number_of(table).map_or(Ok(()), |table| self.queue().move_to_host(&self.context, table))
    }

    pub(crate) fn pending_keys(&self, table: &TableHandle) -> usize {
        self.queue().pending_keys(self.context.number_of(table).into_iter())
    }

    /// Whether the backend may lack some of the table's rows or steps, now or later.
    pub(crate) fn is_write_back(&self, table: &TableHandle) -> bool {
        self.context.number_of(table).is_some_and(|table| self.writes_back(&[table]))
    }

    /// As `is_write_back`, for tables that a mutation borrows.
    pub(crate) fn writes_back_any(&self, tables: &[*const TableHandle]) -> bool {
        self.context.tables.iter().any(|own| tables.contains(&Arc::as_ptr(own)) && self.is_write_back(own))
    }

    pub(crate) fn may_be_dirty(&self) -> bool {
        self.may_be_dirty.load(SeqCst)
    }

    /// Also says whether the backend does have all the rows.
    pub(crate) fn pause(&self) -> (Paused<'_>, Result<()>) {
        let mut planner = self.planner.lock().unwrap();
        let flushed = planner.as_mut().map_or(Ok(()), Planner::flush);
        self.may_be_dirty.store(planner.as_ref().is_some_and(Planner::is_dirty), SeqCst);
        (Paused(planner), flushed)
    }

    /// Gives the backend every dirty row and every step.
    pub fn flush(&self) -> Result<()> {
        if self.may_be_dirty() { self.pause().1 } else { Ok(()) }
    }

    /// Gives it only the steps.
    pub(crate) fn report_steps(&self) -> Result<()> {
        self.planner
            .lock()
            .unwrap()
            .as_mut()
            .map_or(Ok(()), |it| it.check_not_undone().and_then(|()| it.report_steps(true)))
    }

    /// Fails once for a step that was refused after its call had returned.
    pub fn check_refused(&self) -> Result<()> {
        self.queue().steps.check_refused(&self.context)
    }

    /// If it `saves`, the backend first gets all that only the cache has, and if that fails, the cache stays open.
    /// Otherwise it gives what `check_refused` would have.
    pub(crate) fn close(&self, saves: bool) -> Result<Result<()>> {
        let (mut paused, flushed) =
            if saves { self.pause() } else { (Paused(self.planner.lock().unwrap()), Ok(())) };
        flushed?;
        for table in self.context.tables.iter().filter(|_| saves) {
            self.move_gradients_to_host(table)?;
        }
        let refused = self.check_refused();
        paused.discard();
        self.queue().plans.clear();
        *paused.0 = None;
        Ok(refused)
    }
}

impl Drop for Cache {
    /// Kernels may still be using its memory.
    fn drop(&mut self) {
        let side = Event::new(self.context.device.driver(), false);
        _ = side.and_then(|event| event.record(self.context.side_stream.get()).and_then(|()| event.wait()));
        _ = self.queue.lock().map(|queue| queue.order.wait());
    }
}
