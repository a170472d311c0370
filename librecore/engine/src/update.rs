//! A step: sum the gradients of equal keys, then move each key once.

use std::sync::atomic::Ordering::Relaxed;

use crate::block::{BLOCK, BURST};
use crate::gradients::{Batch, admit};
use crate::groups::{Groups, reserve};
use crate::kernels::math::add_scaled;
use crate::merge::Merged;
use crate::optimizer::Rule;
use crate::rows::Room;
use crate::table::by_table;
use crate::{Engine, Error, Gradients, Result, Table};

/// All that one table gets in a step.
pub struct Step<'a> {
    pub table: &'a Table,
    pub lr: f64,
    pub batches: Vec<&'a Batch<'a>>,
    /// No value of a merged gradient is larger. It is not finite if a gradient, weight or scale is not.
    pub bound: f64,
}

/// A step with its keys dealt into groups.
pub struct Plan<'a> {
    pub step: Step<'a>,
    pub groups: Groups,
}

impl<'a> Plan<'a> {
    pub fn merge(&self, group: usize) -> Result<Merged<'a>> {
        Merged::new(&self.step.batches, &self.groups, group)
    }
}

impl Engine {
    /// Takes one step on each table named. Gradients gathered by `accumulate` are left as they are.
    pub fn update(&self, parts: Vec<Gradients>) -> Result<()> {
        let bounds = self.bounds(&parts.iter().map(|part| &part.batch).collect::<Vec<_>>());
        let steps = by_table(parts.iter().zip(bounds), |(part, _)| &part.table).into_iter().map(|run| Step {
            table: &run[0].0.table,
            lr: run[0].0.lr,
            batches: run.iter().map(|(part, _)| &part.batch).collect(),
            bound: run.iter().map(|(_, bound)| bound).sum(),
        });
        self.take_steps(steps.collect())
    }

    pub(crate) fn plan<'a>(&self, steps: Vec<Step<'a>>) -> Result<Vec<Plan<'a>>> {
        let keys = |step: &Step<'a>| {
            (step.table, step.batches.iter().map(|batch| (&batch.keys, batch.scale)).collect())
        };
        let groups = self.deal(&steps.iter().map(keys).collect::<Vec<_>>())?;
        Ok(steps.into_iter().zip(groups).map(|(step, groups)| Plan { step, groups }).collect())
    }

    /// Finite gradients can sum to infinity, but only huge ones need to be summed to find out.
    fn is_finite(&self, plan: &Plan) -> Result<bool> {
        Ok(plan.step.bound < f64::from(f32::MAX / 2.0)
            || self.norm(std::slice::from_ref(plan), 1.0)?.is_finite())
    }

    pub(crate) fn take_steps(&self, steps: Vec<Step>) -> Result<()> {
        let plans = self.plan(steps)?;
        let (mut taken, mut skipped) = (Vec::new(), Vec::new());
        for plan in &plans {
            if admit(plan.step.table, self.is_finite(plan)?)? { &mut taken } else { &mut skipped }.push(plan);
        }
        let rooms = reserve(taken.iter().map(|plan| &plan.groups))?;

        // Nothing refuses the call from here on.
        skipped.iter().for_each(|plan| _ = plan.step.table.skipped_steps.fetch_add(1, Relaxed));
        let mut tasks = Vec::new();
        for (plan, room) in taken.iter().zip(&rooms) {
            let Step { table, lr, .. } = plan.step;
            let rule = table.settings().optimizer.rule(lr, table.begin_step());
            tasks.extend(plan.groups.numbers().map(|group| (plan, room, rule, group)));
        }
        let total = taken.iter().map(|plan| plan.groups.cost).sum();
        let results = self.workers.map(total, tasks, |(plan, room, rule, group)| {
            let (table, merged) = (plan.step.table, plan.merge(group).map_err(Error::part_way)?);
            self.kernels.run_at(
                table.width(),
                #[inline(always)]
                |width| apply(table, room, rule, &merged, width),
            )
        });
        results.into_iter().collect()
    }
}

#[inline(always)]
fn apply(table: &Table, room: &Room, rule: Rule, merged: &Merged, width: usize) -> Result<()> {
    let mut writer = room.writer();
    let mut sum = vec![0.0; width];
    let sum = &mut sum[..width];
    for (first, keys) in (0usize..).step_by(BLOCK).zip(merged.keys.chunks(BLOCK)) {
        writer.find(keys);
        for (at, &key) in (first..).zip(keys) {
            if at.is_multiple_of(BURST) {
                (at + BURST..at + 2 * BURST).for_each(|later| merged.prefetch(later, width));
            }
            let lone = merged.lone(at, width).filter(|_| rule.weight_decay == 0.0);
            if lone.is_none() {
                merged.sum(at, sum);
            }
            let mut row = writer.lock(at - first, key, width)?;
            let is_new = row.is_new;
            let (values, state) = row.parts();
            let values = &mut values[..width];
            if is_new {
                table.filler.fill(key, values);
                table.settings().optimizer.reset(state);
            }
            if rule.weight_decay != 0.0 {
                add_scaled(sum, rule.weight_decay, values);
            }
            rule.apply(values, state, &lone.unwrap_or(sum)[..width]);
        }
    }
    Ok(())
}
