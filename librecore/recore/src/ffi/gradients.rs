//! Calls on tables' pending gradients.

use std::sync::Arc;

use recore_cache::CachedBackend;
use recore_common::trace::{Layer, Span};
use recore_common::{Result, Status};
use recore_engine::{Backend, Mutation, TableHandle, read_pending};

use super::guard::guard;
use super::pointers::{In, Out, borrow};
use super::table::recore_table;
use crate::store::try_map;

/// Runs `body` on tables of one store. With no tables, the result is the default.
fn on_tables<T: Default>(
    tables: &[In<recore_table>],
    body: impl FnOnce(&CachedBackend, &[Arc<TableHandle>]) -> Result<T>,
) -> Result<T> {
    let tables = try_map(tables, In::get)?;
    let Some(first) = tables.first() else { return Ok(T::default()) };
    let handles = try_map(&tables, |table| first.check_same_store(table).map(|()| table.handle().clone()))?;
    body(first.store().enter()?, &handles)
}

/// Its keys are those of the pending gradients.
fn span(name: &'static str, tables: &[Arc<TableHandle>]) -> Span {
    let mut span = Span::call(Layer::Binding, name);
    span.add_tables(|| tables.iter().map(|table| table.access(table.pending_keys(), table.pending_keys())));
    span
}

fn step(tables: &[In<recore_table>], keeps: bool) -> Result<()> {
    on_tables(tables, |store, tables| {
        span("step", tables).around(|| store.apply(Mutation::Step { tables, keeps }).map(drop))
    })
}

/// Takes one step on each of these tables of one store, with its pending gradients, if any.
/// A refused step keeps the gradients.
#[unsafe(no_mangle)]
pub extern "C" fn recore_step(tables: In<In<recore_table>>, table_count: usize) -> Status {
    guard(|| step(borrow!(tables, table_count)?, false))
}

/// As recore_step, but the gradients stay, as in PyTorch, until they are discarded.
#[unsafe(no_mangle)]
pub extern "C" fn recore_apply_gradients(tables: In<In<recore_table>>, table_count: usize) -> Status {
    guard(|| step(borrow!(tables, table_count)?, true))
}

/// Gives each distinct key of this process's pending gradients for the table, in rising order as int64, with how
/// often it occurred and the sum of its gradients; and in `count`, how many there are. That is at most the
/// table's "pending_keys". `occurrences` and `grads` have room for `key_count` keys.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_gradients(
    table: In<recore_table>,
    keys: Out<u64>,
    key_count: usize,
    occurrences: Out<u32>,
    occurrences_len: usize,
    grads: Out<f32>,
    grads_len: usize,
    count: Out<usize>,
) -> Status {
    guard(|| {
        let (keys, grads) = (borrow!(keys, key_count)?, borrow!(grads, grads_len)?);
        let (table, occurrences) = (table.get()?, borrow!(occurrences, occurrences_len)?);
        count.set("count", || {
            table.store().enter()?.move_gradients_to_host(table.handle())?;
            read_pending(table.handle(), keys, occurrences, grads)
        })
    })
}

/// Drops the tables' pending gradients.
#[unsafe(no_mangle)]
pub extern "C" fn recore_discard(tables: In<In<recore_table>>, table_count: usize) -> Status {
    guard(|| on_tables(borrow!(tables, table_count)?, |store, tables| store.discard_gradients(tables)))
}

/// Multiplies the tables' pending gradients, as clipping and loss scaling do.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scale_gradients(
    tables: In<In<recore_table>>,
    table_count: usize,
    factor: f64,
) -> Status {
    guard(|| on_tables(borrow!(tables, table_count)?, |store, tables| store.scale_gradients(tables, factor)))
}

/// Gives the norm of all the tables' pending gradients, with those of equal keys summed.
/// `order` is positive, or INFINITY. The norm is NaN if a gradient is not finite.
#[unsafe(no_mangle)]
pub extern "C" fn recore_gradient_norm(
    tables: In<In<recore_table>>,
    table_count: usize,
    order: f64,
    norm: Out<f64>,
) -> Status {
    let measure = |store: &CachedBackend, tables: &[Arc<TableHandle>]| {
        span("norm", tables).around(|| store.gradient_norm(tables, order))
    };
    guard(|| norm.set("norm", || on_tables(borrow!(tables, table_count)?, measure)))
}
