//! Gradients that wait for a step.

use std::ops::Add;
use std::sync::{Arc, MutexGuard};

use crate::gradients::{Batch, admit};
use crate::table::by_table;
use crate::update::{Plan, Step};
use crate::{Engine, Error, Gradients, MAX_KEYS, Result, Table, require};

/// Copies of the batches as they came, bags unexpanded. The step merges them all at once.
#[derive(Default)]
pub struct Gathered {
    batches: Vec<Batch<'static>>,
    has_nonfinite: bool,
    /// The last step's buffers. Reusing them spares the next step its page faults.
    spare: Vec<Vec<f32>>,
}

impl Gathered {
    pub fn keys(&self) -> usize {
        self.batches.iter().map(|batch| batch.keys.ids.len()).sum()
    }

    fn empty(&mut self) {
        if !self.batches.is_empty() {
            self.spare = self.batches.drain(..).rev().map(|batch| batch.grads.into_buffer()).collect();
        }
        self.has_nonfinite = false;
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
        finite: !gathered.has_nonfinite,
    };
    locked.iter().map(step).collect()
}

impl Engine {
    /// Keeps the gradients for each table's next `step`.
    pub fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        let spare = |part: &Gradients| part.table.gathered.lock().unwrap().spare.pop().unwrap_or_default();
        let mut buffers: Vec<_> = parts.iter().map(spare).collect();
        let finite =
            self.check_and_copy(&parts.iter().map(|part| &part.batch).collect::<Vec<_>>(), &mut buffers)?;
        let mut copies = Vec::new();
        for ((Gradients { table, batch, .. }, buffer), finite) in parts.into_iter().zip(buffers).zip(finite) {
            admit(&table, finite)?;
            let batch =
                Batch { keys: batch.keys.into_owned()?, grads: batch.grads.with_buffer(buffer), scale: 1.0 };
            copies.push((table, batch, finite));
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
            for (_, batch, finite) in run {
                gathered.batches.push(batch);
                gathered.has_nonfinite |= !finite;
            }
        }
        Ok(())
    }

    /// Takes one step on each table, with what it has gathered. A refused step keeps the gradients.
    pub fn step(&self, tables: &[Arc<Table>]) -> Result<()> {
        let mut locked = lock(tables)?;
        let result = self.take_steps(steps(&locked));
        if matches!(result, Ok(()) | Err(Error::Incomplete(_))) {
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
            let Gathered { batches, has_nonfinite, .. } = &mut **gathered;
            for batch in batches {
                batch.scale *= factor as f32;
                *has_nonfinite |= !batch.scale.is_finite();
            }
        }
        Ok(())
    }

    /// The norm of all that the tables have gathered, with equal keys summed; NaN if any is not finite.
    pub fn gradient_norm(&self, tables: &[Arc<Table>], order: f64) -> Result<f64> {
        require!(order > 0.0, "a norm's order must be positive, or infinity; got {order}");
        let locked = lock(tables)?;
        let plans = self.plan(steps(&locked))?;
        if plans.iter().any(|plan| !plan.step.finite) {
            return Ok(f64::NAN);
        }
        Ok(match order {
            f64::INFINITY => self.reduce(&plans, f64::abs, f64::max),
            2.0 => self.reduce(&plans, |value| value * value, f64::add).sqrt(),
            _ => self.reduce(&plans, |value| value.abs().powf(order), f64::add).powf(order.recip()),
        })
    }

    /// Combines `measure` of every value in the merged gradients.
    fn reduce(
        &self,
        plans: &[Plan],
        measure: impl Fn(f64) -> f64 + Sync,
        combine: impl Fn(f64, f64) -> f64 + Sync,
    ) -> f64 {
        let tasks = plans.iter().flat_map(|plan| plan.grouping.groups().map(move |group| (plan, group)));
        let groups =
            self.workers.map(plans.iter().map(|plan| plan.cost).sum(), tasks.collect(), |(plan, group)| {
                let (merged, width) = (plan.merge(group), plan.step.table.width());
                let (mut sum, mut columns) = (vec![0.0; width], vec![0.0; width]);
                self.kernels.run(
                    #[inline(always)]
                    || {
                        for at in 0..merged.keys.len() {
                            merged.sum(at, &mut sum);
                            for (column, &value) in columns.iter_mut().zip(&sum) {
                                *column = combine(*column, measure(value.into()));
                            }
                        }
                    },
                );
                columns.into_iter().fold(0.0, &combine)
            });
        groups.into_iter().fold(0.0, &combine)
    }
}
