//! Serving a shard, and resharding.

use std::ffi::c_char;
use std::path::PathBuf;
use std::sync::Arc;

use recore_common::{Result, Status, error, interrupt, require};
use recore_engine::CheckpointInfo;
use serde::Deserialize;

use super::guard::guard;
use super::pointers::{In, Out, Owned, handle};
use crate::location;
use crate::server::HostedServer;

/// A server of one shard, on threads of this process.
pub struct recore_server;
handle!(recore_server, "server", Arc<HostedServer>);

/// Starts a server, as `recore serve` does. `options` is a JSON object, and "{}" serves memory on loopback:
///   "listen"           "HOST:PORT", or ":PORT" for loopback; port 0, the default, takes any that is free
///   "path", "memory", "threads", "keep", "index", "io"   as for recore_store_open
///   "log", "sync", "max_log"   likewise, but with a path the log is on unless "log" is false
///   "token"            lets a client read and write; RECORE_TOKEN
///   "read_token"       lets it only read; RECORE_READ_TOKEN
///   "token_file", "read_token_file"   files that hold them; RECORE_TOKEN_FILE, RECORE_READ_TOKEN_FILE
///   "overlap"          3600: the seconds that a token or a ca is still taken, once its file has changed
///   "tls"              {"certificate", "key"}: PEM files; with "ca", clients need a certificate that it signed
///   "insecure"         false; lets other hosts and users connect with no token or client certificate
///   "transport", "rdma"   as for recore_endpoint_new
///   "timeout"          30: the seconds that a client may stall within a call
///   "max_call"         "1GiB": the most bytes that one write or step may bring
///   "max_connections"  4096
///   "cluster"          the "etcd://HOST:PORT/NAME" of a cluster to join; it needs a path
///   "advertise"        the "HOST:PORT" at which the cluster's servers and clients reach it; as it listens
///   "host", "zone"     its machine, by default its hostname, and its zone. Copies go to different ones
///   "peer_ca"          a PEM file of who signed the other servers' certificates; the "ca" of "tls"
#[unsafe(no_mangle)]
pub extern "C" fn recore_server_start(options: In<c_char>, server: Out<*mut recore_server>) -> Status {
    guard(|| server.set_handle(|| HostedServer::start(options.json("options")?)))
}

/// Gives "HOST:PORT", with the port that it got, for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_server_address(server: In<recore_server>, address: Out<*mut c_char>) -> Status {
    guard(|| address.set_text(|| Ok(server.get()?.server().address().to_string())))
}

/// Finishes the mutations under way, and ends the connections. With a path, it saves its shard, and
/// will start again just as it was. If that fails, it can be closed again.
#[unsafe(no_mangle)]
pub extern "C" fn recore_server_close(server: In<recore_server>) -> Status {
    guard(|| server.get()?.server().close(true))
}

/// As recore_server_close, but it saves nothing. Only what its log has is kept.
#[unsafe(no_mangle)]
pub extern "C" fn recore_server_abandon(server: In<recore_server>) -> Status {
    guard(|| server.get()?.server().close(false))
}

/// Frees the handle. A server that is still running is closed, and any failure goes to stderr.
#[unsafe(no_mangle)]
pub extern "C" fn recore_server_free(server: Owned<recore_server>) {
    server.free();
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resharding {
    from: Vec<PathBuf>,
    to: Vec<PathBuf>,
    checkpoint: Option<String>,
}

/// Makes a new store with another number of shards. `options` is a JSON object: "from" lists all of a store's
/// directories, which stay as they are, or one "s3://" URL. "to" lists the new ones, in order. One is a store for
/// recore_store_open.
/// It keeps every checkpoint. "checkpoint" is the name, uid or id of its head. Without it, that is what the
/// servers saved as they stopped, or else the old head. `json`, for recore_text_free, is the new head.
#[unsafe(no_mangle)]
pub extern "C" fn recore_reshard(options: In<c_char>, json: Out<*mut c_char>) -> Status {
    guard(|| {
        json.set_json(|| {
            let Resharding { from, to, checkpoint } = options.json("options")?;
            let from = from.iter().map(|path| location::disk(path)).collect::<Result<Vec<_>>>()?;
            recore_cluster::reshard(&from, &to, checkpoint.as_deref()).map(CheckpointInfo::from)
        })
    })
}

/// Has every thread that waits for a server call `is_interrupted` about 20 times a second. If that returns true,
/// the call fails with RECORE_INTERRUPTED, or with RECORE_INCOMPLETE if it may have changed a shard. A process
/// sets this once, and Python has its own.
#[unsafe(no_mangle)]
pub extern "C" fn recore_set_interrupt(is_interrupted: Option<extern "C" fn() -> bool>) -> Status {
    guard(|| {
        require!(is_interrupted.is_some(), "is_interrupted is null");
        let is_first = is_interrupted.is_some_and(interrupt::set);
        is_first.then_some(()).ok_or_else(|| error!(AlreadyExists, "this process has set one already"))
    })
}
