//! Opening stores, and making and finding their tables.

use std::ffi::c_char;
use std::sync::Arc;

use super::pointers::{Handle, In, Out, Owned};
use super::status::{Status, guard};
use super::table::TableHandle;
use crate::registry;
use crate::store::{Store, to_json};

/// A store of named tables.
pub struct StoreHandle;

impl Handle for StoreHandle {
    type Value = Arc<Store>;
    const NAME: &str = "store";
}

/// Opens a store in memory. `options` is a JSON object, and "{}" gives the defaults:
/// "name" (for recore_store_find), "threads" (the cores), "memory" (bytes, or text like "8GiB"; no limit).
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_open(options: In<c_char>, store: Out<*mut StoreHandle>) -> Status {
    guard(|| store.set_handle(|| Store::open(options.json("options")?)))
}

/// Gives a new handle to the store that is open in this process under `name`, whoever opened it.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_find(name: In<c_char>, store: Out<*mut StoreHandle>) -> Status {
    guard(|| store.set_handle(|| registry::find(name.text("name")?)))
}

/// Waits for the asynchronous calls made so far. Returns the first error among them that no wait or
/// flush has returned.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_flush(store: In<StoreHandle>) -> Status {
    guard(|| store.get()?.flush())
}

/// Flushes, then frees the tables, even if the flush fails. The handles must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_close(store: In<StoreHandle>) -> Status {
    guard(|| store.get()?.close())
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_free(store: Owned<StoreHandle>) {
    store.free();
}

/// Gives a JSON object, to be freed with recore_text_free: "name", "threads", "kernels", "memory",
/// "rows", "bytes", and under "tables" each table's stats by name.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_stats(store: In<StoreHandle>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(to_json(&store.get()?.stats()?))))
}

/// Makes a table. `settings` is a JSON object, and "{}" gives the defaults. For example:
/// {"optimizer": {"kind": "adam", "lr": 0.01}, "init": {"kind": "uniform", "low": -0.1, "high": 0.1}}
/// With `exist_ok`, a table of that name is returned if its width and settings are the same.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_create_table(
    store: In<StoreHandle>,
    name: In<c_char>,
    width: usize,
    settings: In<c_char>,
    exist_ok: bool,
    table: Out<*mut TableHandle>,
) -> Status {
    guard(|| {
        table.set_handle(|| {
            store.get()?.create_table(name.text("name")?, width, settings.json("settings")?, exist_ok)
        })
    })
}

/// Gives a new handle to the table of that name.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_table(
    store: In<StoreHandle>,
    name: In<c_char>,
    table: Out<*mut TableHandle>,
) -> Status {
    guard(|| table.set_handle(|| store.get()?.table(name.text("name")?)))
}

/// Deletes a table and returns its memory. Calls on its handles then fail with RECORE_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_drop_table(store: In<StoreHandle>, name: In<c_char>) -> Status {
    guard(|| store.get()?.drop_table(name.text("name")?))
}
