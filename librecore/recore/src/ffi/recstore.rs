//! What RecStore's operators need beyond a store.

use std::ffi::c_char;

use recore_common::Status;

use super::guard::guard;
use super::pointers::{In, Out};
use super::table::recore_table;
use crate::recstore;

/// Gives the table of RecStore's operators that name none: "default" of the store "default", if that is open and has
/// one. Otherwise, if the store "recstore" is on servers, it is their rows at this width. Otherwise that table is
/// made if need be, with this width, zeros, and SGD at 0.01.
#[unsafe(no_mangle)]
pub extern "C" fn recore_recstore_table(width: usize, table: Out<*mut recore_table>) -> Status {
    guard(|| table.set_handle(|| recstore::table(width)))
}

/// Reports an event as RecStore's `report` does, if any RECSTORE_REPORT_* variable is set. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn recore_recstore_report(
    table: In<c_char>,
    id: In<c_char>,
    metric: In<c_char>,
    value: f64,
) -> Status {
    guard(|| {
        recstore::init()?;
        recore_recstore::report(table.text("table")?, id.text("id")?, metric.text("metric")?, value)
    })
}

/// Moves the store "recstore" to this server, or if it is a shard in recstore_config.json, to all of those.
/// An empty `host` is 127.0.0.1, and `port` 0 is the file's. Handles to its tables must be got again.
#[unsafe(no_mangle)]
pub extern "C" fn recore_recstore_set_server(host: In<c_char>, port: u16) -> Status {
    guard(|| recstore::set_server(host.text("host")?, (port > 0).then_some(port)))
}

/// Sets how the store "recstore" reaches its rows, in place of the file's ps_type. With "hierkv" they are in the store
/// "default". With "brpc" the servers are called over bRPC, and with "grpc", "rdma" or "local_shm" over gRPC. After a
/// change, handles to its tables must be got again.
#[unsafe(no_mangle)]
pub extern "C" fn recore_recstore_set_backend(name: In<c_char>) -> Status {
    guard(|| recstore::set_ps_type(name.text("name")?))
}

/// Gives that name, which is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn recore_recstore_backend(name: Out<*const c_char>) -> Status {
    guard(|| name.set("name", || Ok(recstore::ps_type()?.name().as_ptr())))
}
