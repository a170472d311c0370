//! Calls on one table.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use recore_common::Status;
use recore_engine::{Backend, Mutation, Scan, TableHandle};

use super::args::{self, Kind, TableArgs};
use super::guard::guard;
use super::pointers::{In, Out, Owned, borrow, handle};
use crate::store::{OpenTable, Store};

/// A table: rows of one width under 64-bit keys.
pub struct recore_table;
handle!(recore_table, "table", OpenTable);

/// An iteration over a table in no particular order. It gives once every key that has a row throughout, and
/// at most once those that come or go meanwhile.
pub struct recore_scan;
handle!(recore_scan, "scan", (Arc<Store>, Mutex<Scan>));

/// Runs a call of one part, made of an entry point's own arguments.
macro_rules! run {
    ($part:expr) => {
        // SAFETY: the header asks that an entry point's arrays be valid until it returns.
        guard(|| $part.and_then(|part| unsafe { args::run_traced(&[part]) }))
    };
}

/// Frees the handle. The table stays in its store.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_free(table: Owned<recore_table>) {
    table.free();
}

/// Gives the floats in a row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_width(table: In<recore_table>, width: Out<usize>) -> Status {
    guard(|| width.set("width", || Ok(table.get()?.handle().width())))
}

/// Gives "rows", "rows_in_memory", "bytes", "cold_bytes", "steps", "skipped_steps", "pending_keys", "expired_rows",
/// "evicted_rows" and "unadmitted_keys", as JSON for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_stats(table: In<recore_table>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| table.get()?.enter(|store, table| store.table_stats(table))))
}

/// Gives the number of keys that have a row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_len(table: In<recore_table>, rows: Out<u64>) -> Status {
    guard(|| rows.set("rows", || table.get()?.enter(|store, table| Ok(store.table_stats(table)?.rows))))
}

/// Gives the number of steps taken.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_steps(table: In<recore_table>, steps: Out<u64>) -> Status {
    let count = |store: &dyn Backend, table: &TableHandle| match store.shards() {
        Some(_) => Ok(store.table_stats(table)?.steps),
        None => Ok(store.describe(table)?.steps),
    };
    guard(|| steps.set("steps", || table.get()?.enter(count)))
}

/// Sets the step count, which Adam, lr_decay and ttl_steps use. Set it before restoring rows and state.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_set_steps(table: In<recore_table>, steps: u64) -> Status {
    guard(|| table.get()?.apply(|table| Mutation::SetSteps(table, steps)).map(drop))
}

/// Reads one row for each key. A key without a row reads as its initial row, and is not added.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_read(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    run!(TableArgs::new(Kind::Read, table.get()?, keys, key_count, out.into_raw("out", out_len)))
}

/// Reads one row for each bag; see recore_call_set_bags. An empty bag gives zeros.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_pool(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    offsets: In<i64>,
    offset_count: usize,
    mode: u32,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    run!({
        let mut part =
            TableArgs::new(Kind::Read, table.get()?, keys, key_count, out.into_raw("out", out_len))?;
        part.set_bags(offsets.into_raw("offsets", offset_count)?, mode).map(|()| part)
    })
}

/// Sets one row for each key, and starts its optimizer state afresh. Of equal keys, the last wins.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_write(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    rows: In<f32>,
    rows_len: usize,
) -> Status {
    run!(TableArgs::new(Kind::Write, table.get()?, keys, key_count, rows.into_raw("rows", rows_len)))
}

/// Takes one step with one gradient for each key: sums those of equal keys, then moves each key once.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_update(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    run!(TableArgs::new(Kind::Update, table.get()?, keys, key_count, grads.into_raw("grads", grads_len)))
}

/// Gives 1 for each key that has a row, and 0 for the others.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_contains(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    found: Out<u8>,
    found_len: usize,
) -> Status {
    guard(|| {
        let (keys, found) = (borrow!(keys, key_count)?, borrow!(found, found_len)?);
        let table = table.get()?;
        table.traced("contains", keys, || table.enter(|store, table| store.contains(table, keys, found)))
    })
}

/// Deletes the keys' rows and state, and gives how many there were.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_delete(
    table: In<recore_table>,
    keys: In<u64>,
    key_count: usize,
    deleted: Out<u64>,
) -> Status {
    guard(|| {
        let (keys, table) = (borrow!(keys, key_count)?, table.get()?);
        let delete = || table.apply(|table| Mutation::Delete(table, keys));
        deleted.set("deleted", || table.traced("delete", keys, delete))
    })
}

/// Hints that these rows will be read soon: cold ones are read in the background. It changes no result.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_prefetch(table: In<recore_table>, keys: In<u64>, key_count: usize) -> Status {
    guard(|| {
        let (table, keys) = (table.get()?, borrow!(keys, key_count)?);
        table.traced("prefetch", keys, || table.store().backend().prefetch(table.check_alive()?, keys))
    })
}

/// Deletes every row and pending gradient, and returns their memory. The step count stays.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_clear(table: In<recore_table>) -> Status {
    guard(|| table.get()?.apply(Mutation::Clear).map(drop))
}

/// Starts a scan of the table.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_new(table: In<recore_table>, scan: Out<*mut recore_scan>) -> Status {
    guard(|| {
        let table = table.get()?;
        scan.set_handle(|| Ok((table.store().clone(), Mutex::new(Scan::new(table.check_alive()?.clone())))))
    })
}

/// Gives up to `key_count` more keys with their rows, and in `count` how many: zero only at the end.
/// `rows` has room for `key_count` rows; so has `state`, unless its length is zero.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_next(
    scan: Out<recore_scan>,
    keys: Out<u64>,
    key_count: usize,
    rows: Out<f32>,
    rows_len: usize,
    state: Out<f32>,
    state_len: usize,
    count: Out<usize>,
) -> Status {
    guard(|| {
        let (store, scan) = scan.get()?;
        let (keys, rows) = (borrow!(keys, key_count)?, borrow!(rows, rows_len)?);
        let state = Some(borrow!(state, state_len)?).filter(|state| !state.is_empty());
        count.set("count", || scan.lock().unwrap().next(store.enter()?, keys, rows, state))
    })
}

/// Frees the scan.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_free(scan: Owned<recore_scan>) {
    scan.free();
}
