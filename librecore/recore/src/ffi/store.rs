//! Opening stores, and making and finding their tables.

use std::ffi::c_char;
use std::sync::Arc;

use recore_common::Status;
use recore_engine::Schema;

use super::guard::guard;
use super::pointers::{In, Out, Owned, handle};
use super::table::recore_table;
use crate::open;
use crate::process::exit;
#[cfg(feature = "recstore")]
pub(super) use crate::recstore::FRONT_END;
use crate::store::{OpenTable, Store};

#[cfg(not(feature = "recstore"))]
pub(super) const FRONT_END: open::FrontEnd = open::FrontEnd {
    name: "RecStore",
    transports: &["grpc", "brpc"],
    connect: |_, _| Err(crate::location::missing_feature("recstore")),
    store_name: "recstore",
    find_store: || Err(crate::location::missing_feature("recstore")),
};

/// A store of named tables.
pub struct recore_store;
handle!(recore_store, "store", Arc<Store>);

/// Opens a store. `options` is a JSON object, and "{}" gives an unlimited store in memory. Any store takes:
///   "name"       for recore_store_find
///   "threads"    the most that one call uses; the cores
///   "memory"     a budget in bytes, or as text like "8GiB"; with a path, rows beyond it stay on disk
///   "path"       the directory of its checkpoints and cold rows; or a frozen file, which is mapped, or downloaded
///                first if that is an "s3://" URL. A frozen file is read-only, and has no budget
/// With a directory:
///   "read_only"  false; one writer and any number of readers may have a directory open
///   "create"     true: a writer makes the store if there is none
///   "checkpoint" the id or name to open at, in place of the head; that deletes no later checkpoint
///   "keep"       how many of the newest checkpoints stay, besides named ones; 2 at first, and remembered
///   "index"      "memory", or "ssd" if the keys alone would pass the budget
///   "io"         "auto", or "nvme" to read cold rows by NVMe passthrough
///   "follow"     seconds between a reader's checks for a new head; 1, or 0 for none
///   "log"        false; if true, every change that has returned outlasts a crash of the process
///   "sync"       "second": a power loss takes at most a second of the log; or "always", for none of it
///   "max_log"    the size of the log at which the store saves by itself, in place of one that suits it
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_open(options: In<c_char>, store: Out<*mut recore_store>) -> Status {
    guard(|| store.set_handle(|| open::open(options.json("options")?, &FRONT_END)))
}

/// Gives the store that is on these servers. Every call works on it as on an embedded one, but closing it only
/// disconnects. `options` is a JSON object:
///   "servers"         each shard's "HOST:PORT". Their first client makes them a store, in its order.
///                     Or only a cluster's "etcd://HOST:PORT/NAME"
///   "name"            for recore_store_find
///   "transport", "rdma"   as for recore_endpoint_new
///   "timeout"         30: the seconds that a call may take, reconnecting included
///   "token"           the servers' read-write or read-only token; RECORE_TOKEN
///   "token_file"      a file that holds it, read again for each connection; RECORE_TOKEN_FILE
///   "tls"             {"ca"}: a PEM file; "certificate" and "key" for mutual TLS; "name" in place of the hosts
///   "wire"            "f32", or "f16" or "bf16" to round the rows that are read; gradients then go as bf16
///   "recover"         false; if a server has lost updates, go back to what was last saved, in place of failing
///   "ranks"           {"group", "rank", "size"}: updates, steps and norms wait for all of that group's ranks,
///                     and act on all their gradients as one. With "apart": true, they do not wait, and the ranks
///                     count as one group only for rollbacks
///   "gradient_scale"  1: what this client's gradients are multiplied by
/// After RECORE_INCOMPLETE, make the same call again, or flush, to finish it with nothing applied twice.
///
/// With "transport" "grpc" or "brpc", the servers speak RecStore's protocol, and a repeated update is applied twice. It
/// takes only "servers", "name", "timeout", "token" (RECSTORE_TOKEN), "token_file" and "hash": "city_hash", or
/// "simple_mod".
///
/// It needs the Cargo feature "servers", and those two need "recstore". Without that, it gives RECORE_UNAVAILABLE.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_connect(options: In<c_char>, store: Out<*mut recore_store>) -> Status {
    guard(|| store.set_handle(|| open::connect(options.json("options")?, &FRONT_END)))
}

/// Gives a follower: a read-only copy of a store, in this process and without optimizer state, which a thread keeps
/// up to date. It returns once the copy is whole. `options` is a JSON object:
///   "source"   a directory, an "s3://" or "etcd://" URL, or servers' addresses as a list or with commas between them
///   "tables"   the names of those to follow; all
///   "dtype"    what rows are held as: "f32", "f16", "bf16" or "int8"; as at the source
///   "memory"   a budget. Rows beyond it go to a temporary directory, within "spill" if that is given
///   "name", "threads", "index"   as for recore_store_open
///   "transport", "rdma", "timeout", "token", "token_file", "tls"   for servers, as for recore_store_connect
/// Its stats have "follower": {"lag", "snapshots", "changes", "error"}. It has every change that is older than
/// "lag" seconds. recore_store_refresh waits until it has all that the source has.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_follow(options: In<c_char>, store: Out<*mut recore_store>) -> Status {
    guard(|| store.set_handle(|| open::follow(options.json("options")?, &FRONT_END)))
}

/// Gives a new handle to the store that is open in this process under `name`, whoever opened it.
/// If none has yet been named "default", that one is opened now: in memory, unless RECORE_STORE holds
/// a directory, servers' addresses or a JSON object of options. It stays open until the process exits.
/// "recstore" is the store of RecStore's operators.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_find(name: In<c_char>, store: Out<*mut recore_store>) -> Status {
    guard(|| store.set_handle(|| open::find(name.text("name")?, &FRONT_END)))
}

/// Waits for the asynchronous calls and checkpoints so far. Returns the first error among them that no wait or
/// flush has returned. If there is none, it finishes any call that reached only some of the servers.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_flush(store: In<recore_store>) -> Status {
    guard(|| store.get()?.flush())
}

/// Flushes, checkpoints any changes to a store with a path, and frees the tables. If that checkpoint fails,
/// the store stays open; a failed flush does not stop it. The handles must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_close(store: In<recore_store>) -> Status {
    guard(|| store.get()?.close(true))
}

/// As recore_store_close, but the changes since the last checkpoint are lost, unless the store has a log.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_abandon(store: In<recore_store>) -> Status {
    guard(|| store.get()?.close(false))
}

/// Does what a normal exit does, for a process that will end by _exit or a signal: it finishes the asynchronous
/// calls, checkpoints any changes to stores with a path, closes the servers, and ends any trace. Failures also go
/// to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn recore_prepare_exit() -> Status {
    guard(exit::prepare)
}

/// Frees the handle. Freeing the last one of a store and its tables closes it, and any failure goes to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_free(store: Owned<recore_store>) {
    store.free();
}

/// Gives a JSON object, to be freed with recore_text_free: "name", "threads", "kernels", "memory",
/// "rows", "bytes", "background_error", and under "tables" each table's stats by name. With a path, also
/// "path", "read_only", "checkpoint", "changed", "disk_bytes", "written_bytes", "hits", "misses", "fallbacks",
/// and "log", which is null without one.
/// If it has caches, "caches" lists their stats. A frozen file has "frozen": its "file", "bytes" and "checkpoint".
/// On servers, the counts are totals, and "shards" has each one's own, with its "address" and "transport".
/// A cluster also has its "url".
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_stats(store: In<recore_store>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| store.get()?.stats()))
}

/// Makes a table. `settings` is a JSON object, and "{}" gives the defaults. For example:
/// {"optimizer": {"kind": "adam", "lr": 0.01}, "init": {"kind": "uniform", "low": -0.1, "high": 0.1}}
/// The others are "nonfinite", "dtype", "admit_after", "admit_keys", "ttl_steps", "max_rows", "evict" and
/// "dense_keys".
/// A table that is given no optimizer or initializer takes a framework's: see recore_table_offer.
/// With `exist_ok`, a table of that name and width is returned if it has these settings, or was made with them.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_create_table(
    store: In<recore_store>,
    name: In<c_char>,
    width: usize,
    settings: In<c_char>,
    exist_ok: bool,
    table: Out<*mut recore_table>,
) -> Status {
    guard(|| {
        table.set_handle(|| {
            let schema = Schema::parse(&settings.json("settings")?)?;
            OpenTable::create(store.get()?, name.text("name")?, width, schema, exist_ok)
        })
    })
}

/// Gives a new handle to the table of that name.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_table(
    store: In<recore_store>,
    name: In<c_char>,
    table: Out<*mut recore_table>,
) -> Status {
    guard(|| table.set_handle(|| OpenTable::find(store.get()?, name.text("name")?)))
}

/// Deletes a table and returns its memory. Calls on its handles then fail with RECORE_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn recore_store_drop_table(store: In<recore_store>, name: In<c_char>) -> Status {
    guard(|| store.get()?.drop_table(name.text("name")?))
}
