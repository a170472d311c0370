//! All the gradients that one table gets in a step, and their norm.

use std::ops::Add;

use recore_common::{Result, require};

use super::{Batch, Coalesced, Exec, Gradients, Part, RadixPartitions, TableHandle, bounds_of, by_table};
use crate::schema::{PARTITIONS, partition_of};

/// All that one table gets in a step.
#[derive(Clone)]
pub struct Step<'a> {
    pub table: &'a TableHandle,
    pub lr: f64,
    /// In the order that they came.
    pub batches: Vec<&'a Batch<'a>>,
    /// No weight is larger, nor any value of a coalesced gradient. It is not finite if a gradient, weight or scale is not.
    pub bound: f64,
}

impl<'a> Step<'a> {
    /// One for each table that the parts name.
    pub fn of_parts(exec: &Exec, parts: &'a [Gradients]) -> Vec<Self> {
        let bounds = bounds_of(exec, &parts.iter().map(|part| &part.batch).collect::<Vec<_>>());
        let steps = by_table(parts.iter().zip(bounds), |(part, _)| &part.table).into_iter().map(|run| Self {
            table: &run[0].0.table,
            lr: run[0].0.lr,
            batches: run.iter().map(|(part, _)| &part.batch).collect(),
            bound: run.iter().map(|(_, bound)| bound).sum(),
        });
        steps.collect()
    }

    /// `slots` may have, for each step, those of each of its batches.
    pub(crate) fn partition(
        exec: &Exec,
        steps: &[Self],
        slots: &[Vec<Option<Vec<u32>>>],
    ) -> Result<Vec<RadixPartitions>> {
        let parts = |at: usize| {
            let part = |number: usize| {
                let Batch { keys, scale, .. } = steps[at].batches[number];
                Part { keys, scale: *scale, slots: slots.get(at).and_then(|slots| slots[number].as_deref()) }
            };
            (steps[at].table, (0..steps[at].batches.len()).map(part).collect())
        };
        RadixPartitions::of_tables(exec, &Vec::from_iter((0..steps.len()).map(parts)))
    }

    /// Finite gradients can sum to infinity, but only huge ones need to be summed to find out.
    pub fn is_finite(&self, exec: &Exec) -> Result<bool> {
        Ok(self.bound < f64::from(f32::MAX / 2.0)
            || Self::norm(exec, std::slice::from_ref(self), 1.0)?.is_finite())
    }

    /// With equal keys summed; NaN if a gradient is not finite. Its last bits depend on the partitions.
    pub fn norm(exec: &Exec, steps: &[Self], order: f64) -> Result<f64> {
        check_norm_order(order)?;
        Ok(match order {
            _ if steps.iter().any(|step| !step.bound.is_finite()) => f64::NAN,
            f64::INFINITY => reduce(exec, steps, f64::abs, larger)?,
            1.0 => reduce(exec, steps, f64::abs, f64::add)?,
            2.0 => reduce(exec, steps, |value| value * value, f64::add)?.sqrt(),
            _ => reduce(exec, steps, |value| value.abs().powf(order), f64::add)?.powf(order.recip()),
        })
    }

    /// As `norm`, of the keys of each partition.
    pub fn norms_by_partition(exec: &Exec, steps: &[Self], order: f64) -> Result<Vec<f64>> {
        check_norm_order(order)?;
        let add = |total: f64, value: f64| match order {
            f64::INFINITY => larger(total, value),
            2.0 => total + value * value,
            _ => total + value.powf(order),
        };
        let (mut totals, runs) = (vec![0.0; PARTITIONS], Step::partition(exec, steps, &[])?);
        for (step, runs) in steps.iter().zip(&runs) {
            let mut sum = vec![0.0; step.table.width()];
            for number in runs.numbers() {
                let coalesced = Coalesced::new(&step.batches, runs, number)?;
                for (at, &key) in coalesced.keys().iter().enumerate() {
                    coalesced.sum(at, &mut sum);
                    let total = &mut totals[partition_of(key)];
                    *total = sum.iter().map(|value| f64::from(value.abs())).fold(*total, add);
                }
            }
        }
        let root = |total: f64| if order.is_finite() { total.powf(order.recip()) } else { total };
        Ok(totals.into_iter().map(root).collect())
    }
}

/// Fails unless a norm can have that order.
pub fn check_norm_order(order: f64) -> Result<()> {
    require!(order > 0.0, "a norm's order must be positive, or infinity; got {order}");
    Ok(())
}

/// Combines `measure` of every value in the coalesced gradients.
fn reduce(
    exec: &Exec,
    steps: &[Step],
    measure: impl Fn(f64) -> f64 + Sync,
    combine: impl Fn(f64, f64) -> f64 + Sync,
) -> Result<f64> {
    let partitions = Step::partition(exec, steps, &[])?;
    let totals = RadixPartitions::map(exec, &partitions, |at, number| -> Result<f64> {
        let (coalesced, width) =
            (Coalesced::new(&steps[at].batches, &partitions[at], number)?, steps[at].table.width());
        let (mut sum, mut columns) = (vec![0.0; width], vec![0.0; width]);
        inlined!(exec.kernels.run(), || {
            for at in 0..coalesced.keys().len() {
                coalesced.sum(at, &mut sum);
                for (column, &value) in columns.iter_mut().zip(&sum) {
                    *column = combine(*column, measure(value.into()));
                }
            }
        });
        Ok(columns.into_iter().fold(0.0, &combine))
    });
    totals.into_iter().try_fold(0.0, |all, total| Ok(combine(all, total?)))
}

/// Unlike `f64::max`, it keeps a NaN, which finite gradients sum to if they overflow in both directions.
fn larger(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}
