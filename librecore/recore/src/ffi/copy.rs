//! Copiers.

use std::ffi::{c_char, c_void};

use recore_common::{Result, Status};
use recore_copy::{AddressRange, Copier, CopyRequest, Stream};

use super::call::{OwnedFuture, recore_future};
use super::guard::guard;
use super::pointers::{In, Out, Owned, borrow, handle};
use crate::process::{exit, registry};

/// A copier: it moves batches of bytes in the background. Its lengths are in bytes.
///
/// The lists of a batch (addresses, lengths, indices) are in host memory, and must not change until the call
/// returns, so no destination may overlap them.
/// The memory that it moves must stay valid until its future ends; until then, only this copier's
/// batches may write to a source or touch a destination. Freeing the future waits for that end.
/// The CPU's copier runs batches in the order they were made, and takes a null `stream`. A GPU's takes a
/// cudaStream_t or hipStream_t, and orders each batch on it. Host memory is the exception: a source there must be
/// ready when the call is made.
pub struct recore_copier;
handle!(recore_copier, "copier", Box<dyn Copier>);

fn submit<'a>(
    copier: In<recore_copier>,
    stream: *mut c_void,
    future: Out<*mut recore_future>,
    work: impl FnOnce() -> Result<CopyRequest<'a>>,
) -> Status {
    let start = || copier.get()?.submit(work()?, Stream(stream as usize)).map(OwnedFuture::borrowing);
    guard(|| future.set_handle(start))
}

fn range(start: *const c_void, bytes: usize) -> AddressRange {
    AddressRange { address: start as usize, bytes }
}

/// Makes a copier. `options` is a JSON object, and "{}" gives the defaults:
///   "device"   "cpu", or "cuda:N" or "hip:N"
///   "threads"  the most that one batch uses; the cores
#[unsafe(no_mangle)]
pub extern "C" fn recore_copier_new(options: In<c_char>, copier: Out<*mut recore_copier>) -> Status {
    let open = || exit::init().and_then(|()| recore_copy::open(&options.json("options")?, registry::workers));
    guard(|| copier.set_handle(open))
}

/// Waits for the copier's batches, and frees it. Their futures stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn recore_copier_free(copier: Owned<recore_copier>) {
    copier.free();
}

/// Gives a JSON object, to be freed with recore_text_free, with at least "device" and "threads".
#[unsafe(no_mangle)]
pub extern "C" fn recore_copier_info(copier: In<recore_copier>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| Ok(copier.get()?.info())))
}

/// Starts `count` copies, in no particular order: bytes[i] bytes from from[i] to to[i]. Sources may overlap
/// one another. A destination must overlap nothing else in the batch, but is checked only against its source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_copier_copy(
    copier: In<recore_copier>,
    to: In<*mut c_void>,
    from: In<*const c_void>,
    bytes: In<usize>,
    count: usize,
    stream: *mut c_void,
    future: Out<*mut recore_future>,
) -> Status {
    submit(copier, stream, future, || {
        let (to, from, bytes) = (borrow!(to, count)?, borrow!(from, count)?, borrow!(bytes, count)?);
        // SAFETY: the header asks the same of the caller. Pointers are laid out as their addresses are.
        unsafe {
            let addresses = |list: *const usize| std::slice::from_raw_parts(list, count);
            CopyRequest::copies(addresses(to.as_ptr().cast()), addresses(from.as_ptr().cast()), bytes)
        }
    })
}

/// Starts a gather: row i of `out` gets row indices[i] of `table`. An index outside the table refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_copier_gather(
    copier: In<recore_copier>,
    table: *const c_void,
    table_bytes: usize,
    row_bytes: usize,
    indices: In<i64>,
    index_count: usize,
    out: *mut c_void,
    out_bytes: usize,
    stream: *mut c_void,
    future: Out<*mut recore_future>,
) -> Status {
    submit(copier, stream, future, || {
        let indices = borrow!(indices, index_count)?;
        // SAFETY: the header asks the same of the caller.
        unsafe { CopyRequest::gather(range(table, table_bytes), row_bytes, indices, range(out, out_bytes)) }
    })
}

/// Starts a scatter: row indices[i] of `table` gets row i of `rows`. Of equal indices, the last wins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_copier_scatter(
    copier: In<recore_copier>,
    table: *mut c_void,
    table_bytes: usize,
    row_bytes: usize,
    indices: In<i64>,
    index_count: usize,
    rows: *const c_void,
    rows_bytes: usize,
    stream: *mut c_void,
    future: Out<*mut recore_future>,
) -> Status {
    submit(copier, stream, future, || {
        let indices = borrow!(indices, index_count)?;
        // SAFETY: the header asks the same of the caller.
        unsafe {
            CopyRequest::scatter(range(table, table_bytes), row_bytes, indices, range(rows, rows_bytes))
        }
    })
}
