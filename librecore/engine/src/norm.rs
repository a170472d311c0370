//! The norm of merged gradients.

use std::ops::Add;

use recore_common::{Result, require};

use crate::update::Plan;
use crate::{Engine, Step};

impl Engine {
    /// NaN if a gradient is not finite. Its last bits depend on the order of the groups.
    pub fn norm(&self, steps: Vec<Step>, order: f64) -> Result<f64> {
        require!(order > 0.0, "a norm's order must be positive, or infinity; got {order}");
        let plans = &self.plan(steps)?;
        Ok(match order {
            _ if plans.iter().any(|plan| !plan.step.bound.is_finite()) => f64::NAN,
            f64::INFINITY => self.reduce(plans, f64::abs, larger)?,
            1.0 => self.reduce(plans, f64::abs, f64::add)?,
            2.0 => self.reduce(plans, |value| value * value, f64::add)?.sqrt(),
            _ => self.reduce(plans, |value| value.abs().powf(order), f64::add)?.powf(order.recip()),
        })
    }

    /// Combines `measure` of every value in the merged gradients.
    fn reduce(
        &self,
        plans: &[Plan],
        measure: impl Fn(f64) -> f64 + Sync,
        combine: impl Fn(f64, f64) -> f64 + Sync,
    ) -> Result<f64> {
        let tasks = plans.iter().flat_map(|plan| plan.groups.numbers().map(move |group| (plan, group)));
        let total = plans.iter().map(|plan| plan.groups.cost).sum();
        let groups = self.workers.map(total, tasks.collect(), |(plan, group)| -> Result<f64> {
            let (merged, width) = (plan.merge(group)?, plan.step.table.width());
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
            Ok(columns.into_iter().fold(0.0, &combine))
        });
        groups.into_iter().try_fold(0.0, |total, group| Ok(combine(total, group?)))
    }
}

/// Unlike `f64::max`, it keeps a NaN, which finite gradients sum to if they overflow in both directions.
fn larger(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}
