//! A named table: its settings, counters and current contents.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use serde::Serialize;

use crate::accumulate::Gathered;
use crate::block::{BLOCK, find_block};
use crate::init::Filler;
use crate::kernels::prefetch::Hint;
use crate::memory::Budget;
use crate::optimizer::check_rate;
use crate::rows::Rows;
use crate::{Error, MAX_WIDTH, Result, Settings, require};

const MAX_NAME_BYTES: usize = 255;

/// How much of the caches a prefetch may fill before it would push out its own rows.
const PREFETCH_BYTES: usize = 256 << 10;

/// Rows of one width under 64-bit keys. Any number of threads may use it at once.
pub struct Table {
    name: String,
    width: usize,
    settings: Settings,
    pub(crate) filler: Filler,
    /// Outlives `clear`, so that a scan's position keeps its meaning.
    salt: u64,
    budget: Arc<Budget>,
    /// A call works on the rows that it found here, so clearing or dropping waits for no one.
    rows: RwLock<Option<Arc<Rows>>>,
    pub(crate) gathered: Mutex<Gathered>,
    lr_bits: AtomicU64,
    steps: AtomicU64,
    pub(crate) skipped_steps: AtomicU64,
}

/// A table's counters.
#[derive(Clone, Debug, Serialize)]
pub struct TableStats {
    /// Keys that have a row.
    pub rows: u64,
    /// Memory taken by values, optimizer state and index, with the space of deleted rows.
    pub bytes: u64,
    /// Steps taken.
    pub steps: u64,
    /// Steps left out for a NaN or infinite gradient.
    pub skipped_steps: u64,
    /// Keys, repeats included, whose gradients await a step.
    pub pending_keys: u64,
}

impl Table {
    pub(crate) fn new(name: &str, width: usize, mut settings: Settings, budget: Arc<Budget>) -> Result<Self> {
        require!(
            (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a table's name must be 1 to {MAX_NAME_BYTES} bytes long, not {}",
            name.len()
        );
        require!((1..=MAX_WIDTH).contains(&width), "width must be from 1 to {MAX_WIDTH}, not {width}");
        settings.optimizer.check()?;
        settings.init = settings.init.seeded(name);
        let salt = RandomState::new().hash_one(name);
        let rows = Rows::new(width, settings.optimizer.state_width(width), salt, budget.clone())?;
        Ok(Self {
            name: name.into(),
            width,
            settings,
            filler: Filler::new(settings.init, width)?,
            salt,
            budget,
            rows: RwLock::new(Some(Arc::new(rows))),
            gathered: Mutex::default(),
            lr_bits: AtomicU64::new(settings.optimizer.lr().to_bits()),
            steps: AtomicU64::new(0),
            skipped_steps: AtomicU64::new(0),
        })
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
        self.settings.optimizer.state_width(self.width)
    }

    /// The settings that the table was made with, its seed filled in.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The learning rate of calls made from now on.
    pub fn lr(&self) -> f64 {
        f64::from_bits(self.lr_bits.load(Relaxed))
    }

    /// Sets the learning rate. Calls already made keep theirs.
    pub fn set_lr(&self, lr: f64) -> Result<()> {
        check_rate("lr", lr)?;
        self.lr_bits.store(lr.to_bits(), Relaxed);
        Ok(())
    }

    /// The steps taken, which Adam's bias correction and Adagrad's rate decay depend on.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Sets the step count, as when rows are restored.
    pub fn set_steps(&self, steps: u64) -> Result<()> {
        require!(i64::try_from(steps).is_ok(), "steps must be less than 2^63; got {steps}");
        self.steps.store(steps, Relaxed);
        Ok(())
    }

    /// Counts a step, and returns its number.
    pub(crate) fn begin_step(&self) -> u64 {
        self.steps.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn rows(&self) -> Result<Arc<Rows>> {
        self.rows.read().unwrap().clone().ok_or_else(|| self.dropped())
    }

    fn dropped(&self) -> Error {
        Error::NotFound(format!("table {:?} was dropped", self.name))
    }

    /// Fails if the table was dropped.
    pub fn check_alive(&self) -> Result<()> {
        self.rows().map(drop)
    }

    /// The number of rows.
    pub fn row_count(&self) -> Result<u64> {
        Ok(self.rows()?.index.len())
    }

    /// The table's counters.
    pub fn stats(&self) -> Result<TableStats> {
        let rows = self.rows()?;
        Ok(TableStats {
            rows: rows.index.len(),
            bytes: rows.bytes(),
            steps: self.steps(),
            skipped_steps: self.skipped_steps.load(Relaxed),
            pending_keys: self.gathered.lock().unwrap().keys() as u64,
        })
    }

    /// Sets `found` to 1 for the keys that have a row, and to 0 for the others.
    pub fn contains(&self, keys: &[u64], found: &mut [u8]) -> Result<()> {
        require!(found.len() == keys.len(), "found has {} entries for {} keys", found.len(), keys.len());
        let rows = self.rows()?;
        found.fill(0);
        for (keys, found) in keys.chunks(BLOCK).zip(found.chunks_mut(BLOCK)) {
            find_block(&rows.index, keys, |at, sighting| {
                found[at] = (sighting.is_current() || rows.lock(keys[at]).is_some()).into();
            });
        }
        Ok(())
    }

    /// Deletes the keys' rows and state, and returns how many there were. New rows reuse their space.
    pub fn delete(&self, keys: &[u64]) -> Result<u64> {
        let rows = self.rows()?;
        let delete_block = |keys: &[u64]| {
            let mut present = Vec::new();
            find_block(&rows.index, keys, |at, _| present.push(keys[at]));
            rows.remove(&present) as u64
        };
        Ok(keys.chunks(BLOCK).map(delete_block).sum())
    }

    /// Draws the first keys' rows into the processor's caches, as many as will stay there.
    pub fn prefetch(&self, keys: &[u64]) -> Result<()> {
        let rows = self.rows()?;
        let keys = &keys[..keys.len().min(PREFETCH_BYTES / (self.width * size_of::<f32>()).max(64))];
        for keys in keys.chunks(BLOCK) {
            find_block(&rows.index, keys, |_, row| {
                Hint::Keep.prefetch_floats(rows.values_at(row.slot), self.width)
            });
        }
        Ok(())
    }

    /// Deletes every row and gathered gradient, and returns their memory. The step count stays.
    pub fn clear(&self) -> Result<()> {
        let empty = Arc::new(Rows::new(self.width, self.state_width(), self.salt, self.budget.clone())?);
        // Held throughout, so that no step applies older gradients to the new rows.
        let mut gathered = self.gathered.lock().unwrap();
        let old = self.rows.write().unwrap().as_mut().map(|rows| std::mem::replace(rows, empty));
        *gathered = Gathered::default();
        old.map(drop).ok_or_else(|| self.dropped())
    }

    /// Returns the table's memory, once the calls under way have ended. Later calls fail.
    pub fn destroy(&self) {
        let _old = self.rows.write().unwrap().take();
        *self.gathered.lock().unwrap() = Gathered::default();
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
