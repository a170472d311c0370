//! Gradients that wait for a step. They stay with the handles, so every backend accumulates alike.

use std::sync::{Arc, MutexGuard};

use recore_common::{Result, Status, require};

use super::{
    Batch, Dedup, Exec, Gradients, MAX_KEYS, PendingGradients, Step, TableHandle, bounds_and_copies,
    by_table, terms_of,
};
use crate::util::try_with_capacity;

type Guards<'a> = Vec<(&'a TableHandle, MutexGuard<'a, PendingGradients>)>;

/// Locks each table once, in an order that all callers share.
fn lock<'a>(tables: impl IntoIterator<Item = &'a Arc<TableHandle>>) -> Result<Guards<'a>> {
    let distinct = by_table(tables, |table| table).into_iter().map(|run| &**run[0]);
    distinct.map(|table| table.check_alive().map(|()| (table, table.lock_pending()))).collect()
}

fn steps<'a>(guards: &'a Guards) -> Vec<Step<'a>> {
    let step = |(table, pending): &'a (&TableHandle, MutexGuard<PendingGradients>)| Step {
        table,
        lr: table.lr(),
        batches: pending.batches.iter().collect(),
        bound: pending.bound,
    };
    guards.iter().map(step).collect()
}

/// Keeps the gradients for each table's next step. If it `defers_refusal`, that step refuses any that are not finite.
pub fn accumulate(exec: &Exec, parts: Vec<Gradients>, defers_refusal: bool) -> Result<()> {
    let spare = |part: &Gradients| part.table.lock_pending().spare.pop().unwrap_or_default();
    let mut buffers: Vec<_> = parts.iter().map(spare).collect();
    let bounds =
        bounds_and_copies(exec, &parts.iter().map(|part| &part.batch).collect::<Vec<_>>(), &mut buffers)?;
    let mut copies = Vec::new();
    for ((Gradients { table, batch, .. }, buffer), bound) in parts.into_iter().zip(buffers).zip(bounds) {
        table.accepts_step(bound.is_finite() || defers_refusal)?;
        let Batch { keys, grads, scale } = batch;
        let batch = Batch { keys: keys.into_owned()?, grads: grads.with_buffer(buffer), scale };
        copies.push((table, batch, bound * f64::from(scale.abs())));
    }
    let runs = by_table(copies, |copy| &copy.0);
    let tables: Vec<_> = runs.iter().map(|run| run[0].0.clone()).collect();
    let mut guards = lock(&tables)?;
    for (run, (table, pending)) in runs.iter().zip(&guards) {
        let keys = pending.keys + run.iter().map(|copy| copy.1.keys.ids.len()).sum::<usize>();
        require!(
            keys <= MAX_KEYS,
            "table {:?} would have over {MAX_KEYS} keys pending; step first",
            table.name()
        );
    }
    for (run, (_, pending)) in runs.into_iter().zip(&mut guards) {
        for (_, batch, bound) in run {
            pending.keys += batch.keys.ids.len();
            pending.bound += bound;
            pending.batches.push(batch);
        }
    }
    Ok(())
}

/// Lends `take` the tables' pending gradients. Then it drops them, unless it `keeps` them or `take` has refused them.
pub fn use_pending<R>(
    tables: &[Arc<TableHandle>],
    keeps: bool,
    take: impl FnOnce(Vec<Step>) -> Result<R>,
) -> Result<R> {
    let mut guards = lock(tables)?;
    let result = take(steps(&guards));
    if result.as_ref().map_or_else(|cause| cause.status == Status::Incomplete, |_| !keeps) {
        guards.iter_mut().for_each(|(_, pending)| pending.discard());
    }
    result
}

pub fn discard_pending(tables: &[Arc<TableHandle>]) -> Result<()> {
    lock(tables).map(|mut guards| guards.iter_mut().for_each(|(_, pending)| pending.discard()))
}

pub fn scale_pending(tables: &[Arc<TableHandle>], factor: f64) -> Result<()> {
    lock(tables).map(|mut guards| guards.iter_mut().for_each(|(_, pending)| pending.scale(factor)))
}

/// As `Step::norm`, rounded to float32, which hides the order in which the partitions were added.
pub fn pending_norm(exec: &Exec, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
    Step::norm(exec, &steps(&lock(tables)?), order).map(|norm| f64::from(norm as f32))
}

/// Gives each distinct key that has pending gradients, in rising order as signed numbers, with how often it
/// occurred and the sum of its gradients. Returns how many there are.
pub fn read_pending(
    table: &Arc<TableHandle>,
    keys: &mut [u64],
    counts: &mut [u32],
    grads: &mut [f32],
) -> Result<usize> {
    let guards = lock([table])?;
    let batches = &steps(&guards)[0].batches;
    let dedup = Dedup::of_parts(&Vec::from_iter(batches.iter().map(|batch| &batch.keys)), table.salt())?;
    let (count, room) = (dedup.keys().len(), keys.len().min(counts.len()).min(grads.len() / table.width()));
    require!(count <= room, "there are gradients for {count} keys, but room for {room}");
    let (terms, mut order) = (terms_of(batches, 1.0)?, try_with_capacity(count)?);
    order.extend(dedup.keys().iter().enumerate().map(|(number, &key)| (key as i64, dedup.first(number))));
    order.sort_unstable();
    for (row, ((key, first), sum)) in order.into_iter().zip(grads.chunks_mut(table.width())).enumerate() {
        (keys[row], counts[row]) = (key as u64, dedup.starting_at(first).count() as u32);
        dedup.sum(first, &terms, sum);
    }
    Ok(count)
}
