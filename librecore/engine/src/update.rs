//! A step: sum the gradients of equal keys, then move each key once.

use std::sync::atomic::Ordering::Relaxed;

use recore_common::{Error, Result};

use crate::block::{BLOCK, BURST};
use crate::change::Kind;
use crate::gradients::{Batch, admit};
use crate::groups::Groups;
use crate::index::mix;
use crate::kernels::convert::{DType, Format, Rounding};
use crate::kernels::math::add_scaled;
use crate::kernels::overflow::{apply_clipped, largest, safe_gradient};
use crate::merge::Merged;
use crate::rows::Room;
use crate::rule::Rule;
use crate::table::by_table;
use crate::{Engine, Gradients, Table};

/// All that one table gets in a step.
#[derive(Clone)]
pub struct Step<'a> {
    /// The table.
    pub table: &'a Table,
    /// The learning rate.
    pub lr: f64,
    /// In the order that they came.
    pub batches: Vec<&'a Batch<'a>>,
    /// No weight is larger, nor any value of a merged gradient. It is not finite if a gradient, weight or scale is not.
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
        let _pass = self.enter_to_change()?;
        self.take_steps(self.steps_of(&parts))
    }

    /// Counts a step that was left out for a gradient that is not finite.
    pub fn skip_step(&self, table: &Table) -> Result<()> {
        self.enter_to_change().map(|_pass| _ = table.skipped_steps.fetch_add(1, Relaxed))
    }

    /// One for each table.
    pub fn steps_of<'a>(&self, parts: &'a [Gradients]) -> Vec<Step<'a>> {
        let bounds = self.bounds(&parts.iter().map(|part| &part.batch).collect::<Vec<_>>());
        let steps = by_table(parts.iter().zip(bounds), |(part, _)| &part.table).into_iter().map(|run| Step {
            table: &run[0].0.table,
            lr: run[0].0.lr,
            batches: run.iter().map(|(part, _)| &part.batch).collect(),
            bound: run.iter().map(|(_, bound)| bound).sum(),
        });
        steps.collect()
    }

    pub(crate) fn plan<'a>(&self, steps: Vec<Step<'a>>) -> Result<Vec<Plan<'a>>> {
        let keys = |step: &Step<'a>| {
            (step.table, step.batches.iter().map(|batch| (&batch.keys, batch.scale)).collect())
        };
        let groups = self.deal(&steps.iter().map(keys).collect::<Vec<_>>())?;
        Ok(steps.into_iter().zip(groups).map(|(step, groups)| Plan { step, groups }).collect())
    }

    /// Finite gradients can sum to infinity, but only huge ones need to be summed to find out.
    pub fn is_finite(&self, step: &Step) -> Result<bool> {
        Ok(step.bound < f64::from(f32::MAX / 2.0) || self.norm(vec![step.clone()], 1.0)?.is_finite())
    }

    /// The caller has entered.
    pub(crate) fn take_steps(&self, steps: Vec<Step>) -> Result<()> {
        let (mut taken, mut groups, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
        for plan in self.plan(steps)? {
            if !plan.step.batches.is_empty() {
                plan.step.table.check_trainable()?;
            }
            if admit(plan.step.table, self.is_finite(&plan.step)?)? {
                taken.push(plan.step);
                groups.push(plan.groups);
            } else {
                plan.step.table.check_alive()?;
                skipped.push(plan.step.table);
            }
        }
        let tables: Vec<_> = taken.iter().map(|step| step.table).collect();
        self.change(Kind::Step, &tables, groups, |groups, rooms| {
            skipped.iter().for_each(|table| _ = table.skipped_steps.fetch_add(1, Relaxed));
            let mut tasks = Vec::new();
            for (at, step) in taken.iter().enumerate() {
                let motion = Motion::new(step.table, step.lr);
                tasks.extend(groups[at].numbers().map(|group| (at, motion, group)));
            }
            let total = groups.iter().map(|groups| groups.cost).sum();
            let results = self.workers.map(total, tasks, |(at, motion, group)| {
                let merged = Merged::new(&taken[at].batches, &groups[at], group).map_err(Error::part_way)?;
                if !motion.is_safe(taken[at].bound) {
                    return motion.apply_checked(&rooms[at], &merged);
                }
                self.kernels.run_at(
                    rooms[at].rows.shape.format,
                    #[inline(always)]
                    |format| {
                        motion.rule.specialize(
                            #[inline(always)]
                            |rule| Motion { rule, ..motion }.apply::<false>(&rooms[at], &merged, format),
                        )
                    },
                )
            });
            results.into_iter().collect()
        })
    }
}

/// What one step does to each row of one table.
#[derive(Clone, Copy)]
struct Motion<'a> {
    table: &'a Table,
    rule: Rule,
    rounding_seed: u64,
    safe_gradient: f32,
}

impl<'a> Motion<'a> {
    /// Counts the step.
    fn new(table: &'a Table, lr: f64) -> Self {
        let (settings, (step, optimizer_step)) = (table.settings(), table.begin_step());
        let rounding_seed = mix(mix(settings.init.seed(table.name())).wrapping_add(step));
        let safe_gradient = safe_gradient(&settings.optimizer, lr);
        Self { table, rule: settings.optimizer.rule(lr, optimizer_step), rounding_seed, safe_gradient }
    }

    /// Whether gradients of this size are too small to overflow anything.
    #[inline(always)]
    fn is_safe(&self, size: f64) -> bool {
        size < f64::from(self.safe_gradient)
    }

    /// Compiled apart, so that the usual loops do not pay for it.
    #[cold]
    #[inline(never)]
    fn apply_checked(self, room: &Room, merged: &Merged) -> Result<()> {
        self.apply::<true>(room, merged, room.rows.shape.format)
    }

    #[inline(always)]
    fn apply<const CHECKS: bool>(self, room: &Room, merged: &Merged, format: Format) -> Result<()> {
        let (Self { table, rule, .. }, width) = (self, format.width);
        let is_narrow = format.dtype != DType::F32;
        let (mut writer, filler, optimizer) = (room.writer(), table.filler(), table.settings().optimizer);
        let mut scratch = vec![0.0; if is_narrow { 2 * width } else { width }];
        let mut squares = vec![0.0; if rule.needs_squares() { width } else { 0 }];
        let (sum, widened) = scratch.split_at_mut(width);
        for (first, keys) in (0usize..).step_by(BLOCK).zip(merged.keys.chunks(BLOCK)) {
            writer.find(keys, format);
            for (at, &key) in (first..).zip(keys) {
                if at.is_multiple_of(BURST) {
                    (at + BURST..at + 2 * BURST).for_each(|later| merged.prefetch(later, width));
                }
                let lone = merged.lone(at, width).filter(|_| rule.weight_decay == 0.0);
                if lone.is_none() {
                    merged.sum(at, sum);
                }
                if rule.needs_squares() {
                    merged.sum_squares(at, &mut squares[..width]);
                }
                // A table that allows a gradient that is not finite gets its result.
                let mut clips = CHECKS && largest(lone.unwrap_or(sum)).is_finite();
                let mut summary = rule.summarize(&lone.unwrap_or(sum)[..width]);
                let mut row = writer.lock(at - first, key, format)?;
                let is_new = row.is_new;
                let (cell, state) = row.parts();
                let cell = &mut cell[..format.bytes()];
                if is_narrow && !is_new {
                    format.decode(cell, widened);
                }
                let values = if is_narrow { &mut *widened } else { bytemuck::cast_slice_mut(cell) };
                if is_new {
                    filler.fill(key, values);
                    format.round(values);
                    optimizer.reset(state);
                }
                if rule.weight_decay != 0.0 {
                    add_scaled(sum, rule.weight_decay, values);
                    summary = rule.summarize(sum);
                    // The step's bound knows nothing of the row.
                    clips |= !CHECKS && !self.is_safe(largest(sum).into());
                }
                let grad = &lone.unwrap_or(sum)[..width];
                if clips {
                    apply_clipped(rule, optimizer, [values, state], grad, &squares);
                } else {
                    rule.apply(values, state, grad, summary, &mut squares);
                }
                if is_narrow {
                    format.encode(widened, cell, Rounding::stochastic(self.rounding_seed, key));
                }
            }
        }
        Ok(())
    }
}
