//! Calls on one table.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use recore_common::Status;
use recore_engine::{Mutation, Scan};

use super::part::{GradientPart, Part, Parts, ReadPart, WritePart};
use super::pointers::{Handle, In, Out, Owned};
use super::status::guard;
use crate::store::{Store, Table, to_json};

/// A table: rows of one width under 64-bit keys.
pub struct TableHandle;

impl Handle for TableHandle {
    type Value = Table;
    const NAME: &str = "table";
}

/// A walk through a table in no particular order. It gives once every key that has a row throughout, and
/// at most once those that come or go meanwhile.
pub struct ScanHandle;

impl Handle for ScanHandle {
    type Value = (Arc<Store>, Mutex<Scan>);
    const NAME: &str = "scan";
}

/// Frees the handle. The table stays in its store.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_free(table: Owned<TableHandle>) {
    table.free();
}

/// Gives the floats in a row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_width(table: In<TableHandle>, width: Out<usize>) -> Status {
    guard(|| width.set("width", || Ok(table.get()?.local.width())))
}

/// Gives "rows", "rows_in_memory", "bytes", "cold_bytes", "steps", "skipped_steps", "pending_keys", "expired_rows",
/// "evicted_rows" and "unadmitted_keys", as JSON for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_stats(table: In<TableHandle>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(to_json(&table.get()?.enter(|store, table| store.table_stats(table))?))))
}

/// Gives the number of keys that have a row.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_len(table: In<TableHandle>, rows: Out<u64>) -> Status {
    guard(|| rows.set("rows", || table.get()?.enter(|store, table| Ok(store.table_stats(table)?.rows))))
}

/// Gives the number of steps taken.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_steps(table: In<TableHandle>, steps: Out<u64>) -> Status {
    guard(|| {
        steps.set("steps", || {
            table.get()?.enter(|store, table| match store.shards() {
                Some(_) => Ok(store.table_stats(table)?.steps),
                None => Ok(table.steps()),
            })
        })
    })
}

/// Sets the step count, which Adam, lr_decay and ttl_steps use. Set it before restoring rows and state.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_set_steps(table: In<TableHandle>, steps: u64) -> Status {
    guard(|| table.get()?.enter(|store, table| store.apply(Mutation::SetSteps(table, steps)).map(drop)))
}

/// Reads one row for each key. A key without a row reads as its initial row, and is not added.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_read(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    guard(|| {
        Parts::Read(vec![ReadPart::new(Part::new(table, keys, key_count)?, out.buffer("out", out_len)?)])
            .run()
    })
}

/// Reads one row for each bag; see recore_call_set_bags. An empty bag gives zeros.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_pool(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    offsets: In<i64>,
    offset_count: usize,
    mode: u32,
    out: Out<f32>,
    out_len: usize,
) -> Status {
    guard(|| {
        let mut part = Part::new(table, keys, key_count)?;
        part.set_bags(offsets.buffer("offsets", offset_count)?, mode)?;
        Parts::Read(vec![ReadPart::new(part, out.buffer("out", out_len)?)]).run()
    })
}

/// Sets one row for each key, and starts its optimizer state afresh. Of equal keys, the last wins.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_write(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    rows: In<f32>,
    rows_len: usize,
) -> Status {
    guard(|| {
        Parts::Write(vec![WritePart::new(Part::new(table, keys, key_count)?, rows.buffer("rows", rows_len)?)])
            .run()
    })
}

/// Takes one step with one gradient for each key: sums those of equal keys, then moves each key once.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_update(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    grads: In<f32>,
    grads_len: usize,
) -> Status {
    guard(|| {
        Parts::Update(vec![GradientPart::new(
            Part::new(table, keys, key_count)?,
            grads.buffer("grads", grads_len)?,
        )])
        .run()
    })
}

/// Gives 1 for each key that has a row, and 0 for the others.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_contains(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    found: Out<u8>,
    found_len: usize,
) -> Status {
    guard(|| {
        let (keys, found) = (keys.buffer("keys", key_count)?.get(), found.buffer("found", found_len)?.get());
        let table = table.get()?;
        table.span("contains", keys).around(|| table.enter(|store, table| store.contains(table, keys, found)))
    })
}

/// Deletes the keys' rows and state, and gives how many there were.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_delete(
    table: In<TableHandle>,
    keys: In<u64>,
    key_count: usize,
    deleted: Out<u64>,
) -> Status {
    guard(|| {
        let (keys, table) = (keys.buffer("keys", key_count)?.get(), table.get()?);
        deleted.set("deleted", || {
            table.span("delete", keys).around(|| {
                table.enter(|store, table| store.apply(Mutation::Delete(table, keys)).map(|it| it.count))
            })
        })
    })
}

/// Hints that these rows will be read soon: cold ones are read in the background. It changes no result.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_prefetch(table: In<TableHandle>, keys: In<u64>, key_count: usize) -> Status {
    guard(|| table.get()?.prefetch(keys.buffer("keys", key_count)?.get()))
}

/// Deletes every row and gathered gradient, and returns their memory. The step count stays.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_clear(table: In<TableHandle>) -> Status {
    guard(|| table.get()?.enter(|store, table| store.apply(Mutation::Clear(table)).map(drop)))
}

/// Starts a scan of the table.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_new(table: In<TableHandle>, scan: Out<*mut ScanHandle>) -> Status {
    guard(|| {
        let table = table.get()?;
        scan.set_handle(|| Ok((table.store.clone(), Mutex::new(Scan::new(table.check_alive()?.clone())))))
    })
}

/// Gives up to `key_count` more keys with their rows, and in `count` how many: zero only at the end.
/// `rows` has room for `key_count` rows; so has `state`, unless its length is zero.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_next(
    scan: Out<ScanHandle>,
    keys: Out<u64>,
    key_count: usize,
    rows: Out<f32>,
    rows_len: usize,
    state: Out<f32>,
    state_len: usize,
    count: Out<usize>,
) -> Status {
    guard(|| {
        let scan = scan.shared();
        let (store, scan) = scan.get()?;
        let (keys, rows) = (keys.buffer("keys", key_count)?.get(), rows.buffer("rows", rows_len)?.get());
        let state = Some(state.buffer("state", state_len)?.get()).filter(|state| !state.is_empty());
        count.set("count", || scan.lock().unwrap().next(store.enter()?, keys, rows, state))
    })
}

/// Frees the scan.
#[unsafe(no_mangle)]
pub extern "C" fn recore_scan_free(scan: Owned<ScanHandle>) {
    scan.free();
}
