//! What a process knows of a table, wherever its rows are.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use arc_swap::ArcSwapOption;
use recore_common::trace::TableAccess;
use recore_common::{Error, Result, error, random, require};

use super::PendingGradients;
use crate::schema::{
    Description, Initializer, NonFinite, OptimizerStep, RowLayout, Schema, Settings, TableStats, check_rate,
};
use crate::util::DType;

/// A table's name, settings, step counts and pending gradients. Any number of threads may use it at once.
pub struct TableHandle {
    name: String,
    width: usize,
    /// Of its keys' hashes. It outlives a `Clear`, so that a scan's cursor keeps its meaning.
    salt: u64,
    /// All but its rates change only between calls. No other lock is taken while it is held.
    config: RwLock<Config>,
    pending: Mutex<PendingGradients>,
    steps: AtomicU64,
    /// As `Description::restarted_at`.
    restarted_at: AtomicU64,
    skipped_steps: AtomicU64,
    /// The last step of each of the latest optimizers of a framework to step it, in order.
    recorded_steps: Mutex<Vec<OptimizerStep>>,
    /// Why calls on it fail, once it has been dropped.
    failure: ArcSwapOption<Error>,
    /// What its backend keeps with it: for an engine, the rows.
    attachment: Box<dyn Any + Send + Sync>,
}

/// A schema, and what calls need of it.
struct Config {
    schema: Schema,
    layout: RowLayout,
    initializer: Initializer,
    tag: u32,
    identity: u32,
    /// As given to `TableHandle::schedule`. It is never saved.
    schedule: Option<(f64, f64)>,
}

impl Config {
    fn new(schema: Schema, width: usize) -> Result<Self> {
        let (settings, identity) = (&schema.settings, schema.identity());
        let (layout, initializer) =
            (RowLayout::new(width, settings), Initializer::new(settings.init, width)?);
        Ok(Self { schema, layout, initializer, tag: settings.tag(), identity, schedule: None })
    }

    fn lr(&self, schedule: Option<(f64, f64)>) -> f64 {
        let Schema { lr: base, inherits, .. } = self.schema;
        match schedule {
            Some((rate, unscaled)) if inherits.lr || base == unscaled => rate,
            Some((rate, unscaled)) if unscaled > 0.0 => base * (rate / unscaled),
            _ => base,
        }
    }
}

impl TableHandle {
    /// `attach` is given the salt.
    pub(crate) fn new<T: Any + Send + Sync>(
        description: &Description,
        attach: impl FnOnce(u64) -> Result<T>,
    ) -> Result<Arc<Self>> {
        description.check()?;
        // Loom replays a test, which must take the same path each time.
        let salt = if cfg!(test) { 1 } else { random() };
        let table = Self {
            name: description.name.clone(),
            width: description.width,
            salt,
            config: RwLock::new(Config::new(description.schema, description.width)?),
            pending: Mutex::default(),
            steps: description.steps.into(),
            restarted_at: description.restarted_at.into(),
            skipped_steps: description.skipped_steps.into(),
            recorded_steps: Mutex::default(),
            failure: ArcSwapOption::empty(),
            attachment: Box::new(attach(salt)?),
        };
        Ok(Arc::new(table))
    }

    pub(crate) fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.downcast_ref()
    }

    /// Keeps anyone from choosing keys whose hashes collide.
    pub fn salt(&self) -> u64 {
        self.salt
    }

    fn config(&self) -> RwLockReadGuard<'_, Config> {
        self.config.read().unwrap()
    }

    /// The name that the table was made with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The floats in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The floats in a row's optimizer state.
    pub fn state_width(&self) -> usize {
        self.config().layout.state_width
    }

    /// Its settings as they are now, the seed filled in.
    pub fn settings(&self) -> Settings {
        self.config().schema.settings
    }

    /// Those, with its base rate.
    pub fn schema(&self) -> Schema {
        self.config().schema
    }

    pub(crate) fn dense_keys(&self) -> u64 {
        self.config().schema.dense_keys
    }

    pub(crate) fn layout(&self) -> RowLayout {
        self.config().layout
    }

    pub fn initializer(&self) -> Initializer {
        self.config().initializer
    }

    /// For a table whose rows are elsewhere, or whose data is replaced to match.
    pub fn set_schema(&self, schema: Schema) -> Result<()> {
        self.replace_schema(self.schema(), schema)
    }

    /// A base rate that has been set since `old` was read stays. A schedule goes on: at its own rate if the
    /// table takes that, and else from the new base rate.
    pub(crate) fn replace_schema(&self, old: Schema, mut new: Schema) -> Result<()> {
        let (mut config, rate) = (self.config.write().unwrap(), |it: Schema| (it.lr, it.inherits.lr));
        if rate(config.schema) != rate(old) {
            (new.lr, new.inherits.lr) = rate(config.schema);
        }
        let goes_on = new.inherits.lr || rate(new) == rate(config.schema);
        let schedule = config.schedule.map(|old| if goes_on { old } else { (new.lr, new.lr) });
        *config = Config { schedule, ..Config::new(new, self.width)? };
        Ok(())
    }

    /// For a trace: that many keys of it, for that many rows of a caller's.
    pub fn access(&self, keys: usize, rows: usize) -> TableAccess {
        let (table, dtype) = (self.name.clone(), self.settings().dtype.name());
        TableAccess { table, keys, rows, width: self.width(), dtype, sample: Vec::new() }
    }

    /// Tells its settings from others. It is never zero.
    pub fn tag(&self) -> u32 {
        self.config().tag
    }

    /// As `Schema::identity`.
    pub fn identity(&self) -> u32 {
        self.config().identity
    }

    /// The learning rate of calls made from now on.
    pub fn lr(&self) -> f64 {
        let config = self.config();
        config.lr(config.schedule)
    }

    /// As `Mutation::SetRate`, for a backend. Says whether the schema changed.
    pub fn set_lr(&self, lr: f64) -> Result<bool> {
        check_rate("lr", lr)?;
        let Config { schema, schedule, .. } = &mut *self.config.write().unwrap();
        let is_new = schema.lr != lr || schema.inherits.lr;
        (schema.lr, schema.inherits.lr, *schedule) = (lr, false, None);
        Ok(is_new)
    }

    /// Follows a schedule that has taken an optimizer's rate from `unscaled` to `rate`: a table with a rate of
    /// its own scales it alike. Unless it `starts` one, this does nothing once the schedule has ended.
    pub fn schedule(&self, rate: f64, unscaled: f64, starts: bool) -> Result<()> {
        let (schedule, mut config) = (Some((rate, unscaled)), self.config.write().unwrap());
        [rate, unscaled, config.lr(schedule)].into_iter().try_for_each(|lr| check_rate("lr", lr))?;
        if starts || config.schedule.is_some() {
            require!(
                unscaled > 0.0 || rate == 0.0 || config.schema.inherits.lr || config.schema.lr == 0.0,
                "table {:?} scales its own rate as its optimizer's changes, but that began at 0; make the optimizer \
                 with its full rate",
                self.name
            );
            config.schedule = schedule;
        }
        Ok(())
    }

    /// Notes that it takes this step now.
    pub fn record_step(&self, step: OptimizerStep) {
        const REMEMBERED: usize = 64;
        let mut recorded_steps = self.recorded_steps.lock().unwrap();
        recorded_steps.pop_if(|last| last.id == step.id);
        let excess = recorded_steps.len().saturating_sub(REMEMBERED - 1);
        recorded_steps.drain(..excess);
        recorded_steps.push(step);
    }

    /// The one that `record_step` was last given.
    pub fn last_recorded_step(&self) -> Option<OptimizerStep> {
        self.recorded_steps.lock().unwrap().last().copied()
    }

    /// Whether `record_step` has been given a step of that optimizer.
    pub fn has_recorded(&self, optimizer: u64) -> bool {
        self.recorded_steps.lock().unwrap().iter().any(|step| step.id == optimizer)
    }

    /// For when its optimizer state is replaced by a saved one, which may be that of any of them.
    pub fn forget_optimizers(&self) {
        self.recorded_steps.lock().unwrap().clear();
    }

    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Counts a step. Returns its number, and its number among those that the optimizer's state has seen.
    pub fn begin_step(&self) -> (u64, u64) {
        let before = self.steps.fetch_add(1, Relaxed);
        (before + 1, before.saturating_sub(self.restarted_at.load(Relaxed)) + 1)
    }

    /// As `Mutation::SkipStep`, for a backend.
    pub fn skip_step(&self) {
        self.skipped_steps.fetch_add(1, Relaxed);
    }

    /// As `Mutation::SetSteps`, for a backend.
    pub fn set_steps(&self, steps: u64) -> Result<()> {
        Self::check_steps(steps).and_then(|()| self.check_alive())?;
        self.steps.store(steps, Relaxed);
        self.restarted_at.store(0, Relaxed);
        self.forget_optimizers();
        Ok(())
    }

    pub(crate) fn check_steps(steps: u64) -> Result<()> {
        require!(i64::try_from(steps).is_ok(), "steps must be less than 2^63; got {steps}");
        Ok(())
    }

    pub(crate) fn set_counts(&self, description: &Description) {
        self.steps.store(description.steps, Relaxed);
        self.restarted_at.store(description.restarted_at, Relaxed);
        self.skipped_steps.store(description.skipped_steps, Relaxed);
    }

    /// Its schema and step counts. The other counts are with its rows.
    pub fn describe_without_rows(&self) -> Description {
        let [steps, restarted_at, skipped_steps] =
            [&self.steps, &self.restarted_at, &self.skipped_steps].map(|count| count.load(Relaxed));
        Description {
            steps,
            restarted_at,
            skipped_steps,
            ..Description::new(&self.name, self.width, self.schema())
        }
    }

    /// The counters that do not need its rows.
    pub fn stats_without_rows(&self) -> TableStats {
        let (skipped_steps, pending_keys) = (self.skipped_steps.load(Relaxed), self.pending_keys() as u64);
        TableStats { steps: self.steps(), skipped_steps, pending_keys, ..TableStats::default() }
    }

    /// The keys, repeats included, whose gradients await a step.
    pub fn pending_keys(&self) -> usize {
        self.lock_pending().keys
    }

    pub(crate) fn lock_pending(&self) -> MutexGuard<'_, PendingGradients> {
        self.pending.lock().unwrap()
    }

    /// Drops the pending gradients, and frees their memory.
    pub fn clear_pending(&self) {
        *self.lock_pending() = PendingGradients::default();
    }

    /// Fails if the table was dropped.
    pub fn check_alive(&self) -> Result<()> {
        self.failure.load().as_deref().cloned().map_or(Ok(()), Err)
    }

    /// Makes later calls fail, or with `None`, work again.
    pub(crate) fn set_failure(&self, failure: Option<Error>) {
        self.failure.store(failure.map(Arc::new));
    }

    /// Makes later calls fail, saying that it `was` what it was.
    pub(crate) fn invalidate(&self, was: &str) {
        self.set_failure(Some(error!(NotFound, "table {:?} was {was}", self.name)));
        self.clear_pending();
    }

    /// Whether the table takes a step with gradients that are, or are not, finite.
    pub fn accepts_step(&self, finite: bool) -> Result<bool> {
        match self.settings().nonfinite {
            _ if finite => Ok(true),
            NonFinite::Allow => Ok(true),
            NonFinite::Skip => Ok(false),
            NonFinite::Refuse => Err(error!(
                NonFinite,
                "a gradient or weight for table {:?} is NaN or infinite, or sums to infinity, so nothing was changed; \
                 a table made with nonfinite=\"skip\" leaves out such steps",
                self.name
            )),
        }
    }

    pub fn check_trainable(&self) -> Result<()> {
        require!(
            self.settings().dtype != DType::Int8,
            "table {:?} holds int8 rows, which are for serving; train in f32, f16 or bf16",
            self.name
        );
        Ok(())
    }

    /// Checks the shape of a caller's rows against what the call needs.
    pub(crate) fn check_shape(&self, what: &str, got: (usize, usize), needed: (usize, usize)) -> Result<()> {
        require!(got == needed, "{what} has shape {got:?}, but table {:?} needs {needed:?} here", self.name);
        Ok(())
    }
}

/// Sorts a call's parts by table, keeping each table's parts in order.
pub fn by_table<P>(
    parts: impl IntoIterator<Item = P>,
    table: impl Fn(&P) -> &Arc<TableHandle>,
) -> Vec<Vec<P>> {
    let mut parts: Vec<P> = parts.into_iter().collect();
    parts.sort_by_key(|part| Arc::as_ptr(table(part)));
    let mut runs: Vec<Vec<P>> = Vec::new();
    for part in parts {
        match runs.last_mut() {
            Some(run) if Arc::ptr_eq(table(&run[0]), table(&part)) => run.push(part),
            _ => runs.push(vec![part]),
        }
    }
    runs
}
