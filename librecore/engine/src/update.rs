//! A step: sum the gradients of equal keys, then move each key once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::block::{BLOCK, BURST};
use crate::gradients::{Batch, admit};
use crate::groups::{Dealt, Grouping, PIECE_KEYS, count_new};
use crate::kernels::math::add_scaled;
use crate::merge::Merged;
use crate::optimizer::Rule;
use crate::rows::{Room, Rows};
use crate::table::by_table;
use crate::workers::cost;
use crate::{Engine, Gradients, MAX_KEYS, Result, Table, require};

/// All that one table gets in a step.
pub struct Step<'a> {
    pub table: &'a Table,
    pub lr: f64,
    pub batches: Vec<&'a Batch<'a>>,
    pub finite: bool,
}

/// A step with its keys dealt into groups.
pub struct Plan<'a> {
    pub step: Step<'a>,
    rows: Arc<Rows>,
    pub grouping: Grouping,
    pieces: Vec<Dealt>,
    pub cost: usize,
}

impl<'a> Plan<'a> {
    pub fn merge(&self, group: usize) -> Merged<'a> {
        Merged::new(&self.rows, &self.step.batches, &self.pieces, group)
    }
}

impl Engine {
    /// Takes one step on each table named. Gradients gathered by `accumulate` are left as they are.
    pub fn update(&self, parts: Vec<Gradients>) -> Result<()> {
        let finite = self.check_finite(&parts.iter().map(|part| &part.batch).collect::<Vec<_>>());
        let steps = by_table(parts.iter().zip(finite), |(part, _)| &part.table).into_iter().map(|run| Step {
            table: &run[0].0.table,
            lr: run[0].0.lr,
            batches: run.iter().map(|(part, _)| &part.batch).collect(),
            finite: run.iter().all(|&(_, finite)| finite),
        });
        self.take_steps(steps.collect())
    }

    pub(crate) fn plan<'a>(&self, steps: Vec<Step<'a>>) -> Result<Vec<Plan<'a>>> {
        let mut plans = Vec::with_capacity(steps.len());
        for step in steps {
            let keys: usize = step.batches.iter().map(|batch| batch.keys.ids.len()).sum();
            require!(keys <= MAX_KEYS, "a step takes at most {MAX_KEYS} keys for one table; got {keys}");
            let cost = cost(keys, step.table.width() + step.table.state_width());
            let grouping = Grouping::new(keys, self.workers.threads_for(cost));

            plans.push(Plan { rows: step.table.rows()?, step, grouping, pieces: Vec::new(), cost });
        }
        let mut tasks = Vec::new();
        for (at, plan) in plans.iter().enumerate() {
            for (part, batch) in plan.step.batches.iter().enumerate() {
                tasks.extend(batch.keys.pieces(PIECE_KEYS, PIECE_KEYS).map(|range| (at, part, range)));
            }
        }
        let dealing_cost = plans.iter().map(|plan| plan.cost).sum::<usize>() / 8;
        let dealt = self.workers.map(dealing_cost, tasks, |(at, part, range)| {
            let Plan { step, rows, grouping, .. } = &plans[at];
            let batch = step.batches[part];
            (at, grouping.deal(rows, part, &batch.keys, range, batch.scale))
        });
        for (at, piece) in dealt {
            plans[at].pieces.push(piece?);
        }
        Ok(plans)
    }

    pub(crate) fn take_steps(&self, steps: Vec<Step>) -> Result<()> {
        let plans = self.plan(steps)?;
        let (mut taken, mut skipped) = (Vec::new(), Vec::new());
        for plan in &plans {
            if admit(plan.step.table, plan.step.finite)? {
                let keys = plan.pieces.iter().map(Dealt::len).sum();
                taken.push((plan, plan.rows.clone().reserve(keys, |rows| count_new(rows, &plan.pieces))?));
            } else {
                skipped.push(plan.step.table);
            }
        }

        // Nothing refuses the call from here on.
        skipped.iter().for_each(|table| _ = table.skipped_steps.fetch_add(1, Relaxed));
        let mut tasks = Vec::new();
        for (plan, room) in &taken {
            let Step { table, lr, .. } = plan.step;
            let rule = table.settings().optimizer.rule(lr, table.begin_step());
            tasks.extend(plan.grouping.groups().map(|group| (plan, room, rule, group)));
        }
        let total = taken.iter().map(|(plan, _)| plan.cost).sum();
        let results = self.workers.map(total, tasks, |(plan, room, rule, group)| {
            let (table, merged) = (plan.step.table, plan.merge(group));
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
