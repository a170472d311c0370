//! A step: sum the gradients of equal keys, then move each key once.

use recore_common::{Error, Result};

use super::modify_rows;
use crate::batch::{Coalesced, Exec, RadixPartitions, Step, TableHandle};
use crate::optim::{Arithmetic, FlatRule, Light, Rule, apply_clipped, safe_gradient};
use crate::table::{Evictor, PreparedWrite, Table, TableData};
use crate::util::{
    DType, Floats, Format, Kernels, RacyFloats, Rounding, add_scaled, largest_magnitude, mix, try_filled,
};

pub fn take_steps(exec: &Exec, evictor: &Evictor, steps: Vec<Step>) -> Result<()> {
    let (mut taken, mut skipped) = (Vec::with_capacity(steps.len()), Vec::new());
    for step in steps {
        if !step.batches.is_empty() {
            step.table.check_trainable()?;
        }
        if step.table.accepts_step(step.is_finite(exec)?)? {
            taken.push(step);
        } else {
            step.table.check_alive()?;
            skipped.push(step.table);
        }
    }
    let tables: Vec<_> = taken.iter().map(|step| Table::of(step.table)).collect();
    let partition = |all: &[&TableData]| {
        let slots = |(step, rows): (&Step, &&TableData)| {
            rows.mem().resolved().take(step.batches.iter().map(|batch| &*batch.keys.ids))
        };
        Step::partition(exec, &taken, &Vec::from_iter(taken.iter().zip(all).map(slots)))
    };
    modify_rows(evictor, true, &tables, partition, |partitions, writes| {
        skipped.iter().for_each(|table| table.skip_step());
        let updaters: Vec<_> = taken.iter().map(|step| RowUpdater::new(step.table, step.lr)).collect();
        let results = RadixPartitions::map(exec, partitions, |at, number| {
            let coalesced =
                Coalesced::new(&taken[at].batches, &partitions[at], number).map_err(Error::part_way)?;
            let (updater, write) = (updaters[at], &writes[at]);
            if !updater.is_safe(taken[at].bound) {
                return updater.apply_checked(write, &coalesced);
            }
            match updater.rule.as_light() {
                Some(Light::Sgd(rule)) => updater.run(exec.kernels, rule, write, &coalesced),
                Some(Light::RowWise(rule)) => updater.run(exec.kernels, rule, write, &coalesced),
                None => updater.run(exec.kernels, updater.rule, write, &coalesced),
            }
        });
        results.into_iter().collect()
    })
}

/// The arithmetic of the table's step with these numbers, which are as `TableHandle::begin_step` gives them.
pub fn flat_rule(table: &TableHandle, lr: f64, numbers: (u64, u64)) -> FlatRule {
    let RowUpdater { rule, rounding_seed, safe_gradient, .. } = RowUpdater::for_step(table, lr, numbers);
    let mut flat = rule.flat();
    (flat.rounding_seed, flat.safe_gradient) = (rounding_seed, safe_gradient);
    flat
}

/// What one step does to each row of one table.
#[derive(Clone, Copy)]
struct RowUpdater<'a> {
    table: &'a TableHandle,
    rule: Rule,
    rounding_seed: u64,
    safe_gradient: f32,
}

impl<'a> RowUpdater<'a> {
    /// Counts the step.
    fn new(table: &'a TableHandle, lr: f64) -> Self {
        Self::for_step(table, lr, table.begin_step())
    }

    fn for_step(table: &'a TableHandle, lr: f64, (step, optimizer_step): (u64, u64)) -> Self {
        let settings = table.settings();
        let rounding_seed = mix(mix(settings.init.seed(table.name())).wrapping_add(step));
        let safe_gradient = safe_gradient(&settings.optimizer, lr);
        Self { table, rule: Rule::new(&settings.optimizer, lr, optimizer_step), rounding_seed, safe_gradient }
    }

    /// Whether gradients of this size are too small to overflow anything.
    #[inline(always)]
    fn is_safe(&self, size: f64) -> bool {
        size < f64::from(self.safe_gradient)
    }

    fn run(
        &self,
        kernels: Kernels,
        rule: impl Arithmetic,
        write: &PreparedWrite,
        coalesced: &Coalesced,
    ) -> Result<()> {
        inlined!(kernels.run_at(write.layout().format), |format| self
            .apply::<false>(rule, write, coalesced, format))
    }

    /// Compiled apart, so that the usual loops do not pay for it.
    #[cold]
    #[inline(never)]
    fn apply_checked(self, write: &PreparedWrite, coalesced: &Coalesced) -> Result<()> {
        self.apply::<true>(self.rule, write, coalesced, write.layout().format)
    }

    #[inline(always)]
    fn apply<const CHECKS: bool>(
        &self,
        rule: impl Arithmetic,
        write: &PreparedWrite,
        coalesced: &Coalesced,
        format: Format,
    ) -> Result<()> {
        let (table, width) = (self.table, format.width);
        let is_narrow = format.dtype != DType::F32;
        let (mut writer, initializer, optimizer) =
            (write.writer(), table.initializer(), table.settings().optimizer);
        let (kernels, state_width) = (format.kernels, write.layout().state_width);
        let mut scratch = try_filled(0.0, 3 * width + state_width).map_err(Error::part_way)?;
        let mut cell = vec![0; if is_narrow { format.bytes() } else { 0 }];
        let mut squares = vec![0.0; if rule.needs_squares() { width } else { 0 }];
        let (sum, rest) = scratch.split_at_mut(width);
        let (decayed, rest) = rest.split_at_mut(width);
        let (widened, fresh_state) = rest.split_at_mut(width);
        optimizer.reset(fresh_state);
        writer.find(kernels, coalesced.keys(), coalesced.slots());
        for (at, &key) in coalesced.keys().iter().enumerate() {
            let mut grad = coalesced.gradient(at, sum);
            if rule.needs_squares() {
                coalesced.sum_squares(at, &mut squares[..width]);
            }
            // A table that allows a gradient that is not finite gets its result.
            let mut clips = CHECKS && largest_magnitude(grad).is_finite();
            let mut summary = rule.summarize(&grad[..width]);
            let (mut row, is_new) = writer.lock(at, key, format)?;
            if is_new {
                initializer.fill_rounded(key, widened, format);
            } else if is_narrow {
                format.decode(&row.get().0[..format.bytes()], widened);
            }
            let [mut values, mut state] = row.floats(format);
            if is_narrow {
                values = RacyFloats::new(kernels, widened);
            } else if is_new {
                values.copy_from(widened);
            }
            if is_new {
                state.copy_from(fresh_state);
            }
            if rule.weight_decay() != 0.0 {
                decayed.copy_from_slice(&grad[..width]);
                add_scaled(decayed, rule.weight_decay(), values.get());
                (grad, summary) = (&*decayed, rule.summarize(decayed));
                // The step's bound knows nothing of the row.
                clips |= !CHECKS && !self.is_safe(largest_magnitude(grad).into());
            }
            let grad = &grad[..width];
            if clips {
                apply_clipped(self.rule, optimizer, [values, state], grad, &squares);
            } else {
                rule.apply(values, state, grad, summary, RacyFloats::new(kernels, &mut squares));
            }
            if is_narrow {
                let cell = &mut cell[..format.bytes()];
                format.encode(widened, cell, Rounding::stochastic(self.rounding_seed, key));
                row.set_values(kernels, cell);
            }
        }
        Ok(())
    }
}
