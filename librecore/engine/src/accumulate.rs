//! Gradients that wait for a step.

use std::sync::{Arc, MutexGuard};

use recore_common::{Error, Result, Status, require};

use crate::gradients::{Batch, admit};
use crate::table::by_table;
use crate::update::Step;
use crate::{Engine, Gradients, MAX_KEYS, Table, with_room};

/// Copies of the batches as they came, bags unexpanded. The step merges them all at once.
#[derive(Default)]
pub struct Gathered {
    batches: Vec<Batch<'static>>,
    keys: usize,
    /// As `Step::bound`.
    bound: f64,
    /// The last step's buffers. Reusing them spares the next step its page faults.
    spare: Vec<Vec<f32>>,
}

impl Gathered {
    pub fn keys(&self) -> usize {
        self.keys
    }

    fn empty(&mut self) {
        if !self.batches.is_empty() {
            self.spare = self.batches.drain(..).rev().map(|batch| batch.grads.into_buffer()).collect();
        }
        (self.keys, self.bound) = (0, 0.0);
    }
}

type Locked<'a> = Vec<(&'a Table, MutexGuard<'a, Gathered>)>;

/// Locks each table once, in an order that all callers share.
fn lock<'a>(tables: impl IntoIterator<Item = &'a Arc<Table>>) -> Result<Locked<'a>> {
    let distinct = by_table(tables, |table| table).into_iter().map(|run| &**run[0]);
    distinct.map(|table| table.check_alive().map(|()| (table, table.gathered.lock().unwrap()))).collect()
}

fn steps<'a>(locked: &'a Locked) -> Vec<Step<'a>> {
    let step = |(table, gathered): &'a (&Table, MutexGuard<Gathered>)| Step {
        table,
        lr: table.lr(),
        batches: gathered.batches.iter().collect(),
        bound: gathered.bound,
    };
    locked.iter().map(step).collect()
}

impl Engine {
    /// Keeps the gradients for each table's next `step`.
    pub fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        self.gather(parts, |table, is_finite| admit(table, is_finite).map(drop))
    }

    /// As `accumulate`, but only `check`, told whether a part is finite, refuses it.
    pub fn gather(&self, parts: Vec<Gradients>, check: impl Fn(&Table, bool) -> Result<()>) -> Result<()> {
        self.check_writable()?;
        let spare = |part: &Gradients| part.table.gathered.lock().unwrap().spare.pop().unwrap_or_default();
        let mut buffers: Vec<_> = parts.iter().map(spare).collect();
        let bounds =
            self.bounds_and_copies(&parts.iter().map(|part| &part.batch).collect::<Vec<_>>(), &mut buffers)?;
        let mut copies = Vec::new();
        for ((Gradients { table, batch, .. }, buffer), bound) in parts.into_iter().zip(buffers).zip(bounds) {
            check(&table, bound.is_finite())?;
            let batch =
                Batch { keys: batch.keys.into_owned()?, grads: batch.grads.with_buffer(buffer), scale: 1.0 };
            copies.push((table, batch, bound));
        }
        let runs = by_table(copies, |copy| &copy.0);
        let tables: Vec<_> = runs.iter().map(|run| run[0].0.clone()).collect();
        let mut locked = lock(&tables)?;
        for (run, (table, gathered)) in runs.iter().zip(&locked) {
            let keys = gathered.keys() + run.iter().map(|copy| copy.1.keys.ids.len()).sum::<usize>();
            require!(
                keys <= MAX_KEYS,
                "table {:?} would have over {MAX_KEYS} keys gathered; step first",
                table.name()
            );
        }
        for (run, (_, gathered)) in runs.into_iter().zip(&mut locked) {
            for (_, batch, bound) in run {
                gathered.keys += batch.keys.ids.len();
                gathered.bound += bound;
                gathered.batches.push(batch);
            }
        }
        Ok(())
    }

    /// Takes one step on each table, with what it has gathered. The gradients stay if it `keeps` them, or is refused.
    pub fn step(&self, tables: &[Arc<Table>], keeps: bool) -> Result<()> {
        let _pass = self.enter_to_change()?;
        self.use_gathered(tables, keeps, |steps| self.take_steps(steps))
    }

    /// Lends `view` what the tables have gathered.
    pub fn view_gathered<R>(
        &self,
        tables: &[Arc<Table>],
        view: impl FnOnce(Vec<Step>) -> Result<R>,
    ) -> Result<R> {
        view(steps(&lock(tables)?))
    }

    /// As `view_gathered`, and then drops them, unless it `keeps` them or `take` has refused them.
    pub fn use_gathered(
        &self,
        tables: &[Arc<Table>],
        keeps: bool,
        take: impl FnOnce(Vec<Step>) -> Result<()>,
    ) -> Result<()> {
        let mut locked = lock(tables)?;
        let result = take(steps(&locked));
        if result.is_ok() && !keeps || matches!(result, Err(Error { status: Status::Incomplete, .. })) {
            locked.iter_mut().for_each(|(_, gathered)| gathered.empty());
        }
        result
    }

    /// Drops what the tables have gathered.
    pub fn discard(&self, tables: &[Arc<Table>]) -> Result<()> {
        lock(tables)?.iter_mut().for_each(|(_, gathered)| gathered.empty());
        Ok(())
    }

    /// Multiplies what the tables have gathered so far.
    pub fn scale_gradients(&self, tables: &[Arc<Table>], factor: f64) -> Result<()> {
        for (_, gathered) in &mut lock(tables)? {
            for batch in &mut gathered.batches {
                batch.scale *= factor as f32;
            }
            let scales_are_finite = gathered.batches.iter().all(|batch| batch.scale.is_finite());
            gathered.bound = match gathered.batches.len() {
                0 => 0.0,
                _ if scales_are_finite => gathered.bound * factor.abs(),
                _ => f64::NAN,
            };
        }
        Ok(())
    }

    /// Gives each distinct key that the table has gathered, in rising order as signed numbers, with how often it
    /// occurred and the sum of its gradients. Returns how many there are.
    pub fn gradients(
        &self,
        table: &Arc<Table>,
        keys: &mut [u64],
        counts: &mut [u32],
        grads: &mut [f32],
    ) -> Result<usize> {
        self.view_gathered(std::slice::from_ref(table), |steps| {
            let plan = &self.plan(steps)?[0];
            let groups = plan.groups.numbers().map(|group| plan.merge(group)).collect::<Result<Vec<_>>>()?;
            let mut order = with_room(groups.iter().map(|merged| merged.keys.len()).sum())?;
            for merged in &groups {
                order.extend(merged.keys.iter().enumerate().map(|(at, &key)| (key, merged, at)));
            }
            let room = keys.len().min(counts.len()).min(grads.len() / table.width());
            require!(
                order.len() <= room,
                "there are gradients for {} keys, but room for {room}",
                order.len()
            );
            order.sort_unstable_by_key(|&(key, ..)| key as i64);
            for (row, (&(key, merged, at), sum)) in
                order.iter().zip(grads.chunks_mut(table.width())).enumerate()
            {
                (keys[row], counts[row]) = (key, merged.count(at));
                merged.sum(at, sum);
            }
            Ok(order.len())
        })
    }

    /// The norm of all that the tables have gathered, with equal keys summed; NaN if any is not finite.
    pub fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64> {
        // Rounded to float32, which hides the order in which the groups were added.
        self.view_gathered(tables, |steps| self.norm(steps, order)).map(|norm| f64::from(norm as f32))
    }
}
