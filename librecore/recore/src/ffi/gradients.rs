//! Calls on the gradients that tables have gathered.

use std::sync::Arc;

use recore_common::trace::{Layer, Span};
use recore_common::{Result, Status};
use recore_engine::{Backend, Mutation, discard_pending, pending_norm, read_pending, scale_pending};

use super::pointers::{In, Out};
use super::status::guard;
use super::table::TableHandle;
use crate::call::try_map;

/// Runs `body` on tables of one store. With no tables, the result is the default.
fn on_tables<T: Default>(
    tables: In<In<TableHandle>>,
    count: usize,
    body: impl FnOnce(&dyn Backend, &[Arc<recore_engine::TableHandle>]) -> Result<T>,
) -> Result<T> {
    let tables = try_map(tables.buffer("tables", count)?.get(), In::get)?;
    let Some(first) = tables.first() else { return Ok(T::default()) };
    let local = try_map(&tables, |table| first.check_same_store(table).map(|()| table.local.clone()))?;
    body(first.store.enter()?, &local)
}

/// Its keys are those that the tables have gathered.
fn span(name: &'static str, tables: &[Arc<recore_engine::TableHandle>]) -> Span {
    let part =
        |table: &Arc<recore_engine::TableHandle>| table.part(table.pending_keys(), table.pending_keys());
    Span::call(Layer::Binding, name).with(|it| it.tables = tables.iter().map(part).collect())
}

/// Takes one step on each of these tables of one store, with the gradients that it has gathered, if any.
/// A refused step keeps the gradients.
#[unsafe(no_mangle)]
pub extern "C" fn recore_step(tables: In<In<TableHandle>>, table_count: usize) -> Status {
    guard(|| {
        on_tables(tables, table_count, |store, tables| {
            span("step", tables).around(|| store.apply(Mutation::Step { tables, keeps: false }).map(drop))
        })
    })
}

/// As recore_step, but the gradients stay, as in PyTorch, until they are discarded.
#[unsafe(no_mangle)]
pub extern "C" fn recore_apply_gradients(tables: In<In<TableHandle>>, table_count: usize) -> Status {
    guard(|| {
        on_tables(tables, table_count, |store, tables| {
            span("step", tables).around(|| store.apply(Mutation::Step { tables, keeps: true }).map(drop))
        })
    })
}

/// Gives each distinct key that the table has gathered here, in rising order as int64, with how often it occurred
/// and the sum of its gradients; and in `count`, how many there are. That is at most the table's "pending_keys".
/// `occurrences` and `grads` have room for `key_count` keys.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_gradients(
    table: In<TableHandle>,
    keys: Out<u64>,
    key_count: usize,
    occurrences: Out<u32>,
    occurrences_len: usize,
    grads: Out<f32>,
    grads_len: usize,
    count: Out<usize>,
) -> Status {
    guard(|| {
        let (keys, grads) = (keys.buffer("keys", key_count)?.get(), grads.buffer("grads", grads_len)?.get());
        let (table, occurrences) = (table.get()?, occurrences.buffer("occurrences", occurrences_len)?.get());
        count.set("count", || {
            table.store.enter().and_then(|_| read_pending(&table.local, keys, occurrences, grads))
        })
    })
}

/// Drops the gradients that the tables have gathered.
#[unsafe(no_mangle)]
pub extern "C" fn recore_discard(tables: In<In<TableHandle>>, table_count: usize) -> Status {
    guard(|| on_tables(tables, table_count, |_, tables| discard_pending(tables)))
}

/// Multiplies the gradients that the tables have gathered so far, as clipping and loss scaling do.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scale_gradients(
    tables: In<In<TableHandle>>,
    table_count: usize,
    factor: f64,
) -> Status {
    guard(|| on_tables(tables, table_count, |_, tables| scale_pending(tables, factor)))
}

/// Gives the norm of all gradients that the tables have gathered, with those of equal keys summed.
/// `order` is positive, or INFINITY. The norm is NaN if a gradient is not finite.
#[unsafe(no_mangle)]
pub extern "C" fn recore_gradient_norm(
    tables: In<In<TableHandle>>,
    table_count: usize,
    order: f64,
    norm: Out<f64>,
) -> Status {
    guard(|| {
        norm.set("norm", || {
            on_tables(tables, table_count, |store, tables| {
                span("norm", tables).around(|| match store.shards() {
                    Some(shards) => shards.gradient_norm(tables, order),
                    None => pending_norm(store.exec(), tables, order),
                })
            })
        })
    })
}
