//! Reads, plain and pooled, and the smaller calls that change nothing.

use recore_common::Result;
use recore_common::streaming::exceeds_cache;
use recore_common::trace::{Layer, Span};
use recore_common::workers::cost;

use crate::batch::{Exec, Lookup, Missing, Outputs, check_mask};
use crate::memtable::{MemTable, ReadTask};
use crate::resources::Resources;
use crate::schema::Initializer;
use crate::table::{Access, ColdRows, Evictor, Table, TableData, read_cold, with_read_locks};
use crate::util::LINE;

/// The most output rows in one task of a call on several tables, and about the most keys in any.
const TASK_ROWS: usize = 256;
const TASK_KEYS: usize = 4096;

/// How much of the caches a prefetch may fill before it would push out its own rows.
const PREFETCH_BYTES: usize = 256 << 10;

pub fn read_rows(exec: &Exec, evictor: &Evictor, mut parts: Vec<Lookup>) -> Result<()> {
    parts.iter().try_for_each(Lookup::check_state)?;
    let data = parts.iter().map(|part| Table::of(&part.table).data()).collect::<Result<Vec<_>>>()?;
    let result = with_read_locks(&data, |all| read_parts(exec, evictor.resources(), &mut parts, all));
    // A read needs no memory of the budget's, so a full disk does not stop it.
    _ = if result == Ok(true) { evictor.evict_to_budget() } else { evictor.evict_unless_busy() };
    result.map(drop)
}

/// Says whether any row was cold.
fn read_parts(exec: &Exec, resources: &Resources, parts: &mut [Lookup], all: &[&TableData]) -> Result<bool> {
    let access = if parts.iter().any(|part| part.is_scan) { Access::Scan } else { Access::Read };
    let mut cold: Vec<(&TableData, ColdRows)> = Vec::new();
    let cold_of = |cold: &[(&TableData, ColdRows)], rows: &MemTable| {
        cold.iter().position(|it| std::ptr::eq(it.0.mem(), rows))
    };
    for (part, &rows) in parts.iter().zip(all).filter(|_| resources.is_tiered()) {
        let at = cold_of(&cold, rows.mem()).unwrap_or(cold.len());
        cold.resize_with(cold.len().max(at + 1), || (rows, ColdRows::default()));
        rows.locate(&part.keys.ids, access, &mut cold[at].1)?;
    }

    let total = parts.iter().map(|part| cost(part.keys.ids.len(), part.table.width())).sum();
    let floats: usize = parts.iter().map(|part| part.keys.rows() * part.table.width()).sum();
    let bypasses =
        exceeds_cache(floats * size_of::<f32>()) || parts.iter().all(|part| part.is_for_another_core);
    // Each task starts its prefetching anew, so a lone table's are as long as leaves every thread several.
    let task_rows = match &*parts {
        [lone] => (lone.keys.rows() / (4 * exec.workers.threads_for(total))).max(TASK_ROWS),
        _ => TASK_ROWS,
    };
    let (mut tasks, mut resolved) = (Vec::new(), Vec::new());
    for (Lookup { table, keys, missing, out, .. }, rows) in parts.iter_mut().zip(all) {
        let initializer = if *missing == Missing::Zeros { Initializer::ZEROS } else { table.initializer() };
        let (mut found, first, keys) = (out.found.as_deref_mut(), tasks.len(), &*keys);
        for range in keys.split(0..keys.rows(), task_rows, TASK_KEYS) {
            let out = Outputs {
                rows: out.rows.take_rows(range.len()),
                state: out.state.as_mut().map(|state| state.take_rows(range.len())),
                found: found.as_mut().and_then(|found| found.split_off_mut(..range.len())),
            };
            tasks.push((ReadTask::new(table, rows.mem(), keys, range, initializer, bypasses), out));
        }
        // Dense keys are resolved faster than they are kept, and eviction would soon make a tiered table's stale.
        if access == Access::Read && rows.mem().dense() == 0 && !resources.is_tiered() {
            resolved.push((rows.mem(), keys, first..tasks.len()));
        }
    }

    // The rows in memory are read while the disk works on the others.
    let (tasks, mut outputs): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
    read_cold(&mut cold, || run_tasks(exec, &tasks, &mut outputs, total))?;
    for (rows, keys, own) in resolved {
        rows.resolved().keep(&keys.ids, tasks[own].iter().map(|task| task.resolve(exec.kernels)));
    }
    cold.retain(|(_, cold)| !cold.is_empty());
    for (task, out) in tasks.iter().zip(&mut outputs) {
        cold_of(&cold, task.rows()).inspect(|&at| task.patch(&|key| cold[at].1.content(key), out));
    }
    cold.iter().for_each(|(rows, cold)| rows.promote(cold, access));
    Ok(!cold.is_empty())
}

fn run_tasks(exec: &Exec, tasks: &[ReadTask], outputs: &mut [Outputs], cost: usize) {
    let _span = Span::child(Layer::Index, "gather");
    // All hashed keys are found before any row is touched, which keeps the index's page tables in the cache.
    // Then all parts' first rows go first: they often lie side by side in one array.
    let mut runs: Vec<_> = outputs.iter_mut().map(Some).enumerate().collect();
    runs.sort_by_key(|&(at, _)| tasks[at].first_row());
    let steps = (0..tasks.len())
        .filter(|&at| tasks[at].rows().dense() == 0)
        .map(|at| (at, None))
        .chain(runs)
        .collect();
    exec.workers.map(cost, steps, |(at, out)| match out {
        None => _ = tasks[at].resolve(exec.kernels),
        Some(out) => tasks[at].run(exec.kernels, out),
    });
}

/// Sets `found` to 1 for the keys that have a row, and to 0 for the others.
pub fn mark_found(table: Table, keys: &[u64], found: &mut [u8]) -> Result<()> {
    check_mask(found, keys.len())?;
    let data = table.data()?;
    let (rows, mut cold) = (data.read().unwrap(), ColdRows::default());
    rows.locate(keys, Access::Scan, &mut cold)?;
    found.iter_mut().zip(keys).for_each(|(found, &key)| *found = cold.entry(key).is_some().into());
    rows.mem().find(keys, |at, _| found[at] = 1);
    Ok(())
}

/// Draws the first keys' rows into the processor's caches, as many as will stay there.
pub fn prefetch_hot(table: Table, keys: &[u64]) -> Result<()> {
    let most = PREFETCH_BYTES / table.layout().format.bytes().max(LINE);
    table.data().map(|data| data.read().unwrap().mem().prefetch_rows(&keys[..keys.len().min(most)]))
}

/// Brings the keys' cold rows into memory.
pub fn prefetch_cold(evictor: &Evictor, table: Table, keys: &[u64]) -> Result<()> {
    with_read_locks(&[table.data()?], |all| {
        let mut cold = [(all[0], ColdRows::default())];
        all[0].locate(keys, Access::Prefetch, &mut cold[0].1)?;
        read_cold(&mut cold, || {}).map(|()| all[0].promote(&cold[0].1, Access::Prefetch))
    })?;
    evictor.evict_to_budget()
}
