//! Arrow's C stream interface.

use arrow_array::ffi_stream::{ArrayStreamReader, FFI_ArrowArrayStream};
use recore_common::Status;

use super::guard::guard;
use super::pointers::{In, Out, borrow};
use super::table::recore_table;
use crate::arrow::{TableBatches, hash_all, unreadable};

/// As Arrow's C stream interface defines it.
pub struct ArrowArrayStream;

/// Fills `stream` with a scan of the table. Its batches have the columns "key", of int64, and "row", a list of
/// float32 that has the table's width. The stream keeps the store open until the caller releases it.
#[unsafe(no_mangle)]
pub extern "C" fn recore_table_arrow_stream(
    table: In<recore_table>,
    stream: Out<ArrowArrayStream>,
) -> Status {
    // SAFETY: both name Arrow's struct.
    let stream = unsafe { stream.cast::<FFI_ArrowArrayStream>() };
    guard(|| {
        stream.set("stream", || {
            Ok(FFI_ArrowArrayStream::new(Box::new(TableBatches::new(table.get()?.clone())?)))
        })
    })
}

/// As recore_hash, for a stream of arrays of strings or bytes, which may be views or have a dictionary. It must have
/// exactly `key_count` values, and no null. It is released, even if the call fails.
#[unsafe(no_mangle)]
pub extern "C" fn recore_hash_arrow(
    stream: Out<ArrowArrayStream>,
    keys: Out<u64>,
    key_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: both name Arrow's struct, and the caller gives one.
        let stream = unsafe { &mut stream.cast::<FFI_ArrowArrayStream>().into_slice("stream", 1)?[0] };
        let arrays = ArrayStreamReader::try_new(std::mem::replace(stream, FFI_ArrowArrayStream::empty()));
        hash_all(arrays.map_err(unreadable)?, borrow!(keys, key_count)?)
    })
}
