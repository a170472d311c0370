//! Caches of hot rows on a GPU.

use std::ffi::c_char;
use std::sync::Arc;

use recore_common::Status;

use super::call::recore_call;
use super::guard::guard;
use super::pointers::{In, Out, Owned, borrow, handle};
use super::table::recore_table;
use crate::store::{OpenCache, try_map};

/// The hottest rows of some tables, in a GPU's memory. A read, update or accumulation runs there, as kernels on its
/// call's stream, if its tables are all in the cache, its call is on that GPU, and so are its rows or gradients.
/// Running it does not wait for them. Every other call works as before, and sees the current rows.
pub struct recore_cache;
handle!(recore_cache, "cache", Arc<OpenCache>);

/// Gives tables of one store a cache. A table can be in only one. `options` is a JSON object:
///   "device"     "cuda:N" or "hip:N"
///   "size"       in bytes, or as text like "4GiB"
///   "exclusive"  false; on servers, whether no other client uses these tables, so that steps can run on the GPU
#[unsafe(no_mangle)]
pub extern "C" fn recore_cache_new(
    tables: In<In<recore_table>>,
    table_count: usize,
    options: In<c_char>,
    cache: Out<*mut recore_cache>,
) -> Status {
    guard(|| {
        let tables = try_map(borrow!(tables, table_count)?, In::get)?;
        cache.set_handle(|| OpenCache::new(&tables, &options.json("options")?))
    })
}

/// Gives a JSON object, to be freed with recore_text_free. It waits for nothing.
///   "device", "size", "slots", "rows"   the rows that it has room for, and those that it holds
///   "write_back", "write_through"       the tables that take their steps on the GPU, and the others
///   "hits", "misses", "hit_rate"        of the keys that were read
///   "reads", "prefetched_reads", "oversized_reads"   calls; the last did not fit, and ran on the host
///   "fetched_bytes", "written_bytes"    rows and optimizer state that went to the GPU, and came back
///   "wait_seconds"                      the time that calls, but for prefetches, spent waiting for rows or the GPU
///   "plan_seconds", "fetch_seconds", "write_seconds"   the host's work, in whichever call
#[unsafe(no_mangle)]
pub extern "C" fn recore_cache_stats(cache: In<recore_cache>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| Ok(cache.get()?.stats())))
}

/// Gives the store the rows and pending gradients that only the cache has, and takes the cache away. If that fails,
/// the cache stays. The handle must still be freed, which frees the GPU's memory.
#[unsafe(no_mangle)]
pub extern "C" fn recore_cache_close(cache: In<recore_cache>) -> Status {
    guard(|| cache.get()?.close())
}

/// Frees the handle. A cache that is still open is closed, and any failure goes to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn recore_cache_free(cache: Owned<recore_cache>) {
    cache.free();
}

/// Prepares a read that is to come. It uses only the parts' tables, keys, bags and padding, so their outputs may be
/// null. A cache fetches the rows that it lacks, and keeps them for the read that has the same keys, and for that
/// read's gradients. If the keys and offsets of those calls are on the host, they then wait for nothing. Call this
/// from another thread, a batch or two ahead. For tables with no cache, it is recore_table_prefetch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_call_prefetch(call: In<recore_call>) -> Status {
    // SAFETY: the header asks that the arrays that were added be valid now.
    guard(|| unsafe { call.get()?.lock().unwrap().prefetch() })
}
