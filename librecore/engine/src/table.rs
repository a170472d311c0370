//! A named table: its settings, counters and current contents.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use recore_common::trace::Part;
use recore_common::{Result, error, require};
use serde::{Deserialize, Serialize};

use crate::accumulate::Gathered;
use crate::home::{Contents, Home};
use crate::init::Filler;
use crate::lifetime::{Dropped, Lifetime};
use crate::optimizer::check_rate;
use crate::rows::Shape;
use crate::storage::random;
use crate::{DType, Description, OptimizerStep, Schema, Settings};

/// Rows of one width under 64-bit keys. Any number of threads may use it at once.
///
/// Its locks are taken in the order `gathered`, `lifetime`, rows, all within the engine's gate.
pub struct Table {
    name: String,
    width: usize,
    /// All but its rates change only between calls. No other lock is taken while it is held.
    config: RwLock<Config>,
    /// Outlives `clear`, so that a scan's position keeps its meaning.
    pub(crate) salt: u64,
    home: Arc<Home>,
    /// A call works on the contents that it found here, so clearing or dropping waits for no one.
    contents: RwLock<Result<Contents>>,
    pub(crate) gathered: Mutex<Gathered>,
    lifetime: Mutex<Lifetime>,
    pub(crate) steps: AtomicU64,
    /// As `Description::restarted_at`.
    pub(crate) restarted_at: AtomicU64,
    pub(crate) skipped_steps: AtomicU64,
    /// The last step of each of the latest optimizers of a framework to step it, in order.
    followed: Mutex<Vec<OptimizerStep>>,
}

/// A schema, and what calls need of it.
struct Config {
    schema: Schema,
    shape: Shape,
    filler: Filler,
    tag: u32,
    identity: u32,
    /// As given to `Table::schedule`. It is never saved.
    schedule: Option<(f64, f64)>,
}

impl Config {
    fn new(schema: Schema, width: usize) -> Result<Self> {
        let (settings, identity) = (&schema.settings, schema.identity());
        let (shape, filler) = (Shape::new(width, settings), Filler::new(settings.init, width)?);
        Ok(Self { schema, shape, filler, tag: settings.tag(), identity, schedule: None })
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

/// A table's counters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableStats {
    /// Keys that have a row.
    pub rows: u64,
    /// Those of them that are in memory.
    pub rows_in_memory: u64,
    /// Memory taken by values, optimizer state, indexes and counters, with the space of deleted rows.
    pub bytes: u64,
    /// What the other rows take on disk.
    pub cold_bytes: u64,
    /// Steps taken.
    pub steps: u64,
    /// Steps left out for a NaN or infinite gradient.
    pub skipped_steps: u64,
    /// Keys, repeats included, whose gradients await a step.
    pub pending_keys: u64,
    /// What it has dropped.
    #[serde(flatten)]
    pub dropped: Dropped,
}

impl TableStats {
    /// Adds those of another shard of the same table.
    pub fn absorb(&mut self, other: &Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.rows_in_memory = self.rows_in_memory.saturating_add(other.rows_in_memory);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.cold_bytes = self.cold_bytes.saturating_add(other.cold_bytes);
        self.steps = self.steps.max(other.steps);
        self.skipped_steps = self.skipped_steps.max(other.skipped_steps);
        self.dropped.absorb(other.dropped);
    }
}

impl Table {
    /// An empty table.
    pub(crate) fn new(description: &Description, home: &Arc<Home>) -> Result<Arc<Self>> {
        description.check()?;
        let salt = random();
        let table = Self {
            name: description.name.clone(),
            width: description.width,
            config: RwLock::new(Config::new(description.schema, description.width)?),
            salt,
            home: home.clone(),
            contents: RwLock::new(Ok(home.new_contents(description.shape(), salt)?)),
            gathered: Mutex::default(),
            lifetime: Mutex::new(Lifetime::new(&description.schema.settings, home)),
            steps: AtomicU64::new(0),
            restarted_at: AtomicU64::new(0),
            skipped_steps: AtomicU64::new(0),
            followed: Mutex::default(),
        };
        table.set_counts(description);
        Ok(Arc::new(table))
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
        self.config().shape.state_width
    }

    /// Its settings as they are now, the seed filled in.
    pub fn settings(&self) -> Settings {
        self.config().schema.settings
    }

    /// Those, with its base rate.
    pub fn schema(&self) -> Schema {
        self.config().schema
    }

    pub(crate) fn shape(&self) -> Shape {
        self.config().shape
    }

    pub(crate) fn filler(&self) -> Filler {
        self.config().filler
    }

    /// For a table whose rows are elsewhere, or get contents to match.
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
    pub fn part(&self, keys: usize, rows: usize) -> Part {
        let (table, dtype) = (self.name.clone(), self.settings().dtype.name());
        Part { table, keys, rows, width: self.width(), dtype, sample: Vec::new() }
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

    /// Sets the base rate, and ends any schedule. Calls already made keep theirs.
    pub fn set_lr(&self, lr: f64) -> Result<()> {
        check_rate("lr", lr)?;
        let Config { schema, schedule, .. } = &mut *self.config.write().unwrap();
        if (schema.lr != lr || schema.inherits.lr) && !self.home.is_read_only {
            self.home.set_changed(true);
        }
        (schema.lr, schema.inherits.lr, *schedule) = (lr, false, None);
        Ok(())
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
    pub fn follow(&self, step: OptimizerStep) {
        const REMEMBERED: usize = 64;
        let mut followed = self.followed.lock().unwrap();
        followed.pop_if(|last| last.id == step.id);
        let excess = followed.len().saturating_sub(REMEMBERED - 1);
        followed.drain(..excess);
        followed.push(step);
    }

    /// The one that `follow` was last given.
    pub fn last_followed(&self) -> Option<OptimizerStep> {
        self.followed.lock().unwrap().last().copied()
    }

    /// Whether `follow` has been given a step of that optimizer.
    pub fn has_followed(&self, optimizer: u64) -> bool {
        self.followed.lock().unwrap().iter().any(|step| step.id == optimizer)
    }

    /// For when its optimizer state is replaced by a saved one, which may be that of any of them.
    pub fn forget_optimizers(&self) {
        self.followed.lock().unwrap().clear();
    }

    /// The steps taken.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Counts a step. Returns its number, and its number among those that the optimizer's state has seen.
    pub(crate) fn begin_step(&self) -> (u64, u64) {
        let before = self.steps.fetch_add(1, Relaxed);
        (before + 1, before.saturating_sub(self.restarted_at.load(Relaxed)) + 1)
    }

    pub(crate) fn contents(&self) -> Result<Contents> {
        self.contents.read().unwrap().clone()
    }

    /// Replaces the contents, or makes later calls fail. The old ones go once the calls under way have ended.
    pub(crate) fn set_contents(&self, new: Result<Contents>) {
        let _old = std::mem::replace(&mut *self.contents.write().unwrap(), new);
    }

    /// `None` for a table that keeps every row, whose changes need not take turns.
    pub(crate) fn lifetime(&self) -> Option<MutexGuard<'_, Lifetime>> {
        (!self.settings().keeps_every_row()).then(|| self.lock_lifetime())
    }

    pub(crate) fn lock_lifetime(&self) -> MutexGuard<'_, Lifetime> {
        self.lifetime.lock().unwrap()
    }

    /// Fails if the table was dropped.
    pub fn check_alive(&self) -> Result<()> {
        self.contents().map(drop)
    }

    /// The number of rows.
    pub fn row_count(&self) -> Result<u64> {
        Ok(self.contents()?.read().unwrap().len())
    }

    /// The keys, repeats included, whose gradients await a step.
    pub fn pending_keys(&self) -> usize {
        self.gathered.lock().unwrap().keys()
    }

    /// The table's counters.
    pub fn stats(&self) -> Result<TableStats> {
        let pending_keys = self.pending_keys() as u64;
        let (contents, lifetime) = (self.contents()?, self.lock_lifetime());
        let (rows, admission) = (contents.read().unwrap(), lifetime.admission.as_ref());
        Ok(TableStats {
            rows: rows.len(),
            rows_in_memory: rows.index.len(),
            bytes: rows.bytes() + admission.map_or(0, |admission| admission.bytes()),
            cold_bytes: rows.len().saturating_sub(rows.index.len()) * rows.shape.record_bytes() as u64,
            steps: self.steps(),
            skipped_steps: self.skipped_steps.load(Relaxed),
            pending_keys,
            dropped: lifetime.dropped,
        })
    }

    /// Its settings and counts as they are now.
    pub fn describe(&self) -> Description {
        let Lifetime { calls, dropped, .. } = *self.lock_lifetime();
        let [steps, restarted_at, skipped_steps] =
            [&self.steps, &self.restarted_at, &self.skipped_steps].map(|count| count.load(Relaxed));
        let (name, width, schema) = (self.name.clone(), self.width, self.schema());
        Description { name, width, schema, steps, restarted_at, skipped_steps, calls, dropped }
    }

    pub(crate) fn set_counts(&self, description: &Description) {
        self.forget_optimizers();
        self.steps.store(description.steps, Relaxed);
        self.restarted_at.store(description.restarted_at, Relaxed);
        self.skipped_steps.store(description.skipped_steps, Relaxed);
        let mut lifetime = self.lock_lifetime();
        (lifetime.calls, lifetime.dropped) = (description.calls, description.dropped);
    }

    pub(crate) fn clear(&self) -> Result<()> {
        let empty = self.home.new_contents(self.shape(), self.salt)?;
        // Held throughout, so that no step applies older gradients to the new rows.
        let (mut gathered, mut lifetime) = (self.gathered.lock().unwrap(), self.lifetime());
        self.check_alive()?;
        self.set_contents(Ok(empty));
        *gathered = Gathered::default();
        lifetime.iter_mut().for_each(|lifetime| lifetime.clear());
        Ok(())
    }

    /// Returns the table's memory, once the calls under way have ended. Later calls fail.
    pub(crate) fn destroy(&self) {
        self.destroy_as("was dropped");
    }

    pub(crate) fn destroy_as(&self, fate: &str) {
        let mut gathered = self.gathered.lock().unwrap();
        self.set_contents(Err(error!(NotFound, "table {:?} {fate}", self.name)));
        *gathered = Gathered::default();
        self.lifetime().iter_mut().for_each(|lifetime| lifetime.clear());
    }

    pub(crate) fn check_trainable(&self) -> Result<()> {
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
pub fn by_table<P>(parts: impl IntoIterator<Item = P>, table: impl Fn(&P) -> &Arc<Table>) -> Vec<Vec<P>> {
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
