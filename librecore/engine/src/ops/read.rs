//! Reads, plain and pooled, and the smaller calls that change nothing.

use recore_common::Result;
use recore_common::streaming::exceeds_cache;
use recore_common::trace::{Layer, Span};
use recore_common::workers::cost;

use crate::batch::{Exec, Lookup, Missing, Outputs, check_mask};
use crate::memtable::{MemTable, ReadTask};
use crate::resources::Resources;
use crate::schema::Initializer;
use crate::table::{Access, ColdRows, Evictor, Table, TableData, read_cold, read_held, with_read_locks};
use crate::util::LINE;

/// The most output rows in one task of a call on several tables, and about the most keys in any.
const TASK_ROWS: usize = 256;
const TASK_KEYS: usize = 4096;

/// How much of the caches a prefetch may fill before it would push out its own rows.
const PREFETCH_BYTES: usize = 256 << 10;

/// The most rows that a prefetch reads from disk at a time, and about the most keys that it looks through for them.
/// A checkpoint's start waits for that.
const PREFETCH_ROWS: usize = 8192;
const PREFETCH_KEYS: usize = 128 << 10;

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

    let (tasks, mut outputs): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
    cold.retain(|(_, cold)| !cold.is_empty());
    if !cold.is_empty() {
        // The keys in memory are found while the disk works on the others.
        read_cold(&mut cold, || tasks.iter().for_each(|task| _ = task.resolve(exec.kernels)))?;
    }
    run_tasks(exec, &tasks, &mut outputs, total, |task, out| match cold_of(&cold, task.rows()) {
        Some(at) => task.run(exec.kernels, Some(&|key| cold[at].1.content(key)), out),
        None => task.run(exec.kernels, None, out),
    });
    for (rows, keys, own) in resolved {
        rows.resolved().keep(&keys.ids, tasks[own].iter().map(|task| task.resolve(exec.kernels)));
    }
    cold.iter().for_each(|(rows, cold)| rows.promote(cold, access));
    Ok(!cold.is_empty())
}

fn run_tasks(
    exec: &Exec,
    tasks: &[ReadTask],
    outputs: &mut [Outputs],
    cost: usize,
    run: impl Fn(&ReadTask, &mut Outputs) + Sync,
) {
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
        Some(out) => run(&tasks[at], out),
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

/// Brings the cold rows of the first keys into memory, and returns the other keys. It evicts nothing.
///
/// The table is not locked while the disk works, so other threads can evict meanwhile.
pub fn prefetch_cold<'k>(resources: &Resources, table: Table, keys: &'k [u64]) -> Result<&'k [u64]> {
    let (data, mut cold, mut rest) = (table.data()?, ColdRows::default(), keys);
    let rows = data.read().unwrap();
    let most = rows.most_promoted().clamp(1, PREFETCH_ROWS);
    // It stops well short of `most`, since ever shorter runs of keys would be slow.
    while cold.len() <= most - most.div_ceil(8) && !rest.is_empty() && keys.len() - rest.len() < PREFETCH_KEYS
    {
        let first;
        (first, rest) = rest.split_at(rest.len().min(TASK_KEYS).min(most - cold.len()));
        rows.locate(first, Access::Prefetch, &mut cold)?;
    }
    rows.hold_segments(&mut cold)?;
    drop(rows);
    read_held(resources, [&mut cold], || {})?;
    data.read().unwrap().promote(&cold, Access::Prefetch);
    Ok(rest)
}
