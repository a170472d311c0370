//! Frozen files.

use std::ffi::c_char;
use std::ptr::NonNull;

use recore_common::Status;
use recore_frozen::Contents;

use super::guard::guard;
use super::pointers::{In, Out, borrow};
use super::store::{FRONT_END, recore_store};
use crate::{freeze, open};

/// Writes a frozen file: the store's rows as they are now, without optimizer state, for recore_store_open to map.
/// `options` is a JSON object:
///   "path"        the file, or an "s3://" URL. It replaces any other, once it is whole
///   "tables"      the names of those to take; all
///   "dtype"       what rows are held as: "f32", "f16", "bf16" or "int8"; as in the store
///   "checkpoint"  the name, uid or id in decimal of one whose rows to take instead
/// `json`, for recore_text_free, has its "rows", and its "checkpoint" or null.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_freeze(
    store: In<recore_store>,
    options: In<c_char>,
    json: Out<*mut c_char>,
) -> Status {
    guard(|| json.set_json(|| freeze::freeze_store(store.get()?, &options.json("options")?)))
}

/// As recore_store_freeze, of a store that is not open. `options` also has its "source": servers' addresses, a frozen
/// file, or a directory or an "s3://" URL, whose head is read without loading it.
#[unsafe(no_mangle)]
pub extern "C" fn recore_freeze(options: In<c_char>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| freeze::freeze(options.json("options")?)))
}

/// Opens a frozen file that is in memory, without copying it. `options` may give "name" and "threads". The bytes must
/// be there, unchanged, during every read of the store. Closing and freeing it read none of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_store_open_bytes(
    bytes: In<u8>,
    bytes_len: usize,
    options: In<c_char>,
    store: Out<*mut recore_store>,
) -> Status {
    guard(|| {
        let bytes = NonNull::from(borrow!(bytes, bytes_len)?);
        // SAFETY: the header asks that of the caller.
        let contents = unsafe { Contents::lent(bytes) };
        store.set_handle(|| open::open_contents(contents, options.json("options")?, &FRONT_END))
    })
}
